"""What the adapter needs of an MLflow store, whether it is a database, a server or a folder.

A thing that is not there is None. A failure to look is Unreachable.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tracebench.adapter import Objects
from tracebench.adapter.evidence import Findings

Span = Mapping[str, Any]
HOLDER = "tracebench-store"
PROMPT_FLAG = "mlflow.prompt.is_prompt"


class Dataset(NamedTuple):
    name: str
    digest: str
    context: str


@dataclass(frozen=True)
class Run:
    id: str
    experiment: str
    name: str
    started: int
    ended: int | None
    deleted: bool
    artifact_uri: str
    params: Mapping[str, str]
    tags: Mapping[str, str]
    model_inputs: tuple[str, ...]
    model_outputs: tuple[str, ...]
    datasets: tuple[Dataset, ...]
    unreadable: str | None = None
    """Only in a listing, where one bad run must not hide the rest."""


class Experiment(NamedTuple):
    id: str
    name: str


class LoggedModel(NamedTuple):
    id: str
    name: str
    location: str
    run_id: str | None
    failed: bool
    params: Mapping[str, str]
    tags: Mapping[str, str]


class Version(NamedTuple):
    number: int
    created: int
    stage: str
    source: str
    run_id: str | None
    tags: Mapping[str, str]


class Registered(NamedTuple):
    name: str
    updated: int
    aliases: Mapping[str, int]
    versions: Mapping[int, Version]


class Trace(NamedTuple):
    id: str
    time: int
    finished: bool
    metadata: Mapping[str, str]
    tags: Mapping[str, str]
    spans: list[Span] | None = None
    """None when they are in the trace's span file."""
    unreadable: str | None = None


def from_millis(millis: object) -> int:
    return int(str(millis or 0)) * 1000


class Backend(ABC):
    address: str

    @abstractmethod
    def run(self, run_id: str) -> Run | None: ...

    @abstractmethod
    def run_ids(self, prefix: str) -> list[str]:
        """A few of the ids that start so: enough to tell one from many."""

    @abstractmethod
    def logged_model(self, model_id: str) -> LoggedModel | None: ...

    @abstractmethod
    def registered(self, name: str) -> Registered | None:
        """A registered model or prompt."""

    @abstractmethod
    def traces(self, run_id: str, with_spans: bool = True) -> Iterator[Trace]: ...

    @abstractmethod
    def files(self, uri: str) -> Objects: ...

    def once(self, key: Hashable, read: Callable[[], Findings]) -> Findings:
        """For what other runs may read too."""
        return read()

    @abstractmethod
    def holder_run(self, near: Run) -> Run:
        """The live run that holds blobs beside this run's artifacts, made if there is none."""

    @abstractmethod
    def set_tags(self, run: Run, tags: Mapping[str, str | None]) -> None: ...


class ListingBackend(Backend):
    lists_whole_runs = True
    """A server's search leaves out a run's input models."""

    @abstractmethod
    def experiments(self) -> list[Experiment]: ...

    @abstractmethod
    def pages(self, experiments: Sequence[str], query: str | None) -> Iterator[list[Run]]:
        """Deleted runs too."""

    @abstractmethod
    def by_ids(self, run_ids: Sequence[str]) -> list[Run]: ...

    @abstractmethod
    def traced(self, run_ids: Sequence[str]) -> set[str]:
        """Those of them that may have traces."""
