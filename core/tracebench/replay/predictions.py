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
from tracebench.environment.differences import (
    absent_packages,
    locale_differences,
    package_differences,
    processor_difference,
)
from tracebench.environment.recorded import RUNTIME_FILE
from tracebench.errors import BadInput, TraceBenchError
from tracebench.evidence.record import Component
from tracebench.process.plugins import plugins
from tracebench.replay import step_replay
from tracebench.replay.interface import (
    ArtifactFolders,
    Batch,
    NotReplayable,
    RecordedDecision,
    Replayer,
    ReplayOptions,
    Result,
    read_json,
)
from tracebench.steps import batches
from tracebench.steps.context import TapePosition, at_position, outermost_call
from tracebench.steps.replaying_tape import ReplayingTape
from tracebench.steps.requests import stream_or_error_answer
from tracebench.steps.tape import IncompleteRecord, UnrecordedStep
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
    """Modules whose versions are always compared, since they may be imported before the model is loaded."""

    def __init__(self, options: ReplayOptions) -> None:
        super().__init__(options)
        if options.dtype or options.device not in (None, "cpu"):
            raise BadInput("--device and --dtype apply only to torch models: leave them out for this run")
        self._loaded: tuple[object, Any] = None, None
        self._used = set(self.libraries)
        """The top-level modules that the models have needed."""

    def replay(self, artifacts: ArtifactFolders, batch: Batch) -> list[Result]:
        return self.judge(artifacts, batch, self.run(artifacts, batch))

    def for_worker(self, decision: RecordedDecision) -> RecordedDecision:
        return decision._replace(output=None)

    def warm_up(self, artifacts: ArtifactFolders) -> None:
        call = self._read_call(artifacts)
        if "variables" in call and self.options.trust_code:  # The model is code with recorded steps.
            step_replay.answer_steps(artifacts(Component.CONFIG).parent)
            step_replay.set_variables(call["variables"])
        key = artifacts(Component.MODEL), [call.get(name) for name in ("library", "flavor", "model_config")]
        if self._loaded[0] != key:
            with self._watch_model(artifacts):
                self._loaded = key, self.load(artifacts(Component.MODEL), call)

    def run(self, artifacts: ArtifactFolders, batch: Batch) -> Any:
        call = self._read_call(artifacts)
        if call["method"] not in self.methods(call):
            raise NotReplayable(Reason.NOT_CAPTURED, f"calls of {call['method']} are never recorded")
        self.warm_up(artifacts)
        detail, threads = batch[0].detail or {}, list[bool]()

        def note_thread(*_: object) -> None:
            threads.append(True)
            sys.setprofile(None)

        with self._watch_model(artifacts), ExitStack() as restored:
            data = _rebuild_input(artifacts, batch)
            for name, settings in call.get("settings", {}).items():
                restored.enter_context(_instrumentor(name).use_settings(settings))
            for module, numbers in detail.get("numbers", {}).items():
                vars(import_module(module)).update(numbers)
            restored.enter_context(rng.restored(detail.get("rng") or _random_state(artifacts)))
            restored.callback(threading.setprofile, threading.getprofile())
            threading.setprofile(note_thread)
            model, args, kwargs = self._loaded[1], (data, *detail.get("args", ())), detail.get("kwargs", {})
            trails = [steps.trail_in(decision.detail) or Trail() for decision in batch]
            tape, result = ReplayingTape(trail := batches.joined(trails), lambda *_: False), None
            if "variables" in call:
                restored.enter_context(at_position(TapePosition(tape)))
                restored.enter_context(outermost_call())  # As when it was recorded, its models are no steps.
            try:
                if "library" in call:
                    result = _instrumentor(call["library"]).call(model, call["method"], args, kwargs)
                else:
                    result = _call_model(partial(getattr(model, call["method"]), *args, **kwargs), trail)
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

    def judge(self, artifacts: ArtifactFolders, batch: Batch, ran: Any) -> list[Result]:
        differences = differences_from(artifacts, ran["modules"], self.options)
        threads = ran["threads"] or self._read_call(artifacts).get("threads", False)
        pairs = self.new_answers(artifacts, batch, ran) or ()
        results = [compare_outputs(*pair, differences, threads) for pair in pairs]
        wrong_shape = Result("diverged", "the output has a different shape", differences=differences)
        results = [step_replay.judged(each, ran["tape"]) for each in results or [wrong_shape] * len(batch)]
        return [replace(results[0], steps=ran["tape"]["steps"]), *results[1:]]

    def new_answers(self, artifacts: ArtifactFolders, batch: Batch, ran: Any) -> list[tuple[Any, Any]] | None:
        answers = _split_result(self._read_call(artifacts), batch, payloads.decode(ran["result"]))
        return answers and [
            (decision.output, answer) for decision, answer in zip(batch, answers, strict=True)
        ]

    def keeps_order(self, artifacts: ArtifactFolders) -> bool:
        """Return whether the model is known to answer in the order of its rows, as a library's own classes do."""
        return bool(self._read_call(artifacts).get("keeps_order", True))

    def _read_call(self, artifacts: ArtifactFolders) -> dict[str, Any]:
        return read_json(artifacts(Component.CONFIG) / "call.json", self.call_versions)

    @contextmanager
    def _watch_model(self, artifacts: ArtifactFolders) -> Iterator[None]:
        """Track the modules that the model imports, and turn its errors into replay blockers."""
        before, failure = set(sys.modules), None
        try:
            yield
        except TraceBenchError:
            raise
        except (Exception, UnrecordedStep) as error:
            failure = error
        self._used.update(name.partition(".")[0] for name in sys.modules.keys() - before)
        if failure:
            raise blocker_from(failure, runtime_of(artifacts), self._used) from failure

    def methods(self, call: dict[str, Any]) -> Sequence[str]:
        """Return the methods that a recorded call may name."""
        return tuple(_instrumentor(call.get("library") or call["saved_by"]).methods)

    def load(self, folder: Path, call: dict[str, Any]) -> Any:
        """Load the model through the instrumentor that took its snapshot."""
        if "saved_by" in call:
            return _instrumentor(call["saved_by"]).open_saved(folder / _SAVED, self.options.trust_code)
        return _instrumentor(call["library"]).load(folder, self.options.trust_code)

    def copy_model(self, model: str, folder: Path, access: AccessOptions) -> bool:
        """For `compare`, copy the model that the user names into an empty folder, and return True, if it can be loaded."""
        if is_known := os.path.isfile(model) and _saved_by(Path(model)) is not None:
            shutil.copyfile(model, folder / _SAVED)
        return is_known

    def is_copied_model(self, folder: Path) -> bool:
        return (folder / _SAVED).exists()

    def loader_fields(self, folder: Path, call: dict[str, Any]) -> dict[str, Any]:
        """Return the fields that make a recorded call load the model that `copy_model` copied."""
        return {"saved_by": _saved_by(folder / _SAVED)}


