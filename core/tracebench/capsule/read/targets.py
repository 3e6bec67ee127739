"""Resolve a run id or a file path to the places that hold its capsules."""

import os
from pathlib import Path
from typing import NamedTuple

from tracebench.capsule.format.manifest import ENVELOPE, LEDGER, run_folder
from tracebench.capsule.read.archive import Archive, archive_location
from tracebench.capsule.read.location import (
    Location,
    local_location,
    name_of,
    store_location,
    tracker_location,
)
from tracebench.capsule.read.untracked import TRACKER, stored_run
from tracebench.errors import BadInput, Damaged
from tracebench.evidence.interface import Access, open_run, trackers
from tracebench.evidence.runs import TrackedRun
from tracebench.store.opening import local_store


class Target(NamedTuple):
    """The location that a command's TARGET names, and its run if it was opened through a tracker."""

    location: Location
    run: TrackedRun | None = None

    def copies(self) -> list[Location]:
        """Return the location, then this machine's own copy of it if there is one."""
        local = local_store()
        if not self.run or self.location.run.tracker == TRACKER:
            return [self.location]
        is_kept = local.path(f"{run_folder(name_of(self.run))}/capsules").is_dir()
        return [self.location, local_location(self.run, self.location)] if is_kept else [self.location]


def is_loose_ledger(target: str) -> bool:
    return os.path.isfile(target) and Path(target).name == LEDGER


def open_target(target: str, access: Access) -> Target:
    path = Path(target)
    if os.path.isfile(path) and path.name in (LEDGER, ENVELOPE):
        raise Damaged(
            f"{path}: one part of a capsule cannot be verified alone: name its run, or an exported file"
        )
    if not any(tracker.claims(target.strip()) for tracker in trackers().values()):
        if os.path.isfile(path):
            return Target(archive_location(Archive(path)))
        if found := stored_run(path):
            return Target(store_location(*found))
        if ":/" not in target:
            raise BadInput(f"'{target}' is neither a capsule file nor a run")
    run = open_run(target, access)
    return Target(tracker_location(run), run)
