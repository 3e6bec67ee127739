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

from tracebench.capsule.write.faults import Faults
from tracebench.capsule.write.writer import RunWriter
from tracebench.capture.calls import CallWriter
from tracebench.config import Settings
from tracebench.errors import Unreachable
from tracebench.evidence.interface import Access, trackers
from tracebench.evidence.record import RunIdentity
from tracebench.evidence.runs import ActiveRun, TrackedRun
from tracebench.store import durable
from tracebench.store.blobs import digest_of
from tracebench.store.opening import home, local_store

VARIABLE = "TRACEBENCH_PARENTS"


def _tag(identity: RunIdentity) -> str:
    return digest_of(f"{identity.tracker} {identity.id}".encode())[:16]


class Workers:
    """This process's place among its parents and its workers."""

    def __init__(self) -> None:
        self._inherited = os.environ.get(VARIABLE, "")
        self._folder = home() / "store" / "spool" / f"workers-{os.getpid()}-{os.urandom(4).hex()}"
        self._open: dict[Hashable, RunIdentity] = {}
        self._guests: dict[str, CallWriter] = {}

    def announce(self) -> None:
        """Workers that start from now on know of this process."""
        os.environ[VARIABLE] = os.pathsep.join(filter(None, [str(self._folder), self._inherited]))

    def close(self) -> None:
        os.environ.pop(VARIABLE, None)
        os.environ.update({VARIABLE: self._inherited} if self._inherited else {})
        shutil.rmtree(self._folder, ignore_errors=True)

    def started(self, key: Hashable, identity: RunIdentity) -> None:
        self._open[key] = identity
        self._publish()

    def ended(self, key: Hashable) -> None:
        if self._open.pop(key, None):
            self._publish()

    def _publish(self) -> None:
        local_store(create=True)
        if latest := next(reversed(list(self._open.values())), None):
            durable.write(self._folder / "run.json", json.dumps(asdict(latest)).encode())
        else:
            (self._folder / "run.json").unlink(missing_ok=True)

    def take(self, identity: RunIdentity) -> Iterator[str]:
        """The names of the recordings that workers have started for a run."""
        for note in self._folder.glob(f"{_tag(identity)}-*"):
            yield note.name.partition("-")[2]
            note.unlink()

    def _parents_run(self) -> tuple[Path, RunIdentity] | None:
        for folder in map(Path, filter(None, self._inherited.split(os.pathsep))):
            with suppress(FileNotFoundError):
                return folder, RunIdentity(**json.loads((folder / "run.json").read_bytes()))
        return None

    def writer_for_parent(self, settings: Settings, faults: Faults) -> CallWriter | None:
        """A recording in the run of the nearest parent that has one."""
        while found := self._parents_run():
            folder, identity = found
            if (known := self._guests.get(_tag(identity))) and not known.run.recording().is_closed():
                return known
            name = os.urandom(8).hex()
            writer = RunWriter(
                settings, faults, ActiveRun(identity, partial(_reopen, identity)), announced=name
            )
            with suppress(FileNotFoundError):
                (folder / f"{_tag(identity)}-{name}").touch()
            if self._parents_run() == found:  # Otherwise the parent may have looked for the name too early.
                self._guests[_tag(identity)] = CallWriter(writer)
        return None


def _reopen(identity: RunIdentity) -> TrackedRun:
    if run := trackers()[identity.tracker].reopen(identity.id, identity.address, Access(write=True)):
        return run
    raise Unreachable(f"run {identity.id} is gone")
