"""The sentences and cells that every format of a fleet's report shares."""

import heapq
from collections.abc import Iterable, Iterator
from fractions import Fraction

from tracebench.evidence.record import CUT_SHORT, Gap, State
from tracebench.report.counts import count_phrase
from tracebench.report.fleet_model import Cause, Expiry, Fleet, RunRow
from tracebench.report.formats import format_pct, gap_sentence, gate_sentence, located
from tracebench.scoring.sufficiency import percent
from tracebench.text.safe_text import counted

HORIZON_HEADER = ("Horizon", "Replayable decisions", "Runs", "Reconstructable decisions", "Runs")
CALENDAR_HEADER = ("From", "What expires", "Runs", "Decisions", "Basis")
CAUSES_HEADING = "Causes of gaps, the most useful fix first"
TRAINING_HEADER = ("Run", "Id", "Model", "Code", "Environment")
_PROBLEM_BY_STATE = {
    State.MISSING: "no {components}",
    State.REFERENCE: "only a mutable reference to the {components}",
    State.LOST: "lost {components}",
    State.ERASED: "{components} erased",
    State.UNKNOWN: "{components} that could not be read",
    State.STORED: "{components} with no trusted digest, or about to expire",
}


def cause_sentence(cause: Cause) -> str:
    runs, verb = counted(cause.runs, "run"), "has" if cause.runs == 1 else "have"
    if cause.gap is Gap.NOT_RECORDED:
        return f"{runs} {verb} a gap: {cause.target}"
    if cause.gap is Gap.UNCOUNTED:
        return f"{runs} {verb} an unknown number of decisions that were not recorded: {cause.target}"
    if not cause.components:
        return f"{runs} could not be read"
    if cause.gap in CUT_SHORT:
        return f"{runs} {verb} an unfinished recording: the job was killed, or is still running"
    problem = _PROBLEM_BY_STATE.get(cause.state, "{components} that will not last")
    target = f": {cause.target}" if cause.target else ""
    return f"{runs} {verb} {problem.format(components=', '.join(cause.components))}{target}"


def gain_sentence(cause: Cause) -> str:
    if not cause.gain:
        is_unknown = cause.state is State.UNKNOWN or not cause.decisions
        return "The gain is unknown" if is_unknown else "Nothing closes this gap"
    others = cause.decisions - cause.saves
    helps = f"closes one of several gaps in {counted(others, 'more decision' if cause.saves else 'decision')}"
    saves = f"saves {counted(cause.saves, 'decision')}"
    return "The fix " + " and ".join(text for text, count in ((saves, cause.saves), (helps, others)) if count)


def training_sentence(fleet: Fleet) -> str:
    return (
        f"{counted(fleet.training_runs, 'run')} only trained a model. In {fleet.training_at_risk:,} of them, "
        f"the model, its code or its environment may not last {counted(fleet.horizons[-1].days, 'more day')}"
    )


def training_cells(rows: Iterable[RunRow], most: int) -> list[list[str]]:
    """Return a table row for each run that made no decisions, the most at risk first."""
    found = ((row.label, row.audit.training.parts()) for row in rows if row.audit and row.audit.training)
    return [
        [label.run.name, label.locator, *("lasts" if each.lasts else each.state for each in parts.values())]
        for label, parts in heapq.nsmallest(
            most, found, lambda run: [bool(each.lasts) for each in run[1].values()]
        )
    ]


def expiry_cells(expiry: Expiry) -> list[str]:
    what = f"{expiry.component} {expiry.target or ''}".strip()
    return [str(expiry.day), what, f"{expiry.runs:,}", f"{expiry.decisions:,}", expiry.basis]


def decision_share(decisions: int, fleet: Fleet) -> str:
    """Format a count as a share of all decisions, unless their number is unknown."""
    if fleet.uncounted_runs:
        return f"{decisions:,} of {fleet.decisions:,} known"
    return format_pct(percent(Fraction(decisions, fleet.decisions or 1)))


