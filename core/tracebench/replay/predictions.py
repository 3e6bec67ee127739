"""Replays the calls of models that take rows and give an answer for each."""

import json
import math
import os
import re
import shutil
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any

from tracebench.capsule.format import categories, pairing, payloads, steps
from tracebench.capsule.format.steps import Trail
from tracebench.capsule.format.verdicts import Reason
from tracebench.environment import rng
from tracebench.environment.differences import absent_packages, package_differences, processor_difference
from tracebench.environment.recorded import RUNTIME_FILE
from tracebench.errors import BadInput, TraceBenchError
from tracebench.evidence.record import Component
from tracebench.process.plugins import plugins
from tracebench.replay import step_replay
from tracebench.replay.interface import (
    ArtifactFolders,
    NotReplayable,
    RecordedDecision,
    Replayer,
    ReplayOptions,
    Result,
    read_json,
)
from tracebench.steps import batches
from tracebench.steps.replaying_tape import ReplayingTape, UnrecordedStep
from tracebench.steps.requests import whole_answer
from tracebench.steps.tape import TapePosition, position
from tracebench.store import versions
from tracebench.text.safe_text import shorten, where_they_differ
from tracebench.trackers.interface import AccessOptions

_SAVED = "saved"
TOLERANCE = 1e-6
THREADS_TOLERANCE = 1e-12


class PredictionReplayer(Replayer):
    """Loads a model, calls it on the recorded rows, and compares each answer. The model never sees the recorded answers."""

    call_versions: object = versions.MODEL_CALL
    libraries: tuple[str, ...] = ("numpy", "scipy", "pandas")
    """Modules whose versions always count, since they may be imported before the model is loaded."""

    def __init__(self, options: ReplayOptions) -> None:
        super().__init__(options)
        if options.dtype or options.device not in (None, "cpu"):
            raise BadInput(
                "--device and --dtype are for torch models: this one is replayed as it was recorded"
            )
        self._loaded: tuple[object, Any] = None, None
        self._used = set(self.libraries)
        """The top-level modules that the models have needed."""

    def replay(self, artifacts: ArtifactFolders, batch: Sequence[RecordedDecision]) -> list[Result]:
        return self.judge(artifacts, batch, self.run(artifacts, batch))

    def for_worker(self, member: RecordedDecision) -> RecordedDecision:
        return member._replace(output=None)

    def warm_up(self, artifacts: ArtifactFolders) -> None:
        call = self._call(artifacts)
        if "variables" in call and self.options.trust_code:  # Its model is code, whose steps were recorded.
            step_replay.answering(artifacts(Component.CONFIG).parent)
            step_replay.set_variables(call["variables"])
        if self._loaded[0] != (
            key := (
                artifacts(Component.MODEL),
                [call.get(name) for name in ("library", "flavor", "model_config")],
            )
        ):
            with self._running(artifacts):
                self._loaded = key, self.load(artifacts(Component.MODEL), call)

    def run(self, artifacts: ArtifactFolders, batch: Sequence[RecordedDecision]) -> Any:
        call = self._call(artifacts)
        _require_method(call, self.methods(call))
        self.warm_up(artifacts)
        detail, threads = batch[0].detail or {}, list[bool]()

        def note_thread(*_: object) -> None:
            threads.append(True)
            sys.setprofile(None)

        with self._running(artifacts), ExitStack() as restored:
            data = _input(artifacts, batch)
            for name, settings in call.get("settings", {}).items():
                restored.enter_context(_instrumentor(name).restored(settings))
            for module, numbers in detail.get("numbers", {}).items():
                vars(import_module(module)).update(numbers)
            restored.enter_context(rng.restored(detail.get("rng") or _generators(artifacts)))
            restored.callback(threading.setprofile, threading.getprofile())
            threading.setprofile(note_thread)
            model, args, kwargs = self._loaded[1], (data, *detail.get("args", ())), detail.get("kwargs", {})
            trails = [steps.trail_in(member.detail) or Trail() for member in batch]
            tape, result = ReplayingTape(trail := batches.joined(trails), lambda *_: False), None
            if "variables" in call:
                restored.callback(position.reset, position.set(TapePosition(tape)))
            try:
                result = (
                    _instrumentor(call["library"]).call(model, call["method"], args, kwargs)
                    if "library" in call
                    else _answer(partial(getattr(model, call["method"]), *args, **kwargs), trail)
                )
            except (Exception, UnrecordedStep):
                if not (tape.difference or tape.failure):
                    raise
            if tape.failure:
                raise tape.failure
            self._used.update(each.__module__.partition(".")[0] for each in type(self._loaded[1]).__mro__)
            return {
                "result": payloads.encode(result, []),
                "tape": tape.close(),
                "threads": len(threads),
                "modules": sorted(self._used),
            }

    def judge(self, artifacts: ArtifactFolders, batch: Sequence[RecordedDecision], ran: Any) -> list[Result]:
        differences = differences_from(artifacts, ran["modules"], self.options)
        threads = ran["threads"] or self._call(artifacts).get("threads", False)
        results = [
            compared(*pair, differences, threads) for pair in self.new_answers(artifacts, batch, ran) or ()
        ]
        misshapen = Result("diverged", "its output has another shape", differences=differences)
        results = [step_replay.judged(each, ran["tape"]) for each in results or [misshapen] * len(batch)]
        return [replace(results[0], steps=ran["tape"]["steps"]), *results[1:]]

    def new_answers(
        self, artifacts: ArtifactFolders, batch: Sequence[RecordedDecision], ran: Any
    ) -> list[tuple[Any, Any]] | None:
        answers = _answers(self._call(artifacts), batch, payloads.decode(ran["result"]))
        return answers and [(member.output, answer) for member, answer in zip(batch, answers, strict=True)]

    def _call(self, artifacts: ArtifactFolders) -> dict[str, Any]:
        return read_json(artifacts(Component.CONFIG) / "call.json", self.call_versions)

    @contextmanager
    def _running(self, artifacts: ArtifactFolders) -> Iterator[None]:
        """Note what the model's code imports, and turn its errors into replay blockers."""
        before, failure = set(sys.modules), None
        try:
            yield
        except TraceBenchError:
            raise
        except (Exception, UnrecordedStep) as error:
            failure = error
        self._used.update(name.partition(".")[0] for name in sys.modules.keys() - before)
        if failure:
            raise blocker(failure, runtime_of(artifacts), self._used) from failure

    def methods(self, call: dict[str, Any]) -> Sequence[str]:
        """The methods that a recorded call may name."""
        return tuple(_instrumentor(call.get("library") or call["saved_by"]).methods)

    def load(self, folder: Path, call: dict[str, Any]) -> Any:
        """The model, from the instrumentor that took its snapshot."""
        if "saved_by" in call:
            return _instrumentor(call["saved_by"]).open_saved(folder / _SAVED, self.options.trust_code)
        return _instrumentor(call["library"]).load(folder, self.options.trust_code)

    def copy_model(self, model: str, folder: Path, access: AccessOptions) -> bool:
        """For `compare`, copy the model that the user names into an empty folder, if this replayer can load it."""
        if is_known := os.path.isfile(model) and _saved_by(Path(model)) is not None:
            shutil.copyfile(model, folder / _SAVED)
        return is_known

    def is_copied_model(self, folder: Path) -> bool:
        return (folder / _SAVED).exists()

    def loader_fields(self, folder: Path, call: dict[str, Any]) -> dict[str, Any]:
        """The fields that make a recorded call load the model that `take` copied."""
        return {"saved_by": _saved_by(folder / _SAVED)}


