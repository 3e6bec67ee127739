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
from tracebench.capsule.write import journal
from tracebench.capsule.write.faults import Faults
from tracebench.capsule.write.sealer import seal_spool
from tracebench.capsule.write.writer import RunWriter
from tracebench.capture.call_writer import CallWriter
from tracebench.capture.proof_hooks import prove_while_open
from tracebench.errors import Unreachable
from tracebench.evidence.record import RunIdentity
from tracebench.settings.config import Settings
from tracebench.store import durable
from tracebench.store.blobs import digest_of
from tracebench.store.locations import home, local_store
from tracebench.trackers.interface import AccessOptions, trackers
from tracebench.trackers.runs import ActiveRun, TrackedRun

VARIABLE = "TRACEBENCH_PARENTS"
_CLOCK_TICK = 10_000
"""The most microseconds by which the kernel dates a write too early."""


class _ParentRun(NamedTuple):
    """A parent's run, and the folder in which workers leave the names of their recordings."""

    folder: Path
    identity: RunIdentity
    has_one_writer: bool


def _run_tag(identity: RunIdentity) -> str:
    return digest_of(f"{identity.tracker} {identity.id}".encode())[:16]


def _untracked_name(folder: Path) -> str:
    """Name the run of a process that has no tracker. Its workers can work out the name before the run exists."""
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
    """This process's links to its parent processes and to its own workers."""

    def __init__(self) -> None:
        self._inherited = os.environ.get(VARIABLE, "")
        self._parents = [Path(each) for each in self._inherited.split(os.pathsep) if each]
        """The parents' folders, nearest first."""
        self._folder = home() / "store" / "spool" / f"workers-{os.getpid()}-{os.urandom(4).hex()}"
        self.untracked_name = _untracked_name(self._folder)
        self._open_runs: dict[Hashable, _ParentRun] = {}
        self._writers: dict[_ParentRun, CallWriter] = {}
        self._unnoted: dict[_ParentRun, RunWriter] = {}
        """Recordings whose name has not reached the parent, as when the disk is full."""
        self._taken: list[str] = []

    def announce(self) -> None:
        """Make this process known to the workers that start from now on."""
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

    def add_run(self, run: ActiveRun) -> None:
        self._open_runs[run.key] = _ParentRun(self._folder, run.identity, run.has_one_writer)
        self._publish_latest_run()

    def remove_run(self, key: Hashable) -> None:
        if self._open_runs.pop(key, None):
            self._publish_latest_run()

    def _publish_latest_run(self) -> None:
        local_store(create=True)
        if latest := next(reversed(list(self._open_runs.values())), None):
            note = [asdict(latest.identity), latest.has_one_writer]
            durable.write(self._folder / "run.json", json.dumps(note).encode())
        else:
            (self._folder / "run.json").unlink(missing_ok=True)

    def have_recorded(self, identity: RunIdentity) -> bool:
        return any(self._folder.glob(f"{_run_tag(identity)}-*"))

    def take_recordings(self, identity: RunIdentity) -> Iterator[str]:
        """Yield the name of each recording that a worker has started for a run, once."""
        for note in self._folder.glob(f"{_run_tag(identity)}-*"):
            self._taken.append(name := note.name.partition("-")[2])
            yield name
            note.unlink(missing_ok=True)

    def have_written(self, since: int) -> bool:
        """Return whether a worker has written to its recording since this instant."""
        noted = (note.name.partition("-")[2] for note in self._folder.glob("*-*"))
        for name in (*self._taken, *noted):
            for file in self._folder.parent.glob(f"{name}/*{journal.SUFFIX}"):
                with suppress(FileNotFoundError):
                    if file.stat().st_mtime_ns // 1000 >= since - _CLOCK_TICK:
                        return True
        return False

    def _parent_run(self, has_no_tracker: bool) -> _ParentRun | None:
        living = list(filter(_is_alive, self._parents))
        for folder in living:
            with suppress(FileNotFoundError):
                identity, has_one_writer = json.loads((folder / "run.json").read_bytes())
                return _ParentRun(folder, RunIdentity(**identity), has_one_writer)
        if living and has_no_tracker:
            return _ParentRun(living[-1], RunIdentity(TRACKER, _untracked_name(living[-1])), False)
        return None

    def has_parent(self) -> bool:
        return any(map(_is_alive, self._parents))

    def has_parent_run(self) -> bool:
        return self._parent_run(has_no_tracker=False) is not None

    def writer_for_parent(
        self, settings: Settings, faults: Faults, has_no_tracker: bool
    ) -> CallWriter | None:
        """Return a recording in the run of the nearest parent that has one, or else in the outermost one's local run."""
        while parent := self._parent_run(has_no_tracker):
            if (known := self._writers.get(parent)) and known.run_writer.takes_decisions:
                return known
            identity = parent.identity
            is_local = identity.tracker == TRACKER
            run = untracked_run(identity.id) if is_local else ActiveRun(identity, partial(_reopen, identity))
            seconds = None if parent.has_one_writer else settings.segment_seconds
            if parent not in self._unnoted:
                self._unnoted[parent] = RunWriter(
                    settings, faults, run, seconds, announced=os.urandom(8).hex()
                )
            writer = self._unnoted[parent]
            durable.write(parent.folder / f"{_run_tag(identity)}-{writer.name}", b"")
            self._unnoted.pop(parent, None)
            # If the run has ended meanwhile, the parent may have looked for our note too early.
            if self._parent_run(has_no_tracker) == parent:
                self._writers[parent] = CallWriter(writer)
                prove_while_open(writer)
        return None

    def _open_writers(self) -> list[tuple[_ParentRun, RunWriter]]:
        every = list(self._writers.items())
        return [(parent, each.run_writer) for parent, each in every if each.run_writer.takes_decisions]

    def flush(self) -> None:
        """Seal what this process has recorded for its parents, and attach it where a worker may."""
        for parent, writer in self._open_writers():
            if parent.has_one_writer:
                seal_spool(writer.recording().spool)
            else:
                writer.seal()

    def close_orphans(self) -> None:
        """Close the recordings whose parent has died, and will never seal them."""
        for parent, writer in self._open_writers():
            if not _is_alive(parent.folder):
                writer.close()


def _reopen(identity: RunIdentity) -> TrackedRun:
    if run := trackers()[identity.tracker].reopen(identity.id, identity.address, AccessOptions(write=True)):
        return run
    raise Unreachable(f"run {identity.id} is gone")
