"""Tracks the files and tracker records that an audit reads, so that a later audit can tell if any has changed."""

import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

_MAX_DEPENDENCIES = 5000
_T = TypeVar("_T")


def signature(status: os.stat_result) -> str:
    """Summarise a file's status as a string that changes whenever the file does."""
    # A program can set mtime back, but not ctime.
    return f"{status.st_dev} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def has_settled(status: os.stat_result) -> bool:
    """Return whether the file is old enough that another write must change its ctime.

    A file system's clock is coarse, so two writes close together can get the same time.
    """
    tick = 2_000_000_000 if status.st_ctime_ns % 1_000_000 == 0 else 20_000_000
    return time.time_ns() - status.st_ctime_ns > tick


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


@dataclass
class Dependencies:
    """The files and tracker records that a computation read."""

    paths: dict[str, str] = field(default_factory=dict)
    """The signature of each file and folder, or "" if it did not exist."""
    facts: dict[str, str] = field(default_factory=dict)
    """A digest of each answer from the tracker, keyed by the name to pass to `Scope.fact`."""
    is_volatile: bool = False
    """Whether the computation read data whose changes can be detected only by reading it again."""
    unchecked: set[str] = field(default_factory=set)
    """The kinds of change that `facts` would miss, each as a phrase for the report."""

    def absorb(self, other: "Dependencies") -> None:
        self.is_volatile |= other.is_volatile or len(self.paths) + len(other.paths) > _MAX_DEPENDENCIES
        self.is_volatile |= len(self.facts) + len(other.facts) > _MAX_DEPENDENCIES
        self.unchecked |= other.unchecked
        if self.is_volatile:
            return
        for own, theirs in ((self.paths, other.paths), (self.facts, other.facts)):
            for name, stamp in theirs.items():
                self.is_volatile |= own.setdefault(name, stamp) != stamp

    def is_unchanged(self, fetch_fact: Callable[[str], str]) -> bool:
        for path, recorded in self.paths.items():
            if recorded != (signature(status) if (status := _status(path)) else ""):
                return False
        return all(fetch_fact(name) == stamp for name, stamp in self.facts.items())


_current: ContextVar[Dependencies | None] = ContextVar("tracebench_dependencies", default=None)


@contextmanager
def recording() -> Iterator[Dependencies]:
    token = _current.set(recorded := Dependencies())
    try:
        yield recorded
    finally:
        _current.reset(token)
        _add(recorded)


def _add(other: Dependencies) -> None:
    if recorded := _current.get():
        recorded.absorb(other)


def saw_path(path: str | os.PathLike[str]) -> None:
    """Record a dependency on a path. Call this before reading the path."""
    if (recorded := _current.get()) and not recorded.is_volatile:
        try:
            status = _status(name := os.path.abspath(path))
        except OSError:
            return saw_volatile()
        stamp = signature(status) if status else ""
        is_reliable = (not status or has_settled(status)) and len(recorded.paths) < _MAX_DEPENDENCIES
        recorded.is_volatile = recorded.paths.setdefault(name, stamp) != stamp or not is_reliable
    return None


def saw_fact(name: str, stamp: str) -> None:
    """Record a dependency on an answer from the tracker, whose digest is `stamp`."""
    _add(Dependencies(facts={name: stamp}))


def cannot_check(change: str) -> None:
    """Record a kind of change that a later audit would not notice."""
    _add(Dependencies(unchecked={change}))


def saw_volatile() -> None:
    """Record a read that cannot be checked for changes, so that the result is never reused."""
    _add(Dependencies(is_volatile=True))


class Memo:
    """An LRU cache of results that many runs share. A hit adds the result's dependencies to the caller's."""

    def __init__(self, size: int = 4096) -> None:
        self._size, self._lock = size, threading.Lock()
        self._results: OrderedDict[Hashable, tuple[Any, Dependencies]] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], _T], keep: Callable[[_T], bool] = lambda _: True) -> _T:
        with self._lock:
            if cached := self._results.get(key):
                self._results.move_to_end(key)
        if cached:
            _add(cached[1])
            return cached[0]  # type: ignore[no-any-return]
        with recording() as recorded:
            result = make()
        if keep(result):
            with self._lock:
                self._results[key] = result, recorded
                if len(self._results) > self._size:
                    self._results.popitem(last=False)
        return result
