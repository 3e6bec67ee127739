"""Replays the predictions of scikit-learn and pyfunc models."""

import json
import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from tracebench.capsule.format import payloads
from tracebench.environment import rng
from tracebench.environment.runtime import describe_runtime
from tracebench.errors import BadInput, TraceBenchError, import_extra
from tracebench.evidence.record import Component
from tracebench.replay.interface import Artifacts, Member, NotReplayable, Options, Replayer, Result
from tracebench.safe_text import shorten
from tracebench.store.objects import is_safe_key

_TOLERANCE = 1e-6
_NUMERICAL = (
    "mlflow",
    "scikit-learn",
    "numpy",
    "scipy",
    "pandas",
    "xgboost",
    "lightgbm",
    "catboost",
    "torch",
)
_DATA_ONLY_TYPES = {"sklearn.tree._tree.Tree", "numpy.dtype"}
_log = logging.getLogger("tracebench")


class MlflowReplayer(Replayer):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        if options.dtype or options.device not in (None, "cpu"):
            raise BadInput(
                "--device and --dtype are for torch models: this one is replayed as MLflow loads it"
            )
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        self._loaded: dict[tuple[Path, str], Any] = {}
        self._runtime = describe_runtime()

    def replay(self, artifacts: Artifacts, batch: Sequence[Member]) -> list[Result]:
        import_extra("mlflow", "mlflow", "replaying this model")
        from tracebench_mlflow.autolog import batches
        from tracebench_mlflow.autolog.predictions import FORMAT
        from tracebench_mlflow.autolog.watched import ESTIMATOR_METHODS

        call, detail = json.loads((artifacts(Component.CONFIG) / "call.json").read_bytes()), batch[0].detail
        if call["schema"] != FORMAT or call["method"] not in ESTIMATOR_METHODS:
            raise NotReplayable(f"its call is in the format {call['schema']}, not {FORMAT}")
        differences = self._differences(
            json.loads((artifacts(Component.RUNTIME) / "runtime.json").read_bytes())
        )
        try:
            model = self._model(artifacts(Component.MODEL), call)
            data = batches.from_rows([member.request for member in batch], detail["input"])
            if "label" in detail:
                data.index = [member.detail["label"] for member in batch]
            with rng.restored(detail["rng"]):
                result = getattr(model, call["method"])(data, *detail["args"], **detail["kwargs"])
            outputs = [result] if detail["output"] == "whole" else batches.to_rows(result)[0]
            if len(outputs) != len(batch):
                return [Result("diverged", "its output has another shape", differences=differences)] * len(
                    batch
                )
            return [
                _compare(member.output, output, differences)
                for member, output in zip(batch, outputs, strict=True)
            ]
        except TraceBenchError:
            raise
        except Exception as error:
            _log.warning("the replay raised %r", error)  # It may quote a payload, so the verdict does not.
            raise NotReplayable(
                f"running it raised {type(error).__name__}" + "".join(f"; {each}" for each in differences)
            ) from error

    def _differences(self, recorded: dict[str, Any]) -> tuple[str, ...]:
        then, now = (
            {"cpu": each["cpu"], **{name: each["packages"].get(name) for name in _NUMERICAL}}
            for each in (recorded, self._runtime)
        )
        return tuple(
            f"{name} {then[name]} -> {now[name]}"
            for name in then
            if then[name] and now[name] and then[name] != now[name]
        )

    def _model(self, folder: Path, call: dict[str, Any]) -> Any:
        import mlflow

        if (key := (folder, json.dumps([call["flavor"], call["model_config"]]))) not in self._loaded:
            if not self.options.trust_code and (why := _needs_trust(folder)):
                raise NotReplayable(
                    f"loading its model would run {why}: pass --trust-code if you trust its signer with that"
                )
            if call["flavor"] == "sklearn":
                self._loaded[key] = mlflow.sklearn.load_model(str(folder))
            else:
                self._loaded[key] = mlflow.pyfunc.load_model(
                    str(folder), True, model_config=call["model_config"]
                )
        return self._loaded[key]


def _needs_trust(folder: Path) -> str | None:
    """The model's own list of trusted types is not heeded: its author wrote that."""
    flavors = yaml.safe_load((folder / "MLmodel").read_bytes())["flavors"]
    sklearn, pyfunc = flavors.get("sklearn", {}), flavors.get("python_function")
    file = sklearn.get("pickled_model", "")
    if sklearn.get("serialization_format") != "skops" or not is_safe_key(file):
        return "a pickle, or its own code"
    is_stock = not pyfunc or (pyfunc.get("loader_module"), pyfunc.get("model_path")) == (
        "mlflow.sklearn",
        file,
    )
    if not is_stock or any(
        flavor.get(key) for flavor in flavors.values() for key in ("code", "data", "model_code_path")
    ):
        return "its own code"
    untrusted = set(
        import_extra("skops.io", "mlflow", "a skops file").get_untrusted_types(file=folder / file)
    )
    return (
        f"the types {', '.join(sorted(untrusted - _DATA_ONLY_TYPES))}"
        if untrusted - _DATA_ONLY_TYPES
        else None
    )


def _is_close(recorded: Any, replayed: Any) -> bool:
    if isinstance(recorded, float) and isinstance(replayed, float):
        return math.isclose(recorded, replayed, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
    if isinstance(recorded, dict) and isinstance(replayed, dict):
        return list(recorded) == list(replayed) and all(map(_is_close, recorded.values(), replayed.values()))
    if isinstance(recorded, list) and isinstance(replayed, list):
        return len(recorded) == len(replayed) and all(map(_is_close, recorded, replayed))
    return bool(recorded == replayed)


def _compare(recorded: Any, replayed: Any, differences: tuple[str, ...]) -> Result:
    replayed = payloads.decode(payloads.encode(replayed))  # As the recorded one has been.
    if payloads.encode(recorded) == payloads.encode(replayed):
        return Result("exact", differences=differences)
    then, now = payloads.plain(recorded), payloads.plain(replayed)
    shown = (shorten(json.dumps(then)), shorten(json.dumps(now)))
    if differences and _is_close(then, now):
        note = f"numbers were compared within {_TOLERANCE:g}, absolute and relative; labels had to be equal"
        return Result(
            "within_tolerance",
            "its numbers differ by rounding",
            candidates=shown,
            differences=differences,
            notes=(note,),
        )
    return Result("diverged", "its answer differs", candidates=shown, differences=differences)