def _call_model(call: Callable[[], Any], trail: Trail) -> Any:
    """Call a model, and read its stream as far as the job did. An error counts as the answer only if an error was recorded."""
    items: list[object] | None = None
    try:
        result = call()
        if trail.yielded is None:
            return result
        items = []
        for item in islice(result, trail.yielded if trail.ending == "stopped" else None):
            items += payloads.deep_copies([item])
        with suppress(UnrecordedStep):  # A stream that was still open has no steps of its closing.
            getattr(result, "close", list)()
    except Exception as error:
        if trail.ending != "raised":
            raise
        return stream_or_error_answer(error, items)
    return items


def _saved_by(file: Path) -> str | None:
    """Name the library whose instrumentor recognises a file's first bytes."""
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
    """List how this runtime differs from the recorded one. A rebuilt environment has the recorded packages."""
    runtime = runtime_of(artifacts)
    packages = () if options.rebuilt else package_differences(runtime, modules)
    return *packages, *processor_difference(runtime), *locale_differences(runtime)


def _random_state(artifacts: ArtifactFolders) -> Any:
    with suppress(NotReplayable, FileNotFoundError):
        return payloads.decode((artifacts(Component.SEED) / "rng.bin").read_bytes())
    return {}


def _rebuild_input(artifacts: ArtifactFolders, batch: Batch) -> Any:
    """Rebuild the model's input from the rows. In version 1 of a call, the first row holds the input's layout."""
    details, requests = (
        [decision.detail or {} for decision in batch],
        [decision.request for decision in batch],
    )
    file = artifacts(Component.CONFIG) / "input.bin"
    if not (form := payloads.decode(file.read_bytes()) if file.exists() else details[0].get("input")):
        why = "the batch's first row, which holds the layout of the input, is not available"
        raise NotReplayable(Reason.PARTIAL_BATCH, why)
    return categories.rebuild_input(form, requests, details)