def _answer(call: Callable[[], Any], trail: Trail) -> Any:
    """Call a model, and read its stream as far as the job did. An error is its answer only if one was recorded."""
    items: list[object] | None = None
    try:
        result = call()
        if trail.yielded is None:
            return result
        items = []
        for item in islice(result, trail.yielded if trail.ending == "stopped" else None):
            items += payloads.deep_copies([item])
        getattr(result, "close", list)()
    except Exception as error:
        if trail.ending != "raised":
            raise
        return whole_answer(error, items)
    return items


def _saved_by(file: Path) -> str | None:
    """The library whose instrumentor knows a file by its first bytes."""
    with file.open("rb") as stream:
        head = stream.read(256)
    for name, point in plugins("instrumentors").items():
        with suppress(ImportError):
            if (pattern := getattr(point.load(), "saved_files", None)) and re.match(pattern, head, re.DOTALL):
                return name
    return None


def _instrumentor(name: str) -> Any:
    if (point := plugins("instrumentors").get(name)) is None:
        raise NotReplayable(Reason.OTHER_RUNTIME, f"no instrumentor for '{name}' is installed")
    return point.load()(name)


def runtime_of(artifacts: ArtifactFolders) -> dict[str, Any]:
    return read_json(artifacts(Component.RUNTIME) / RUNTIME_FILE, versions.RUNTIME)


def differences_from(
    artifacts: ArtifactFolders, modules: Iterable[str], options: ReplayOptions
) -> tuple[str, ...]:
    """A rebuilt environment has the recorded packages, whatever this process has."""
    runtime = runtime_of(artifacts)
    return (() if options.rebuilt else package_differences(runtime, modules)) + processor_difference(runtime)


