"""Keeps the user's source as it was imported, and other files as they were read.

A deployment may overwrite either while the process runs, and a capsule must hold the version that was really used.
"""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from types import FrameType, ModuleType
from typing import NamedTuple

from tracebench.process.session import SessionState
from tracebench.source.ownership import is_user_file, user_module_file

_MAX_SOURCE_BYTES = 16 << 20
_MAX_KEPT_BYTES = 1 << 20
_MAX_READS = 2000


class FileRead(NamedTuple):
    """A file as it was when it was last read."""

    size_and_mtime: tuple[int, int]
    data: bytes | None  # The content, if the file is small and of a kind that may be stored.
    read_by: set[tuple[str, int]]
    """The file and line of each top-level statement that was running at the time."""


class LoadedFiles(SessionState):
    """The source files that this process has imported, and the other files that the user's code has read."""

    def __init__(self) -> None:
        self.sources: dict[str, bytes] = {}
        self.reads: dict[str, FileRead] = {}
        self.read_by_decisions: set[str] = set()
        self.revision = 0
        """Goes up whenever a stored application may be out of date, as after an import or the read of a changed file."""
        self._modules: tuple[object, list[ModuleType]] = None, []

    def user_modules(self) -> list[ModuleType]:
        if self._modules[0] != (version := (len(sys.modules), self.revision)):
            self._modules = version, list(filter(user_module_file, list(sys.modules.values())))
        return self._modules[1]

    def note_import(self, file: str) -> None:
        with suppress(OSError):
            source = _read(file, _MAX_SOURCE_BYTES) if file.endswith(".py") and is_user_file(file) else None
            if source is not None:
                self.sources[os.path.abspath(file)] = source
                self.revision += 1

    def note_earlier_imports(self) -> None:
        """Keep the source of the modules that were imported before TraceBench began to watch."""
        for file in filter(None, map(user_module_file, self.user_modules())):
            self.source_of(file)

    def source_of(self, file: str) -> bytes | None:
        """Return a module's source as it was imported, or else as it is now. None if it is unreadable or too large."""
        if file not in self.sources:
            self.note_import(file)
        return self.sources.get(file)

    def note_read(self, path: str, frames: Sequence[FrameType], is_storable: bool) -> None:
        """`frames` are those of the start-up code that reads the file. They are empty when a decision reads it."""
        with suppress(OSError):
            earlier, stamp = self.reads.get(path), size_and_mtime(path)
            if earlier is None and len(self.reads) >= _MAX_READS:
                return
            if earlier is None or earlier.size_and_mtime != stamp:
                # A pipe has no size, and reading it here would take its data from the job.
                data = _read(path, _MAX_KEPT_BYTES) if is_storable and stamp[0] else None
                self.reads[path] = FileRead(stamp, data, earlier.read_by if earlier else set())
                if is_storable and earlier:
                    self.revision += 1
            if not frames and path not in self.read_by_decisions:
                self.read_by_decisions.add(path)
                self.revision += 1
            for frame in frames:
                if frame.f_code.co_name == "<module>":
                    self.reads[path].read_by.add((os.path.abspath(frame.f_code.co_filename), frame.f_lineno))

    def note_earlier_read(
        self, path: str, stamp: tuple[int, int], read_by: set[tuple[str, int]], is_storable: bool
    ) -> None:
        """Note a read from before autologging began. `stamp` is the size and the mtime that the file had then."""
        data, earlier = None, self.reads.get(path)
        with suppress(OSError):
            if is_storable and stamp[0] and stamp == size_and_mtime(path):
                data = _read(path, _MAX_KEPT_BYTES)
        if earlier or len(self.reads) < _MAX_READS:
            self.reads[path] = FileRead(stamp, data, read_by | earlier.read_by if earlier else read_by)


def user_modules() -> list[ModuleType]:
    """List the user's modules that have been imported."""
    return LoadedFiles.current().user_modules()


def size_and_mtime(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def _read(path: str, limit: int) -> bytes | None:
    """Read a file of at most `limit` bytes without `open`, which TraceBench itself has patched."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        size = os.fstat(descriptor).st_size
        return os.pread(descriptor, size, 0) if size <= limit else None
    finally:
        os.close(descriptor)
