"""Lets a job's worker processes record into their parent's run, however they were started.

A parent writes its current run into a folder, which an environment variable names. A worker writes a recording of its
own for that run, and leaves the recording's name in the folder. The parent seals it when the run ends.
"""

import json
import os
import shutil
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tracebench.capsule.read.untracked import TRACKER, untracked_run
from tracebench.capsule.write.faults import Faults
from tracebench.capsule.write.sealer import seal_spool
from tracebench.capsule.write.writer import RunWriter
from tracebench.capture.calls import CallWriter
from tracebench.capture.interface import JobRun
from tracebench.errors import Unreachable
from tracebench.evidence.record import RunIdentity
from tracebench.settings.config import Settings
from tracebench.store import durable
from tracebench.store.blobs import digest_of
from tracebench.store.locations import home, local_store
from tracebench.trackers.interface import AccessOptions, trackers
from tracebench.trackers.runs import ActiveRun, TrackedRun

VARIABLE = "TRACEBENCH_PARENTS"


class _Host(NamedTuple):
    """A parent's run, and the folder through which the parent hears of its workers."""

    folder: Path
    identity: RunIdentity
    has_one_writer: bool


def _tag(identity: RunIdentity) -> str:
    return digest_of(f"{identity.tracker} {identity.id}".encode())[:16]


def _untracked_name(folder: Path) -> str:
    """The name of a process's run when it has no tracker. Its workers can tell it before that run exists."""
    return digest_of(folder.name.encode())[:16]


def _is_alive(folder: Path) -> bool:
    try:
        os.kill(int(folder.name.split("-")[1]), 0)
    except PermissionError:  # A server's workers may run as another user.
        return True
    except (ProcessLookupError, ValueError, IndexError):
        return False
    return True


class Workers:
    """This process's place among its parents and its workers."""

    def __init__(self) -> None:
        self._inherited = os.environ.get(VARIABLE, "")
        self._parents = [Path(each) for each in self._inherited.split(os.pathsep) if each]
        """Their folders, the nearest first."""
        self._folder = home() / "store" / "spool" / f"workers-{os.getpid()}-{os.urandom(4).hex()}"
        self.untracked_name = _untracked_name(self._folder)
        self._open: dict[Hashable, _Host] = {}
        self._guests: dict[_Host, CallWriter] = {}

    def announce(self) -> None:
        """Workers that start from now on know of this process."""
        os.environ[VARIABLE] = os.pathsep.join(filter(None, [str(self._folder), self._inherited]))

    def close(self) -> None:
        os.environ.pop(VARIABLE, None)
        os.environ.update({VARIABLE: self._inherited} if self._inherited else {})
        shutil.rmtree(self._folder, ignore_errors=True)

    def note_import(self, tracker: str) -> None:
        """Tell workers, which may never import it, that the job has imported a tracker's library."""
        local_store(create=True)
        durable.write(self._folder / f"imported-{tracker}", b"")

    def has_imported(self, tracker: str) -> bool:
        return any((folder / f"imported-{tracker}").exists() for folder in (self._folder, *self._parents))

    def started(self, job: JobRun) -> None:
        self._open[job.key] = _Host(self._folder, job.describe().identity, job.has_one_writer)
        self._publish()

    def ended(self, key: Hashable) -> None:
        if self._open.pop(key, None):
            self._publish()

    def _publish(self) -> None:
        local_store(create=True)
        if latest := next(reversed(list(self._open.values())), None):
            note = [asdict(latest.identity), latest.has_one_writer]
            durable.write(self._folder / "run.json", json.dumps(note).encode())
        else:
            (self._folder / "run.json").unlink(missing_ok=True)

    def have_recorded(self, identity: RunIdentity) -> bool:
        return any(self._folder.glob(f"{_tag(identity)}-*"))

    def take(self, identity: RunIdentity) -> Iterator[str]:
        """The names of the recordings that workers have started for a run."""
        for note in self._folder.glob(f"{_tag(identity)}-*"):
            yield note.name.partition("-")[2]
            note.unlink(missing_ok=True)

    def _host(self, is_untracked: bool) -> _Host | None:
        living = list(filter(_is_alive, self._parents))
        for folder in living:
            with suppress(FileNotFoundError):
                identity, has_one_writer = json.loads((folder / "run.json").read_bytes())
                return _Host(folder, RunIdentity(**identity), has_one_writer)
        if living and is_untracked:
            return _Host(living[-1], RunIdentity(TRACKER, _untracked_name(living[-1])), False)
        return None

    def has_parent(self) -> bool:
        return any(map(_is_alive, self._parents))

    def has_host(self) -> bool:
        return self._host(is_untracked=False) is not None

    def writer_for_parent(self, settings: Settings, faults: Faults, is_untracked: bool) -> CallWriter | None:
        """A recording in the run of the nearest parent that has one. With no tracker, it is the outermost parent's."""
        while host := self._host(is_untracked):
            if (known := self._guests.get(host)) and not known.run.recording().is_closed():
                return known
            name, identity = os.urandom(8).hex(), host.identity
            is_local = identity.tracker == TRACKER
            run = untracked_run(identity.id) if is_local else ActiveRun(identity, partial(_reopen, identity))
            seconds = None if host.has_one_writer else settings.segment_seconds
            writer = RunWriter(settings, faults, run, seconds, announced=name)
            durable.write(host.folder / f"{_tag(identity)}-{name}", b"")
            if (
                self._host(is_untracked) == host
            ):  # Otherwise the parent may have looked for the name too early.
                self._guests[host] = CallWriter(writer)
        return None

    def _open_guests(self) -> list[tuple[_Host, RunWriter]]:
        every = list(self._guests.items())
        return [(host, each.run) for host, each in every if not each.run.recording().is_closed()]

    def flush(self) -> None:
        """Seal what this process has recorded for its parents, and attach it where a worker may."""
        for host, writer in self._open_guests():
            seal_spool(writer.recording().spool) if host.has_one_writer else writer.seal()

    def close_orphans(self) -> None:
        """Close the recordings whose parent has died, and will never seal them."""
        for host, writer in self._open_guests():
            if not _is_alive(host.folder):
                writer.close()


def _reopen(identity: RunIdentity) -> TrackedRun:
    if run := trackers()[identity.tracker].reopen(identity.id, identity.address, AccessOptions(write=True)):
        return run
    raise Unreachable(f"run {identity.id} is gone")
