"""The session: the one owner of TraceBench's mutable state in this process.

No module keeps mutable state of its own. It declares a `SessionState` subclass, and gets the instance from `current()`.
"""

import os
from typing import Any, Self


class SessionState:
    """One piece of the session's state. It is created on first use, so its constructor must have no side effects."""

    @classmethod
    def current(cls) -> Self:
        states = SESSION.states
        found: Self = states[cls] if cls in states else states.setdefault(cls, cls())
        return found

    def before_fork(self) -> None:
        """Called in the parent process, just before it forks."""

    def after_fork(self) -> None:
        """Called in a forked child, which must not use its parent's locks and open files."""

    def stop(self) -> None:
        """Finish any open work and undo any patches. The state is then discarded."""


class Session:
    """Holds each piece of state, and tells them all when the process forks or the session stops."""

    def __init__(self) -> None:
        self.states: dict[type[SessionState], Any] = {}

    def before_fork(self) -> None:
        for state in list(self.states.values()):
            state.before_fork()

    def after_fork(self) -> None:
        for state in list(self.states.values()):
            state.after_fork()

    def stop(self) -> None:
        """Finish as the process's exit would, undo every patch, and start again with no state."""
        for state in list(self.states.values()):
            state.stop()
        self.states.clear()


SESSION = Session()
os.register_at_fork(before=SESSION.before_fork, after_in_child=SESSION.after_fork)
