"""Track what an audit read, so that a later pass can tell cheaply whether any of it has changed."""

import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

_MOST_PATHS = 5000
_T = TypeVar("_T")


def signature(status: os.stat_result) -> str:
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
    """The signature of each file and folder, or nothing if it was not there."""
    facts: dict[str, str] = field(default_factory=dict)
    """A digest of each answer from the tracker, keyed by the name to pass to `Scope.fact`."""
    is_volatile: bool = False
    """Whether it read something that cannot be checked for changes without reading it again."""
    unchecked: set[str] = field(default_factory=set)
    """The kinds of change that the facts would not show, each as a phrase for the report."""

    def absorb(self, other: "Dependencies") -> None:
        self.is_volatile |= other.is_volatile or len(self.paths) + len(other.paths) > _MOST_PATHS
        self.is_volatile |= len(self.facts) + len(other.facts) > _MOST_PATHS
        self.unchecked |= other.unchecked
        for own, theirs in () if self.is_volatile else ((self.paths, other.paths), (self.facts, other.facts)):
            for name, stamp in theirs.items():
                self.is_volatile |= own.setdefault(name, stamp) != stamp

    def is_unchanged(self, ask: Callable[[str], str]) -> bool:
        for path, seen in self.paths.items():
            if seen != (signature(status) if (status := _status(path)) else ""):
                return False
        return all(ask(name) == stamp for name, stamp in self.facts.items())


_current: ContextVar[Dependencies | None] = ContextVar("tracebench_dependencies", default=None)


@contextmanager
def recording() -> Iterator[Dependencies]:
    token = _current.set(recorded := Dependencies())
    try:
        yield recorded
    finally:
        _current.reset(token)
        _add(recorded)


def _add(seen: Dependencies) -> None:
    if recorded := _current.get():
        recorded.absorb(seen)


def saw_path(path: str | os.PathLike[str]) -> None:
    """Record a dependency on a path. Call this before reading the path."""
    if (recorded := _current.get()) and not recorded.is_volatile:
        try:
            status = _status(name := os.path.abspath(path))
        except OSError:
            return saw_volatile()
        stamp = signature(status) if status else ""
        is_sure = (not status or has_settled(status)) and len(recorded.paths) < _MOST_PATHS
        recorded.is_volatile = recorded.paths.setdefault(name, stamp) != stamp or not is_sure
    return None


def saw_fact(name: str, stamp: str) -> None:
    _add(Dependencies(facts={name: stamp}))


def cannot_check(change: str) -> None:
    _add(Dependencies(unchecked={change}))


def saw_volatile() -> None:
    _add(Dependencies(is_volatile=True))


class Memo:
    """An LRU cache of results that many runs share.

    A cache hit adds the cached result's dependencies to the caller's.
    """

    def __init__(self, size: int = 4096) -> None:
        self._size, self._lock = size, threading.Lock()
        self._results: OrderedDict[Hashable, tuple[Any, Dependencies]] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], _T], keep: Callable[[_T], bool] = lambda _: True) -> _T:
        with self._lock:
            if known := self._results.get(key):
                self._results.move_to_end(key)
        if known:
            _add(known[1])
            return known[0]  # type: ignore[no-any-return]
        with recording() as recorded:
            result = make()
        if keep(result):
            with self._lock:
                self._results[key] = result, recorded
                if len(self._results) > self._size:
                    self._results.popitem(last=False)
        return result
