"""A fleet's audit as data. The JSON report and its schema come from these models."""

from collections.abc import Callable, Iterable
from datetime import date, datetime
from typing import Literal

from pydantic import Field

from tracebench.evidence.record import Component, Gap, State
from tracebench.report.model import Audit, GateReport, RunReport, Section
from tracebench.settings.config import Level


class RunLabel(Section):
    """The details that identify a run in a fleet's report."""

    run: RunReport
    locator: str = Field(description="The argument to give to `audit-run`.")
    started: datetime


class Cause(Section):
    """A reason why decisions do not count at the farthest horizon, which one change would fix."""

    components: list[Component]
    state: State
    target: str | None = Field(description="The name that was followed, such as an alias.")
    fix: str
    runs: int = 1
    decisions: int
    saves: int = Field(description="Decisions that have no other gap.")
    gain: float = Field(description="The affected decisions, each split equally among its causes.")
    examples: list[str] = []
    gap: Gap | None = None


class Expiry(Section):
    """Evidence that will stop counting on a given day, and how many runs and decisions rely on it."""

    day: date
    component: Component
    target: str | None
    basis: str
    runs: int = 1
    decisions: int


class RunRow(Section):
    """One run's audit, and its share of the fleet's totals."""

    label: RunLabel
    error: str | None = Field(
        None, description="Why the run could not be read. The number of its decisions is then unknown."
    )
    audit: Audit | None = None
    replayable: list[int] = Field([], description="Its replayable decisions, at each horizon.")
    reconstructable: list[int] = []
    causes: list[Cause] = []
    expiries: list[Expiry] = []
    sealed: int | None = Field(None, description="Decisions that this audit sealed.")
    failures: list[str] = Field([], description="Errors in sealing, replaying or attaching.")

    @property
    def is_count_unknown(self) -> bool:
        return self.audit is None or bool(self.audit.uncounted)


class FleetHorizon(Section):
    """How many of a fleet's runs and decisions are replayable or reconstructable at one horizon."""

    days: int
    replayable_runs: int
    replayable_decisions: int
    replay_sufficient_pct: float
    reconstructable_runs: int
    reconstructable_decisions: int
    reconstructable_pct: float


class Outlook(Section):
    """How many runs need a component, how many have it today, and on which days they lose it."""

    needed: int
    held: int
    losses: dict[date, int]


class Fleet(Section):
    """The audit of many runs, as `tracebench audit` reports it."""

    format: Literal["tracebench/fleet/v1"] = Field("tracebench/fleet/v1", alias="schema")
    scope: str
    summary: str
    as_of: datetime
    level: Level
    strict: bool
    run_count: int
    unknown_runs: int = Field(description="Runs that could not be read.")
    uncounted_runs: int = Field(
        0,
        description="Runs whose number of decisions is unknown, including `unknown_runs`. If any, the shares are 0.",
    )
    unchanged_runs: int = Field(description="Runs whose previous audit was still valid.")
    failed_steps: int
    failed_replays: int = Field(
        description="Runs that this audit replayed, and that diverged or could not be run."
    )
    decisions: int = Field(description="The known decisions.")
    sealed_decisions: int
    horizons: list[FleetHorizon]
    causes: list[Cause] = Field(description="The most useful fix first.")
    calendar: list[Expiry] = Field(description="Grouped by month, each with its earliest day.")
    components: dict[Component, Outlook]
    replays: dict[str, int] = Field(description="Runs by their replay verdict.")
    proofs: dict[str, int] = Field({}, description="Runs by their proof state.")
    training_runs: int = Field(0, description="Runs that made no decisions. They have no causes.")
    training_at_risk: int = Field(
        0, description="Training runs whose model, code or environment may not last."
    )
    gate: GateReport | None
    notes: list[str]
    runs: list[RunRow] = []


Rows = Callable[[], Iterable[RunRow]]
"""Each call streams a fleet's rows from the start."""
