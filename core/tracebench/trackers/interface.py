"""`Tracker`, and the functions that pick the right tracker for a locator."""

import os
import shlex
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cache

from tracebench.errors import BadInput, NoSuchRun, TraceBenchError
from tracebench.evidence.record import RunIdentity
from tracebench.process.plugins import plugins
from tracebench.trackers.runs import ActiveRun, TrackedRun
from tracebench.trackers.scope import Scope, ScopeHandle


@dataclass(frozen=True)
class AccessOptions:
    """How to connect to a tracker when a run or a scope is opened."""

    uri: str | None = None
    """The tracker's address. With None, the tracker's own settings apply."""
    write: bool = False
    own_process: bool = False
    """This is a TraceBench command and not a user's job, so the library's global settings may be changed."""
    many_runs: bool = False
    """Many runs will be read, so wait out a rate limit instead of failing early."""
    tracker_is_named: bool = False
    """The user chose this tracker with a `TRACKER:` prefix, so no other tracker will be asked."""
    from_handle: bool = False
    """The locator and `uri` come from a `ScopeHandle` that this tracker made."""


class Tracker(ABC):
    """The entry point of a tracker's integration: it recognises locators, and opens runs and scopes.

    Every command creates every tracker, so import the tracker's library only to open something.
    """

    def active(self) -> ActiveRun | None:
        """Return the run that this job is logging to, without importing or waiting for the tracker's library."""
        return None

    @abstractmethod
    def recognises(self, locator: str) -> bool:
        """Return whether the locator has the form of one of this tracker's runs. The run need not exist."""

    @abstractmethod
    def open(self, locator: str, access: AccessOptions) -> TrackedRun:
        """Open a run, or raise NoSuchRun."""

    def arguments_for(self, run: RunIdentity) -> list[str]:
        """Return the words that name a run on the command line, whatever the working folder."""
        return [run.id]

    def scope(self, locator: str, access: AccessOptions) -> Scope | None:
        """Open the set of runs that the locator names, or return None to let the next tracker try."""
        return None

    def configured_scopes(self, access: AccessOptions) -> list[ScopeHandle]:
        """List the scopes that the user's settings and working folder point to.

        `erase` and `show` search these for a person's decisions.
        """
        return []

    def scope_containing(self, address: str) -> ScopeHandle | None:
        """Return the scope of the runs at this `RunIdentity.address`, or None for a path that is not here."""
        return None

    def reopen(self, run_id: str, address: str, access: AccessOptions) -> TrackedRun | None:
        """Open a run from the id and address that a store keeps for it, or return None if it is gone.

        A stored address has no password, so the user's own settings are tried first.
        """
        try:
            run = self.open(run_id, access)
            if run.identity.address == address:
                return run
        except TraceBenchError:
            run = None
        try:
            return self.open(run_id, replace(access, uri=address))
        except NoSuchRun:
            return run
        except TraceBenchError:
            if run:  # The tracker has moved to the address in the user's settings.
                return run
            raise


@cache
def trackers() -> dict[str, Tracker]:
    return {name: point.load()() for name, point in plugins("trackers").items()}


def active_run() -> ActiveRun | None:
    return next(filter(None, (tracker.active() for tracker in trackers().values())), None)


def run_arguments(run: ActiveRun | TrackedRun) -> str:
    """Name a run for a command that a warning or a report prints, so that the command can be pasted into a shell."""
    if run.locator:
        return shlex.quote(run.locator)
    tracker = trackers().get(run.identity.tracker)
    return shlex.join(tracker.arguments_for(run.identity) if tracker else [run.identity.id])


def open_run(locator: str, access: AccessOptions) -> TrackedRun:
    locator = locator.strip()
    for tracker in trackers().values():
        if tracker.recognises(locator):
            return tracker.open(locator, access)
    if os.path.isdir(locator):
        raise BadInput(f"'{locator}' does not name a run: for the runs below a folder, use `audit`")
    if os.path.exists(locator):
        raise BadInput(f"'{locator}' does not name a run: for a capsule file, use `verify`")
    raise BadInput(
        f"'{locator}' does not name a run: give its id or a prefix of it, runs:/ID, "
        "models:/NAME@ALIAS, ENTITY/PROJECT/ID, its folder, or its URL in the tracker's UI"
    )


def open_scope(locator: str, access: AccessOptions) -> Scope:
    """Open the runs that `locator` names. With a `TRACKER:` prefix, only that tracker is asked."""
    locator, asked = locator.strip(), list(trackers().values())
    name, _, rest = locator.partition(":")
    if rest and name in trackers():
        locator, asked = rest, [trackers()[name]]
    access = replace(access, tracker_is_named=len(asked) == 1)
    for tracker in asked:
        if locator and (scope := tracker.scope(locator, access)):
            return scope
    raise BadInput(
        f"'{locator}' is not an MLflow experiment, store or registered model, a W&B ENTITY/PROJECT, or a folder of runs"
    )


def open_handle(handle: ScopeHandle, access: AccessOptions) -> Scope:
    return open_scope(f"{handle.tracker}:{handle.locator}", replace(access, uri=handle.uri, from_handle=True))
