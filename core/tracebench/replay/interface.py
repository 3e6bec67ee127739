"""The interface that a replayer implements. Core finds replayers in the entry-point group `tracebench.replayers`."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tracebench.capsule.format.entry import Entry
from tracebench.capsule.format.verdicts import Isolation, Outcome, Reason, Trait
from tracebench.errors import BadInput, TraceBenchError
from tracebench.process.plugins import plugins
from tracebench.store.versions import why_unreadable


class NotReplayable(TraceBenchError):
    """A decision cannot be replayed. The message is stored in the verdict, so it must not quote a payload."""

    def __init__(self, code: Reason, message: str, private: str | None = None) -> None:
        """`private` is shown only to the user who runs the replay, so it may quote a path or a payload."""
        super().__init__(message)
        self.code, self.private = code, private


class CannotConfine(BadInput):
    """The replay requires isolation by the operating system, and this system has none."""


class ReplayOptions(NamedTuple):
    """The user's choices for a replay. A device or dtype of None means the recorded one."""

    device: str | None = None
    dtype: str | None = None
    trust_code: bool = False
    isolated: bool = True
    """Whether trusted code runs in the clean room."""
    requires_os_isolation: bool = False
    """Whether to refuse to run code unless the operating system can confine it."""
    rebuilt: bool = False
    """Whether the worker runs in a rebuild of the recorded environment, instead of this one."""
    hash_seed: int | None = None
    """The worker's hash seed, for a job that did not set one. None is a random seed."""


class RecordedDecision(NamedTuple):
    """One recorded decision in a batch that is to be replayed."""

    request: Any
    output: Any
    detail: Any
    """Anything else that was recorded for the replay, such as the call's arguments."""


Batch = Sequence[RecordedDecision]


@dataclass(frozen=True)
class Result:
    """The outcome of replaying one decision."""

    outcome: Outcome
    reason: str | None = None
    position: int | None = None
    """The index of the first differing token."""
    margin: float | None = None
    """How far apart the two candidates are there, in logits."""
    candidates: tuple[str, str] | None = None
    """The recorded and the replayed value. They are payload, so they are shown to the user but never stored."""
    output: Any = None
    differences: tuple[str, ...] = ()
    """How this runtime differs from the recorded one."""
    notes: tuple[str, ...] = ()
    """Remarks on the limits of the check."""
    code: Reason | None = None
    private: str | None = None
    """Detail for the user who runs the replay. It is never stored."""
    isolation: Isolation = "no_code"
    step: Mapping[str, Any] | None = None
    """The `number`, `kind` and `name` of the first step that differs. Only its number is ever stored."""
    steps: Mapping[str, int] = field(default_factory=dict)
    """The number of steps of each kind. `model` steps ran again; all others were answered from the record."""
    combination: str = ""
    """The digest of the decision's model, code and call. Core sets this field and the next."""
    trait: Trait | None = None
    """What a probe of this decision found out about its combination."""


APPLICATION = "application"
"""The name of the replayer for whole decisions."""
LOADED, OTHER_MODEL = "loaded.json", "other"
"""Extra keys of `ArtifactFolders`: the folder that holds `loaded.json`, and the model given to `compare`."""
ArtifactFolders = Callable[[str], Path]
"""Returns a folder with verified copies of a component's files. The same files always get the same folder."""


class Replayer(ABC):
    """Runs the recorded batches of one kind of model again, and compares the answers."""

    needs_every_part = False
    """Whether to unpack all the parts of a context, into sibling folders named by their tree digests."""

    def __init__(self, options: ReplayOptions) -> None:
        self.options = options

    def required_packages(self, artifacts: ArtifactFolders) -> Iterable[str]:
        """Name the distributions to install if the capsule does not list the used ones. Empty means all."""
        return ()

    def read_decision(self, entry: Entry) -> RecordedDecision:
        return RecordedDecision._make([*entry.values(), entry.detail()])

    @abstractmethod
    def replay(self, artifacts: ArtifactFolders, batch: Batch) -> list[Result]:
        """Run one whole batch, and return a result for each decision. May raise NotReplayable."""

    # A replay of the user's code is split in two: `warm_up` and `run` in the clean room, and `judge` outside it.

    def warm_up(self, artifacts: ArtifactFolders) -> None:  # noqa: B027
        """Load the model, so that any forbidden access while loading counts against every batch."""

    def for_worker(self, decision: RecordedDecision) -> RecordedDecision:
        """Reduce a decision to the parts that `run` needs."""
        return decision

    def run(self, artifacts: ArtifactFolders, batch: Batch) -> Any:
        """Run a batch, and return plain data for `judge`."""
        return [vars(result) for result in self.replay(artifacts, batch)]

    def judge(self, artifacts: ArtifactFolders, batch: Batch, ran: Any) -> list[Result]:
        """Compare the data that `run` returned with the recorded outputs."""
        return [Result(**fields) for fields in ran]

    def new_answers(self, artifacts: ArtifactFolders, batch: Batch, ran: Any) -> list[tuple[Any, Any]] | None:
        """For `compare`, return each decision's recorded and new answer, or None if they cannot be paired."""
        return None


def artifact_folders(folders: Mapping[str, str]) -> ArtifactFolders:
    """Turn a replay job's mapping of components to folders into `ArtifactFolders`."""

    def folder(component: str) -> Path:
        if component not in folders:
            raise NotReplayable(Reason.NOT_CAPTURED, f"the decision's {component} was not kept")
        return Path(folders[component])

    return folder


def load_replayer(name: str, options: ReplayOptions) -> Replayer:
    if (point := plugins("replayers").get(name)) is None:
        raise NotReplayable(Reason.OTHER_RUNTIME, f"no replayer called '{name}' is installed")
    replayer: Replayer = point.load()(options)
    return replayer


def read_json(file: Path, known: object) -> dict[str, Any]:
    """Read a sealed JSON file whose `schema` must be one of the `known` versions."""
    document: dict[str, Any] = json.loads(file.read_bytes())
    if why := why_unreadable(document, known):
        raise NotReplayable(Reason.OTHER_RUNTIME, f"cannot read the capsule's {file.name}: {why}")
    return document
