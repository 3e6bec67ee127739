"""The life of a watched call: prepare, run with its steps, end with an answer or an error, and write its entries.

A decision function, a model's `predict` and a torch `generate` all take this one path. A subclass says only what is
particular to it. No failure of ours reaches the job: the call runs regardless, and its decisions count as dropped.
"""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from tracebench.capsule.format.steps import Trail
from tracebench.capsule.write.losses import Loss
from tracebench.capture.call_writer import CallWriter
from tracebench.capture.job import JobCapture
from tracebench.capture.open_calls import OpenCall
from tracebench.capture.pins import Pin
from tracebench.capture.uncounted import FAILED_CALL
from tracebench.environment import rng
from tracebench.process.activity import note_call
from tracebench.process.session import SessionState
from tracebench.steps.audit_hook import add_audit_hook
from tracebench.steps.context import TapePosition, at_position, outermost_call
from tracebench.steps.gap_tape import GapTape
from tracebench.steps.model_tape import ModelTape
from tracebench.steps.recording_tape import RecordingTape

_FOLLOWED = frozenset({CoroutineType, GeneratorType, AsyncGeneratorType})
_SHARED_GENERATOR = "the random state, which another thread's call drew from at the same time"


class _RunningCalls(SessionState):
    """The watched calls that are running now, in any thread."""

    def __init__(self) -> None:
        self.calls: set[weakref.ref[WatchedCall]] = set()

    def after_fork(self) -> None:
        self.calls.clear()


