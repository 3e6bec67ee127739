"""Replays a whole decision: its code and local models run again, and its other steps are answered from the record."""

import asyncio
import inspect
import json
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

from tracebench.application.cache_reads import ReplayedCacheReads
from tracebench.application.checkpoint import StartUpCheckpoint
from tracebench.application.replayed_models import CandidateModel, SealedModels
from tracebench.application.requirements import DECISION_FUNCTION, ENTRY
from tracebench.application.restorer import Restorer
from tracebench.application.start_up import StartUp
from tracebench.application.state import ABSENT
from tracebench.application.stored_parts import DESCRIPTION
from tracebench.capsule.format import objects, payloads, steps
from tracebench.capsule.format.entry import Entry
from tracebench.capsule.format.state import STATE, Key, decode_values
from tracebench.capsule.format.steps import Trail
from tracebench.capsule.format.verdicts import Reason
from tracebench.environment import rng
from tracebench.environment.local_settings import restore_settings
from tracebench.evidence.record import Component
from tracebench.process.mode import Mode
from tracebench.replay import step_replay
from tracebench.replay.interface import (
    LOADED,
    OTHER_MODEL,
    ArtifactFolders,
    NotReplayable,
    RecordedDecision,
    Replayer,
    ReplayOptions,
    Result,
    read_json,
)
from tracebench.replay.predictions import (
    THREADS_TOLERANCE,
    TOLERANCE,
    blocker_from,
    compare_outputs,
    differences_from,
    is_close,
    runtime_of,
)
from tracebench.steps.context import TapePosition, position
from tracebench.steps.functions import application_object_ids, call_by_name
from tracebench.steps.replaying_tape import POLL_SECONDS, ReplayingTape
from tracebench.steps.requests import describe_error, encode_replayed
from tracebench.steps.tape import UnrecordedStep
from tracebench.store import versions

_BASE_TIMEOUT_SECONDS = 60


class _TooSlow(BaseException):
    """Stops a decision that waits for something that will never come."""


def _time_is_up(*_: object) -> None:
    raise _TooSlow


async def _until_cancelled(work: Any, tape: ReplayingTape) -> Any:
    """Run a decision that was cancelled, and cancel it again. What it was waiting for may never come."""
    task = asyncio.get_running_loop().create_task(work)  # The loop's own method makes no branch.
    await asyncio.sleep(0)
    while not task.done():
        for _ in tape.wait_for_cancellation():
            if (await asyncio.wait([task], timeout=POLL_SECONDS))[0]:
                break
        task.cancel()
        await asyncio.sleep(0)
    if task.cancelled():
        raise UnrecordedStep
    return task.result()


