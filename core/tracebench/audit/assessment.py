"""Audits one run: reads its evidence from the tracker, scores it, and builds the report."""

import re
from array import array
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from datetime import date
from typing import TYPE_CHECKING

from tracebench.audit.capsules import RECORDER_FIXES, Counter, open_capsules
from tracebench.capsule.crypto import keys
from tracebench.capsule.format.verdicts import Verdict
from tracebench.capsule.read.contents import Contents, read_contents
from tracebench.capsule.read.location import tracker_location
from tracebench.capsule.read.proof import NO_CAPSULE, proof_of
from tracebench.capsule.read.verifier import BlobChecker
from tracebench.capsule.write.faults import Faults
from tracebench.capsule.write.stamper import stamp_run
from tracebench.discovery.training_runs import only_trained
from tracebench.errors import BadInput
from tracebench.evidence.record import Component, Decision, Evidence, Needs, RunEvidence, Signal, State
from tracebench.report import build, formats, training
from tracebench.report.advice import Advisor, failures
from tracebench.report.model import Audit, ProfileReport, RunReport
from tracebench.scoring import profiles
from tracebench.scoring.sufficiency import Cohort, Rules, score
from tracebench.settings.config import Settings
from tracebench.store import instants
from tracebench.text.safe_text import one_line
from tracebench.trackers.runs import TrackedRun

if TYPE_CHECKING:
    from tracebench.audit.replays import ReplayOrder, Rerun


def audit_run(run: TrackedRun, settings: Settings, as_of: int | None = None) -> Audit:
    return assess(run, settings, as_of).audit


def audit_and_replay(
    run: TrackedRun, settings: Settings, as_of: int | None, order: "ReplayOrder | None"
) -> tuple[Audit, Verdict | None]:
    if order is None:
        return assess(run, settings, as_of, with_users=True).audit, None
    from tracebench.audit.replays import rerun

    trust, checker = keys.load_trust(), BlobChecker()
    if (fresh := rerun(run, trust, order, checker)) is None:
        raise BadInput(f"run {run.identity.id} has no capsule to replay")
    return assess(run, settings, as_of, trust, checker, fresh).audit, fresh.verdict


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
    """Audit a run. `began` replaces the current time, so that a fleet's runs are scored at one instant.

    `with_users` searches the whole tracker for uses of the model of a run that made no decisions.
    """
    evidence = run.evidence(settings.known_names())
    capsules = open_capsules(run, trust or keys.load_trust(settings=settings))
    counter = capsules and Counter(
        evidence, capsules, checker or BlobChecker(), run.origin, fresh and fresh.verdict
    )
    found = counter.decisions(evidence.decisions) if counter else evidence.decisions
    cohorts = _cohorts(found, evidence.signals)
    made_decisions = _made_decisions(cohorts, evidence)
    cohorts = cohorts or _one_decision(evidence)
    today = instants.now()
    if as_of is not None and instants.day_of(as_of) != instants.day_of(today):
        evidence.notes.append(f"the tracker was read on {instants.day_of(today)}, not on the --as-of date")
    rules = Rules((began or today) if as_of is None else as_of, settings.drift, settings.strict)
    profile = profiles.choose(settings.profile, evidence.signals, settings.absent)
    cohorts = [
        Cohort(
            profiles.complete(_dated(needs, settings.retirements, rules), profile, evidence.blind_spots),
            times,
        )
        for needs, times in cohorts
    ]
    decisions = sum(len(cohort.times) for cohort in cohorts)
    scores = {days: score(cohorts, days * instants.DAY, rules) for days in settings.all_horizons()}
    gaps = [each for days in scores for each in failures(cohorts, days, rules)]
    advisor = Advisor(RECORDER_FIXES if evidence.recorded else run.fixes, made_decisions is False)
    advisor = advisor if evidence.is_watched else advisor.with_autolog(gaps, profile.name)
    components = {
        component: build.component_report(component, cohorts, rules, advisor) for component in Component
    }
    replay = build.replay_report(capsules, *fresh or ()) if isinstance(capsules, Contents) else None
    proof = NO_CAPSULE
    if counter and isinstance(capsules, Contents):
        proof = proof_of(capsules, fresh and fresh.verdict, max(0, decisions - counter.sealed))
    if run.origin:
        evidence.notes.append(f"it is a decision of {run.identity.id}, whose replay and proof are shown")
    summary, trained = f"{build.summary(decisions, scores)} {proof.sentence()}.", None
    if made_decisions is False:
        users = run.users() if with_users else None
        trained = training.training_report(evidence, cohorts[0].needs, max(scores), rules, advisor, users)
        summary = f"This run trained a model, and made no decisions. {training.outlook(trained)}"
    audit = Audit(
        run=RunReport(
            tracker=run.identity.tracker, id=run.origin or run.identity.id, name=one_line(run.identity.name)
        ),
        summary=summary,
        as_of=instants.to_datetime(rules.today),
        profile=ProfileReport(name=profile.name, reason=profile.reason),
        strict=settings.strict,
        decisions=decisions,
        components=components,
        horizons=[build.horizon_report(days, scored) for days, scored in scores.items()],
        fixes=advisor.ranked(gaps, decisions * len(scores)),
        notes=[one_line(note) for note in dict.fromkeys(evidence.notes)],
        gate=None
        if settings.require is None
        else build.gate_report(
            settings.require, settings.level, cohorts, rules, replay, proof, settings.proved
        ),
        replay=replay,
        proof=proof,
        made_decisions=made_decisions,
        runtime_held=all(part.has_packages for needs, _ in cohorts for part in needs[Component.RUNTIME]),
        training=trained,
    )
    return build.Assessment(audit, cohorts, scores, rules, advisor)


