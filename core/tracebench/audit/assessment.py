"""Audit one run: read its evidence from the tracker and its capsules, score it, and build the report."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date
from typing import TYPE_CHECKING

from tracebench.audit.capsules import RECORDER_FIXES, SealedEvidence, open_capsules
from tracebench.audit.tally import Tally
from tracebench.capsule.crypto import keys
from tracebench.capsule.format.verdicts import Verdict, summarise_verdicts
from tracebench.capsule.read.contents import Contents
from tracebench.capsule.read.integrity import BlobChecker
from tracebench.capsule.read.proof import NO_CAPSULE, UNVERIFIED, proof_of, proved_combinations, verdicts_of
from tracebench.discovery.training_runs import only_trained
from tracebench.errors import BadInput
from tracebench.evidence.record import PAYLOADS, Component, Evidence, Needs, RunEvidence, State
from tracebench.report import build, counts, training
from tracebench.report.advice import Advisor, failures, gap_reports, without_gaps
from tracebench.report.commands import with_run_named
from tracebench.report.model import Audit, ProfileReport, RunReport
from tracebench.scoring import profiles
from tracebench.scoring.sufficiency import Cohort, Rules, score
from tracebench.settings.config import Settings
from tracebench.store import instants
from tracebench.text.safe_text import one_line
from tracebench.trackers.interface import run_arguments
from tracebench.trackers.runs import TrackedRun

if TYPE_CHECKING:
    from tracebench.audit.replays import ReplayOrder, Rerun


def audit_run(run: TrackedRun, settings: Settings, as_of: int | None = None) -> Audit:
    return with_run_named(assess(run, settings, as_of).audit, run_arguments(run))


def audit_and_replay(
    run: TrackedRun, settings: Settings, as_of: int | None, order: "ReplayOrder | None"
) -> tuple[Audit, Verdict | None]:
    if order is None:
        return with_run_named(assess(run, settings, as_of, with_users=True).audit, run_arguments(run)), None
    from tracebench.audit.replays import rerun

    trust, checker = keys.load_trust(), BlobChecker()
    if (fresh := rerun(run, trust, order, checker)) is None:
        raise BadInput(f"run {run.identity.id} has no capsule to replay")
    audit = assess(run, settings, as_of, trust, checker, fresh).audit
    return with_run_named(audit, run_arguments(run)), fresh.verdict


def assess(
    run: TrackedRun,
    settings: Settings,
    as_of: int | None,
    trust: keys.Trust | None = None,
    checker: BlobChecker | None = None,
    fresh: "Rerun | None" = None,
    began: int | None = None,
    with_users: bool = False,
) -> build.Assessment:
    """Audit a run.

    `began` replaces the current time, so that a fleet's runs are scored at one instant. `fresh` is a replay
    whose verdict is not attached yet. If the run made no decisions, `with_users` searches the whole tracker
    for uses of its model.
    """
    evidence, verdict = run.evidence(settings.known_names()), fresh and fresh.verdict
    capsules = open_capsules(run, trust or keys.load_trust(settings=settings))
    verdicts, proved = summarise_verdicts([], []), set[str]()
    if isinstance(capsules, Contents):
        verdicts = verdicts_of(capsules, verdict)
        proved = proved_combinations(capsules, verdicts)
    sealed = SealedEvidence(evidence, checker or BlobChecker(), verdicts, proved)
    tally = Tally(evidence, capsules, sealed, run.origin)
    evidence = replace(evidence, needs=tally.needs, signals=tally.signals)
    cohorts, notes = tally.cohorts(), tally.notes
    made_decisions = _made_decisions(cohorts, evidence)
    uncounted, is_empty = counts.uncounted_reports(cohorts, tally.uncounted), not cohorts
    if is_empty:
        notes.append("the run recorded no decisions, so only its run-wide evidence is scored, from its start")
        cohorts = [Cohort(evidence.needs, [evidence.started])]
    today = instants.now()
    if as_of is not None and instants.day_of(as_of) != instants.day_of(today):
        notes.append(f"the tracker was read on {instants.day_of(today)}, not on the --as-of date")
    rules = Rules((began or today) if as_of is None else as_of, settings.drift, settings.strict)
    profile = profiles.choose(settings.profile, evidence.signals, settings.absent)
    for at, (needs, times) in enumerate(cohorts):
        needs = _with_retirements(needs, settings.retirements, rules)
        cohorts[at] = Cohort(profiles.complete(needs, profile, evidence.blind_spots), times)
    if is_empty:
        cohorts = [_as_placeholder(cohorts[0])]
    cohorts, erased = _without_erased(cohorts, max(settings.all_horizons()), rules)
    decisions = sum(cohort.size for cohort in cohorts)
    scores = {days: score(cohorts, days * instants.DAY, rules) for days in settings.all_horizons()}
    gaps = [each for days in scores for each in failures(cohorts, days, rules)]
    advisor = Advisor(RECORDER_FIXES if tally.uses_recorder else run.fixes, made_decisions is False)
    if not tally.is_watched:
        advisor = advisor.with_autolog(gaps, profile.name)
    shown = without_gaps(cohorts)
    counted = [each for each in shown if each.size] or shown  # An unknown number shows in the payloads only.
    components = {
        component: build.component_report(
            component, shown if component in PAYLOADS else counted, rules, advisor
        )
        for component in Component
    }
    replay, proof, gate = None, NO_CAPSULE, None
    if isinstance(capsules, Contents):
        replay = build.replay_report(capsules, *fresh or ())
        unsealed = max(0, decisions + erased - tally.sealed)
        proof = proof_of(capsules, verdict, unsealed, has_uncounted=bool(uncounted))
        if proof.state == "proved" and sealed.has_lost_files:  # It replayed once, and no longer can.
            proof = UNVERIFIED
    if settings.require is not None:
        gate = build.gate_report(
            settings.require, settings.level, cohorts, rules, replay, proof, settings.proved
        )
    if run.origin:
        notes.append(f"this is a decision of {run.identity.id}, whose replay and proof are shown")
    if is_empty and made_decisions is None:
        uncounted = [counts.NO_DECISIONS]
    known = [counts.known_report(days, scored) for days, scored in scores.items()]
    horizons = [build.horizon_report(days, scored) for days, scored in scores.items()]
    fixes = advisor.ranked(gaps, sum(len(cohort.times) for cohort in cohorts) * len(scores))
    scored = (
        counts.summary(decisions, uncounted, known[-1]) if uncounted else build.summary(decisions, scores)
    )
    if uncounted and decisions:
        horizons = list(map(counts.without_shares, horizons))
        fixes = [fix.model_copy(update={"gain_pct": 0.0}) for fix in fixes]
    summary, trained = build.headline(scored, proof, erased), None
    if made_decisions is False:
        users = run.users() if with_users else None
        trained = training.training_report(evidence, cohorts[0].needs, max(scores), rules, advisor, users)
        summary = f"This run trained a model, and made no decisions. {training.outlook(trained)}"
    identity = run.identity
    audit = Audit(
        run=RunReport(tracker=identity.tracker, id=run.origin or identity.id, name=one_line(identity.name)),
        summary=summary,
        as_of=instants.to_datetime(rules.today),
        profile=ProfileReport(name=profile.name, reason=profile.reason),
        strict=settings.strict,
        decisions=decisions,
        erased=erased,
        uncounted=uncounted,
        known=known,
        components=components,
        horizons=horizons,
        gaps=gap_reports(cohorts),
        fixes=fixes,
        notes=[one_line(note) for note in dict.fromkeys(notes)],
        gate=gate,
        replay=replay,
        proof=proof,
        made_decisions=made_decisions,
        runtime_held=all(part.has_packages for needs, _ in cohorts for part in needs[Component.RUNTIME]),
        training=trained,
    )
    return build.Assessment(audit, cohorts, scores, rules, advisor)


def _as_placeholder(cohort: Cohort) -> Cohort:
    requests = tuple(replace(part, is_count_unknown=True) for part in cohort.needs[Component.REQUEST])
    return Cohort({**cohort.needs, Component.REQUEST: requests}, cohort.times)


def _made_decisions(cohorts: Sequence[Cohort], evidence: RunEvidence) -> bool | None:
    """Return whether the run made decisions, or None if unknown. Placeholders for gaps do not count."""
    if not cohorts:
        return False if only_trained(evidence) else None
    requests = (part for needs, _ in cohorts for part in needs.get(Component.REQUEST, [None]))
    return any(not part or part.state is not State.UNKNOWN for part in requests) or None


def _without_erased(cohorts: list[Cohort], days: int, rules: Rules) -> tuple[list[Cohort], int]:
    """Take erased decisions out of the score, and count them. Those that also had a gap stay, so that it still counts.

    If all were erased they stay too, and the run scores nothing.
    """

    def is_only_erased(cohort: Cohort) -> bool:
        if all(part.state is not State.ERASED for part in cohort.needs[Component.REQUEST]):
            return False
        found = failures([cohort], days, rules)
        return all(part.state is State.ERASED for _, _, parts in found for _, part in parts)

    kept = [each for each in cohorts if not is_only_erased(each)] or cohorts
    return kept, sum(len(each.times) for each in cohorts) - sum(len(each.times) for each in kept)


def _with_retirements(needs: Needs, retirements: Mapping[str, date], rules: Rules) -> Needs:
    """Apply the providers' retirement dates. A pinned model that is already retired is lost."""

    def dated(part: Evidence) -> Evidence:
        if part.name and part.name in retirements and part.state in (State.PINNED, State.REFERENCE):
            part = replace(part, ends=instants.from_date(retirements[part.name]))
        if part.ends is not None and part.ends <= rules.today and part.state is State.PINNED:
            part = replace(part, state=State.LOST, source=f"{part.source}, now retired")
        return part

    return {component: tuple(map(dated, parts)) for component, parts in needs.items()}
