"""Locks that stop processes from changing one store at the same time.

Writers and the garbage collector may be on different machines. Each writes a lock object and then lists the other
side's, so at least one of them sees the other.
"""

import fcntl
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tracebench.errors import Unreachable
from tracebench.process.session import SessionState
from tracebench.store.blobs import digest_of
from tracebench.store.folder import FolderObjects
from tracebench.store.objects import Objects

COLLECTOR_TURN = 10.0
_COLLECTOR_STALE = 120.0
_WRITER_STALE = 24 * 3600
_COLLECTOR_WAIT = 60.0


class _HeldLocks(SessionState):
    """The thread and the folder of each `folder_lock` that this process holds."""

    def __init__(self) -> None:
        self.holders: set[tuple[int, Path]] = set()

    def after_fork(self) -> None:
        self.holders.clear()


@contextmanager
def folder_lock(folder: Path, shared: bool = False) -> Iterator[None]:
    """Lock a folder against this machine's other processes and threads. The lock is re-entrant.

    A folder that does not exist is not locked.
    """
    holders, holder = _HeldLocks.current().holders, (threading.get_ident(), folder)
    if holder in holders or not folder.is_dir():
        yield
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        holders.add(holder)
        fcntl.flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing is not enough if we have forked meanwhile.
        os.close(descriptor)
        holders.discard(holder)


def _machine() -> str:
    """Identify this host and container, since process ids are comparable only within one."""
    namespace = os.readlink("/proc/self/ns/pid") if os.path.exists("/proc/self/ns/pid") else ""
    return digest_of(f"{socket.gethostname()} {namespace}".encode())[:12]


def _is_alive(name: str) -> bool:
    try:
        _, machine, process, since, _ = name.split("-")
        if machine == _machine():
            os.kill(int(process), 0)
        return time.time() - int(since) < _WRITER_STALE
    except (ProcessLookupError, ValueError):
        return False
    except PermissionError:
        return True


def _live_locks(store: Objects, kind: str) -> list[str]:
    keys = (key for key, _ in store.walk("locks") if key.startswith(f"locks/{kind}-"))
    return [key for key in keys if _is_alive(key)]


@contextmanager
def _lock_object(store: Objects, kind: str) -> Iterator[None]:
    key = f"locks/{kind}-{_machine()}-{os.getpid()}-{int(time.time())}-{os.urandom(4).hex()}"
    if isinstance(store, FolderObjects):  # A lock need not outlive a power cut, so it is not synced.
        store.path("locks").mkdir(parents=True, exist_ok=True)
        store.path(key).touch()
    else:
        store.put(key, b"")
    try:
        yield
    finally:
        with suppress(OSError, Unreachable):
            if isinstance(store, FolderObjects):
                store.path(key).unlink()
            else:
                store.delete(key)


@contextmanager
def writing(store: Objects) -> Iterator[None]:
    """Keep the garbage collector out. Hold this from the first blob until the store refers to them all."""
    with _lock_object(store, "put"):
        deadline = time.monotonic() + _COLLECTOR_STALE
        for collector in _live_locks(store, "gc"):
            while store.size(collector) is not None:
                if time.monotonic() > deadline:  # The collector's turn ended long ago, so it has died.
                    store.delete(collector)
                time.sleep(0.02)
        yield


@contextmanager
def collecting(store: Objects) -> Iterator[Callable[[], bool]]:
    """Keep writers out for one short turn, and yield a function that says whether the turn has time left."""
    deadline = time.monotonic() + _COLLECTOR_WAIT
    while time.monotonic() < deadline:
        ends = time.monotonic() + COLLECTOR_TURN
        with _lock_object(store, "gc"):
            if not _live_locks(store, "put"):
                yield lambda: time.monotonic() < ends  # noqa: B023
                return
        time.sleep(0.1)
    raise Unreachable(f"{store.location} is being written to: run gc again later")
