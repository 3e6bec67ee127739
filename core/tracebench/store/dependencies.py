"""What a part of work looked at, so that a later pass can tell cheaply whether it would see the same."""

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
    """Whether any later write must get a later ctime, given how coarse the file system's clock is."""
    tick = 2_000_000_000 if status.st_ctime_ns % 1_000_000 == 0 else 20_000_000
    return time.time_ns() - status.st_ctime_ns > tick


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


@dataclass
class Dependencies:
    paths: dict[str, str] = field(default_factory=dict)
    """The signature of each file and folder, or nothing if it was not there."""
    facts: dict[str, str] = field(default_factory=dict)
    """A stamp of what the tracker answered, by a name under which its scope can ask again."""
    is_volatile: bool = False
    """It saw something whose change could not be told without reading it again."""

    def absorb(self, other: "Dependencies") -> None:
        self.is_volatile |= other.is_volatile or len(self.paths) + len(other.paths) > _MOST_PATHS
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
    token = _current.set(found := Dependencies())
    try:
        yield found
    finally:
        _current.reset(token)
        _add(found)


def _add(seen: Dependencies) -> None:
    if found := _current.get():
        found.absorb(seen)


def saw_path(path: str | os.PathLike[str]) -> None:
    """Call it before the path is read."""
    if (found := _current.get()) and not found.is_volatile:
        try:
            status = _status(name := os.path.abspath(path))
        except OSError:
            return saw_volatile()
        stamp = signature(status) if status else ""
        is_sure = (not status or has_settled(status)) and len(found.paths) < _MOST_PATHS
        found.is_volatile = found.paths.setdefault(name, stamp) != stamp or not is_sure
    return None


def saw_fact(name: str, stamp: str) -> None:
    _add(Dependencies(facts={name: stamp}))


def saw_volatile() -> None:
    _add(Dependencies(is_volatile=True))


class Memo:
    """Results that many runs share. Whoever uses one has seen all that its making saw."""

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
        with recording() as found:
            result = make()
        if keep(result):
            with self._lock:
                self._results[key] = result, found
                if len(self._results) > self._size:
                    self._results.popitem(last=False)
        return result
