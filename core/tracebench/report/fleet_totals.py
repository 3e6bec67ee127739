"""Adds up a fleet's rows, in memory that does not grow with their number."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import date
from fractions import Fraction

from tracebench.capsule.format.verdicts import PASSING
from tracebench.evidence.record import CUT_SHORT, Component, Gap, State
from tracebench.report.fleet_model import Cause, Expiry, Fleet, FleetHorizon, Outlook, RunRow
from tracebench.report.model import Audit, ComponentReport, GateReport
from tracebench.scoring.sufficiency import percent
from tracebench.settings.config import Settings
from tracebench.store import instants
from tracebench.text.safe_text import counted

_MAX_CAUSES = 5000
_CAUSES_SHOWN = 100
_CALENDAR_SHOWN = 100
_EXAMPLES = 3
_UNREAD = Cause(
    components=[],
    state=State.UNKNOWN,
    target=None,
    fix="restore access, and audit again",
    decisions=0,
    saves=0,
    gain=0,
)
_CauseKey = tuple[State, str | None, str, Gap | None, tuple[Component, ...]]
"""A cause's state, target, fix and gap, and its components if they could not be read."""


def _counts_today(report: ComponentReport, strict: bool, today: date) -> bool:
    states = (State.PRESERVED,) if strict else (State.PRESERVED, State.STORED, State.PINNED, State.REFERENCE)
    return report.state in states and (report.expires is None or report.expires >= today)


class Outlooks:
    """Accumulates each component's `Outlook` over the audits of many runs."""

    def __init__(self, today: date) -> None:
        self._today = today
        self._needed: Counter[Component] = Counter()
        self._ends: dict[Component, Counter[date | None]] = defaultdict(Counter)

    def add(self, audit: Audit | None) -> None:
        for component in Component:
            report = audit.components[component] if audit else None
            self._needed[component] += not report or report.state is not State.NOT_APPLICABLE
            if audit and report and _counts_today(report, audit.strict, self._today):
                self._ends[component][report.expires] += 1

    def result(self) -> dict[Component, Outlook]:
        return {
            component: Outlook(
                needed=self._needed[component],
                held=self._ends[component].total(),
                losses=dict(sorted((day, runs) for day, runs in self._ends[component].items() if day)),
            )
            for component in Component
        }


@dataclass
class _Sum:
    """The running totals of one cause, or of one entry in the expiry calendar."""

    runs: int = 0
    decisions: int = 0
    saves: int = 0
    gain: float = 0
    first: date = date.max
    components: set[Component] = field(default_factory=set)
    examples: list[str] = field(default_factory=list)


def _cause_order(key: _CauseKey, total: _Sum) -> tuple[float, ...]:
    """Sort unfinished jobs and uncounted calls first, and then by how much the fix gains."""
    return key[3] not in (*CUT_SHORT, Gap.UNCOUNTED), -total.saves, -round(total.gain, 6), -total.runs


