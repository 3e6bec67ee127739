"""The interface to an MLflow store, whether it is a database, a server or a folder.

A lookup returns None if the thing does not exist, and raises `Unreachable` if the store cannot be read.
Fleet audits store digests of these records' reprs, so renaming a field makes the next one start afresh.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tracebench.evidence.findings import Findings
from tracebench.store.objects import Objects

RawSpan = Mapping[str, Any]
HOLDER_RUN_NAME = "tracebench-store"
HOLDER_TAG = "tracebench.holder"
"""Marks the run that holds the blobs of the other runs in its experiment."""
SOURCE_RUN, MODEL_ID = "mlflow.sourceRun", "mlflow.modelId"
USER = "mlflow.trace.user"
GROUP_TAG = "tracebench.traces"
"""Marks the run that holds the capsules of a group of traces."""
PROMPT_FLAG, PROMPT_TEXT = "mlflow.prompt.is_prompt", "mlflow.prompt.text"


class Dataset(NamedTuple):
    """A dataset that a run logged as an input."""

    name: str
    digest: str
    context: str


@dataclass(frozen=True)
class Run:
    """An MLflow run's metadata, params, tags, and links to models and datasets."""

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
    metrics: tuple[str, ...] = ()
    """The metrics' names."""
    unreadable: str | None = None
    """Why the run could not be read. It is set only in listings, where one bad run must not hide the rest."""


class Experiment(NamedTuple):
    """An MLflow experiment's id and name."""

    id: str
    name: str


class LoggedModel(NamedTuple):
    """An MLflow 3 logged model, which has its own id and artifact location."""

    id: str
    name: str
    location: str
    run_id: str | None
    failed: bool
    params: Mapping[str, str]
    tags: Mapping[str, str]


class Version(NamedTuple):
    """One version of a registered model or prompt."""

    number: int
    created: int
    stage: str
    source: str
    run_id: str | None
    tags: Mapping[str, str]
    copy: str | None = None
    """The URI of the registry's own copy of the files, if it keeps one. The source may then be gone."""


class Registered(NamedTuple):
    """A model or prompt in the registry, with its aliases and versions."""

    name: str
    updated: int
    aliases: Mapping[str, int]
    versions: Mapping[int, Version]
    in_catalog: bool = False
    """The registry is a Unity Catalog, which has no stages."""


class Trace(NamedTuple):
    """An MLflow trace's metadata and, if they were loaded, its spans."""

    id: str
    experiment: str
    time: int
    finished: bool
    metadata: Mapping[str, str]
    tags: Mapping[str, str]
    spans: list[RawSpan] | None = None
    """None if they are not loaded, or are in the trace's span file."""
    unreadable: str | None = None


class Traces(ABC):
    """The interface to a store's traces. Only `with_spans` loads their spans."""

    @abstractmethod
    def one(self, trace_id: str) -> Trace | None: ...

    @abstractmethod
    def of_run(self, run_id: str) -> Iterator[Trace]:
        """Yield the traces that were made in the run, or linked to it, newest first."""

    @abstractmethod
    def of_model(self, model_id: str, limit: int) -> list[Trace]: ...

    @abstractmethod
    def of_experiment(self, experiment: str, during: range | None = None) -> Iterator[Trace]:
        """Yield the traces that started `during` a range of microseconds, or all of them."""

    @abstractmethod
    def traced(self, run_ids: Sequence[str]) -> set[str]:
        """Return those of the runs that may have traces."""

    def of_user(self, experiment: str, user: str) -> Iterator[Trace]:
        return (each for each in self.of_experiment(experiment) if each.metadata.get(USER) == user)

    def linked_run(self, trace: Trace) -> str | None:
        """Return the run that a trace was linked to after it was made, if any."""
        return None

    def with_spans(self, traces: Iterable[Trace]) -> Iterator[Trace]:
        """Load the spans that are in the store itself, and not in a span file."""
        return iter(traces)


def from_millis(millis: object) -> int:
    return int(str(millis or 0)) * 1000


def is_holder(run: Run) -> bool:
    """Return whether the run only holds blobs. A tag alone must not hide a real run from an audit."""
    return HOLDER_TAG in run.tags and run.name == HOLDER_RUN_NAME and not (run.params or run.metrics)


def lineage(run: Run | None, look_up: Callable[[str], Run | None]) -> Iterator[Run]:
    """Yield a run and then its ancestors, from which it inherits params and tags. Stop at a cycle."""
    visited = set()
    while run and run.id not in visited:
        yield run
        visited.add(run.id)
        parent = run.tags.get("mlflow.parentRunId")
        run = look_up(parent) if parent else None


class Backend(ABC):
    """The interface for reading one run and what it refers to, and for writing its tags."""

    address: str
    all_traces: Traces

    @abstractmethod
    def run(self, run_id: str) -> Run | None: ...

    @abstractmethod
    def run_ids(self, prefix: str) -> list[str]:
        """Return a few run ids with this prefix: enough to tell whether it is ambiguous."""

    @abstractmethod
    def logged_model(self, model_id: str) -> LoggedModel | None: ...

    @abstractmethod
    def registered(self, name: str) -> Registered | None:
        """Look up a registered model or prompt."""

    def traces(self, run_id: str) -> Iterator[Trace]:
        return self.all_traces.of_run(run_id)

    @abstractmethod
    def files(self, uri: str) -> Objects: ...

    def cached(self, key: Hashable, read: Callable[[], Findings]) -> Findings:
        """Return `read()`. A caching backend shares the result among runs that use the same key."""
        return read()

    @abstractmethod
    def holder_run(self, run: Run) -> Run:
        """Find or create the holder run, which stores shared blobs beside this run's artifacts."""

    @abstractmethod
    def create_run(self, experiment: str, name: str, tags: Mapping[str, str], time: int) -> Run:
        """Make a run that began and ended at `time`."""

    @abstractmethod
    def runs_with_tag(self, experiment: str, tag: str, value: str) -> list[Run]:
        """Return the runs with this tag, including deleted ones, oldest first."""

    def require_writable(self, run: Run) -> None:  # noqa: B027
        """Raise if the store is known not to let this user change the run."""

    @abstractmethod
    def set_tags(self, run: Run, tags: Mapping[str, str | None]) -> None: ...


class ListingBackend(Backend):
    """A backend that can also list experiments and runs, for fleet audits."""

    lists_full_runs = True
    """Whether listed runs are complete. A server's search leaves out a run's input models."""

    @abstractmethod
    def experiments(self) -> list[Experiment]: ...

    @abstractmethod
    def pages(self, experiments: Sequence[str], query: str | None) -> Iterator[list[Run]]:
        """Yield the matching runs a page at a time, including deleted ones."""

    @abstractmethod
    def by_ids(self, run_ids: Sequence[str]) -> list[Run]: ...
