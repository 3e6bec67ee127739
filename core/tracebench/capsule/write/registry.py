"""The session's registry of open writers, so that a fork, a flush or the process's exit can reach them all."""

import atexit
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
        self.is_exiting = False
        self.last_stamp_timeout = -float("inf")
        """When a job last gave up waiting for the timestamp authority, by `time.monotonic`."""

    def after_fork(self) -> None:
        self.follow_ups.clear()
        for each in self.reset_on_fork:
            each.after_fork()

    def stop(self) -> None:
        while self.recorders:
            self.recorders.pop().close()
        seal_follow_ups()


def seal_follow_ups() -> None:
    for each in list(WriterRegistry.current().follow_ups):
        each.seal()


@atexit.register
def _seal_at_exit() -> None:
    WriterRegistry.current().is_exiting = True
    seal_follow_ups()
