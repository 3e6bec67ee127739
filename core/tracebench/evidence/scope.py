"""Many runs in one tracker, as an adapter lists them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tracebench.evidence.record import RunIdentity
from tracebench.evidence.runs import TrackedRun


class Listed(NamedTuple):
    key: str
    """What its scope can fetch it by."""
    identity: RunIdentity
    locator: str
    """What a person would give to `audit-run`."""
    started: int
    tags: Mapping[str, str]
    open: Callable[[], TrackedRun]
    stamp: str | None = None
    """It changes with all that the listing told of the run. With None, the run is read on every pass."""
    deleted: bool = False
    is_unlabelled: bool = False
    """Its name and tags could not be read, and `started` is only its folder's time."""


class Handle(NamedTuple):
    """What opens the same scope in another process, whatever its working folder. It may hold a password."""

    tracker: str
    locator: str
    uri: str | None = None


class Scope(ABC):
    """It lives for one pass, and looks up once what its runs share."""

    handle: Handle
    title: str

    @abstractmethod
    def runs(self, query: str | None) -> Iterator[Listed]:
        """Lazily. `query` is in the tracker's own language."""

    @abstractmethod
    def fetch(self, keys: Sequence[str]) -> Iterator[Listed]:
        """Those of them that are still there."""

    def fact(self, name: str) -> str:
        """The stamp today of a fact in a footprint."""
        return ""