def _generators(artifacts: ArtifactFolders) -> Any:
    with suppress(NotReplayable, FileNotFoundError):
        return payloads.decode((artifacts(Component.SEED) / "rng.bin").read_bytes())
    return {}


def _input(artifacts: ArtifactFolders, batch: Sequence[RecordedDecision]) -> Any:
    """The batch as the model was given it. Version 1 of a call has its form in its first row."""
    details, requests = [member.detail or {} for member in batch], [member.request for member in batch]
    file = artifacts(Component.CONFIG) / "input.bin"
    if not (form := payloads.decode(file.read_bytes()) if file.exists() else details[0].get("input")):
        raise NotReplayable(
            Reason.PARTIAL_BATCH,
            "the first row of its batch, which says how the rows fit together, is not here",
        )
    return categories.rebuild_input(form, requests, details)


def _answers(call: dict[str, Any], batch: Sequence[RecordedDecision], result: Any) -> list[Any] | None:
    """A result, split and paired as it was when it was recorded."""
    details = [member.detail or {} for member in batch]
    if (kind := call.get("output") or details[0]["output"]) == "whole":
        return [result]
    if not (split := pairing.split_answers(result, len(batch), kind == "columns")):
        return None
    if call.get("keeps_order", True) or len(batch) == 1:
        return split[0].rows()
    labels = [each["label"] for each in details] if "label" in details[0] else None
    return pairing.in_request_order(
        [member.request for member in batch], labels, result, split[0].rows(), call["subject_column"]
    )


def blocker(error: BaseException, recorded: dict[str, Any], used: set[str]) -> NotReplayable:
    """Say whether the cause lies in the capsule or on this machine. An error's own message may quote a payload."""
    private, raised = shorten(repr(error), 300), f"running it raised {type(error).__name__}"
    if isinstance(error, MemoryError):
        return NotReplayable(Reason.OUT_OF_MEMORY, "it ran out of memory")
    if isinstance(error, ModuleNotFoundError):
        if absent := absent_packages(recorded, str(error.name).partition(".")[0]):
            return NotReplayable(
                Reason.OTHER_RUNTIME, f"{raised}; the recorded {absent} is not installed here", private
            )
        raised = f"it needs the module {error.name}"
    # Also for a missing module: another version of a package may have moved it.
    if differences := package_differences(recorded, used):
        return NotReplayable(Reason.OTHER_RUNTIME, "; ".join([raised, *differences]), private)
    if isinstance(error, ModuleNotFoundError):
        return NotReplayable(Reason.UNSEALED_CODE, f"{raised}, which was not sealed")
    return NotReplayable(Reason.RAISED, raised, private)


def _require_method(call: dict[str, Any], methods: Sequence[str]) -> None:
    if call["method"] not in methods:
        raise NotReplayable(Reason.NOT_CAPTURED, f"its call is of {call['method']}, which is never recorded")


def is_close(recorded: Any, replayed: Any, tolerance: float) -> bool:
    if isinstance(recorded, float) and isinstance(replayed, float):
        return math.isclose(recorded, replayed, rel_tol=tolerance, abs_tol=tolerance)
    if isinstance(recorded, dict) and isinstance(replayed, dict):
        return list(recorded) == list(replayed) and is_close(
            [*recorded.values()], [*replayed.values()], tolerance
        )
    if isinstance(recorded, list) and isinstance(replayed, list):
        return len(recorded) == len(replayed) and all(
            is_close(*pair, tolerance) for pair in zip(recorded, replayed, strict=True)
        )
    return bool(recorded == replayed)


def compared(recorded: Any, replayed: Any, differences: tuple[str, ...], threads: int = 0) -> Result:
    if payloads.encode(recorded) == payloads.encode(replayed, []):
        return Result("exact", differences=differences)
    then, now = payloads.plain(recorded), payloads.plain(replayed)
    result = Result(
        "diverged",
        "its answer differs",
        candidates=where_they_differ(json.dumps(then), json.dumps(now)),
        differences=differences,
    )
    for applies, tolerance, code, cause in (
        (
            threads,
            THREADS_TOLERANCE,
            Reason.THREADS,
            ": the model adds them up in threads, in no fixed order",
        ),
        (differences, TOLERANCE, Reason.ROUNDING, ""),
    ):
        if applies and is_close(then, now, tolerance):
            note = (
                f"numbers were compared within {tolerance:g}, absolute and relative; labels had to be equal"
            )
            return replace(
                result,
                outcome="within_tolerance",
                reason=f"its numbers differ by rounding{cause}",
                code=code,
                notes=(note,),
            )
    return result
