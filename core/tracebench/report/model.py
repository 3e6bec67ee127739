"""The audit as data. The JSON report and its schema come from these models."""

from datetime import date, datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from tracebench.capsule.format.verdicts import Outcome, Reason
from tracebench.capsule.read.proof import Proof
from tracebench.evidence.record import Component, Gap, State
from tracebench.settings.config import Level


class Section(BaseModel):
    """The immutable base of every model in a report."""

    model_config = ConfigDict(frozen=True, serialize_by_alias=True, validate_by_name=True)


class RunReport(Section):
    """The run that was audited."""

    tracker: str
    id: str
    name: str


class ProfileReport(Section):
    """The profile that decides which components the run needs, and why it was chosen."""

    name: str
    reason: str


class ComponentReport(Section):
    """The state of one component over a run's decisions, with its expiry and its fix."""

    state: State = Field(description="The worst state over the run's decisions.")
    source: str
    expires: date | None = None
    fix: str | None = None
    expiry_basis: str | None = Field(None, description="A fact, measured drift, or the declared scenario.")
    warning: str | None = None
    gap: Gap | None = Field(
        None, description="A code for the cause, where the state alone does not explain it."
    )
    decisions: int = Field(description="How many decisions have the component in this state.")


class HorizonReport(Section):
    """A run's scores at a given number of days after each decision."""

    days: int
    basis: Literal["observed", "forecast"]
    artifact_coverage_pct: float
    artifact_complete_pct: float
    control_coverage_pct: float
    control_complete_pct: float
    payload_coverage_pct: float
    payload_complete_pct: float
    reconstructable_pct: float
    replay_sufficient_pct: float


class KnownReport(Section):
    """How many of a run's known decisions have their evidence at one horizon."""

    days: int
    replayable: int
    reconstructable: int


UncountedCause = Literal["unfinished", "unreadable", "not_recorded", "no_decisions"]


class UncountedReport(Section):
    """A reason why the number of a run's decisions is unknown."""

    cause: UncountedCause
    what: str
    fix: str | None = None
    file: str | None = Field(None, description="The user's source file, by its path within the application.")
    line: int | None = None


class FixReport(Section):
    """One change that would close gaps, and how much evidence it would restore."""

    components: list[Component]
    fix: str
    gain_pct: float = Field(
        description="The share of all evidence that the fix restores, over all horizons. 0 if no gain is certain."
    )


class GapReport(Section):
    """Something that decisions used, and that was not recorded. Those decisions do not count as replayable."""

    what: str
    fix: str
    file: str | None = Field(description="The user's source file, by its path within the application.")
    line: int | None
    decisions: int


class GateReport(Section):
    """Whether the `--require` gate passed, and the reasons if it did not."""

    days: int
    level: Level
    passed: bool
    reasons: list[str]


class Quoted(Section):
    """The request and both outputs of a decision whose replay differed."""

    request: str
    recorded: str
    replayed: str


class FindingReport(Section):
    """A decision that did not replay `exact`, and why."""

    decision: str
    verdict: Outcome
    reason: str | None
    position: int | None = Field(description="The index of the first differing token, from 0.")
    margin: float | None
    code: Reason | None = None
    quoted: Quoted | None = Field(None, description="Only with --payloads, and never in an attached audit.")


class ReplayReport(Section):
    """A summary of a run's replay verdicts."""

    verdict: Outcome | None = Field(
        description="The last trusted verdict, or `diverged` if any decision still is."
    )
    covered: int = Field(description="How many decisions the last trusted verdict covers.")
    diverged: int = Field(description="Decisions that diverged, and have not replayed `exact` since.")
    problems: list[str] = Field(
        description="Verdicts that are damaged or gone, and so may hide a divergence."
    )
    findings: list[FindingReport] = []
    runtime_differences: list[str] = []
    notes: list[str] = []


class Lasting(Section):
    """Whether a training run's model, code or environment will outlast the horizon."""

    lasts: bool | None = Field(description="Null if it could not be read.")
    state: State
    source: str
    fix: str | None


class UserReport(Section):
    """A run, or a group of traces, that used a model."""

    locator: str = Field(description="The argument to give to `audit-run`.")
    name: str
    traces: int = Field(description="How many of its traces name the model.")


class TrainingReport(Section):
    """The report on a run that trained a model and made no decisions."""

    days: int = Field(description="The farthest horizon, counted from today.")
    model: Lasting
    code: Lasting
    environment: Lasting
    used_by: list[UserReport] | None = Field(
        description="The first 100 runs. Null if the tracker was not searched."
    )
    users: int | None = Field(description="How many runs used the model.")
    unseen_uses: str | None = Field(description="Which uses the tracker cannot show.")

    def parts(self) -> dict[str, Lasting]:
        return {"model": self.model, "code": self.code, "environment": self.environment}


class Audit(Section):
    """The audit of one run, as `tracebench audit-run` reports it."""

    format: Literal["tracebench/audit/v1"] = Field("tracebench/audit/v1", alias="schema")
    run: RunReport
    summary: str
    as_of: datetime
    profile: ProfileReport
    strict: bool
    decisions: int = Field(description="The known decisions. If `uncounted` is not empty, there may be more.")
    uncounted: list[UncountedReport] = Field(
        [], description="Why the number is unknown. The shares of decisions are then 0, and every gate fails."
    )
    known: list[KnownReport] = Field([], description="Counts of the known decisions, at each horizon.")
    erased: int = Field(0, description="Erased decisions that had no gap. They are not among `decisions`.")
    components: dict[Component, ComponentReport]
    horizons: list[HorizonReport]
    gaps: list[GapReport] = Field([], description="Those of the most decisions come first.")
    fixes: list[FixReport]
    notes: list[str]
    gate: GateReport | None = None
    replay: ReplayReport | None = None
    proof: Proof | None = Field(None, description="Null only in an audit that an older release stored.")
    made_decisions: bool | None = Field(
        None,
        description="False for a run that only trained a model. Null if nothing shows whether it made any.",
    )
    runtime_held: bool = Field(
        False, description="Every decision's packages are in its capsule. If false, they are at most listed."
    )
    training: TrainingReport | None = Field(None, description="Set if the run made no decisions.")

    @property
    def has_losses(self) -> bool:
        """Whether the run shows that an unknown number of its decisions is absent."""
        return any(each.cause != "no_decisions" for each in self.uncounted)