class WatchedCall(ABC):
    """One call that makes one or more decisions. Create it, and call `run`."""

    may_stream = False
    """Whether to follow a returned coroutine or generator to its end."""
    failures: tuple[type[BaseException], ...] = (Exception,)
    """The errors that count as the call's answer. After any other, such as a cancellation, it was only stopped."""

    # `prepare` may set these.
    tape: RecordingTape | None = None
    """Records the call's steps."""
    pins: tuple[Pin, ...] = ()
    """The models that answer the call."""
    has_own_code = False
    """Whether a call with no `tape` runs the user's code, whose use of clocks and variables is then watched too."""

    # These are set by the time of `write`.
    gap_tape: GapTape
    """Has the call's gaps. It is the `tape`, if there is one."""
    trail: Trail
    """The steps on the `tape`."""
    items: list[Any] | None = None
    """The items that the call streamed, if it returned a generator."""
    generators: Mapping[str, Any] = {}
    """The state of each global random generator when `watch_generators` was called."""
    drawn: Mapping[str, Any] = {}
    """Those of the `generators` that the call drew from."""
    has_overlapped = False
    """Whether another watched call ran at the same time."""

    has_begun = False
    _fault: Exception | None = None
    _reference: "weakref.ref[WatchedCall] | None" = None

    def __init__(self, writer: CallWriter | None = None) -> None:
        """With no `writer`, the decisions go to the run that is active when the call ends."""
        self.capture, self.writer = JobCapture.current(), writer

    @abstractmethod
    def prepare(self) -> None:
        """Copy the request and snapshot the model, before the call can change either."""

    @abstractmethod
    def write(self, writer: CallWriter, result: Any, error: BaseException | None) -> None:
        """Write the call's decisions."""

    def has_decided(self, error: BaseException | None) -> bool:
        """Return whether the call that has just ended is to be recorded."""
        return error is None

    def count_dropped(self) -> Loss:
        """Return the number of decisions that are lost, when `prepare` or `write` has failed. Raise if it is unknown."""
        return 1

    def copy_item(self, item: object) -> Any:
        """Copy a streamed item for `items`, before its reader can change it."""
        raise NotImplementedError

    def watch_overlaps(self) -> None:
        """Set `has_overlapped` on this call and on any that runs beside it. They share the global generators."""
        running = _RunningCalls.current().calls
        running.add(reference := weakref.ref(self, running.discard))
        self._reference = reference
        for other in running - {reference}:
            if call := other():
                call.has_overlapped = self.has_overlapped = True

    def watch_generators(self, of_python: bool = True) -> None:
        self.generators = rng.states(of_python)

    def generator_blockers(self, has_drawn: object) -> list[str]:
        return [_SHARED_GENERATOR] if has_drawn and self.has_overlapped else []

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Make the call, record it, and return or raise exactly as `function` does."""
        here = self.begin()
        self.gap_tape.function = function
        try:
            with at_position(here):
                result = function(*args, **kwargs)
        except BaseException as error:
            self.end(error)
            raise
        if self.may_stream and type(result) in _FOLLOWED:
            return self.follow(result, here)
        self.end(None, result)
        return result

    def begin(self) -> TapePosition:
        """Prepare, and return the position at which the call's code is to run."""
        self.has_begun = True
        note_call()
        try:
            self.prepare()
            add_audit_hook()
            if self.has_own_code:
                self.capture.steps.install_all()
        except Exception as error:
            self._fault = error
        self.gap_tape = self.tape or ModelTape()
        return TapePosition(self.gap_tape)

    def follow(self, source: Any, here: TapePosition | None) -> Any:
        """Return a stand-in for the call's coroutine or generator. If the call has not begun, it begins when first read."""
        self.items = None if type(source) is CoroutineType else []
        try:
            owner = self.writer.run_writer if self.writer else self.capture.runs.active_key()
        except Exception:  # `end` asks for the run again, and reports the fault.
            owner = None
        return OpenCall(self, here, owner).follow(source)

    def add_item(self, item: object) -> None:
        assert self.items is not None
        try:
            self.items.append(self.copy_item(item))
        except Exception as error:
            self._fault = error

    def end(self, error: BaseException | None, result: Any = None) -> None:
        try:
            self.stop_watching(error)
        except Exception as fault:
            self._fault = self._fault or fault
        finally:
            self.gap_tape.is_open = False
        if self.has_decided(error):
            self._write_or_drop(result, error)

    def stop_watching(self, error: BaseException | None) -> None:
        """Close the tape, and find which generators were drawn from."""
        if self._reference:
            _RunningCalls.current().calls.discard(self._reference)
        if self.tape:
            self.capture.steps.on_decision_end(self.tape)
            self.trail = self.tape.close()
            self.trail.yielded = None if self.items is None else len(self.items)
            if error is not None:
                self.trail.ending = "raised" if isinstance(error, self.failures) else "stopped"
        elif self.has_own_code:
            self.capture.steps.report_replaced_patches(self.gap_tape)
        if self.generators:
            after = rng.states("random" in self.generators)
            self.drawn = {name: state for name, state in self.generators.items() if after[name] != state}

    def _write_or_drop(self, result: Any, error: BaseException | None) -> None:
        try:
            self.writer = self.writer or self.capture.runs.writer()
            if self._fault:
                raise self._fault
            self.write(self.writer, result, error)
        except BaseException as fault:
            self.lose(self._count_lost())
            if not isinstance(fault, Exception):  # Such as Ctrl-C, while the decision was being written.
                raise
            (self.writer or self.capture).faults.report("record a decision", fault)
        for pin in self.pins:
            if pin.uris and self.writer:
                with self.writer.faults.guard("tell the tracker which model decided"):
                    self.capture.runs.note_model_use(self.writer.run_writer.run, pin)

    def _count_lost(self) -> Loss:
        try:
            return self.count_dropped()
        except Exception:
            return FAILED_CALL

    def lose(self, loss: Loss) -> None:
        (self.writer.run_writer if self.writer else self.capture.runs).lose(loss)


class DroppedCall(WatchedCall):
    """A decision whose recording failed before it could begin. It runs, and counts as dropped however it ends."""

    def __init__(self, writer: CallWriter | None, fault: Exception) -> None:
        super().__init__(writer)
        self._fault = fault

    def prepare(self) -> None:
        pass

    def has_decided(self, error: BaseException | None) -> bool:
        return True

    def write(self, writer: CallWriter, result: Any, error: BaseException | None) -> None:
        pass

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with outermost_call():  # The models that it calls are part of it, and make no decisions of their own.
            return super().run(function, args, kwargs)

    def copy_item(self, item: object) -> None:
        return None
