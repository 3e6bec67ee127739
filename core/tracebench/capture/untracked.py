"""The run of a job that has no tracker. It is a folder in the local store."""

import logging
from collections.abc import Sequence

from tracebench.capsule.crypto.envelope import RunName
from tracebench.capsule.format.manifest import run_folder
from tracebench.capsule.read.untracked import TRACKER, untracked_run
from tracebench.capture.interface import JobRun
from tracebench.capture.pins import Pin
from tracebench.evidence.findings import Findings
from tracebench.evidence.names import Names
from tracebench.evidence.record import RunEvidence
from tracebench.store import instants
from tracebench.store.locations import local_store
from tracebench.trackers.runs import ActiveRun


class UntrackedJob(JobRun):
    """The run that takes a job's decisions, and its workers', when no tracker does."""

    tracker = TRACKER

    def __init__(self, name: str) -> None:
        self.key = self._name = name
        self._has_said = False

    def describe(self) -> ActiveRun:
        return untracked_run(self._name)._replace(locator=f"{TRACKER}:{self._name}")

    def flush(self) -> None:
        """Do nothing: nothing is logged to it."""

    def evidence(self, names: Names, seen: Findings, pins: Sequence[Pin]) -> RunEvidence:
        return RunEvidence(instants.now(), seen.needs(), ())

    def say_where(self) -> None:
        """No tracker's page shows this capsule, so its place is logged, once."""
        if not self._has_said:
            self._has_said = True
            path = local_store().path(run_folder(RunName(tracker=TRACKER, id=self._name)))
            logging.getLogger("tracebench").warning(
                "TraceBench has no tracker's run for these decisions, so their capsule is %s", path
            )
