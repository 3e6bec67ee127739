"""What a tracker's adapter provides. Core finds adapters in the entry-point group `tracebench.trackers`."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import NamedTuple

from tracebench.errors import BadInput, NoSuchRun, TraceBenchError
from tracebench.evidence.names import Names
from tracebench.evidence.record import Component, RunEvidence, RunIdentity
from tracebench.evidence.scope import Handle, Scope
from tracebench.store.objects import Objects


@dataclass(frozen=True)
class Access:
    uri: str | None = None
    write: bool = False
    own_process: bool = False
    """The process is ours, not a user's job, so an adapter may tune its library's global settings."""
    patient: bool = False
    """Many runs will be read, so a rate limit is waited out."""
    is_named: bool = False
    """The user said which tracker is meant."""
    is_handle: bool = False
    """`uri` is the asked tracker's own, from a scope's handle."""


class Holder(NamedTuple):
    """Where a tracker keeps, once, the blobs that its runs share."""

    id: str
    files: Objects
    deleted: bool = False
    ends: int | None = None
    """When its TTL runs out."""
    commit: Callable[[Mapping[str, Path]], str] | None = None
    """Set if its files cannot be added to. It makes another holder of these files, and gives its id."""


class TrackedRun(ABC):
    """One run in a tracker. No error of the tracker's library gets past these methods."""

    identity: RunIdentity
    has_unique_id = True
    """If not, a recording in the local store under its id may be another run's."""
    fixes: Mapping[Component, str]
    """For each component, the line of code that records it in this tracker."""

    @abstractmethod
    def evidence(self, names: Names) -> RunEvidence: ...

    @abstractmethod
    def attachments(self) -> Objects:
        """The part of the run's files that is TraceBench's."""

    @abstractmethod
    def labels(self) -> Mapping[str, str]:
        """TraceBench's searchable labels on the run."""

    @abstractmethod
    def require_writable(self) -> None:
        """Raise if the tracker would refuse attachments, before any is half written."""

    @abstractmethod
    def set_labels(self, labels: Mapping[str, str | None]) -> None:
        """Set labels; None removes one."""

    @abstractmethod
    def holder(self, holder_id: str) -> Holder | None: ...

    @abstractmethod
    def current_holder(self) -> Holder:
        """The holder for new blobs, made if there is none."""

    def finished_capsule(self, files: Mapping[str, Path]) -> None:  # noqa: B027
        """A recording's manifests and ledgers are all attached. They will not change, and hold no payload."""

    def stale_copies(self) -> list[str]:
        """Copies of the attachments, made by the tracker, that have not had their last changes."""
        return []


class ActiveRun(NamedTuple):
    identity: RunIdentity
    open: Callable[[], TrackedRun]
    locator: str | None = None
    """How to name it to a command, if its id is not enough."""


class Tracker(ABC):
    def autolog(self) -> None:  # noqa: B027
        """Install the tracker's hooks, if it has any. Doing it twice changes nothing."""

    def active(self) -> ActiveRun | None:
        """The run that this job is logging to. It must not import the tracker's library, or wait for it."""
        return None

    @abstractmethod
    def claims(self, locator: str) -> bool:
        """Whether this looks like one of the tracker's runs. It must not import the tracker's library."""

    @abstractmethod
    def open(self, locator: str, access: Access) -> TrackedRun: ...

    def scope(self, locator: str, access: Access) -> Scope | None:
        """None if it does not name runs of this tracker. Given a handle's locator and URI, it opens the same."""
        return None

    def reopen(self, run_id: str, address: str, access: Access) -> TrackedRun | None:
        """From a store's note on it. An address has no password, so the user's own setting is tried first."""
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
    return {point.name: point.load()() for point in entry_points(group="tracebench.trackers")}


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
    """With `TRACKER:` before it, only that tracker is asked."""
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
