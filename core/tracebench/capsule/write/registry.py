"""The session's registry of open writers, so that a fork, a flush or the process's exit can reach them all."""

import atexit
import weakref
from typing import Any
from weakref import WeakSet

from tracebench.process.session import SessionState


class WriterRegistry(SessionState):
    """The writers of this process. Their classes import this module, so it cannot name their types."""

    def __init__(self) -> None:
        self.recorders: list[Any] = []
        """The `RunWriter` of each open `record()`, oldest first."""
        self.follow_ups: set[Any] = set()
        """Each `FollowUps` that has decisions to seal."""
        self.reset_on_fork: WeakSet[Any] = WeakSet()
        """Every `RunWriter` and `Recording`. A forked child must not use their locks and files."""
        self.with_losses: set[Any] = set()
        """Each `RunWriter` that has losses which it could not yet count."""
        self.open_calls: set[weakref.ref[Any]] = set()
        """Each `OpenCall`: a watched call whose stream or coroutine has not ended."""
        self.is_exiting = False
        self.last_stamp_timeout = -float("inf")
        """When a job last gave up waiting for the timestamp authority, by `time.monotonic`."""

    def after_fork(self) -> None:
        self.follow_ups.clear()
        self.with_losses.clear()
        self.open_calls.clear()
        for each in self.reset_on_fork:
            each.after_fork()

    def stop(self) -> None:
        stop_open_calls()
        while self.recorders:
            self.recorders.pop().close()
        seal_follow_ups()


def open_calls() -> list[Any]:
    return [call for reference in WriterRegistry.current().open_calls.copy() if (call := reference())]


def stop_open_calls() -> None:
    """Record every open call as far as it got, since the process is about to end."""
    for call in open_calls():
        call.stop()


def seal_follow_ups() -> None:
    for writer in WriterRegistry.current().with_losses.copy():
        writer.count_losses()
    for each in list(WriterRegistry.current().follow_ups):
        each.seal()


@atexit.register
def _seal_at_exit() -> None:
    WriterRegistry.current().is_exiting = True
    stop_open_calls()
    seal_follow_ups()
