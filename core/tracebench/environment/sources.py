"""The user's source as it was imported, and the files that it has read, whatever is on disk by now."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from inspect import getattr_static
from types import FrameType, ModuleType
from typing import NamedTuple

from tracebench.environment.code import is_own_file

_HELD_UP_TO = 1 << 20
_MOST_READS = 2000


class Read(NamedTuple):
    """A file as it was when it was last read. `data` is held only if it is small."""

    stamp: tuple[int, int]
    data: bytes | None
    statements: set[tuple[str, int]]
    """The top-level lines of the user's modules, by file, that were running."""


imported: dict[str, bytes] = {}
reads: dict[str, Read] = {}
read_by_decisions: set[str] = set()
revision = [0]
"""Counts the imports of the user's modules, and the reads that found a file changed."""


def _read(path: str, limit: int) -> bytes | None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.pread(descriptor, size, 0) if (size := os.fstat(descriptor).st_size) <= limit else None
    finally:
        os.close(descriptor)


def file_of(module: object) -> str | None:
    """The file of one of the user's modules."""
    file = getattr_static(module, "__file__", None) if issubclass(type(module), ModuleType) else None
    return (
        os.path.abspath(file) if isinstance(file, str) and os.path.isabs(file) and is_own_file(file) else None
    )


def own_modules() -> list[ModuleType]:
    return _own_modules(len(sys.modules), revision[0])


@lru_cache(1)
def _own_modules(*stamp: int) -> list[ModuleType]:
    return [each for each in list(sys.modules.values()) if file_of(each)]


def keep(file: str) -> None:
    with suppress(OSError):
        if (
            file.endswith(".py")
            and is_own_file(file)
            and (source := _read(file, 16 * _HELD_UP_TO)) is not None
        ):
            imported[os.path.abspath(file)] = source
            revision[0] += 1


def keep_imported() -> None:
    """Keep the modules that were imported before we began to watch."""
    for file in map(file_of, own_modules()):
        if file and file not in imported:
            keep(file)


def stamp_of(path: str) -> tuple[int, int]:
    found = os.stat(path)
    return found.st_size, found.st_mtime_ns


def note_read(path: str, frames: Sequence[FrameType], may_hold: bool) -> None:
    """`may_hold` says that it is a kind of file that is sealed, so that a change in it matters. A decision gives no frames."""
    with suppress(OSError):
        known, stamp = reads.get(path), stamp_of(path)
        if known is None or known.stamp != stamp:
            if known is None and len(reads) >= _MOST_READS:
                return
            data = _read(path, _HELD_UP_TO) if may_hold and stamp[0] else None  # A pipe has no size.
            reads[path] = Read(stamp, data, known.statements if known else set())
            revision[0] += may_hold and known is not None
        if not frames and path not in read_by_decisions:
            read_by_decisions.add(path)
            revision[0] += 1
        tops = (each for each in frames if each.f_code.co_name == "<module>")
        reads[path].statements.update(
            (os.path.abspath(each.f_code.co_filename), each.f_lineno) for each in tops
        )
