"""The default proof: replay a sample as each run ends, within a budget of time, and attach the verdict."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from tracebench.audit.assessment import audit_run
from tracebench.audit.attachments import attach_audit, attach_stamped_verdict
from tracebench.audit.prover import ProofAttempt, ProofOrder, order_for, run_prover
from tracebench.capsule.crypto import keys
from tracebench.capsule.format.verdicts import CAPSULE_BLOCKERS
from tracebench.capsule.read.contents import Contents, read_contents
from tracebench.capsule.read.location import tracker_location
from tracebench.capsule.read.proof import (
    PROBED_GAPS,
    WHY_UNTRIED,
    Obstacle,
    sampled_segments,
    verdicts_of,
)
from tracebench.capsule.write.faults import Faults
from tracebench.process.session import SessionState
from tracebench.process.termination import Termination
from tracebench.settings.config import Settings
from tracebench.text.safe_text import counted
from tracebench.trackers.interface import run_arguments
from tracebench.trackers.runs import UNTRIED_LABEL, ActiveRun, TrackedRun

CPU_SHARE = 0.03
PROVING = "replay a sample of the run's decisions"
"""The action that a fault's message names."""
_NICENESS = 5
"""Low, but not so low that a busy machine keeps the job from ending."""


class ProofBudget(SessionState):
    """The time that this process has spent on samples, and the thread that takes those of runs that end in a request."""

    def __init__(self) -> None:
        self.after_fork()

    def after_fork(self) -> None:
        self._began, self._spent = time.monotonic(), 0.0
        self._background: ThreadPoolExecutor | None = None

    def attempt(self, order: ProofOrder, settings: Settings) -> ProofAttempt:
        """All the runs of a job share `prove_seconds` of CPU time, plus a share of the time that the job has run."""
        if self._spent > settings.prove_seconds + CPU_SHARE * (time.monotonic() - self._began):
            return ProofAttempt(obstacle=Obstacle.BUDGET)
        attempt = run_prover(order, min(settings.prove_seconds, settings.finish_seconds / 2), _NICENESS)
        self._spent += attempt.cpu_seconds
        return attempt

    def in_background(self, work: Callable[[], None]) -> None:
        """The process waits for this work before it exits."""
        self._background = self._background or ThreadPoolExecutor(1, "tracebench-proof")
        try:
            self._background.submit(work)
        except RuntimeError:  # The process is exiting already.
            work()

    def stop(self) -> None:
        if self._background:
            self._background.shutdown()


def prove_and_audit(run: ActiveRun, settings: Settings, faults: Faults, is_in_request: bool) -> None:
    """Replay a sample of a run that has ended, and attach the verdict and the audit. A request waits only for the audit."""

    def prove(tracked: TrackedRun) -> None:
        with faults.guard(PROVING, always=True):
            _prove_ended_run(tracked, settings, faults)

    def prove_later() -> None:
        with faults.guard(PROVING, always=True):
            prove(tracked := run.open())
            attach_audit(tracked, audit_run(tracked, settings))

    is_deferred = is_in_request and not (run.has_one_writer or Termination.current().is_stopping)
    tracked = run.open()
    if settings.prove and not is_deferred:
        prove(tracked)
    attach_audit(tracked, audit := audit_run(tracked, settings))
    if settings.prove and is_deferred and audit.proof and audit.proof.state == "untried":
        ProofBudget.current().in_background(prove_later)


def _prove_ended_run(run: TrackedRun, settings: Settings, faults: Faults) -> None:
    contents = read_contents(tracker_location(run), keys.load_trust(settings=settings))
    sampled = sampled_segments(contents, verdicts_of(contents))
    if order := order_for(
        [each.manifest for each in contents.segments if each.digest not in sampled], settings
    ):
        run.set_labels(
            {UNTRIED_LABEL: Obstacle.INTERRUPTED.value}
        )  # In case this process is killed meanwhile.
        attach_attempt(run, ProofBudget.current().attempt(order, settings), contents, settings, faults)


def attach_attempt(
    run: TrackedRun, attempt: ProofAttempt, contents: Contents, settings: Settings, faults: Faults
) -> None:
    """Attach the verdict or the obstacle, and tell the user anything that they must act on."""
    command = f"`tracebench replay {run_arguments(run)} --trust-code --attach`"
    if verdict := attempt.verdict:
        follows = sorted(signed.digest for signed in contents.verdicts.values())
        attach_stamped_verdict(run, verdict.model_copy(update={"follows": follows}), contents, settings)
        log = logging.getLogger("tracebench")
        if failed := verdict.decisions_with("diverged", *CAPSULE_BLOCKERS):
            run.set_labels({"audit.proof": "failed"})  # A service is not audited until it ends.
            sample = counted(verdict.covered, "decision")
            log.warning("TraceBench replayed %s, and %d FAILED. %s shows why", sample, len(failed), command)
        for gap in (PROBED_GAPS[trait] for trait in verdict.traits if trait in PROBED_GAPS):
            log.warning("TraceBench did not record %s. To fix it, %s", gap.what, gap.fix)
    if attempt.obstacle or UNTRIED_LABEL in run.labels():
        run.set_labels({UNTRIED_LABEL: attempt.obstacle and attempt.obstacle.value})
    if attempt.obstacle:
        faults.report(
            PROVING, attempt.error or WHY_UNTRIED[attempt.obstacle], True, f"Run {command} to do it"
        )