def _cohorts(decisions: Iterable[Decision], signals: set[Signal]) -> list[Cohort]:
    times: dict[tuple[tuple[Component, tuple[Evidence, ...]], ...], array[int]] = {}
    needs, cohort = None, array("q")
    for decision in decisions:
        if decision.needs is not needs:  # Hashing evidence is slow, and neighbours mostly share theirs.
            needs = decision.needs
            cohort = times.setdefault(tuple(needs.items()), array("q"))
        cohort.append(decision.time)
        signals |= decision.signals
    return [Cohort(dict(needs), array("q", sorted(each))) for needs, each in times.items()]


def _made_decisions(cohorts: Sequence[Cohort], evidence: RunEvidence) -> bool | None:
    """A stand-in for what could not be read does not show that there was a decision."""
    if not cohorts:
        return False if only_trained(evidence) else None
    requests = (part for needs, _ in cohorts for part in needs.get(Component.REQUEST, [None]))
    return any(not part or part.state is not State.UNKNOWN for part in requests) or None


def _one_decision(evidence: RunEvidence) -> list[Cohort]:
    evidence.notes.append("the run recorded no decisions, so it is scored as one, made at its start")
    return [Cohort(evidence.needs, [evidence.started])]


def _dated(needs: Needs, retirements: Mapping[str, date], rules: Rules) -> Needs:
    def dated(part: Evidence) -> Evidence:
        if part.name and part.name in retirements and part.state in (State.PINNED, State.REFERENCE):
            part = replace(part, ends=instants.from_date(retirements[part.name]))
        if part.ends is not None and part.ends <= rules.today and part.state is State.PINNED:
            part = replace(part, state=State.LOST, source=f"{part.source}, now retired")
        return part

    return {component: tuple(map(dated, parts)) for component, parts in needs.items()}


def attach_audit(run: TrackedRun, audit: Audit) -> None:
    """Replace the attached report. Labels go last, so that they never promise one that is not there."""
    from tracebench.report import page

    run.require_writable()
    files = run.attachments()
    files.put("audit.json", formats.as_json(audit).encode())
    files.put("audit.html", page.as_html(audit).encode())
    files.put("audit.md", formats.as_markdown(audit).encode())
    labels: dict[str, str | None] = {name: None for name in run.labels() if name.startswith("audit.")}
    labels["audit.as_of"] = audit.as_of.date().isoformat()
    labels["audit.profile"] = audit.profile.name
    gaps = dict.fromkeys(str(component) for fix in audit.fixes for component in fix.components)
    labels["audit.gaps"] = ",".join(["no_decisions", *gaps] if audit.training else gaps) or "none"
    failed = audit.proof.diverged + audit.proof.not_replayable if audit.proof else 0
    labels["audit.proof"] = audit.proof.state if audit.proof else None
    for horizon in audit.horizons:
        for level, share in (
            ("replayable", min(horizon.replay_sufficient_pct, 100 * max(0, 1 - failed / audit.decisions))),
            ("reconstructable", horizon.reconstructable_pct),
        ):
            labels[f"audit.{level}_{horizon.days}d"] = "all" if share == 100 else "some" if share else "none"
    run.set_labels(labels)


def attach_replayed(run: TrackedRun, verdict: Verdict, settings: Settings, as_of: int | None) -> Audit:
    """Attach a verdict, then an audit rebuilt from what is attached, which therefore quotes no payload."""
    from tracebench.replay.runner import attach_verdict

    run.require_writable()
    key = attach_verdict(
        run, verdict, read_contents(tracker_location(run), keys.load_trust(settings=settings))
    )
    with Faults(raise_errors=False).guard(f"get a timestamp; `tracebench seal {run.identity.id}` will do it"):
        if settings.timestamp_url:
            stamp_run(settings.timestamp_url, run, [key])
    return attach_new_audit(run, settings, as_of)


def attach_new_audit(run: TrackedRun, settings: Settings, as_of: int | None) -> Audit:
    """Audit the whole run, even if one of its traces was named, and attach that."""
    whole = copy(run)
    whole.origin = None
    attach_audit(whole, audit := audit_run(whole, settings, as_of))
    return audit


def as_attached(run: TrackedRun, settings: Settings) -> Settings:
    """The settings with the horizons of the run's attached audit, so that renewing it keeps the same labels."""
    days = {
        int(found[1])
        for name in run.labels()
        if (found := re.fullmatch(r"audit\.replayable_(\d{1,6})d", name))
    }
    return settings.model_copy(update={"horizons": tuple(sorted(days))}) if days else settings
