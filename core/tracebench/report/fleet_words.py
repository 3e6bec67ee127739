"""The sentences and cells that every format of a fleet's report shares."""

import heapq
from collections.abc import Iterable, Iterator

from tracebench.evidence.record import State
from tracebench.report.fleet_model import Cause, Expiry, Fleet, FleetHorizon, RunRow
from tracebench.report.formats import gate_sentence, share
from tracebench.safe_text import counted

HORIZON_HEADER = ("Horizon", "Replayable decisions", "Runs", "Reconstructable decisions", "Runs")
_TROUBLE = {
    State.MISSING: "no {components}",
    State.REFERENCE: "only a movable name for the {components}",
    State.LOST: "lost {components}",
    State.ERASED: "{components} erased",
    State.UNKNOWN: "{components} that could not be read",
    State.STORED: "{components} with no trusted digest, or about to expire",
}


def cause_sentence(cause: Cause) -> str:
    runs, verb = counted(cause.runs, "run"), "has" if cause.runs == 1 else "have"
    if not cause.components:
        return f"{runs} could not be read"
    trouble = _TROUBLE.get(cause.state, "{components} that will not last").format(
        components=", ".join(cause.components)
    )
    return f"{runs} {verb} {trouble}" + (f": {cause.target}" if cause.target else "")


def gain_sentence(cause: Cause) -> str:
    others = cause.decisions - cause.saves
    helps = f"closes one of several gaps in {counted(others, 'more decision' if cause.saves else 'decision')}"
    saves = f"saves {counted(cause.saves, 'decision')}"
    return " and ".join(text for text, count in ((saves, cause.saves), (helps, others)) if count)


def expiry_cells(expiry: Expiry) -> list[str]:
    what = f"{expiry.component} {expiry.target or ''}".strip()
    return [str(expiry.day), what, f"{expiry.runs:,}", f"{expiry.decisions:,}", expiry.basis]


def horizon_cells(horizon: FleetHorizon) -> list[str]:
    return [
        f"{horizon.days} days",
        f"{horizon.replayable_decisions:,} ({share(horizon.replay_sufficient_pct)})",
        f"{horizon.replayable_runs:,}",
        f"{horizon.reconstructable_decisions:,} ({share(horizon.reconstructable_pct)})",
        f"{horizon.reconstructable_runs:,}",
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
        yield (
            f"{counted(fleet.unknown_runs, 'run')} could not be read; each counts as one unknown decision",
            True,
        )
    if fleet.failed_steps:
        yield f"{counted(fleet.failed_steps, 'step')} of sealing, replaying or attaching failed", True


def about(fleet: Fleet) -> str:
    unchanged = f"; {fleet.unchanged_runs:,} unchanged since the last pass" if fleet.unchanged_runs else ""
    return f"{fleet.scope}, as of {fleet.as_of.date()}{', strict' if fleet.strict else ''}{unchanged}"


def lacking(row: RunRow, fleet: Fleet) -> int:
    whole = row.replayable if fleet.level == "replayable" else row.reconstructable
    return row.audit.decisions - whole[-1] if row.audit else 1


def is_alarming(row: RunRow) -> bool:
    return bool(not row.audit or row.failures or (row.audit.proof and row.audit.proof.state == "failed"))


def worst(rows: Iterable[RunRow], fleet: Fleet, most: int) -> list[RunRow]:
    """Return the worst runs: those that failed or diverged, then failed gates, then by decisions lacking evidence."""
    return heapq.nlargest(
        most, rows, key=lambda row: (is_alarming(row), bool(gate_failure(row)), lacking(row, fleet))
    )


def gate_failure(row: RunRow) -> str:
    gate = row.audit.gate if row.audit else None
    return f"fails the gate: {'; '.join(gate.reasons)}" if gate and not gate.passed else ""


def trouble(row: RunRow, fleet: Fleet) -> str:
    if row.audit is None:
        return f"unknown: {row.error}"
    replay, gaps = (
        row.audit.replay,
        dict.fromkeys(component for cause in row.causes for component in cause.components),
    )
    found = [f"{replay.diverged:,} DIVERGED"] if replay and replay.diverged else []
    if replay and replay.verdict == "not_replayable":
        found.append("not replayable")
    if gaps:
        found.append(
            f"{lacking(row, fleet):,} of {counted(row.audit.decisions, 'decision')} lack {', '.join(gaps)}"
        )
    return "; ".join(filter(None, [*row.failures, *found, gate_failure(row)]))
