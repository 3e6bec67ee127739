"""Follows a stream or a coroutine that a watched call returned, so that the call is recorded however that ends.

Its reader may finish it, abandon it, never start it, or still hold it when the run or the process ends.
"""

import inspect
import os
import weakref
from collections.abc import Coroutine, Hashable
from contextvars import copy_context
from typing import Any, Protocol

from tracebench.capsule.write.losses import Loss
from tracebench.capsule.write.registry import WriterRegistry
from tracebench.capture.call_writer import CallWriter
from tracebench.evidence.capture_gap import CaptureGap
from tracebench.steps.context import TapePosition, at_position
from tracebench.steps.streams import relay

_READ_LATE = CaptureGap(
    what="the rest of a stream or coroutine that was read after its run had ended",
    fix="read it to its end, or close it, before the run ends",
)


class Call(Protocol):
    """The part of `WatchedCall` that is used here."""

    writer: CallWriter | None
    has_begun: bool

    def begin(self) -> TapePosition | None: ...

    def add_item(self, item: object) -> None: ...

    def end(self, error: BaseException | None, result: Any = None) -> None: ...

    def lose(self, loss: Loss) -> None: ...


class OpenCall:
    """A call that has returned, and has not ended. Only the job's own stream holds it, so the two die together."""

    def __init__(self, call: Call, here: TapePosition | None, owner: Hashable) -> None:
        """`owner` is the recorder's writer, or the key of the run that is active, if any."""
        self.owner, self._call, self._here, self._pid = owner, call, here, os.getpid()
        self._context = copy_context()
        """The stream may be read or dropped inside another decision, or in another person's `subjects` block."""
        self._is_computing = self._was_stopped = False
        self._unawaited: Coroutine[Any, Any, Any] | None = None
        self._registered = WriterRegistry.current().open_calls
        self._references = [reference := weakref.ref(self, self._registered.discard)]
        """Emptied by the one thread that ends the call."""
        self._registered.add(reference)

    def follow(self, source: Any) -> Any:
        """Return a stand-in for a coroutine or a generator."""
        followed: Any
        if inspect.iscoroutine(source):
            self._unawaited, followed = source, self._await(source)
        else:
            followed = relay(source, self._here, self._on_item, self._end, self._on_resume)
        followed.__name__, followed.__qualname__ = source.__name__, source.__qualname__
        return followed

    async def _await(self, work: Coroutine[Any, Any, Any]) -> Any:
        self._unawaited, self._is_computing = None, True
        if self._was_stopped:
            self._call.lose(_READ_LATE)
        try:
            with at_position(self._here):
                result = await work
        except BaseException as error:
            self._end(error)
            raise
        self._end(None, result)
        return result

    def _on_resume(self) -> None:
        self._is_computing = True
        self._begin()

    def _begin(self) -> None:
        if not self._call.has_begun:
            self._context.copy().run(self._call.begin)

    def _on_item(self, item: object) -> None:
        if self._was_stopped:
            self._call.lose(_READ_LATE)
        else:
            self._call.add_item(item)
        self._is_computing = False

    def _end(self, error: BaseException | None, result: Any = None) -> None:
        try:
            self._registered.discard(self._references.pop())
        except IndexError:
            return
        self._begin()
        if isinstance(error, GeneratorExit):
            self._context.copy().run(self._call.end, error)
        else:
            self._call.end(error, result)

    def on_run_end(self, writer: CallWriter | None = None) -> None:
        """Record the call as far as it got. If its code is running, or has yet to run, it joins that run later."""
        self._call.writer = self._call.writer or writer
        if self._call.has_begun and not self._is_computing:
            self.stop()

    def stop(self) -> None:
        """Record the call as far as it got. The job's stream is left as it is, so none of the job's code runs."""
        if self._references and self._pid == os.getpid():
            self._was_stopped = True
            self._end(GeneratorExit())

    def __del__(self) -> None:
        if self._unawaited:
            self._unawaited.close()  # The stand-in gives Python's warning that it was never awaited.
        if self._references:
            self.stop()
