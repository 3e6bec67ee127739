"""Attach an audit's reports, labels and replay verdict to its run in the tracker."""

import re
from copy import copy

from tracebench.audit.assessment import audit_run
from tracebench.capsule.crypto import keys
from tracebench.capsule.format.verdicts import Verdict
from tracebench.capsule.read.contents import Contents, read_contents
from tracebench.capsule.read.location import tracker_location
from tracebench.capsule.write.faults import Faults
from tracebench.capsule.write.stamper import stamp_run
from tracebench.evidence.record import Gap
from tracebench.report import counts, formats
from tracebench.report.model import Audit
from tracebench.settings.config import Settings
from tracebench.trackers.interface import run_arguments
from tracebench.trackers.runs import TrackedRun


def attach_audit(run: TrackedRun, audit: Audit) -> None:
    """Replace the attached report. Labels are set last, so that they never announce a missing report."""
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
    if audit.gaps:
        gaps[Gap.NOT_RECORDED] = None
    labels["audit.gaps"] = ",".join(["no_decisions", *gaps] if audit.training else gaps) or "none"
    failed = audit.proof.diverged + audit.proof.not_replayable if audit.proof else 0
    labels["audit.proof"] = audit.proof.state if audit.proof else None
    for horizon in audit.horizons:
        for level, share in (
            (
                "replayable",
                min(horizon.replay_sufficient_pct, 100 * max(0, 1 - failed / (audit.decisions or 1))),
            ),
            ("reconstructable", horizon.reconstructable_pct),
        ):
            part = {100.0: "all", 0.0: "none"}.get(share, "some")
            labels[f"audit.{level}_{horizon.days}d"] = "unknown" if audit.has_losses else part
    if audit.has_losses:
        labels["audit.decisions"] = counts.count_phrase(audit.decisions, audit.uncounted)
    run.set_labels(labels)


def attach_replayed(run: TrackedRun, verdict: Verdict, settings: Settings, as_of: int | None) -> Audit:
    """Attach a verdict, then an audit rebuilt from the attachments, so that the audit quotes no payload."""
    run.require_writable()
    contents = read_contents(tracker_location(run), keys.load_trust(settings=settings))
    attach_stamped_verdict(run, verdict, contents, settings)
    return attach_new_audit(run, settings, as_of)


def attach_stamped_verdict(run: TrackedRun, verdict: Verdict, contents: Contents, settings: Settings) -> None:
    from tracebench.replay.runner import attach_verdict

    key, advice = (
        attach_verdict(run, verdict, contents),
        f"Run `tracebench seal {run_arguments(run)}` to do it",
    )
    with Faults(raise_errors=False).guard("get a timestamp", advice=advice):
        if settings.timestamp_url:
            stamp_run(settings.timestamp_url, run, [key])


def refresh_audit(run: TrackedRun, settings: Settings) -> None:
    """Renew the attached audit, page and labels after a command has changed the run. A run with none is left alone.

    The command's own work is done by now, so a failure only warns.
    """
    advice = f"Run `tracebench audit-run {run_arguments(run)} --attach` to do it"
    with Faults(raise_errors=False).guard("renew the run's attached audit", advice=advice):
        run.refresh()
        if "audit.as_of" in run.labels():
            attach_new_audit(run, with_attached_horizons(run, settings), None)


def attach_new_audit(run: TrackedRun, settings: Settings, as_of: int | None) -> Audit:
    """Audit the whole run, even if the user named one of its traces, and attach the audit."""
    whole = copy(run)
    whole.origin = None
    audit = audit_run(whole, settings, as_of)
    attach_audit(whole, audit)
    return audit


def with_attached_horizons(run: TrackedRun, settings: Settings) -> Settings:
    """Take the horizons from the run's attached audit, so that a renewed audit keeps the same labels."""
    matches = (re.fullmatch(r"audit\.replayable_(\d{1,6})d", name) for name in run.labels())
    days = sorted({int(match[1]) for match in matches if match})
    return settings.model_copy(update={"horizons": tuple(days)}) if days else settings
