"""Remembers the files that a job opens between Python's start and the start of autologging.

Autologging waits for a library's import, since it is slow to load. A job may have read its config long before.
"""

import builtins
import io
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple

from tracebench.process.patches import Patches
from tracebench.process.session import SessionState

_MAX_READS = 10_000


class EarlyRead(NamedTuple):
    """One `open` for reading."""

    path: str
    stack: tuple[tuple[str, str, str, int], ...]
    """Each frame's module, file, function and line, innermost first."""


class EarlyReads(SessionState):
    """The reads so far, each with the size and the mtime that the file had."""

    def __init__(self) -> None:
        self._patches = Patches()
        self._reads: dict[EarlyRead, tuple[int, int]] = {}

    def watch(self) -> None:
        for module in (builtins, io):
            self._patches.wrap(module, "open", self._open)

    def _open(self, run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
        file = run(*args, **kwargs)
        with suppress(Exception):
            if len(self._reads) < _MAX_READS and "r" in file.mode and not isinstance(file.name, int):
                status, path = os.fstat(file.fileno()), os.path.abspath(os.fsdecode(file.name))
                self._reads[EarlyRead(path, _stack())] = status.st_size, status.st_mtime_ns
        return file

    def take(self) -> dict[EarlyRead, tuple[int, int]]:
        """Stop watching, and return the reads."""
        self.stop()
        reads, self._reads = self._reads, {}
        return reads

    def stop(self) -> None:
        self._patches.undo()


def _stack() -> tuple[tuple[str, str, str, int], ...]:
    frames = []
    frame: FrameType | None = sys._getframe(2)
    while frame:
        code = frame.f_code
        frames.append((str(frame.f_globals.get("__name__")), code.co_filename, code.co_name, frame.f_lineno))
        frame = frame.f_back
    return tuple(frames)
