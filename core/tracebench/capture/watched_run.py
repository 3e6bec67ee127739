"""Records one run and finishes it, in the same way for every tracker: seal, add what the job logged, audit, attach."""

import os
from collections.abc import Iterable, Mapping

from tracebench.capsule.crypto import keys
from tracebench.capsule.maintain.backfill import Backfill
from tracebench.capsule.maintain.recovery import seal_run, unsealed
from tracebench.capsule.read.contents import read_contents
from tracebench.capsule.read.location import tracker_location
from tracebench.capsule.write import publisher
from tracebench.capsule.write.faults import Faults
from tracebench.capsule.write.sealer import seal_spool
from tracebench.capsule.write.spool import spools
from tracebench.capsule.write.stamper import Stamper
from tracebench.capsule.write.writer import RunWriter
from tracebench.capture.call_writer import CallWriter
from tracebench.capture.pins import Pin
from tracebench.capture.proof_hooks import prove_while_open
from tracebench.capture.traces import JobFacts, JobTraces, RunTraces
from tracebench.settings.config import Settings
from tracebench.store.locations import local_store
from tracebench.text.safe_text import counted
from tracebench.trackers.interface import run_arguments
from tracebench.trackers.runs import ActiveRun


class WatchedRun(CallWriter):
    """This process's recording in a run that it must finish. It also seals the recordings of the run's workers."""

    def __init__(self, run: ActiveRun, settings: Settings, faults: Faults) -> None:
        super().__init__(RunWriter(settings, faults, run, settings.segment_seconds), run.enclosing_request)
        self.run, self._settings = run, settings
        self._worker_recordings: list[str] = []
        prove_while_open(self.run_writer)

    def reserve_recording(self) -> str:
        """Name a recording for another process to write. It shows as a gap until it is sealed at the run's end."""
        self.adopt([name := os.urandom(8).hex()])
        return name

    def adopt(self, recordings: Iterable[str]) -> None:
        """Take responsibility for sealing recordings that other processes write."""
        for name in recordings:
            self._worker_recordings.append(name)
            with self.faults.guard("reach the tracker"):
                publisher.announce(self.run.open(), name)

    def flush(self) -> None:
        """Seal and attach what every process has recorded so far, and carry on."""
        self.run_writer.seal()
        self._seal_workers(close=False)

    def _seal_workers(self, close: bool) -> None:
        locator = run_arguments(self.run)
        advice = f"Run `tracebench seal {locator}` to do it"
        for spool in spools(local_store()) if self._worker_recordings else ():
            with self.faults.guard("seal another process's decisions", always=True, advice=advice):
                if spool.recording in self._worker_recordings and (segments := seal_spool(spool, close)):
                    publisher.publish(run := self.run.open(), segments, self._settings.store)
                    Stamper(self._settings.timestamp_url, self.faults, locator).stamp(run, segments)

    def finish(self, traces: JobTraces, periods: Mapping[Pin, range], is_in_request: bool) -> None:
        """`periods` has each model and prompt that the job loaded."""
        from tracebench.audit.automatic_proof import prove_and_audit

        own_traces, has_foreign_traces = traces.take(self.run.key), False
        try:
            self._seal_workers(close=True)
            with self.faults.guard("add the run's logged tables and traces to its capsule"):
                has_foreign_traces = self._backfill(traces.job_facts(self.run_writer, periods), own_traces)
        finally:
            self.run_writer.close()
        if has_foreign_traces:
            with self.faults.guard("seal the traces that this job did not make"):
                seal_run(self.run.open(), self._settings, dry_run=False)
        run = self.run.open()
        if labels := self.run.final_labels([uri for pin in periods for uri in pin.uris]):
            run.set_labels(labels)
        if why := self.run.why_unaudited():
            self.faults.report("audit the run", why, always=True)
        else:
            prove_and_audit(self.run, self._settings, self.faults, is_in_request)

    def _backfill(self, facts: JobFacts, own_traces: RunTraces) -> bool:
        """Record the run's logged tables and models, and this job's traces. Return whether the run has other traces."""
        recording = self.run_writer.recording()
        if not self.run_writer.seal():  # Only sealed decisions show which logged ones repeat a recorded call.
            return False
        self.run.flush()
        if own_traces.every:
            with self.faults.guard("link the traces that reached the tracker in part"):
                self.run.link_traces(own_traces.every.values())
        backfill = Backfill(recording, facts.stored_parts(), self._settings.payloads == "digests")
        loaded = {uri: pin.findings() for pin in facts.periods for uri in pin.uris}
        evidence = self.run.evidence(self._settings.known_names(), facts.findings(), loaded)
        contents = read_contents(tracker_location(self.run.open()), keys.load_trust(settings=self._settings))
        evidence.decisions = own_decisions = filter(own_traces.check_off, evidence.decisions)
        for decision in unsealed(contents, evidence, backfill.notes):
            recording.append([backfill.draft(decision, evidence.signals)])
        for _ in own_decisions:  # `unsealed` may have stopped early, and every trace must be checked off.
            pass
        if lost := own_traces.count_lost():
            self.run_writer.lose(lost)
            why = f"{counted(lost, 'trace')} never reached the tracker, as when its export queue is full"
            self.faults.report("seal every trace", why, always=True)
        is_empty = not any(segment.manifest.decisions for segment in contents.segments)
        if is_empty and not recording.spool.kept():
            backfill.bound(evidence.needs, evidence.signals)
        return own_traces.has_foreign
