"""One run in a tracker, as an adapter presents it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from tracebench.errors import NoSuchRun
from tracebench.evidence.names import Names
from tracebench.evidence.record import Component, RunEvidence, RunIdentity, Users
from tracebench.store.objects import Objects


class Holder(NamedTuple):
    """The run or artifact in which a tracker keeps one copy of the blobs that its runs share."""

    id: str
    files: Objects
    deleted: bool = False
    ends: int | None = None
    """When its TTL runs out."""
    commit: Callable[[Mapping[str, Path]], str] | None = None
    """Set if the holder is immutable. It creates a new holder with the given files, and returns its id."""


class TrackedRun(ABC):
    """One run in a tracker. No error of the tracker's library gets past these methods."""

    identity: RunIdentity
    has_unique_id = True
    """If False, a recording in the local store under this id may belong to another run."""
    fixes: Mapping[Component, str]
    """For each component, the line of code that records it in this tracker."""
    origin: str | None = None
    """Set if the user named one of the run's decisions, such as a trace. `evidence` then has no other."""

    @abstractmethod
    def evidence(self, names: Names) -> RunEvidence: ...

    @abstractmethod
    def attachments(self) -> Objects:
        """The part of the run's files that is TraceBench's."""

    @abstractmethod
    def labels(self) -> Mapping[str, str]:
        """TraceBench's searchable labels on the run."""

    def refresh(self) -> None:  # noqa: B027
        """Read the labels and attachments again, since another process may have changed them."""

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

    def users(self) -> Users | None:
        """Search the tracker for uses of the models that this run made. None if it cannot be searched."""
        return None

    def finished_capsule(self, files: Mapping[str, Path]) -> None:  # noqa: B027
        """Called once a recording's manifests and ledgers are all attached.

        They are final, and hold no payload.
        """

    def stale_copies(self) -> list[str]:
        """List the tracker's own copies of the attachments that lack the latest changes."""
        return []


class NoSuchDecision(NoSuchRun):
    """The error for a trace that its tracker does not have. A capsule of one of `runs` may still hold it."""

    def __init__(self, message: str, runs: Iterator[TrackedRun]) -> None:
        super().__init__(message)
        self.runs = runs


class ActiveRun(NamedTuple):
    """The run that a job is logging to, with a function that opens it."""

    identity: RunIdentity
    open: Callable[[], TrackedRun]
    locator: str | None = None
    """How to name it to a command, if its id is not enough."""