class ApplicationReplayer(Replayer):
    """One worker starts one application, and replays each of its decisions from that same start."""

    needs_every_part = True

    def __init__(self, options: ReplayOptions) -> None:
        super().__init__(options)
        self._start_up: StartUp | None = None
        self._candidate: CandidateModel | None = None
        self._known_modules = 0
        self._used_modules: list[str] = []
        self._differences: dict[Path, tuple[str, ...]] = {}

    def read_decision(self, entry: Entry) -> RecordedDecision:
        """Leave the payloads encoded, since only the worker may build the objects in them."""
        return RecordedDecision._make([*entry.encoded(), entry.detail()])

    def for_worker(self, member: RecordedDecision) -> RecordedDecision:
        return member._replace(output=None)

    def replay(self, artifacts: ArtifactFolders, batch: Sequence[RecordedDecision]) -> list[Result]:
        """This is reached only without `--trust-code`. The real replay is `run`, and then `judge`."""
        raise NotReplayable(
            Reason.NEEDS_TRUST,
            "it would run the application's code: pass --trust-code if you trust its signer with that",
        )

    def _start(self, artifacts: ArtifactFolders, own_values: Mapping[Key, bytes]) -> StartUp:
        config = artifacts(Component.CONFIG)
        description = read_json(config / DESCRIPTION, versions.APPLICATION)
        self._steps = step_replay.answer_steps(config.parent)
        with suppress(NotReplayable):
            self._candidate = CandidateModel(self.options, artifacts(OTHER_MODEL))
        self._shared_values = decode_values((config / STATE).read_bytes())
        self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        signal.signal(signal.SIGALRM, _time_is_up)
        values = {**self._shared_values, **own_values}
        start_up = StartUp(
            description, config.parent, lambda module, name: self._assign(module, name, values)
        )
        step_replay.set_variables(description["variables"])
        self._restorer = Restorer(
            SealedModels(self.options, config.parent).load, self._instrumentor, cache(start_up.code)
        )
        self._register_loaded_folders(artifacts)
        start_up.run()
        with suppress(Exception):
            self._assign_all(values)
        # An initializer may go on to serve for ever, so it is interrupted.
        signal.setitimer(signal.ITIMER_REAL, _BASE_TIMEOUT_SECONDS, _BASE_TIMEOUT_SECONDS)
        start_up.initialize(self._loop)
        signal.setitimer(signal.ITIMER_REAL, 0)
        with suppress(Exception):
            self._assign_all({**own_values, **self._shared_values})
        start_up.finish()
        restore_settings()  # Start-up may have chosen a zone or a locale that the job changed later.
        self._baseline = StartUpCheckpoint(start_up.modules)
        return start_up

    def _instrumentor(self, name: str) -> Any:
        import_module(name)
        return self._steps.installed[name]

    def _register_loaded_folders(self, artifacts: ArtifactFolders) -> None:
        with suppress(NotReplayable):
            file = artifacts(LOADED) / LOADED
            Mode.current().loaded_folders.update(
                {
                    uri: file.parent.parent / tree
                    for uri, tree in json.loads(file.read_bytes()).items()
                    if tree
                }
            )

    def _assign(self, module: ModuleType, name: str, values: Mapping[Key, bytes]) -> None:
        if data := values.get((module.__name__, name)):
            value = self._restorer.value(objects.rebuild(data), vars(module).get(name, ABSENT))
            if value is not ABSENT:
                vars(module)[name] = step_replay.mirrored(value) if type(value) is str else value

    def _assign_all(self, values: Mapping[Key, bytes]) -> None:
        for module, name in values:
            if module in sys.modules:
                self._assign(sys.modules[module], name, values)

    def run(self, artifacts: ArtifactFolders, batch: Sequence[RecordedDecision]) -> Any:
        [(request, _, detail)] = batch
        own_values = decode_values((trail := steps.decode(detail)).state)
        start_up = self._start_up = self._start_up or self._start(artifacts, own_values)
        candidate = self._candidate
        tape = ReplayingTape(
            trail, partial(self._is_close, artifacts), candidate.method_for if candidate else None
        )
        tape.cache_reads = ReplayedCacheReads(tape, trail, self._restorer)
        answer, error, refusal = None, None, None
        signal.setitimer(signal.ITIMER_REAL, _BASE_TIMEOUT_SECONDS + 10 * trail.seconds)
        try:
            start_up.forget_late_imports()
            self._baseline.restore()
            self._register_loaded_folders(artifacts)
            self._assign_all(own_values)
            object_arguments = {
                name: self._restorer.value(objects.rebuild(data))
                for (module, name), data in {**self._shared_values, **own_values}.items()
                if module == ENTRY
            }
            call = partial(
                call_by_name,
                object_arguments.pop(DECISION_FUNCTION),
                {**objects.rebuild(request), **object_arguments},
                trail.positional,
            )
            if candidate:
                candidate.replaced_ids.clear()
            tape.application_ids = application_object_ids(
                (
                    *object_arguments.values(),
                    *(each for module in start_up.modules for each in vars(module).values()),
                )
            )
        except (Exception, UnrecordedStep) as failure:
            raise self._not_replayable(artifacts, start_up, failure) from None
        token = position.set(TapePosition(tape))
        try:
            with rng.restored(payloads.decode(trail.generators)) if trail.generators else nullcontext():
                answer, error = self._run_decision(call, trail, tape)
            for _ in tape.wait_for_branches():
                self._loop.run_until_complete(asyncio.sleep(POLL_SECONDS))
        except UnrecordedStep as stop:
            refusal = stop
        except _TooSlow:
            raise NotReplayable(Reason.RAISED, "it waited for something that never came") from None
        finally:
            position.reset(token)
            signal.setitimer(signal.ITIMER_REAL, 0)
            report = tape.close()
            self._cancel_tasks()
        if tape.failure:
            raise self._not_replayable(artifacts, start_up, tape.failure)
        if trail.ending == "stopped" and trail.yielded is None and not candidate:
            answer = None  # It was cancelled, so it has only its steps to repeat.
        elif not report["difference"] or (start_up.failures and error):
            is_our_doing = isinstance(error, ImportError | MemoryError | NameError) or start_up.failures
            if answer is None or (error and trail.ending != "raised" and (is_our_doing or candidate)):
                raise self._not_replayable(
                    artifacts, start_up, error or UnrecordedStep("it stopped at a step")
                )
            if candidate and (why := candidate.why_not_compared()):
                raise NotReplayable(Reason.NO_REPLAYER, why)
        is_known, self._known_modules = self._known_modules == len(sys.modules), len(sys.modules)
        modules = None if is_known else _modules()
        return {
            "answer": answer,
            "tape": report,
            "raised": step_replay.first_error(error or refusal, trail, report),
            "modules": modules,
            "needs_new_worker": not self._baseline.is_restorable,
        }

    def _not_replayable(self, artifacts: ArtifactFolders, start_up: StartUp, error: Any) -> NotReplayable:
        found = blocker_from(start_up.cause or error, runtime_of(artifacts), set(_modules()))
        if start_up.failures:
            found.private = "; ".join(filter(None, [found.private, f"at start-up, {start_up.failures[0]}"]))
        return found

    def _is_close(self, artifacts: ArtifactFolders, recorded: Any, replayed: Any) -> bool:
        tolerance = TOLERANCE if differences_from(artifacts, _modules(), self.options) else THREADS_TOLERANCE
        return is_close(payloads.plain(recorded), payloads.plain(replayed), tolerance)

    def _run_decision(
        self, call: Callable[[], Any], trail: Trail, tape: ReplayingTape
    ) -> tuple[bytes, BaseException | None]:
        """Return the answer, encoded as a recording would encode it, and the error if the decision raised one."""
        items: list[bytes] | None = None
        wanted = trail.yielded if trail.ending == "stopped" else None

        async def read(source: Any) -> None:
            assert items is not None
            while len(items) != wanted and (item := await anext(source, ABSENT)) is not ABSENT:
                items.append(encode_replayed(item))
            with suppress(UnrecordedStep):
                await source.aclose()

        try:
            result = call()
            if inspect.iscoroutine(result):
                result = self._run_async(
                    _until_cancelled(result, tape) if trail.ending == "stopped" else result
                )
            elif inspect.isasyncgen(result):
                items = []
                self._run_async(read(result))
            elif inspect.isgenerator(result):
                items = []
                items += (encode_replayed(each) for each in islice(result, wanted))
                with suppress(UnrecordedStep):  # A stream that was still open has no steps of its closing.
                    result.close()
            return (encode_replayed(result) if items is None else payloads.encode_list(items)), None
        except (Exception, SystemExit) as error:
            raised = encode_replayed(describe_error(error))
            return (raised if items is None else payloads.encode_list([*items, raised])), error

    def _run_async(self, work: Any) -> Any:
        try:
            return self._loop.run_until_complete(
                self._loop.create_task(work)
            )  # The loop's own method makes no branch.
        except BaseExceptionGroup as group:
            raise (UnrecordedStep() if group.subgroup(UnrecordedStep) else group) from None

    def _cancel_tasks(self) -> None:
        if left := asyncio.all_tasks(self._loop):
            for task in left:
                task.cancel()
            with suppress(UnrecordedStep):
                self._loop.run_until_complete(asyncio.wait(left, timeout=1))

    def judge(self, artifacts: ArtifactFolders, batch: Sequence[RecordedDecision], ran: Any) -> list[Result]:
        runtime, report = artifacts(Component.RUNTIME), ran["tape"]
        if ran["modules"]:
            self._used_modules, self._differences = ran["modules"], {}
        if runtime not in self._differences:
            self._differences[runtime] = differences_from(artifacts, self._used_modules, self.options)
        differences, recorded = self._differences[runtime], batch[0].output
        answer = Result("exact", differences=differences)
        if ran["answer"] not in (None, recorded):
            answer = compare_outputs(payloads.decode(recorded), payloads.decode(ran["answer"]), differences)
        result = step_replay.judged(answer, report)
        if ran["raised"] and ran["answer"] != recorded and result.outcome == "diverged":
            result = step_replay.raised(answer, *ran["raised"])
        return [replace(result, steps=report["steps"])]

    def new_answers(
        self, artifacts: ArtifactFolders, batch: Sequence[RecordedDecision], ran: Any
    ) -> list[tuple[Any, Any]] | None:
        return [(payloads.decode(batch[0].output), payloads.decode(ran["answer"]))]


def _modules() -> list[str]:
    return sorted({name.partition(".")[0] for name in sys.modules})
