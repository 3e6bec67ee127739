"""Replays the calls of models that take rows and give an answer for each."""

import json
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tracebench import versions
from tracebench.capsule.format import payloads, rows
from tracebench.capsule.format.verdicts import Reason
from tracebench.environment import rng
from tracebench.environment.runtime import describe_runtime
from tracebench.errors import BadInput, TraceBenchError
from tracebench.evidence.record import Component
from tracebench.plugins import plugins
from tracebench.replay.interface import Artifacts, Member, NotReplayable, Options, Replayer, Result, read_json
from tracebench.safe_text import shorten

_TOLERANCE = 1e-6
_log = logging.getLogger("tracebench")


class PredictionReplayer(Replayer):
    """Loads a model, calls it on the recorded rows, and compares each answer."""

    call_versions: object = versions.MODEL_CALL
    numerical: tuple[str, ...] = ("numpy", "scipy", "pandas")
    """The packages whose versions may change an answer."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        if options.dtype or options.device not in (None, "cpu"):
            raise BadInput(
                "--device and --dtype are for torch models: this one is replayed as it was recorded"
            )
        self._loaded: dict[tuple[Path, str], Any] = {}
        self._runtime = describe_runtime()

    def replay(self, artifacts: Artifacts, batch: Sequence[Member]) -> list[Result]:
        call, detail = (
            read_json(artifacts(Component.CONFIG) / "call.json", self.call_versions),
            batch[0].detail,
        )
        differences = self._differences(
            json.loads((artifacts(Component.RUNTIME) / "runtime.json").read_bytes())
        )
        try:
            if (key := (artifacts(Component.MODEL), json.dumps(call))) not in self._loaded:
                self._loaded[key] = self.load(key[0], call)
            data = rows.from_rows([member.request for member in batch], detail["input"])
            if "label" in detail:
                data.index = [member.detail["label"] for member in batch]
            with rng.restored(detail["rng"]):
                result = getattr(self._loaded[key], call["method"])(data, *detail["args"], **detail["kwargs"])
            outputs = [result] if detail["output"] == "whole" else rows.to_rows(result)[0]
            if len(outputs) != len(batch):
                return [
                    Result("diverged", "its output has another shape", differences=differences) for _ in batch
                ]
            return [
                _compare(member.output, output, differences)
                for member, output in zip(batch, outputs, strict=True)
            ]
        except TraceBenchError:
            raise
        except Exception as error:
            _log.warning("the replay raised %r", error)  # It may quote a payload, so the verdict does not.
            raise NotReplayable(
                Reason.RAISED,
                f"running it raised {type(error).__name__}" + "".join(f"; {each}" for each in differences),
            ) from error

    def _differences(self, recorded: dict[str, Any]) -> tuple[str, ...]:
        then, now = (
            {"cpu": each["cpu"], **{name: each["packages"].get(name) for name in self.numerical}}
            for each in (recorded, self._runtime)
        )
        return tuple(
            f"{name} {then[name]} -> {now[name]}"
            for name in then
            if then[name] and now[name] and then[name] != now[name]
        )

    def load(self, folder: Path, call: dict[str, Any]) -> Any:
        """Load the model through the instrumentor that took its snapshot."""
        if (point := plugins("instrumentors").get(call["library"])) is None:
            raise NotReplayable(Reason.OTHER_RUNTIME, f"no instrumentor for '{call['library']}' is installed")
        library = point.load()(point.name)
        require_method(call, library.methods)
        return library.load(folder, self.options.trust_code)


def require_method(call: dict[str, Any], methods: Sequence[str]) -> None:
    if call["method"] not in methods:
        raise NotReplayable(Reason.NOT_CAPTURED, f"its call is of {call['method']}, which is never recorded")


def _is_close(recorded: Any, replayed: Any) -> bool:
    if isinstance(recorded, float) and isinstance(replayed, float):
        return math.isclose(recorded, replayed, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
    if isinstance(recorded, dict) and isinstance(replayed, dict):
        return list(recorded) == list(replayed) and all(map(_is_close, recorded.values(), replayed.values()))
    if isinstance(recorded, list) and isinstance(replayed, list):
        return len(recorded) == len(replayed) and all(map(_is_close, recorded, replayed))
    return bool(recorded == replayed)


def _compare(recorded: Any, replayed: Any, differences: tuple[str, ...]) -> Result:
    replayed = payloads.decode(payloads.encode(replayed))  # Round-trip it, as the recorded one was.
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