class Totals:
    """Accumulates the rows of a fleet's runs, and builds the `Fleet` report from them."""

    def __init__(self, settings: Settings, today: int, is_replaying: bool) -> None:
        self._is_replaying = is_replaying
        self._settings, self._today, self._days = settings, today, settings.all_horizons()
        self._counts: Counter[object] = Counter()
        self._replays: Counter[str] = Counter()
        self._proofs: Counter[str] = Counter()
        self._causes: dict[_CauseKey, _Sum] = defaultdict(_Sum)
        self._calendar: dict[tuple[date, Component, str, str], _Sum] = defaultdict(_Sum)
        self._last_day = date.max
        self._outlooks = Outlooks(instants.day_of(today))

    def add(self, row: RunRow) -> None:
        audit, counts = row.audit, self._counts
        decisions = audit.decisions if audit else 0
        counts.update(
            runs=1, decisions=decisions, unknown=not audit, sealed=row.sealed or 0, failed=len(row.failures)
        )
        counts.update(
            uncounted=row.is_count_unknown, losing=bool(audit and audit.has_losses), deciding=bool(decisions)
        )
        for level, complete in (("replayable", row.replayable), ("reconstructable", row.reconstructable)):
            for days, count in zip(self._days, complete, strict=False):
                counts[level, days, "decisions"] += count
                counts[level, days, "runs"] += 0 < count == decisions and not row.is_count_unknown
                counts[level, days, "lacking runs"] += count < decisions
        counts["failing"] += bool(audit and audit.gate and not audit.gate.passed)
        if audit and audit.replay:
            self._replays[audit.replay.verdict or "untrusted"] += 1
            counts["failed replays"] += self._is_replaying and audit.replay.verdict not in PASSING
        if audit and audit.training:
            counts["training"] += 1
            counts["at risk"] += not all(each.lasts for each in audit.training.parts().values())
        if audit and audit.proof:
            self._proofs[audit.proof.state] += 1
        self._outlooks.add(audit)
        for cause in row.causes if audit else [_UNREAD]:
            self._add_cause(cause, row.label.locator)
        for expiry in row.expiries:
            self._add_expiry(expiry)

    def _add_cause(self, cause: Cause, locator: str) -> None:
        # Unreadable components all get the same advice, so tell their causes apart by component.
        unread = tuple(cause.components) if cause.state is State.UNKNOWN and not cause.gap else ()
        key = (cause.state, cause.target, cause.fix, cause.gap, unread)
        if key not in self._causes and len(self._causes) >= _MAX_CAUSES:
            key = (cause.state, "various", "see each run's audit", None, ())
        total = self._causes[key]
        total.runs, total.decisions = total.runs + 1, total.decisions + cause.decisions
        total.saves, total.gain = total.saves + cause.saves, total.gain + cause.gain
        total.components.update(cause.components)
        if len(total.examples) < _EXAMPLES:
            total.examples.append(locator)

    def _add_expiry(self, expiry: Expiry) -> None:
        if (month := expiry.day.replace(day=1)) > self._last_day:
            return
        total = self._calendar[month, expiry.component, expiry.target or "", expiry.basis]
        total.runs, total.decisions = total.runs + 1, total.decisions + expiry.decisions
        total.first = min(total.first, expiry.day)
        if len(self._calendar) > 2 * _MAX_CAUSES:
            kept = sorted(self._calendar)[:_MAX_CAUSES]
            self._calendar = defaultdict(_Sum, {key: self._calendar[key] for key in kept})
            self._last_day = kept[-1][0]

    def _share(self, decisions: int) -> float:
        """Return a share of all decisions, or 0 if their number is unknown."""
        counts = self._counts
        return 0.0 if counts["uncounted"] else percent(Fraction(decisions, counts["decisions"] or 1))

    def _horizon(self, days: int) -> FleetHorizon:
        counts = self._counts
        replayable = counts["replayable", days, "decisions"]
        reconstructable = counts["reconstructable", days, "decisions"]
        return FleetHorizon(
            days=days,
            replayable_runs=counts["replayable", days, "runs"],
            replayable_decisions=replayable,
            replay_sufficient_pct=self._share(replayable),
            reconstructable_runs=counts["reconstructable", days, "runs"],
            reconstructable_decisions=reconstructable,
            reconstructable_pct=self._share(reconstructable),
        )

    def _summary(self) -> str:
        counts = self._counts
        if not counts["uncounted"]:
            return self._known_summary("decision")
        runs = counted(counts["uncounted"], "run")
        fate = "lost" if counts["losing"] == counts["uncounted"] else "more"
        count = f"Decisions: {counts['decisions']:,} known, and an unknown number {fate} in {runs}."
        if not counts["decisions"]:
            return count
        score = self._known_summary("known decision")
        return f"{count} {score}" if counts["losing"] or counts["unknown"] else f"{score} {count}"

    def _known_summary(self, noun: str) -> str:
        counts, level, days = self._counts, self._settings.level, self._days[-1]
        runs, decisions = counts["deciding"], counts["decisions"]
        lacking = decisions - counts[level, days, "decisions"]
        what = "a replay" if level == "replayable" else "a reconstruction"
        if not runs:
            return "No run made a decision: each only trained a model."
        if not lacking:
            return f"At {counted(days, 'day')}, every {noun} of {counted(runs, 'run')} has the evidence for {what}."
        return (
            f"At {counted(days, 'day')}, {lacking:,} of {counted(decisions, noun)} "
            f"{'lacks' if lacking == 1 else 'lack'} the evidence for {what}, "
            f"in {counts[level, days, 'lacking runs']:,} of {counted(runs, 'run')}."
        )

    def _gate(self) -> GateReport | None:
        if self._settings.require is None:
            return None
        found = (("failing", "did not pass"), ("unknown", "could not be read"))
        reasons = [
            f"{counted(self._counts[name], 'run')} {what}" for name, what in found if self._counts[name]
        ]
        if self._counts["training"]:
            reasons[0] += f" ({self._counts['training']:,} made no decisions)"
        return GateReport(
            days=self._settings.require, level=self._settings.level, passed=not reasons, reasons=reasons
        )

    def fleet(self, scope: str, unchanged: int, notes: list[str]) -> Fleet:
        counts = self._counts
        causes = sorted(self._causes.items(), key=lambda each: _cause_order(*each))
        calendar = sorted(
            self._calendar.items(), key=lambda each: (each[1].first, -each[1].decisions, each[0])
        )
        extra_notes = []
        if len(causes) > _CAUSES_SHOWN:
            extra_notes.append(f"only the first {_CAUSES_SHOWN} of {len(causes):,} causes are listed")
        if self._is_replaying and (left_out := counts["runs"] - counts["unknown"] - self._replays.total()):
            extra_notes.append(f"{counted(left_out, 'run')} had no capsule that could be replayed")
        deciding = self._proofs - Counter(no_replayer=counts["training"])
        states = sorted(deciding.most_common(), key=lambda each: each[0] != "failed")
        proofs = ", ".join(f"{runs:,} {state}" for state, runs in states)
        sentences = [self._summary(), f"Proof: {proofs}."] if proofs else [self._summary()]
        return Fleet(
            scope=scope,
            summary=" ".join(reversed(sentences) if deciding["failed"] else sentences),
            as_of=instants.to_datetime(self._today),
            level=self._settings.level,
            strict=self._settings.strict,
            run_count=counts["runs"],
            unknown_runs=counts["unknown"],
            uncounted_runs=counts["uncounted"],
            unchanged_runs=unchanged,
            failed_steps=counts["failed"],
            failed_replays=counts["failed replays"],
            decisions=counts["decisions"],
            sealed_decisions=counts["sealed"],
            horizons=list(map(self._horizon, self._days)),
            causes=[
                Cause(
                    components=[component for component in Component if component in total.components],
                    state=state,
                    target=target,
                    fix=fix,
                    runs=total.runs,
                    decisions=total.decisions,
                    saves=total.saves,
                    gain=round(total.gain, 3),
                    examples=total.examples,
                    gap=gap,
                )
                for (state, target, fix, gap, _), total in causes[:_CAUSES_SHOWN]
            ],
            calendar=[
                Expiry(
                    day=total.first,
                    component=component,
                    target=target or None,
                    basis=basis,
                    runs=total.runs,
                    decisions=total.decisions,
                )
                for (_, component, target, basis), total in calendar[:_CALENDAR_SHOWN]
            ],
            components=self._outlooks.result(),
            replays=dict(self._replays.most_common()),
            proofs=dict(self._proofs.most_common()),
            training_runs=counts["training"],
            training_at_risk=counts["at risk"],
            gate=self._gate(),
            notes=notes + extra_notes,
        )
