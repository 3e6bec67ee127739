"""What the reader needs of a W&B run, whether it is in folders on disk or on a server."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple

from tracebench.adapter import Evidence, Objects

OWN = "tracebench"
"""Our folder among a run's files, and the start of our summary keys, artifact names and artifact types."""
CAPSULE_TYPE, BLOBS_TYPE = f"{OWN}-capsule", f"{OWN}-blobs"


class File(NamedTuple):
    """An entry of an artifact's manifest."""

    path: str
    size: int
    ref: str | None
    """Where its bytes are, if W&B does not hold them."""
    is_versioned: bool
    open: Callable[[], BinaryIO]
    """Raises Damaged if its bytes do not have their digest."""
    fault: Callable[[], Evidence | None] = lambda: None


@dataclass(frozen=True)
class Artifact:
    name: str
    """Of its collection, with no entity or project."""
    type: str
    source: str
    files: Callable[[], Sequence[File]]
    """Raises Unreachable."""
    instead: Evidence | None = None
    """What it is worth if its files cannot count: it is deleted, unfinished, or only a name."""
    ends: int | None = None
    warning: str | None = None
    is_used: bool = False


class Table(NamedTuple):
    key: str
    files: Objects
    fields: dict[str, Any]
    time: int


class Named(NamedTuple):
    """What a name in the config stands for."""

    artifact: Artifact
    as_reference: Evidence | None = None
    """Set if the name can move. The artifact is then its target today."""


@dataclass
class Account:
    started: int
    config: dict[str, Any] = field(default_factory=dict)
    commit: str = ""
    image: str = ""
    gaps: list[str] = field(default_factory=list)
    """Why the account may not be whole."""
    unlisted: str | None = None
    """Why it may have artifacts that cannot be listed."""
    notes: list[str] = field(default_factory=list)


class Source(ABC):
    """The methods raise Unreachable if they could not look."""

    account: Account

    @abstractmethod
    def listings(self) -> Iterator[tuple[Objects, Iterator[tuple[str, int]]]]:
        """Each place that has files of the run, with the files whose bytes it holds."""

    @abstractmethod
    def artifacts(self) -> list[Artifact]:
        """Those logged, oldest first, and those used."""

    @abstractmethod
    def tables(self) -> Iterator[Table]: ...

    @abstractmethod
    def named(self, name: str, selector: str) -> Named | None:
        """Looks up NAME:SELECTOR. None if that is not an artifact."""
