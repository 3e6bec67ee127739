"""Records each row of a model's `predict` call as a decision."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from tracebench.capsule.format import payloads, rows
from tracebench.capture.calls import CallWriter, Parts, held
from tracebench.capture.pins import Pin
from tracebench.environment import rng
from tracebench.evidence.record import Component
from tracebench.evidence.subjects import subject_name
from tracebench.safe_text import without_secrets
from tracebench.store.ingest import Ingest


class Prediction:
    """One call of a model. Create it before the call runs, since a model may modify its input."""

    def __init__(self, pin: Pin, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._pin, self._method = pin, method
        options = dict(kwargs)
        data, *others = args or [
            options.pop(next((name for name in ("data", "X") if name in options), next(iter(options))))
        ]
        self._requests, self._form = rows.to_rows(data)
        if rows.may_share_cells(self._requests, self._form):
            self._requests = _copied(self._requests)
        self._labels = rows.index_of(data)
        self._index = data.index if self._labels else None
        self._arguments = {"args": others, "kwargs": options}
        if others or options:
            [self._arguments] = _copied([self._arguments])
        self._rng = rng.states()

    @property
    def size(self) -> int:
        return len(self._requests)

    def record(self, writer: CallWriter, result: Any, prompts: Sequence[Pin], subject: str | None) -> None:
        pin, requests, form = self._pin, self._requests, self._form
        outputs, output_form = rows.to_rows(result)
        labels = self._labels
        subjects = [_subject(row, subject) for row in requests]
        if subject and not any(isinstance(row, dict) and subject in row for row in requests[:1]):
            writer.run.faults.report(
                "name whom decisions are about, so `erase --subject` will miss them",
                f"the input has no column {subject}",
                always=True,
            )
        if len(outputs) != len(requests) or rows.WHOLE in (form, output_form):
            whole = rows.from_rows(requests, form)
            if labels:
                whole.index = self._index
            requests, outputs, form, output_form, labels = (
                [whole],
                [result],
                rows.WHOLE,
                rows.WHOLE,
                None,
            )
            subjects = subjects[:1] if len(set(subjects)) == 1 else [None]
        call = json.dumps(without_secrets({"method": self._method, **pin.call}), sort_keys=True).encode()

        def store(ingest: Ingest) -> Parts:
            return {
                Component.MODEL: (*pin.called, pin.part),
                Component.CONFIG: (held(ingest, f"the call of {self._method}", {"call.json": call}),),
                **({Component.PROMPT: tuple(each.part for each in prompts)} if prompts else {}),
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
        context = writer.context(pin.replayer, (pin.part, call, tuple(prompts)), store, signals=pin.signals)
        seed = f"rng-state:{'+'.join(drawn)}" if drawn else "no global RNG was drawn from"
        writer.add(context, list(zip(requests, outputs, subjects, strict=True)), seed, details)


def _copied(values: list[Any]) -> list[Any]:
    try:
        return list(payloads.decode(payloads.encode(values)))
    except payloads.Unsupported:
        return values  # The recorder will say which of them it cannot keep.


def _subject(row: Any, column: str | None) -> str | None:
    return subject_name(row.get(column)) if column and isinstance(row, dict) else None
