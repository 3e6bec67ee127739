"""`RunSource` and its types: a W&B run's data in one shape, whether it is in folders on disk or on a server."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple

from tracebench.evidence.record import Evidence, Gap, Logged, State
from tracebench.store.objects import Objects

NAMESPACE = "tracebench"
"""TraceBench's folder among a run's files, and the prefix of its summary keys, artifact names and types."""
CAPSULE_TYPE, BLOBS_TYPE = f"{NAMESPACE}-capsule", f"{NAMESPACE}-blobs"
WAIT_FIX = "audit again once the run has ended"
_FIXES = {
    Gap.KILLED: "run the job again, to its end; `tracebench seal RUN` keeps what the killed job logged",
    Gap.UNREAD_LOG: "restore the run's .wandb log, or audit the run on its server as ENTITY/PROJECT/ID",
}


def gap(why: str, cause: Gap | None = None, fix: str | None = None) -> Evidence:
    """Describe one reason why a run's record may be incomplete."""
    return Evidence(State.UNKNOWN, why, _FIXES[cause] if cause else fix, gap=cause)


class ArtifactFile(NamedTuple):
    """An entry of an artifact's manifest."""

    path: str
    size: int
    ref: str | None
    """For a reference, the URI of the bytes. W&B has no copy of them."""
    is_versioned: bool
    open: Callable[[], BinaryIO]
    """Raises Damaged if the bytes do not match their digest."""
    part: Callable[[int, int], bytes]
    """Reads a range, given as an offset and a length, without checking the digest."""
    fault: Callable[[], Evidence | None] = lambda: None
    """Says why the bytes are unusable, where checking them needs no download."""


@dataclass(frozen=True)
class Artifact:
    """An artifact that a run logged or used."""

    name: str
    """The name of its collection, with no entity or project."""
    type: str
    source: str
    """Its description in a report."""
    list_files: Callable[[], Sequence[ArtifactFile]]
    """Raises Unreachable, or FileNotFoundError if the manifest is gone."""
    unavailable: Evidence | None = None
    """The evidence to report in place of its files, if it is deleted, unfinished or only a name."""
    ends: int | None = None
    warning: str | None = None
    is_used: bool = False
    logged: Logged | None = None
    digest: str = ""
    """Set for an offline run, whose log lists the same bytes again each time that they are logged."""
    id: str = ""
    """The server's id for this version."""

    def files(self) -> Sequence[ArtifactFile]:
        """List the files, of which an unavailable artifact has none."""
        return () if self.unavailable else self.list_files()


class LoggedTable(NamedTuple):
    """A logged table: its key, the files that hold it, W&B's fields for it, and when it was logged."""

    key: str
    files: Objects
    fields: dict[str, Any]
    time: int


class ResolvedName(NamedTuple):
    """The artifact that a name in the run's config resolves to."""

    artifact: Artifact
    as_reference: Evidence | None = None
    """Set if the name is an alias, which can move. `artifact` is then the alias's target today."""


@dataclass
class RunMetadata:
    """What a run recorded about itself, such as its start, config and commit."""

    started: int
    config: dict[str, Any] = field(default_factory=dict)
    commit: str = ""
    image: str = ""
    name: str = ""
    job_type: str = ""
    program: str = ""
    metrics: set[str] = field(default_factory=set)
    gaps: list[Evidence] = field(default_factory=list)
    """The reasons why this record may be incomplete, each as `unknown` evidence."""
    why_artifacts_unlisted: str | None = None
    notes: list[str] = field(default_factory=list)


def metrics_in(row: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Yield the names of the numbers that the job logged in a summary or a row of history."""
    for name, value in row.items():
        if name.startswith(("_", f"{NAMESPACE}/")):
            continue
        if isinstance(value, int | float):
            yield prefix + name
        elif isinstance(value, dict) and "_type" not in value:
            yield from metrics_in(value, f"{prefix}{name}.")


def is_table_type(name: object) -> bool:
    return str(name).endswith(("table-file", "joined-table", "partitioned-table"))


def tables_in(row: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the key and W&B's fields of each table in a summary or a row of history."""
    for name, value in row.items():
        if isinstance(value, dict) and is_table_type(value.get("_type")):
            yield prefix + name, value
        elif isinstance(value, dict):
            yield from tables_in(value, f"{prefix}{name}.")
        elif isinstance(value, list):
            yield from tables_in({str(at): each for at, each in enumerate(value)}, f"{prefix}{name}.")


class RunSource(ABC):
    """A run's data, on disk or on a server. Methods raise Unreachable if the data cannot be read."""

    metadata: RunMetadata

    @abstractmethod
    def listings(self) -> Iterator[tuple[Objects, Iterator[tuple[str, int]]]]:
        """Yield each location of the run's files, with the path and size of every file whose bytes are there."""

    @abstractmethod
    def artifacts(self) -> list[Artifact]:
        """Return the logged artifacts, oldest first, and then the used ones."""

    @abstractmethod
    def tables(self) -> Iterator[LoggedTable]: ...

    @abstractmethod
    def resolve(self, name: str, selector: str) -> ResolvedName | None:
        """Look up NAME:ALIAS or NAME:vN. Return None if that text does not name an artifact."""
