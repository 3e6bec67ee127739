"""Turns scored evidence into the audit that people read."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from tracebench.capsule.reading import Contents
from tracebench.capsule.verdicts import standing
from tracebench.config import Level
from tracebench.evidence.record import ARTIFACTS, CONTROLS, PAYLOADS, Component, Evidence, State
from tracebench.instants import DAY, day_of
from tracebench.report.model import ComponentReport, FixReport, GateReport, HorizonReport, ReplayReport
from tracebench.safe_text import counted, one_line
from tracebench.scoring.drift import lifetime
from tracebench.scoring.sufficiency import (
    RECONSTRUCTION,
    REPLAY,
    Cohort,
    Rules,
    Score,
    drifts_at,
    percent,
    score,
)

_RANK = {state: rank for rank, state in enumerate(State)}
_NEVER = 1 << 62
_WARNINGS = {
    State.STORED: "held with no digest: an overwrite would go unseen",
    State.PINNED: "held elsewhere, by someone who may withdraw it",
}


class _Expiry(NamedTuple):
    time: int
    basis: str | None


def _expiry(component: Component, piece: Evidence, decided: int, rules: Rules) -> _Expiry:
    candidates = [_Expiry(_NEVER, None)]
    if piece.ends is not None:
        candidates.append(_Expiry(piece.ends, "fact: a known end date"))
    if _RANK[piece.state] <= _RANK[State.REFERENCE] and piece.collectable:
        candidates.append(_Expiry(rules.today, "fact: deleted, and may be collected on any day"))
    if piece.state is State.REFERENCE and piece.moved:
        candidates.append(_Expiry(decided, "fact: it has already moved"))
    elif piece.state is State.REFERENCE:
        basis = lifetime(component, piece, rules.scenario).basis
        candidates.append(_Expiry(drifts_at(component, piece, decided, rules), basis))
    return min(candidates, key=lambda each: each.time)


def component_report(
    component: Component, cohorts: Sequence[Cohort], rules: Rules, fix: str
) -> ComponentReport:
    pieces = [
        (piece, _expiry(component, piece, times[0], rules))
        for needs, times in cohorts
        for piece in needs[component]
    ]
    worst = max(pieces, key=lambda each: (_RANK[each[0].state], -each[1].time))[0]
    expiry = min((each for _, each in pieces), key=lambda each: each.time)
    settled = _RANK[worst.state] <= _RANK[State.PRESERVED] and expiry.time == _NEVER
    if worst.state is State.UNKNOWN:
        fix = "restore access, and audit again"
    elif worst.collectable and _RANK[worst.state] < _RANK[State.REFERENCE]:
        fix = "restore the deleted run before it is collected"
    elif worst.state is State.STORED:
        fix = "tracebench seal RUN"
    warning = worst.warning or _WARNINGS.get(worst.state)
    return ComponentReport(
        state=worst.state,
        source=one_line(worst.source),
        expires=None if expiry.time == _NEVER else day_of(expiry.time),
        expiry_basis=expiry.basis,
        fix=None if settled else one_line(worst.fix or fix),
        warning=one_line(warning) if warning else None,
        decisions=sum(
            len(times)
            for needs, times in cohorts
            if any(piece.state is worst.state for piece in needs[component])
        ),
    )


def horizon_report(days: int, scored: Score) -> HorizonReport:
    return HorizonReport(
        days=days,
        basis="observed" if scored.observed else "forecast",
        artifact_coverage_pct=percent(scored.coverage(ARTIFACTS)),
        artifact_complete_pct=percent(scored.completeness(ARTIFACTS)),
        control_coverage_pct=percent(scored.coverage(CONTROLS)),
        control_complete_pct=percent(scored.completeness(CONTROLS)),
        payload_coverage_pct=percent(scored.coverage(PAYLOADS)),
        payload_complete_pct=percent(scored.completeness(PAYLOADS)),
        reconstructable_pct=percent(scored.completeness(RECONSTRUCTION)),
        replay_sufficient_pct=percent(scored.completeness(REPLAY)),
    )


def ranked_fixes(components: Mapping[Component, ComponentReport], scores: Sequence[Score]) -> list[FixReport]:
    closes: dict[str, list[Component]] = {}
    for component, report in components.items():
        if report.fix and any(component in scored.failing() for scored in scores):
            closes.setdefault(report.fix, []).append(component)

    def gain(group: list[Component]) -> Fraction:
        return sum(
            (
                Fraction(count * len(failing.intersection(group)), len(applicable) * scored.outcomes.total())
                for scored in scores
                for (applicable, failing), count in scored.outcomes.items()
            ),
            Fraction(),
        ) / len(scores)

    fixes = [
        FixReport(components=group, fix=fix, gain_pct=percent(gain(group))) for fix, group in closes.items()
    ]
    return sorted(fixes, key=lambda each: -each.gain_pct)


def gate_report(
    days: int, level: Level, cohorts: Sequence[Cohort], rules: Rules, replay: ReplayReport | None
) -> GateReport:
    group = REPLAY if level == "replayable" else RECONSTRUCTION
    pieces = [(part, piece) for needs, _ in cohorts for part in group for piece in needs[part]]
    reasons = []
    if failing := score(cohorts, days * DAY, rules).failing(group):
        reasons.append(f"{_listed(failing)} would not count at {counted(days, 'day')}")
    # A horizon in the past can be met by evidence that has gone since. That is no reason to pass.
    if gone := [part for part, piece in pieces if piece.state is State.LOST and part not in failing]:
        reasons.append(f"{_listed(gone)} is lost today")
    if any(piece.untrusted for _, piece in pieces):
        reasons.append("a capsule is signed by a key that you have not trusted")
    if replay and replay.diverged:
        reasons.append(f"{counted(replay.diverged, 'decision')} diverged on replay")
    if replay and replay.problems:
        reasons.append("a replay verdict is damaged or gone")
    return GateReport(days=days, level=level, passed=not reasons, reasons=reasons)


def replay_report(contents: Contents) -> ReplayReport | None:
    if not (contents.verdicts or contents.verdict_problems):
        return None
    latest, diverged = standing(*contents.split_verdicts())
    return ReplayReport(
        verdict="diverged" if diverged else latest.predicate.verdict if latest else None,
        covered=latest.predicate.covered if latest else 0,
        diverged=diverged,
        problems=[one_line(problem.message) for problem in contents.verdict_problems],
    )


def _listed(components: Sequence[Component]) -> str:
    return ", ".join(dict.fromkeys(components))


def summary(decisions: int, scores: Mapping[int, Score]) -> str:
    """The answer at the farthest horizon, in one sentence."""
    days = max(scores)
    scored = scores[days]
    replayable, rebuilt = (scored.completeness(group) for group in (REPLAY, RECONSTRUCTION))

    def share(part: Fraction) -> str:
        if decisions == 1:
            return "this run " + ("has" if part else "lacks")
        return f"{int(part * decisions):,} of {decisions:,} decisions have"

    sentence = f"At {counted(days, 'day')}, {share(replayable)} the evidence for a replay"
    if rebuilt > replayable:
        sentence += f"; {'it' if decisions == 1 else f'{int(rebuilt * decisions):,}'} can be reconstructed"
    elif not rebuilt:
        sentence += " or a reconstruction"
    if any(scores[earlier].completeness(REPLAY) == 1 for earlier in scores) and replayable < 1:
        last = max(earlier for earlier in scores if scores[earlier].completeness(REPLAY) == 1)
        sentence += f" (enough at {counted(last, 'day')})"
    return sentence + "."
