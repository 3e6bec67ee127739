"""Resolve a run id or a file path to the places that hold its capsules."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tracebench.capsule.crypto import keys
from tracebench.capsule.format.manifest import ENVELOPE, LEDGER, run_folder
from tracebench.capsule.read.archive import Archive
from tracebench.capsule.read.contents import read_contents
from tracebench.capsule.read.entries import scan
from tracebench.capsule.read.export_index import archive_locations
from tracebench.capsule.read.location import (
    Location,
    local_location,
    store_location,
    tracker_location,
)
from tracebench.capsule.read.untracked import TRACKER, stored_run
from tracebench.errors import BadInput, Damaged, NoSuchRun, TraceBenchError, Unreachable
from tracebench.store.locations import local_store
from tracebench.text.safe_text import counted
from tracebench.trackers.interface import AccessOptions, open_run, open_scope, trackers
from tracebench.trackers.runs import NoSuchDecision, TrackedRun
from tracebench.trackers.scope import Scope


class Target(NamedTuple):
    """What a command's TARGET names, and its run if it was opened through a tracker."""

    locations: Sequence[Location]
    """Only one person's exported file has several, one for each run."""
    run: TrackedRun | None = None

    @property
    def location(self) -> Location:
        return self.locations[0]

    def decision(self, asked: str | None) -> str | None:
        """The decision that `--decision` names, or that TARGET does if it is a trace."""
        if asked or not (self.run and self.run.origin):
            return asked
        if found := _sealed_id(self.run):
            return found
        raise BadInput(f"{self.run.origin} is not sealed: `tracebench seal {self.run.origin}` seals it")

    def copies(self) -> list[Location]:
        """This machine's own copy of the run's capsules, if there is one."""
        local = local_store()
        if not self.run or self.location.run.tracker == TRACKER:
            return []
        is_kept = local.path(f"{run_folder(self.location.run)}/capsules").is_dir()
        return [local_location(self.run, self.location)] if is_kept else []


def is_loose_ledger(target: str) -> bool:
    return os.path.isfile(target) and Path(target).name == LEDGER


def open_target(target: str, access: AccessOptions) -> Target:
    path = Path(target)
    if os.path.isfile(path) and path.name in (LEDGER, ENVELOPE):
        raise Damaged(
            f"{path}: one part of a capsule cannot be verified alone: name its run, or an exported file"
        )
    if not any(tracker.recognises(target.strip()) for tracker in trackers().values()):
        if os.path.isfile(path):
            return Target(archive_locations(Archive(path)))
        if found := stored_run(path):
            return Target([store_location(*found)])
        if ":/" not in target:
            raise BadInput(f"'{target}' is neither a capsule file nor a run")
    run = find_run(target, access)
    return Target([tracker_location(run)], run)


def open_target_or_scope(target: str, access: AccessOptions) -> Target | Scope:
    is_stored = os.path.isfile(target) and not target.endswith((".db", ".sqlite", ".sqlite3"))
    if is_stored or stored_run(Path(target)):
        return open_target(target, access)
    found = find_run_or_scope(target, access)
    return found if isinstance(found, Scope) else Target([tracker_location(found)], found)


def find_run(locator: str, access: AccessOptions) -> TrackedRun:
    """Open a run. For a trace that its tracker no longer has, search the capsules."""
    try:
        return open_run(locator, access)
    except NoSuchDecision as gone:
        unread = 0
        for run in gone.runs:
            try:
                if _sealed_id(run):
                    return run
            except TraceBenchError:
                unread += 1
        if unread:
            raise Unreachable(
                f"{gone}, and the capsules of {counted(unread, 'run')} cannot be searched"
            ) from None
        raise NoSuchRun(f"{gone}, and no capsule there holds it") from None


def find_run_or_scope(locator: str, access: AccessOptions) -> TrackedRun | Scope:
    """A name such as `12` can be either, and is then the run. If it is neither, the error is the run's."""
    try:
        run = find_run(locator, access)
    except BadInput as error:
        is_claimed = any(tracker.recognises(locator.strip()) for tracker in trackers().values())
        if is_claimed and not isinstance(error, NoSuchRun):
            raise
        try:
            return open_scope(locator, replace(access, many_runs=True))
        except BadInput as other:
            raise (error if is_claimed or os.path.isfile(locator) else other) from None
    with suppress(TraceBenchError):
        if locator.isdecimal() and (scope := open_scope(locator, access)):
            message = f"'{locator}' is taken as run {run.identity.id}; for the experiment, write {scope.handle.tracker}:{locator}"
            logging.getLogger("tracebench").warning("warning: %s", message)
    return run


def _sealed_id(run: TrackedRun) -> str | None:
    """The id of the sealed decision that is the run's `origin`, or else of the first that was made during it."""
    contents, during = read_contents(tracker_location(run), keys.load_trust()), None
    for record in (
        entry.record for segment in reversed(contents.segments) for entry in scan(segment, decrypt=False)
    ):
        if record.is_from(run.origin or ""):
            if record.within != run.origin:
                return record.id
            during = during or record.id
    if not during and (
        failure := next((each for each in contents.problems if each.kind != "untrusted"), None)
    ):
        raise (Unreachable if failure.kind == "unreachable" else Damaged)(failure.message)
    return during
