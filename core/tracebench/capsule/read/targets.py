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
from tracebench.capsule.read.problems import raise_first, without_untrusted
from tracebench.capsule.read.untracked import TRACKER, is_untracked_id, stored_run
from tracebench.errors import BadInput, Damaged, NoSuchRun, TraceBenchError, Unreachable
from tracebench.store.locations import local_store
from tracebench.text.safe_text import counted
from tracebench.trackers.interface import AccessOptions, open_run, open_scope, trackers
from tracebench.trackers.runs import NoSuchDecision, TrackedRun
from tracebench.trackers.scope import Scope


class Target(NamedTuple):
    """The capsules that a command's TARGET names, and their run if it was opened through a tracker."""

    locations: Sequence[Location]
    """One for each run. Only a subject's exported file has several."""
    run: TrackedRun | None = None

    @property
    def location(self) -> Location:
        return self.locations[0]

    def decision(self, asked: str | None) -> str | None:
        """Return the id given with `--decision`, or else the sealed id of the trace that TARGET names."""
        if asked or not (self.run and self.run.origin):
            return asked
        if sealed_id := _sealed_id(self.run):
            return sealed_id
        raise BadInput(f"{self.run.origin} is not sealed: `tracebench seal {self.run.origin}` seals it")

    def copies(self) -> list[Location]:
        """Return this machine's own copy of the run's capsules, if there is one."""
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
        advice = "name its run, or an exported file"
        raise Damaged(f"{path}: one part of a capsule cannot be verified alone: {advice}")
    if not any(tracker.recognises(target.strip()) for tracker in trackers().values()):
        if os.path.isfile(path):
            return Target(archive_locations(Archive(path)))
        if stored := stored_run(path):
            return Target([store_location(*stored)])
        if ":/" not in target:
            raise BadInput(f"'{target}' is neither a capsule file nor a run")
    run = find_run(target, access)
    return Target([tracker_location(run)], run)


def open_target_or_scope(target: str, access: AccessOptions) -> Target | Scope:
    is_stored = os.path.isfile(target) and not target.endswith((".db", ".sqlite", ".sqlite3"))
    if is_stored or stored_run(Path(target)):
        return open_target(target, access)
    opened = find_run_or_scope(target, access)
    return opened if isinstance(opened, Scope) else Target([tracker_location(opened)], opened)


def find_run(locator: str, access: AccessOptions) -> TrackedRun:
    """Open a run. For a trace that its tracker no longer has, search the capsules."""
    try:
        return open_run(f"{TRACKER}:{locator}" if is_untracked_id(locator) else locator, access)
    except NoSuchDecision as gone:
        unread = 0
        for run in gone.runs:
            try:
                if _sealed_id(run):
                    return run
            except TraceBenchError:
                unread += 1
        if unread:
            runs = counted(unread, "run")
            raise Unreachable(f"{gone}, and the capsules of {runs} cannot be searched") from None
        raise NoSuchRun(f"{gone}, and no capsule there holds it") from None


def find_run_or_scope(locator: str, access: AccessOptions) -> TrackedRun | Scope:
    """Open a run or a scope.

    A name such as `12` that is both means the run; neither raises the run's error.
    """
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
    """Return the id of the sealed decision for the run's `origin`, or else of the first one made during it."""
    contents, during = read_contents(tracker_location(run), keys.load_trust()), None
    for segment in reversed(contents.segments):
        for entry in scan(segment, decrypt=False):
            if entry.record.is_from(run.origin or ""):
                if entry.record.within != run.origin:
                    return entry.record.id
                during = during or entry.record.id
    if not during:
        raise_first(without_untrusted(contents.problems))
    return during
