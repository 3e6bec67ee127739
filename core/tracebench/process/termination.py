"""Notices Ctrl-C, and a SIGTERM that the job handles itself. It sets no handler where the job has none."""

import signal
import sys
from contextlib import suppress
from typing import Any

from tracebench.process.patches import Patches
from tracebench.process.session import SessionState

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_SIGACTION_BYTES = 512  # More than any system's `struct sigaction`.


class _NotingHandler:
    """Stands in for the job's handler of a signal."""

    def __init__(self, handler: Any) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: Any) -> Any:
        if number == signal.SIGINT:
            Termination.current().is_interrupted = True
        else:
            Termination.current().has_begun = True
        return self.handler(number, frame)


def _unwrapped(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _NotingHandler) else handler


def _set_handler(run: Any, _: object, args: Any, kwargs: Any) -> Any:
    if len(args) == 2 and args[0] in _SIGNALS and callable(args[1]):
        args = args[0], _NotingHandler(args[1])
    return _unwrapped(run(*args, **kwargs))


class Termination(SessionState):
    """Whether this process was told to stop. Its grace period is then for sealing, and for the job's own work."""

    def __init__(self) -> None:
        self.has_begun = False
        self.is_interrupted = False
        """Whether Ctrl-C was pressed since the last run began. A notebook lives on after it, and begins another."""
        self._patches: Patches | None = None

    @property
    def is_stopping(self) -> bool:
        uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        is_unwinding = any(isinstance(each, KeyboardInterrupt) for each in (uncaught, sys.exception()))
        return self.has_begun or self.is_interrupted or is_unwinding

    def watch(self) -> None:
        """Wrap the job's handlers, now and whenever it sets another. The job still gets its own from `getsignal`."""
        if self._patches is None:
            self._patches, in_c = (
                Patches(),
                sys.modules["_signal"],
            )  # However the job imported `signal.signal`.
            self._patches.wrap(in_c, "signal", _set_handler)
            self._patches.wrap(
                in_c, "getsignal", lambda run, _, args, kwargs: _unwrapped(run(*args, **kwargs))
            )
            for number in _SIGNALS:
                _set_again(number, signal.getsignal(number))

    def stop(self) -> None:
        if self._patches:
            handlers = {number: signal.getsignal(number) for number in _SIGNALS}
            self._patches.undo()
            for number, handler in handlers.items():
                _set_again(number, handler)


def _set_again(number: int, handler: Any) -> None:
    """Set Python's handler, and keep the system's: a library such as Polars puts its own in front of Python's."""
    if callable(handler):
        import ctypes

        sigaction, before = ctypes.pythonapi.sigaction, ctypes.create_string_buffer(_SIGACTION_BYTES)
        is_saved = sigaction(number, None, before) == 0
        with suppress(ValueError):  # Only the main thread may set a handler.
            signal.signal(number, handler)
            if is_saved:
                sigaction(number, before, None)
