"""Many runs in one tracker, as an adapter lists them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tracebench.evidence.record import RunIdentity
from tracebench.trackers.runs import TrackedRun


class Listed(NamedTuple):
    """One run in a scope's listing, not yet opened."""

    key: str
    """The key to pass to `Scope.fetch`."""
    identity: RunIdentity
    locator: str
    """What a person would give to `audit-run`."""
    started: int
    tags: Mapping[str, str]
    open: Callable[[], TrackedRun]
    stamp: str | None = None
    """A value that changes whenever the run's listed details do. With None, the run is read on every pass."""
    deleted: bool = False
    is_unlabelled: bool = False
    """Its name and tags could not be read, and `started` is only its folder's time."""


class Handle(NamedTuple):
    """The details that reopen a scope in another process, from any working folder.

    They may hold a password.
    """

    tracker: str
    locator: str
    uri: str | None = None


class Scope(ABC):
    """A set of runs in one tracker, such as an experiment.

    It lasts for one pass, and caches what its runs share.
    """

    handle: Handle
    title: str

    @abstractmethod
    def runs(self, query: str | None) -> Iterator[Listed]:
        """List the runs lazily. `query` is in the tracker's own search language."""

    @abstractmethod
    def fetch(self, keys: Sequence[str]) -> Iterator[Listed]:
        """Yield the runs with these keys, skipping any that no longer exist."""

    def with_attachments(self) -> Iterator[Listed]:
        """List the runs, leaving out those that TraceBench is known to have attached nothing to."""
        return self.runs(None)

    def traces_about(self, subject: str) -> Iterator[tuple[str, int]]:
        """The id and the time of each trace whose user this is."""
        return iter(())

    def fact(self, name: str) -> str:
        """Return the current stamp of a fact that is among a cached result's dependencies."""
        return ""
