"""Turns scored evidence into the audit that people read."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from math import gcd
from typing import NamedTuple

from tracebench.capsule.format.verdicts import CAPSULE_BLOCKERS, Finding, Verdict
from tracebench.capsule.read.contents import Contents
from tracebench.capsule.read.proof import Proof, verdicts_of
from tracebench.evidence.record import ARTIFACTS, CONTROLS, PAYLOADS, Component, Evidence, State
from tracebench.report.advice import Advisor, without_gaps
from tracebench.report.model import (
    Audit,
    ComponentReport,
    FindingReport,
    GateReport,
    HorizonReport,
    Quoted,
    ReplayReport,
)
from tracebench.scoring.drift import lifetime
from tracebench.scoring.sufficiency import (
    RECONSTRUCTION,
    REPLAY,
    Cohort,
    Gaps,
    Rules,
    Score,
    drifts_at,
    percent,
    score,
)
from tracebench.settings.config import Level
from tracebench.store.instants import DAY, NEVER, day_of
from tracebench.text.safe_text import counted, one_line

_RANK = {state: rank for rank, state in enumerate(State)}
_FINDINGS_SHOWN = 10
_WARNINGS = {
    State.STORED: "stored without a digest, so an overwrite would not be detected",
    State.PINNED: "stored by a third party, who may withdraw it",
}


class _Expiry(NamedTuple):
    """When a part stops counting, and the fact or forecast behind that time."""

    time: int
    basis: str | None


def expiry_of(component: Component, part: Evidence, decided: int, rules: Rules) -> _Expiry:
    candidates = [_Expiry(NEVER, None)]
    if part.ends is not None:
        candidates.append(_Expiry(part.ends, "fact: a known end date"))
    if _RANK[part.state] <= _RANK[State.REFERENCE] and part.collectable:
        candidates.append(_Expiry(rules.today, "fact: deleted, and may be garbage-collected on any day"))
    if part.state is State.REFERENCE and part.moved:
        candidates.append(_Expiry(decided, "fact: the reference has already moved"))
    elif part.state is State.REFERENCE:
        basis = lifetime(component, part, rules.scenario).basis
        candidates.append(_Expiry(drifts_at(component, part, decided, rules), basis))
    return min(candidates, key=lambda each: each.time)


class Assessment(NamedTuple):
    """An audit, with the evidence, scores and rules behind it."""

    audit: Audit
    cohorts: Sequence[Cohort]
    scores: Mapping[int, Score]
    rules: Rules
    advisor: Advisor

    def stands_until(self) -> int:
        """Return the first instant at which the same evidence could give a different audit."""
        today = self.rules.today
        changes = [NEVER]
        for needs, times in self.cohorts:
            for horizon in (days * DAY for days in self.scores):
                at = bisect_right(times, today - horizon)
                changes += [time + horizon for time in times[at : at + 1]]
            for component, parts in needs.items():
                for part in parts:
                    changes.append(part.ends or 0)
                    if part.collectable:
                        changes.append(today - today % DAY + DAY)
                    else:
                        changes.append(expiry_of(component, part, times[0], self.rules).time + 1)
        return min(change for change in changes if change > today)


def component_report(
    component: Component, cohorts: Sequence[Cohort], rules: Rules, advisor: Advisor
) -> ComponentReport:
    parts = [
        (part, expiry_of(component, part, times[0], rules), needs)
        for needs, times in cohorts
        for part in needs[component]
    ]
    worst, _, worst_needs = max(parts, key=lambda each: (_RANK[each[0].state], -each[1].time))
    expiry = min((each for _, each, _ in parts), key=lambda each: each.time)
    settled = _RANK[worst.state] <= _RANK[State.PRESERVED] and expiry.time == NEVER
    as_bad = (part.warning for part, *_ in parts if part.warning and part.state is worst.state)
    warning = worst.warning or next(as_bad, None) or _WARNINGS.get(worst.state)
    fix = advisor.fix(component, worst, worst_needs) or advisor.by_autolog(component, worst, worst_needs)
    affected = (each for each in cohorts if worst.state in (part.state for part in each.needs[component]))
    return ComponentReport(
        state=worst.state,
        source=one_line(worst.source),
        expires=None if expiry.time == NEVER else day_of(expiry.time),
        expiry_basis=expiry.basis,
        fix=fix.text if fix and not settled else None,
        warning=one_line(warning) if warning else None,
        gap=worst.gap,
        decisions=sum(each.size for each in affected),
    )


def horizon_report(days: int, scored: Score) -> HorizonReport:
    """Cache by the outcomes' proportions, which many runs share, since exact fractions are slow."""
    divisor = gcd(*scored.outcomes.values())
    proportions = tuple((outcome, count // divisor) for outcome, count in scored.outcomes.items())
    return _horizon_report(days, scored.observed, proportions)


@lru_cache(1024)
def _horizon_report(days: int, observed: bool, proportions: tuple[tuple[Gaps, int], ...]) -> HorizonReport:
    scored = Score(Counter(dict(proportions)), observed)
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


def gate_report(
    days: int,
    level: Level,
    cohorts: Sequence[Cohort],
    rules: Rules,
    replay: ReplayReport | None,
    proof: Proof | None = None,
    needs_proof: bool = False,
) -> GateReport:
    group = REPLAY if level == "replayable" else RECONSTRUCTION
    parts = [(component, part) for needs, _ in cohorts for component in group for part in needs[component]]
    reasons = []
    if any(each.is_placeholder for each in cohorts) and any(each.size for each in cohorts):
        reasons.append("the number of decisions is unknown")
    if failing := score(without_gaps(cohorts), days * DAY, rules).failing(group):
        reasons.append(f"{_listed(failing)} would not count at {counted(days, 'day')}")
    with_gaps = (each for each in cohorts if any(part.capture_gap for part in each.needs[Component.CONFIG]))
    if incomplete := sum(each.size for each in with_gaps):
        reasons.append(f"{counted(incomplete, 'decision')} used something that was not recorded")
    # Evidence that met a past horizon may have been lost since. The gate must then fail.
    lost = (component for component, part in parts if part.state is State.LOST)
    if gone := [component for component in lost if component not in failing]:
        reasons.append(f"{_listed(gone)} is lost today")
    if any(part.untrusted for _, part in parts):
        reasons.append("a capsule is signed by a key that you have not trusted")
    if replay and replay.diverged:
        reasons.append(f"{counted(replay.diverged, 'decision')} diverged on replay")
    if proof and proof.not_replayable:
        reasons.append(f"{counted(proof.not_replayable, 'decision')} could not be replayed from the capsule")
    elif proof and _lacks_proof(proof, level, needs_proof):
        reasons.append(f"the run's proof is {proof.state}: {proof.summary}")
    if replay and replay.problems:
        reasons.append("a replay verdict is damaged or gone")
    return GateReport(days=days, level=level, passed=not reasons, reasons=reasons)


def _lacks_proof(proof: Proof, level: Level, needs_proof: bool) -> bool:
    """A run is called replayable only once a replay was tried, unless nothing could try it."""
    if proof.state == "untried":
        return needs_proof or level == "replayable"
    return needs_proof and proof.state == "no_replayer"


def replay_report(
    contents: Contents, fresh: Verdict | None = None, quotes: Mapping[str, Quoted] | None = None
) -> ReplayReport | None:
    """Summarise a run's verdicts. `fresh` is a verdict that this process has just made, and therefore trusts."""
    has_verdict = any(not each.predicate.server for each in contents.verdicts.values())
    if not (has_verdict or contents.verdict_problems or fresh):
        return None
    latest, diverged, blocked, *_ = verdicts_of(contents, fresh)
    last = shown = fresh or (latest and latest.predicate)
    if failure := "diverged" if diverged else "not_replayable" if blocked else None:
        # A later, partial replay may leave out a failure that still stands, so show a verdict that has it.
        every = filter(None, [last, *(each.predicate for each in contents.verdicts.values())])
        shown = next(
            each
            for each in every
            if not each.server
            and (each.verdict == "diverged" or (not diverged and each.decisions_with(*CAPSULE_BLOCKERS)))
        )
    findings = shown.findings[:_FINDINGS_SHOWN] if shown else ()
    return ReplayReport(
        verdict=failure or (last.verdict if last else None),
        covered=last.covered if last else 0,
        diverged=len(diverged),
        problems=[one_line(problem.message) for problem in contents.verdict_problems],
        findings=[_finding_report(each, quotes or {}) for each in findings],
        runtime_differences=list(map(one_line, shown.runtime_differences if shown else ())),
        notes=list(map(one_line, shown.notes if shown else ())),
    )


def _finding_report(finding: Finding, quotes: Mapping[str, Quoted]) -> FindingReport:
    texts = {"decision": one_line(finding.decision), "reason": finding.reason and one_line(finding.reason)}
    return FindingReport(**(dict(finding) | texts), quoted=quotes.get(finding.decision))


def _listed(components: Sequence[Component]) -> str:
    return ", ".join(dict.fromkeys(components))


def headline(score: str, proof: Proof, erased: int) -> str:
    """Join the score's sentence and the proof's. A failed proof comes first, since it overrules the score."""
    if erased:
        score += f" {counted(erased, 'erased decision')} {'is' if erased == 1 else 'are'} not counted."
    return f"{proof.sentence()}. {score}" if proof.state == "failed" else f"{score} {proof.sentence()}."


def summary(decisions: int, scores: Mapping[int, Score]) -> str:
    """Summarise the scores at the farthest horizon in one sentence."""
    days = max(scores)
    scored = scores[days]
    replayable, reconstructable = (scored.completeness(group) for group in (REPLAY, RECONSTRUCTION))

    def share(part: Fraction) -> str:
        if decisions == 1:
            return "this run " + ("has" if part else "lacks")
        return f"{int(part * decisions):,} of {decisions:,} decisions have"

    sentence = f"At {counted(days, 'day')}, {share(replayable)} the evidence for a replay"
    if reconstructable > replayable:
        count = "it" if decisions == 1 else f"{int(reconstructable * decisions):,}"
        sentence += f"; {count} can be reconstructed"
    elif not reconstructable:
        sentence += " or a reconstruction"
    complete_at = [each for each in scores if scores[each].completeness(REPLAY) == 1]
    if complete_at and replayable < 1:
        sentence += f" (the evidence is complete at {counted(max(complete_at), 'day')})"
    return sentence + "."
