"""The types that describe a run's evidence. Trackers fill them in, and `scoring` scores them."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import BinaryIO, Literal, NamedTuple

from tracebench.evidence.capture_gap import CaptureGap


class Component(StrEnum):
    """One of the nine kinds of evidence that a decision needs."""

    MODEL = "model"
    PROMPT = "prompt"
    CONFIG = "config"
    INDEX = "index"
    SEED = "random_seed"
    BATCH = "batch_fingerprint"
    RUNTIME = "runtime_digest"
    REQUEST = "request_input"
    OUTPUT = "reference_output"


ARTIFACTS = (Component.MODEL, Component.PROMPT, Component.CONFIG, Component.INDEX)
CONTROLS = (Component.SEED, Component.BATCH, Component.RUNTIME)
PAYLOADS = (Component.REQUEST, Component.OUTPUT)
ALWAYS_NEEDED = (Component.MODEL, Component.RUNTIME, *PAYLOADS)


class State(StrEnum):
    """How well some evidence is kept. The members are ordered from best to worst."""

    NOT_APPLICABLE = "not_applicable"
    PRESERVED = "preserved"
    STORED = "stored"
    PINNED = "pinned"
    REFERENCE = "reference"
    UNKNOWN = "unknown"
    ERASED = "erased"
    MISSING = "missing"
    LOST = "lost"


class Signal(StrEnum):
    """Positive evidence of what kind of run this is."""

    TABULAR_MODEL = auto()
    CLASSIFIER_MODEL = auto()
    OPAQUE_MODEL = auto()
    MODEL_CALL = auto()
    TOOL_CALL = auto()
    RETRIEVAL = auto()


class Gap(StrEnum):
    """The cause of a gap, where the state alone does not tell it. Logic reads this code, and never `source`."""

    EXTERNAL_MODEL = auto()
    DROPPED = auto()
    UNSEALED = auto()
    UNREAD_TABLE = auto()
    KILLED = auto()
    UNREAD_LOG = auto()
    UNCOUNTED = auto()
    NOT_RECORDED = auto()


CUT_SHORT = (Gap.UNSEALED, Gap.KILLED)
"""The gaps of a job that stopped early. They explain the run's other gaps."""


class Content(NamedTuple):
    """One file that an `Evidence` refers to, not yet read."""

    name: str
    size: int
    open: Callable[[], BinaryIO]


class Logged(NamedTuple):
    """When one version of an artifact was logged, as closely as its tracker can tell."""

    earliest: int
    latest: int
    replaced: "Callable[[], Sequence[Evidence]] | None" = None
    """Reads the previous version, if the tracker keeps it."""


@dataclass(frozen=True, slots=True)
class Evidence:
    """One part of a component, such as a weights file, and how well it is kept. Times are microseconds since 1970."""

    state: State
    source: str
    """Where the part was found, or why it was not, in words for the report."""
    fix: str | None = None
    warning: str | None = None
    name: str | None = None
    """The model's name, as a provider's list of retirements spells it."""
    ends: int | None = None
    """When the part stops being available, if known: at a TTL, a retirement or a loss."""
    collectable: bool = False
    """The run or artifact that holds it is deleted, and may be garbage-collected on any day."""
    history: tuple[int, ...] = ()
    """When each version of a reference's target was made."""
    since: int | None = None
    """When the version that a reference meant became current, if that is known."""
    proved: bool = False
    """The reference's target at the decision's time is known, and still exists."""
    moved: bool = False
    """The reference is known to point to another target now."""
    hosted: bool = False
    untrusted: bool = False
    target: str | None = None
    """The URI or alias that led to this part. A fleet report groups its findings by target."""
    gap: Gap | None = None
    capture_gap: CaptureGap | None = None
    """Set if this is no real part, but a gap in a decision's recording. It is scored with the config, and shown apart."""
    is_count_unknown: bool = False
    """For a request: it stands for an unknown number of decisions. They are scored for their fixes, and never counted."""
    logged: Logged | None = None
    members: int | None = None
    """How many different ids a batch lists."""
    libraries: tuple[str, ...] = ()
    """The packages that can load a model, if known. The requirements must list one of them."""
    packages: frozenset[str] | None = None
    """The packages that a requirements file names."""
    has_packages: bool = False
    """For a runtime: the files of its packages are stored, and not only their names."""
    is_final: bool = False
    """No change to the job closes this gap. `fix` only says why, or what to do instead."""
    in_steps: bool = False
    """The part is in the decision's spans. It may be personal data, so it is stored there, never as a shared file."""
    period: range | None = field(default=None, compare=False)
    """When this version can have been in use, if the run used several versions."""
    contents: Callable[[], Iterator[Content]] | None = field(default=None, compare=False)


