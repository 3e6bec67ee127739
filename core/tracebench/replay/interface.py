"""What a replayer provides. Core finds them in the entry-point group `tracebench.replayers`."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tracebench.capsule.format.entry import Entry
from tracebench.capsule.format.verdicts import Isolation, Outcome, Reason
from tracebench.errors import TraceBenchError
from tracebench.process.plugins import plugins
from tracebench.store.versions import why_unreadable


class NotReplayable(TraceBenchError):
    """A replay blocker. Its message goes into the attached verdict, so it quotes no payload."""

    def __init__(self, code: Reason, message: str, private: str | None = None) -> None:
        """`private` is shown only to whoever replays, so it may quote a path or a payload."""
        super().__init__(message)
        self.code, self.private = code, private


class ReplayOptions(NamedTuple):
    """The user's choices for a replay. A device or dtype of None means the recorded one."""

    device: str | None = None
    dtype: str | None = None
    trust_code: bool = False
    isolated: bool = True
    """Whether trusted code runs in the clean room."""
    requires_os_isolation: bool = False
    """Whether to run nothing where the operating system cannot confine it."""
    rebuilt: bool = False
    """Whether the worker runs in the recorded environment, and not in this one."""


class RecordedDecision(NamedTuple):
    """One recorded decision in a batch that is to be replayed."""

    request: Any
    output: Any
    detail: Any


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
    """The recorded and the replayed value.

    They are payload, so they are shown to the user and never attached.
    """
    output: Any = None
    differences: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    """What was and was not checked."""
    code: Reason | None = None
    private: str | None = None
    """More about the reason, for whoever replays. It is never attached."""
    isolation: Isolation = "no_code"
    step: Mapping[str, Any] | None = None
    """The `number`, `kind` and `name` of the first step that differs. Only its number is ever stored."""
    steps: Mapping[str, int] = field(default_factory=dict)
    """How many steps of each kind were taken. A `model` ran again, and every other came from the record."""


APPLICATION = "application"
"""The replayer of whole decisions."""
LOADED, OTHER_MODEL = "loaded.json", "other"
"""Beside the components, a replay job may name the folder of a part that has this file, and that of a model to compare."""
ArtifactFolders = Callable[[str], Path]
"""Returns a folder with verified copies of a component's files. The same files always get the same folder."""


class Replayer(ABC):
    """Runs the recorded batches of one kind of model again, and compares the answers."""

    needs_every_part = False
    """Whether every part of a context is unpacked, each into a folder beside the others that is named by its tree."""

    def __init__(self, options: ReplayOptions) -> None:
        self.options = options

    def required_packages(self, artifacts: ArtifactFolders) -> Iterable[str]:
        """The distributions that a call needs, for a runtime that does not say which were used. With none, all are taken."""
        return ()

    def read_decision(self, entry: Entry) -> RecordedDecision:
        return RecordedDecision._make([*entry.values(), entry.detail()])

    @abstractmethod
    def replay(self, artifacts: ArtifactFolders, batch: Sequence[RecordedDecision]) -> list[Result]:
        """Run one whole batch, and give a result for each member. Raises NotReplayable."""

    # A replay of the user's code is split in two: `warm_up` and `run` in the clean room, and `judge` outside it.

    def warm_up(self, artifacts: ArtifactFolders) -> None:  # noqa: B027
        """Load the model, so that what it tries while loading counts against every batch."""

    def for_worker(self, member: RecordedDecision) -> RecordedDecision:
        """What `run` needs to know of a decision."""
        return member

    def run(self, artifacts: ArtifactFolders, batch: Sequence[RecordedDecision]) -> Any:
        """Run a batch, and return plain data for `judge`."""
        return [vars(result) for result in self.replay(artifacts, batch)]

    def judge(self, artifacts: ArtifactFolders, batch: Sequence[RecordedDecision], ran: Any) -> list[Result]:
        return [Result(**fields) for fields in ran]

    def new_answers(
        self, artifacts: ArtifactFolders, batch: Sequence[RecordedDecision], ran: Any
    ) -> list[tuple[Any, Any]] | None:
        """For a comparison, each member's recorded and new answer. None if they cannot be paired."""
        return None


def artifact_folders(folders: Mapping[str, str]) -> ArtifactFolders:
    """The artifacts of a replay job, which names each component's folder."""

    def folder(component: str) -> Path:
        if component not in folders:
            raise NotReplayable(Reason.NOT_CAPTURED, f"its {component} was not kept")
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
        raise NotReplayable(Reason.OTHER_RUNTIME, f"its {file.name}: {why}")
    return document
