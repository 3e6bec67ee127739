"""Notices a SIGTERM that the job handles itself. It sets no handler where the job has none."""

import signal
import sys
from contextlib import suppress
from typing import Any

from tracebench.process.patches import Patches
from tracebench.process.session import SessionState


class _NotingHandler:
    """Stands in for the job's handler of SIGTERM."""

    def __init__(self, handler: Any) -> None:
        self.handler = handler

    def __call__(self, *arguments: Any) -> Any:
        Termination.current().has_begun = True
        return self.handler(*arguments)


def _unwrapped(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _NotingHandler) else handler


def _set_handler(run: Any, _: object, args: Any, kwargs: Any) -> Any:
    if len(args) == 2 and args[0] == signal.SIGTERM and callable(args[1]):
        args = args[0], _NotingHandler(args[1])
    return _unwrapped(run(*args, **kwargs))


class Termination(SessionState):
    """Whether this process was told to stop. Its grace period is then for sealing, and for the job's own work."""

    def __init__(self) -> None:
        self.has_begun = False
        self._patches: Patches | None = None

    def watch(self) -> None:
        """Wrap the job's handler, now and whenever it sets another. The job still gets its own from `getsignal`."""
        if self._patches is None:
            self._patches, in_c = (
                Patches(),
                sys.modules["_signal"],
            )  # However the job imported `signal.signal`.
            self._patches.wrap(in_c, "signal", _set_handler)
            self._patches.wrap(
                in_c, "getsignal", lambda run, _, args, kwargs: _unwrapped(run(*args, **kwargs))
            )
            _set_again()

    def stop(self) -> None:
        if self._patches:
            handler = signal.getsignal(signal.SIGTERM)
            self._patches.undo()
            _set_again(handler)


def _set_again(handler: Any = None) -> None:
    if callable(handler := handler or signal.getsignal(signal.SIGTERM)):
        with suppress(ValueError):  # Only the main thread may set a handler.
            signal.signal(signal.SIGTERM, handler)