Needs = Mapping[Component, tuple[Evidence, ...]]
"""A component counts only when each of its parts does. One with no parts is missing."""


SpanKind = Literal["span", "model", "tool", "retrieval", "memory"]


class Span(NamedTuple):
    """One span of a trace, as plain data."""

    kind: SpanKind
    name: str
    parent: int
    """Its parent's position among the trace's spans, counted from 1. The root has 0."""
    request: object
    output: object
    error: object
    settings: Mapping[str, object]
    """A model call's settings, such as its temperature."""
    details: Mapping[str, object]
    """Its times, events and other attributes."""


class Decision(NamedTuple):
    """One request and its answer, with the evidence that was found for each component."""

    time: int
    needs: Needs
    origin: str | None = None
    """The tracker's own name for it, such as a trace id."""
    request: object = None
    output: object = None
    signals: frozenset[Signal] = frozenset()
    subject: str | None = None
    columns: Mapping[str, object] | None = None
    """The other cells of its row in a table."""
    spans: Callable[[], Sequence[Span]] | None = None
    """For a trace: returns its spans, ordered by start time."""
    session: str | None = None


@dataclass(frozen=True)
class RunIdentity:
    """A run's tracker, id and display name."""

    tracker: str
    id: str
    name: str = ""
    address: str = ""
    """Where the tracker is, without credentials."""


@dataclass
class Activity:
    """A run's activity other than decisions. It distinguishes training from scoring that was not logged."""

    logged_model: bool = False
    used_model: bool = False
    """The run has an input model that it did not train."""
    metrics: Collection[str] = ()
    files: Collection[str] = ()
    labels: Collection[str] = ()
    """Words for the job's purpose: its name, its job type, and its script's file name."""
    code: Evidence | None = None
    """The run's source code."""


class User(NamedTuple):
    """A run, or a group of traces, that used a model."""

    locator: str
    name: str
    traces: int = 0


class Users(NamedTuple):
    """The runs and traces that used the models which one run trained."""

    found: Sequence[User]
    unseen: str | None = None
    """The kinds of use that the tracker cannot show, if any."""


@dataclass
class RunEvidence:
    """All the evidence that an adapter found in one run."""

    started: int
    needs: Needs
    """The evidence that applies to the run as a whole."""
    decisions: Iterable[Decision]
    """A lazy iterator. The fields below are complete only once it is exhausted."""
    signals: set[Signal] = field(default_factory=set)
    blind_spots: dict[Component, Evidence] = field(default_factory=dict)
    """For a component that may be in an unreadable place: the `unknown` evidence to use if no other is found."""
    notes: list[str] = field(default_factory=list)
    asked_model: Evidence | None = None
    """Set when the user named a model, and not the run that made it."""
    deleted: bool = False
    activity: Activity = field(default_factory=Activity)
    is_sealed: Callable[[str], bool] = lambda origin: False
    """Whether a decision is already in a capsule, so that the tracker can skip it. `seal` sets this first."""
    captured: Callable[[], Collection[int]] = tuple
    """The sizes of the batches and sets of decisions that the job captured. A table with as many rows is a copy."""

    def add_blind_spot(self, components: Iterable[Component], why: str | Evidence) -> None:
        """Note a place that could not be read, and may hold evidence for these components."""
        unknown = Evidence(State.UNKNOWN, why) if isinstance(why, str) else why
        self.notes.append(unknown.source)
        for component in components:
            self.blind_spots.setdefault(component, unknown)
