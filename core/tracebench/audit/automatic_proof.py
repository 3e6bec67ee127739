"""The `prove` setting: replay a sample as a run ends, to learn at once if its capsule is incomplete."""

from tracebench.audit.assessment import audit_run
from tracebench.audit.attachments import attach_audit, attach_replayed
from tracebench.capsule.crypto import keys
from tracebench.capsule.read.location import tracker_location
from tracebench.capsule.write.faults import Faults
from tracebench.capsule.write.writer import RunWriter
from tracebench.replay import runner
from tracebench.replay.interface import ReplayOptions
from tracebench.settings.config import Settings
from tracebench.trackers.runs import TrackedRun

_SAMPLE = 20


def prove_or_audit(run: TrackedRun, settings: Settings, faults: Faults) -> None:
    """Attach the run's audit. With `prove`, also replay a sample and attach the verdict."""
    audit = audit_run(run, settings)
    attach_audit(run, audit)
    if not (settings.prove and audit.proof and audit.proof.state == "untried"):
        return
    with faults.guard("prove the run", always=True):
        contents = runner.verified_contents([tracker_location(run)], keys.load_trust(settings=settings))
        # The job has just run this code, so it is trusted. The user has not agreed to run it unconfined.
        options = ReplayOptions(trust_code=True, requires_os_isolation=True)
        results, _ = runner.replay(contents, options, runner.Selection(sample=_SAMPLE, each_combination=True))
        proof = attach_replayed(run, runner.make_verdict(contents, results, None), settings, None).proof
        if proof and proof.state != "proved":
            faults.report("prove the run", proof.summary, always=True)


def prove_on_close(writer: RunWriter) -> None:
    """Prove the run when its writer closes. This serves a job that captures model calls without a session."""

    def prove() -> None:
        with writer.faults.guard("prove the run", always=True):
            prove_or_audit(writer.run.open(), writer.settings, writer.faults)

    if writer.settings.prove:
        writer.after_close = prove
