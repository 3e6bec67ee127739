"""The JSON documents that `tracebench show` prints. A dossier describes one decision."""

from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from tracebench.capsule.crypto.envelope import RunName
from tracebench.capsule.format.steps import Ending, Kind
from tracebench.capsule.read.problems import ProblemReport, Status
from tracebench.capsule.read.proof import Proof
from tracebench.evidence.capture_gap import CaptureGap
from tracebench.evidence.record import Component, State
from tracebench.store.strict_json import Document


class PayloadReport(Document):
    """A request or an output as plain JSON, with the form in which it is kept."""

    form: str
    value: Any = None


class Names(Document):
    """A model's names for its input features and output classes."""

    features: list[Any] | None = None
    classes: list[Any] | None = None
    method: str | None = None


class StepReport(Document):
    """One step of a decision, as plain JSON."""

    number: int
    kind: Kind
    name: str
    request: Any = None
    output: Any = Field(None, description="For a generator or a query, includes its items or rows.")
    error: Any = None
    where: str | None = Field(None, description="The server that answered.")
    ending: Ending = "returned"
    replay: Literal["from_record", "rerun", "not_needed"] = "from_record"
    gap: str | None = None
    parent: int | None = Field(None, description="For a trace's span, the number of the span that it is in.")
    settings: Any = Field(None, description="For a span that calls a model.")
    details: Any = Field(None, description="A span's times, events and other attributes.")
    names: Names | None = None


class StateReport(Document):
    """A value in the application's memory, as a decision found it."""

    name: str
    key: Any = Field(
        None, description="For an item of a table or a set, the key that the decision looked up."
    )
    value: Any = None
    absent: bool = Field(
        False, description="The table or set lacked that key, or its item could not be recorded."
    )

    def is_about(self, subject: str | None) -> bool:
        keys = self.key if isinstance(self.key, list) else [self.key]
        return self.key is not None and any(str(each) == subject for each in keys)


class PartReport(Document):
    """One part of a component in a dossier. A short prompt, config or seed includes its text."""

    state: State
    source: str
    tree: str | None
    text: str | None = None
    has_packages: bool = False


class Inclusion(Document):
    """The Merkle proof that a decision is in a signed segment."""

    capsule: str
    sealed: str
    position: int
    of: int
    root: str
    path: list[str]
    key: str
    trusted: bool
    signed_at: datetime = Field(description="The signer's own claim.")
    stamped_at: datetime | None = Field(None, description="When a timestamp authority saw the segment.")
    timestamped: bool = Field(False, description="The timestamp verifies against the timestamp root.")


class Dossier(Document):
    """Everything that is shown about one decision."""

    id: str
    run: RunName | None = None
    time: datetime = Field(description="The recorder's own claim.")
    origin: str | None
    seed: str | None
    batch: str | None
    batch_size: int | None
    request: PayloadReport
    output: PayloadReport
    components: dict[Component, list[PartReport]] = {}
    gaps: list[CaptureGap] = Field([], description="What the decision used, and was not recorded.")
    proof: Inclusion | None = None
    replay: str | None = Field(None, description="If replayed: `diverged`, `not_replayable` or `passed`.")
    subjects: int = Field(
        0, description="The number of subjects. If over 1, answers are not paired with them."
    )
    steps: list[StepReport] = []
    numbers: dict[str, Any] = Field({}, description="The code's settings then, such as a threshold.")
    state: list[StateReport] = Field([], description="The other values in memory that its code read.")
    session: str | None = Field(None, description="The conversation that the decision is part of.")
    columns: dict[str, Any] | None = Field(None, description="For a table's row, its other cells.")
    ending: Ending = Field("returned", description="If it `raised`, its output describes the error.")
    names: Names | None = None
    run_proof: Proof | None = None
    replayer: str | None = Field(None, description="The replayer that can run it again, if any.")


class Dossiers(Document):
    """The result of `tracebench show`."""

    format: Literal["tracebench/dossiers/v1"] = Field("tracebench/dossiers/v1", alias="schema")
    run: RunName | None = Field(description="Null if the matches are from several runs.")
    verdict: Status
    matches: int
    decisions: list[Dossier]
    proof: Proof | None = None
    problems: list[ProblemReport] = []
    notes: list[str] = []
    searched: list[str] = Field([], description="For a subject: the stores, trackers and files searched.")
    runs_searched: int = 0
    decisions_without_subject: int = 0
    incomplete: list[str] = Field([], description="Why the subject may have decisions in no capsule.")
