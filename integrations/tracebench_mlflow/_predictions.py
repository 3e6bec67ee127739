"""Each row of a `predict` call on a loaded model becomes a decision."""

import copy
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from typing import Any

from tracebench.capsule import payloads, rng
from tracebench.capsule.capturing import CallWriter, Pieces, held
from tracebench.evidence.record import Component
from tracebench.evidence.subjects import subject_name
from tracebench.safe_text import without_secrets
from tracebench.store.ingest import Ingest
from tracebench_mlflow import _rows
from tracebench_mlflow._loaded import Loaded

FORMAT = "tracebench/mlflow-call/v1"
ESTIMATOR_METHODS = ("predict", "predict_proba", "predict_log_proba", "decision_function")
CHANGING_METHODS = ("fit", "partial_fit", "fit_transform", "set_params")


class Prediction:
    """Made before the call, since a model may write to its input."""

    def __init__(self, loaded: Loaded, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._loaded, self._method = loaded, method
        options = dict(kwargs)
        self._data, *others = args or [options.pop("data" if "data" in options else "X")]
        self._requests, self._form = _rows.to_rows(self._data)
        if self._form["kind"] in ("list", "whole"):
            self._requests = _copied(self._requests)
        self._index = _rows.index_of(self._data)
        self._arguments = {"args": others, "kwargs": options}
        self._rng = rng.states()

    @property
    def size(self) -> int:
        return len(self._requests)

    def record(self, writer: CallWriter, result: Any, prompts: Sequence[Loaded], subject: str | None) -> None:
        loaded, requests, form = self._loaded, self._requests, self._form
        outputs, output_form = _rows.to_rows(result)
        labels = self._index
        subjects = [_subject(row, subject) for row in requests]
        if len(outputs) != len(requests) or _rows.WHOLE in (form, output_form):
            whole = _rows.from_rows(requests, form) if labels is None else self._data
            requests, outputs, form, output_form, labels = [whole], [result], _rows.WHOLE, _rows.WHOLE, None
            subjects = subjects[:1] if len(set(subjects)) == 1 else [None]
        call = json.dumps(
            without_secrets({"schema": FORMAT, "method": self._method, **loaded.call}), sort_keys=True
        ).encode()

        def store(ingest: Ingest) -> Pieces:
            return {
                Component.MODEL: (*loaded.called, loaded.piece),
                Component.CONFIG: (held(ingest, f"the call of {self._method}", {"call.json": call}),),
                **({Component.PROMPT: tuple(each.piece for each in prompts)} if prompts else {}),
            }

        after = rng.states()
        drawn = {name: state for name, state in self._rng.items() if after[name] != state}
        details: list[dict[str, Any] | None] = (
            [{"label": each} for each in labels] if labels else [None] * len(requests)
        )
        details[0] = {
            **(details[0] or {}),
            **self._arguments,
            "input": form,
            "output": output_form["kind"],
            "rng": drawn,
        }
        context = writer.context((loaded, call, tuple(prompts)), store, signals=loaded.signals)
        seed = f"rng-state:{'+'.join(drawn)}" if drawn else "no global RNG was drawn from"
        writer.add(context, list(zip(requests, outputs, subjects, strict=True)), seed, details)


def _copied(rows: list[Any]) -> list[Any]:
    try:
        return list(payloads.decode(payloads.encode(rows)))
    except payloads.Unsupported:
        return rows  # The recorder will say which of them it cannot keep.


def _subject(row: Any, column: str | None) -> str | None:
    return subject_name(row.get(column)) if column and isinstance(row, dict) else None


def watch_methods(owner: type, names: Sequence[str], around: Callable[..., Any]) -> None:
    """On the class, since on an instance it would get into the job's own pickles.

    Each stays the kind of attribute that it was, or MLflow's own autologging would pass it over.
    """
    for name in names:
        found = inspect.getattr_static(owner, name, None)
        original = getattr(found, "fn", found)  # scikit-learn's `available_if` holds the method there.
        if inspect.isfunction(original) and not getattr(original, "tracebench_watched", False):
            watched = _watched(original, name, around)
            if original is not found:
                vars(found := copy.copy(found))["fn"] = watched
            setattr(owner, name, found if hasattr(found, "fn") else watched)


def _watched(original: Callable[..., Any], name: str, around: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def watched(estimator: Any, /, *args: Any, **kwargs: Any) -> Any:
        return around(estimator, name, partial(original, estimator), args, kwargs)

    vars(watched)["tracebench_watched"] = True
    return watched


def parts_of(estimator: Any) -> list[Any]:
    """It, and the estimators inside it."""
    inner = estimator.get_params(deep=True).values() if hasattr(estimator, "get_params") else ()
    return [estimator, *(each for each in inner if hasattr(each, "fit") and not isinstance(each, type))]
