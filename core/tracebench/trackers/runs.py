"""`TrackedRun`: one open run in a tracker."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tracebench.errors import NoSuchRun
from tracebench.evidence.findings import Findings
from tracebench.evidence.names import Names
from tracebench.evidence.record import Component, RunEvidence, RunIdentity, Users
from tracebench.store import instants
from tracebench.store.objects import Objects

CLAIM_LABEL = "capsule."
"""The prefix of a claim: the label that announces a recording, and says where its files are."""
UNTRIED_LABEL = "untried"
"""The label with a code for why the job could not replay a sample of its decisions."""


class BlobHolder(NamedTuple):
    """The run or artifact in which a tracker keeps blobs: large files, such as models, that capsules share."""

    id: str
    """Core saves this in the run's claim, and later passes it to `TrackedRun.holder`."""
    files: Objects
    deleted: bool = False
    ends: int | None = None
    """When its TTL runs out, in microseconds since 1970."""
    commit: Callable[[Mapping[str, Path]], str] | None = None
    """For a holder that cannot be changed: create a new holder with the given files, and return its id."""


class TrackedRun(ABC):
    """One run in a tracker, from which core reads evidence and to which it attaches capsules.

    Core writes three things: *attachments* (files), *labels* (short searchable texts) and *blobs*.
    Every method must translate the errors of the tracker's library into a `TraceBenchError`.
    """

    identity: RunIdentity
    locator: str | None = None
    """The run's name on the command line, if its tracker cannot tell that from `identity`."""
    has_unique_id = True
    """False if two runs can share an id. A local recording under this id may then belong to another run."""
    fixes: Mapping[Component, str]
    """For each component, the line of code that logs it to this tracker. Reports show it beside a gap."""
    origin: str | None = None
    """The id of one decision, such as a trace, if the user named it. `evidence` then has only that decision."""

    @abstractmethod
    def evidence(self, names: Names) -> RunEvidence:
        """Read what the job logged. `names` says which params, files and columns hold which component."""

    @abstractmethod
    def attachments(self) -> Objects:
        """Return TraceBench's folder among the run's files."""

    @abstractmethod
    def labels(self) -> Mapping[str, str]:
        """Return the labels that `set_labels` has put on the run."""

    @abstractmethod
    def set_labels(self, labels: Mapping[str, str | None]) -> None:
        """Set these labels and keep the others. None removes a label."""

    @abstractmethod
    def require_writable(self) -> None:
        """Raise if the tracker would refuse attachments, so that none is left half written."""

    @abstractmethod
    def holder(self, holder_id: str) -> BlobHolder | None:
        """Open the blob holder with this id, or return None if it is gone."""

    @abstractmethod
    def current_holder(self) -> BlobHolder:
        """Return the holder for new blobs, creating it if there is none."""

    # The remaining methods need no override.

    def refresh(self) -> None:  # noqa: B027
        """Forget cached labels and attachments, since another process may have changed them."""

    def users(self) -> Users | None:
        """Find the runs that used a model logged by this run. Return None if the tracker cannot be searched."""
        return None

    def on_capsule_finished(self, files: Mapping[str, Path]) -> None:  # noqa: B027
        """Receive a recording's permanent files once all are attached, for example to log them as an artifact."""

    def stale_copies(self) -> list[str]:
        """Describe each copy of the attachments that the tracker has not updated, so that `erase` can warn."""
        return []

    @staticmethod
    def is_claim(label: str) -> bool:
        """Return whether a label announces a recording. An audit needs these labels to find the run's capsules."""
        return label.startswith(CLAIM_LABEL)

    @staticmethod
    def is_permanent(key: str) -> bool:
        """Return whether an attachment is a manifest or a ledger, which never changes and has no personal data."""
        return key.startswith("capsules/") and key.endswith(("capsule.json", "ledger.log"))


class NoSuchDecision(NoSuchRun):
    """The tracker has no trace with the given id. The capsule of one of `runs` may still hold that decision."""

    def __init__(self, message: str, runs: Iterator[TrackedRun]) -> None:
        super().__init__(message)
        self.runs = runs


class TracedRequest(NamedTuple):
    """A request that a tracker is tracing, with its user if that is known yet."""

    trace_id: str
    user: str | None


class ActiveRun:
    """The run that a job is logging to, as seen from inside the job. Creating one must not contact the tracker.

    The methods after `open` are called under autologging. A tracker overrides those that it needs.
    """

    locator: str | None = None
    """The run's name on the command line, if its id is not enough."""
    has_one_writer = False
    """Whether only the process that started the run can attach files to it while it is open."""

    def __init__(self, identity: RunIdentity, open_run: Callable[[], TrackedRun]) -> None:
        self.identity, self._open_run = identity, open_run
        self.key: Hashable = identity.id
        """Tells this run from the other runs of the process."""

    def open(self) -> TrackedRun:
        return self._open_run()

    def flush(self) -> None:
        """Make everything that the job has logged readable."""

    def evidence(self, names: Names, in_job: Findings, loaded: Mapping[str, Findings]) -> RunEvidence:
        """Read the run's evidence, on top of what was seen `in_job`. `loaded` has each URI that the job loaded."""
        return RunEvidence(instants.now(), in_job.needs(), ())

    def link_traces(self, trace_ids: Iterable[str]) -> None:
        """Make sure that the tracker lists these traces under this run."""

    def rival_keys(self) -> Sequence[Hashable]:
        """Return the keys of all open runs, this one too, if a decision made now could belong to any of them."""
        return ()

    def enclosing_request(self) -> TracedRequest | None:
        """Return the traced request that the calling code is inside. Erasing it also erases the calls made in it."""
        return None

    def final_labels(self, loaded_uris: Sequence[str]) -> Mapping[str, str]:
        """Return the labels to set when the run ends."""
        return {}

    def why_unaudited(self) -> str | None:
        """Return the reason, if an audit made inside this job would mislead."""
        return None

    def wait_for_uploads(self) -> None:
        """Block until all attachments have reached the tracker, if its library uploads in the background."""

    def end(self) -> None:
        """End a run that `TrackerHooks.open_run` opened."""