def decision_count(row: RunRow) -> str:
    return count_phrase(row.audit.decisions, row.audit.uncounted) if row.audit else "unknown"


def horizon_cells(fleet: Fleet) -> list[list[str]]:
    def cell(decisions: int) -> str:
        share = decision_share(decisions, fleet)
        return share if fleet.uncounted_runs else f"{decisions:,} ({share})"

    return [
        [
            f"{horizon.days} days",
            cell(horizon.replayable_decisions),
            f"{horizon.replayable_runs:,}",
            cell(horizon.reconstructable_decisions),
            f"{horizon.reconstructable_runs:,}",
        ]
        for horizon in fleet.horizons
    ]


def alerts(fleet: Fleet) -> Iterator[tuple[str, bool]]:
    """Yield the alerts to show beside the summary, each with whether it is bad news."""
    if fleet.gate:
        yield gate_sentence(fleet.gate), not fleet.gate.passed
    if fleet.replays:
        verdicts = ", ".join(f"{runs:,} {verdict}" for verdict, runs in fleet.replays.items())
        yield f"Runs by replay verdict: {verdicts}", "diverged" in fleet.replays or bool(fleet.failed_replays)
    if fleet.sealed_decisions:
        yield f"Sealed {counted(fleet.sealed_decisions, 'decision')} after the fact", False
    if fleet.unknown_runs:
        yield f"{counted(fleet.unknown_runs, 'run')} could not be read", True
    if fleet.failed_steps:
        yield f"{counted(fleet.failed_steps, 'step')} of sealing, replaying or attaching failed", True


def scope_sentence(fleet: Fleet) -> str:
    unchanged = f"; {fleet.unchanged_runs:,} unchanged since the last audit" if fleet.unchanged_runs else ""
    return f"{fleet.scope}, as of {fleet.as_of.date()}{', strict' if fleet.strict else ''}{unchanged}"


def decisions_with_gaps(row: RunRow, fleet: Fleet) -> int:
    complete = row.replayable if fleet.level == "replayable" else row.reconstructable
    return row.audit.decisions - complete[-1] if row.audit else 0


def is_alarming(row: RunRow) -> bool:
    return bool(not row.audit or row.failures or (row.audit.proof and row.audit.proof.state == "failed"))


def worst_runs(rows: Iterable[RunRow], fleet: Fleet, most: int) -> list[RunRow]:
    """Return the worst runs: those that failed or diverged, then failed gates, then by decisions lost or lacking evidence."""
    deciding = (row for row in rows if is_alarming(row) or not (row.audit and row.audit.training))
    return heapq.nlargest(
        most,
        deciding,
        key=lambda row: (
            is_alarming(row),
            bool(gate_failure(row)),
            bool(row.audit and row.audit.has_losses),
            decisions_with_gaps(row, fleet),
            row.is_count_unknown,
        ),
    )


def gate_failure(row: RunRow) -> str:
    gate = row.audit.gate if row.audit else None
    return f"fails the gate: {'; '.join(gate.reasons)}" if gate and not gate.passed else ""


def problem_summary(row: RunRow, fleet: Fleet) -> str:
    if row.audit is None:
        return f"unknown: {row.error}"
    replay = row.audit.replay
    gaps = dict.fromkeys(each for cause in row.causes if cause.decisions for each in cause.components)
    found = [f"{replay.diverged:,} DIVERGED"] if replay and replay.diverged else []
    if replay and replay.verdict == "not_replayable":
        found.append("not replayable")
    found += [f"decisions: {decision_count(row)} ({located(each)})" for each in row.audit.uncounted[:1]]
    if gaps:
        total = counted(row.audit.decisions, "decision")
        found.append(f"{decisions_with_gaps(row, fleet):,} of {total} lack {', '.join(gaps)}")
    found += [f"not recorded: {gap_sentence(gap, row.audit)}" for gap in row.audit.gaps[:1]]
    return "; ".join(filter(None, [*row.failures, *found, gate_failure(row)]))