def _split_result(call: dict[str, Any], batch: Batch, result: Any) -> list[Any] | None:
    """Split a model's result into one answer for each row, as the recorder did."""
    details = [decision.detail or {} for decision in batch]
    if (kind := call.get("output") or details[0]["output"]) == "whole":
        return [result]
    if not (split := pairing.split_answers(result, len(batch), kind == "columns")):
        return None
    if call.get("keeps_order", True) or len(batch) == 1:
        return split[0].rows()
    labels = [each["label"] for each in details] if "label" in details[0] else None
    return pairing.in_request_order(
        [decision.request for decision in batch], labels, result, split[0].rows(), call["subject_column"]
    )


def blocker_from(error: BaseException, recorded: dict[str, Any], used: set[str]) -> NotReplayable:
    """Blame an error on the capsule or on this machine. Its own message may quote a payload, so keep that private."""
    private, raised = shorten(repr(error), 300), f"the replay raised {type(error).__name__}"
    if isinstance(error, IncompleteRecord):
        return NotReplayable(Reason.NOT_CAPTURED, str(error))
    if isinstance(error, MemoryError):
        return NotReplayable(Reason.OUT_OF_MEMORY, "the replay ran out of memory")
    if isinstance(error, ModuleNotFoundError):
        if absent := absent_packages(recorded, str(error.name).partition(".")[0]):
            why = f"{raised}; the recorded {absent} is not installed here"
            return NotReplayable(Reason.OTHER_RUNTIME, why, private)
        raised = f"the replay needs the module {error.name}"
    # Also for a missing module: another version of a package may have moved it.
    if differences := package_differences(recorded, used):
        return NotReplayable(Reason.OTHER_RUNTIME, "; ".join([raised, *differences]), private)
    if isinstance(error, ModuleNotFoundError):
        return NotReplayable(Reason.UNSEALED_CODE, f"{raised}, which was not sealed")
    return NotReplayable(Reason.RAISED, raised, private)


def is_close(recorded: Any, replayed: Any, tolerance: float) -> bool:
    if isinstance(recorded, float) and isinstance(replayed, float):
        return math.isclose(recorded, replayed, rel_tol=tolerance, abs_tol=tolerance)
    if isinstance(recorded, dict) and isinstance(replayed, dict):
        same_keys = list(recorded) == list(replayed)
        return same_keys and all(is_close(recorded[key], replayed[key], tolerance) for key in recorded)
    if isinstance(recorded, list) and isinstance(replayed, list):
        return len(recorded) == len(replayed) and all(
            is_close(*pair, tolerance) for pair in zip(recorded, replayed, strict=True)
        )
    return bool(recorded == replayed)


def compare_outputs(recorded: Any, replayed: Any, differences: tuple[str, ...], threads: int = 0) -> Result:
    if payloads.encode(recorded) == payloads.encode(replayed, []):
        return Result("exact", differences=differences)
    old, new = payloads.plain(recorded), payloads.plain(replayed)
    candidates = where_they_differ(json.dumps(old), json.dumps(new))
    result = Result("diverged", "the answer differs", candidates=candidates, differences=differences)
    reason = "the numbers differ by rounding"
    if threads and is_close(old, new, THREADS_TOLERANCE):
        tolerance, code = THREADS_TOLERANCE, Reason.THREADS
        reason += ": the model adds them up in threads, in no fixed order"
    elif differences and is_close(old, new, TOLERANCE):
        tolerance, code = TOLERANCE, Reason.ROUNDING
    else:
        return result
    note = f"numbers were compared within {tolerance:g}, absolute and relative; labels had to be equal"
    return replace(result, outcome="within_tolerance", reason=reason, code=code, notes=(note,))
