"""Recordings made with no tracker. A folder in a store acts as their run, so that every command works."""

import os
from collections.abc import Mapping
from pathlib import Path

from tracebench.capsule.crypto.envelope import RunName
from tracebench.capsule.format.manifest import run_folder
from tracebench.capsule.read.location import RunNote
from tracebench.errors import NoSuchRun, Unreachable
from tracebench.evidence.names import Names
from tracebench.evidence.record import RunEvidence, RunIdentity
from tracebench.store import instants, strict_json
from tracebench.store.folder import FolderObjects
from tracebench.store.locations import local_store
from tracebench.store.objects import Objects
from tracebench.trackers.interface import AccessOptions, Tracker
from tracebench.trackers.runs import ActiveRun, BlobHolder, TrackedRun

TRACKER = "local"


class UntrackedRun(TrackedRun):
    """A folder in a store, presented as a tracker's run."""

    def __init__(self, store: FolderObjects, run_id: str) -> None:
        self._store = store
        self._files = store.below(run_folder(RunName(tracker=TRACKER, id=run_id)))
        self.identity = RunIdentity(TRACKER, run_id, run_id)
        self.fixes = {}
        is_here = os.path.realpath(store.root) == os.path.realpath(local_store().root)
        self.locator = f"{TRACKER}:{run_id}" if is_here else str(self._files.root)

    def evidence(self, names: Names) -> RunEvidence:
        return RunEvidence(instants.now(), {}, ())

    def attachments(self) -> Objects:
        return self._files

    def labels(self) -> Mapping[str, str]:
        labels = self._files.below("labels")
        return {key: labels.read(key, 1 << 16).decode(errors="replace") for key, _ in labels.walk()}

    def require_writable(self) -> None:
        if not os.access(self._store.root, os.W_OK):
            raise Unreachable(f"{self._store.root} is read-only")

    def set_labels(self, labels: Mapping[str, str | None]) -> None:
        for name, value in labels.items():
            if value is None:
                self._files.delete(f"labels/{name}")
            else:
                self._files.put(f"labels/{name}", value.encode())

    def holder(self, holder_id: str) -> BlobHolder:
        return self.current_holder()

    def current_holder(self) -> BlobHolder:
        return BlobHolder(TRACKER, self._store)


def stored_run(path: Path) -> tuple[FolderObjects, RunName] | None:
    """Return the store and the run's name, if the path is a run's folder in a store."""
    if not os.path.isfile(note := path / "run.json") or path.resolve().parent.name != "runs":
        return None
    store = FolderObjects(path.resolve().parent.parent)
    return store, strict_json.parse(RunNote, note.read_bytes(), str(note)).run


class UntrackedTracker(Tracker):
    """The tracker named `local`, which opens recordings that were made with no tracker."""

    def recognises(self, locator: str) -> bool:
        if locator.startswith(f"{TRACKER}:"):
            return True
        stored = stored_run(Path(locator))
        return stored is not None and stored[1].tracker == TRACKER

    def open(self, locator: str, access: AccessOptions) -> TrackedRun:
        run_id = locator.removeprefix(f"{TRACKER}:")
        store, run = stored_run(Path(locator)) or (local_store(), RunName(tracker=TRACKER, id=run_id))
        if store.size(f"{run_folder(run)}/run.json") is None:
            raise NoSuchRun(f"there is no recording {locator} in {store.location}")
        return UntrackedRun(store, run.id)


def untracked_run(name: str) -> ActiveRun:
    """Return the stand-in run of a recording that has no tracker."""
    run = ActiveRun(RunIdentity(TRACKER, name), lambda: UntrackedRun(local_store(), name))
    run.locator = f"{TRACKER}:{name}"
    return run


def is_untracked_id(locator: str) -> bool:
    """Return whether this is the whole id of a recording in the local store. It looks like the start of an MLflow id."""
    return locator.isalnum() and os.path.isdir(
        local_store().path(run_folder(RunName(tracker=TRACKER, id=locator)))
    )
