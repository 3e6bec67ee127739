"""What a tracker's adapter provides. Core finds adapters in the entry-point group `tracebench.trackers`."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cache

from tracebench.errors import BadInput, NoSuchRun, TraceBenchError
from tracebench.process.plugins import plugins
from tracebench.trackers.runs import ActiveRun, TrackedRun
from tracebench.trackers.scope import Handle, Scope


@dataclass(frozen=True)
class Access:
    """The options with which a tracker is opened."""

    uri: str | None = None
    write: bool = False
    own_process: bool = False
    """The process is ours, not a user's job, so an adapter may tune its library's global settings."""
    patient: bool = False
    """Many runs will be read, so a rate limit is waited out."""
    is_named: bool = False
    """The user said which tracker is meant."""
    is_handle: bool = False
    """`uri` came from a scope's handle, so it belongs to the tracker that is being asked."""


class Tracker(ABC):
    """The adapter for one tracker, such as MLflow or W&B. It recognises and opens that tracker's runs."""

    def active(self) -> ActiveRun | None:
        """The run that this job is logging to. It must not import the tracker's library, or wait for it."""
        return None

    @abstractmethod
    def claims(self, locator: str) -> bool:
        """Whether this looks like one of the tracker's runs. It must not import the tracker's library."""

    @abstractmethod
    def open(self, locator: str, access: Access) -> TrackedRun: ...

    def scope(self, locator: str, access: Access) -> Scope | None:
        """Open the runs that `locator` names, or return None if they are not this tracker's.

        A handle's locator and URI must open the same scope again.
        """
        return None

    def configured(self, access: Access) -> list[Handle]:
        """The scopes that the user's settings and working folder point to. There may be none."""
        return []

    def around(self, address: str) -> Handle | None:
        """The scope that holds a run with this address, or None if it is a file or folder that is not here."""
        return None

    def reopen(self, run_id: str, address: str, access: Access) -> TrackedRun | None:
        """Open a run from a store's note on it.

        The note's address has no password, so try the user's setting first.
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
            if run:  # The tracker has moved.
                return run
            raise


@cache
def trackers() -> dict[str, Tracker]:
    return {name: point.load()() for name, point in plugins("trackers").items()}


def active_run() -> ActiveRun | None:
    return next(filter(None, (tracker.active() for tracker in trackers().values())), None)


def open_run(locator: str, access: Access) -> TrackedRun:
    locator = locator.strip()
    for tracker in trackers().values():
        if tracker.claims(locator):
            return tracker.open(locator, access)
    if os.path.exists(locator):
        other = (
            "for the runs below a folder, use `audit`"
            if os.path.isdir(locator)
            else "for a capsule file, use `verify`"
        )
        raise BadInput(f"'{locator}' does not name a run: {other}")
    raise BadInput(
        f"'{locator}' does not name a run: give its id or a prefix of it, runs:/ID, "
        "models:/NAME@ALIAS, ENTITY/PROJECT/ID, its folder, or its URL in the tracker's UI"
    )


def open_scope(locator: str, access: Access) -> Scope:
    """Open the runs that `locator` names. With a `TRACKER:` prefix, only that tracker is asked."""
    name, _, rest = (locator := locator.strip()).partition(":")
    asked, locator = (
        ([trackers()[name]], rest) if rest and name in trackers() else (list(trackers().values()), locator)
    )
    for tracker in asked:
        if locator and (scope := tracker.scope(locator, replace(access, is_named=len(asked) == 1))):
            return scope
    raise BadInput(
        f"'{locator}' is not an MLflow experiment, store or registered model, a W&B ENTITY/PROJECT, or a folder of runs"
    )


def open_handle(handle: Handle, access: Access) -> Scope:
    return open_scope(f"{handle.tracker}:{handle.locator}", replace(access, uri=handle.uri, is_handle=True))
