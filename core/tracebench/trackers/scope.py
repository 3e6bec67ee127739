"""`Scope`: a set of runs in one tracker, for the commands that go through many runs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tracebench.evidence.record import RunIdentity
from tracebench.trackers.runs import TrackedRun


class ListedRun(NamedTuple):
    """One run in a scope's listing, not yet opened."""

    key: str
    """The key to pass to `Scope.fetch`."""
    identity: RunIdentity
    locator: str
    """The text with which a user would name this run to `audit-run`."""
    started: int
    """Microseconds since 1970."""
    tags: Mapping[str, str]
    open: Callable[[], TrackedRun]
    stamp: str | None = None
    """A fingerprint of the run's listed details. An earlier audit is reused only if this is set and unchanged."""
    deleted: bool = False
    is_unlabelled: bool = False
    """The name and tags could not be read, and `started` is only the folder's time, so no filter excludes it."""


class ScopeHandle(NamedTuple):
    """The arguments that reopen a scope in another process, from any working folder. They may hold a password."""

    tracker: str
    locator: str
    uri: str | None = None

    def __repr__(self) -> str:
        """Keep this text stable: a fleet finds its earlier passes by a digest of it."""
        return f"Handle(tracker={self.tracker!r}, locator={self.locator!r}, uri={self.uri!r})"


class Scope(ABC):
    """A set of runs in one tracker, such as an MLflow experiment or a W&B project.

    Each pass over the runs opens a new scope, so a scope may cache the lookups that its runs share.
    """

    handle: ScopeHandle
    title: str
    """The scope's name in reports."""

    @abstractmethod
    def runs(self, query: str | None) -> Iterator[ListedRun]:
        """List the runs lazily. `query` is in the tracker's own search language."""

    @abstractmethod
    def fetch(self, keys: Sequence[str]) -> Iterator[ListedRun]:
        """Yield the runs with these keys, skipping any that no longer exist."""

    def with_attachments(self) -> Iterator[ListedRun]:
        """List the runs that may have attachments. Override this if the tracker can skip the others cheaply."""
        return self.runs(None)

    def traces_about(self, subject: str) -> Iterator[tuple[str, int]]:
        """Yield the id and the time of each trace whose user is this subject."""
        return iter(())

    def fact(self, name: str) -> str:
        """Repeat a lookup that was passed to `dependencies.saw_fact`, and return its stamp now.

        An earlier audit is reused only if all its lookups still give the same stamps.
        """
        return ""
