"""The life of one watched run, the same for every tracker: record, seal what it logged, audit, attach."""

import json
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence

from tracebench.capsule.crypto import keys
from tracebench.capsule.maintain.backfill import Backfill
from tracebench.capsule.maintain.recovery import unsealed
from tracebench.capsule.read.contents import read_contents
from tracebench.capsule.read.location import tracker_location
from tracebench.capsule.write import artifacts, publishing
from tracebench.capsule.write.faults import Faults
from tracebench.capsule.write.sealing import seal_spool
from tracebench.capsule.write.spool import spools
from tracebench.capsule.write.writer import RunWriter
from tracebench.capture.calls import CallWriter, held
from tracebench.capture.interface import JobRun
from tracebench.capture.pins import Pin
from tracebench.config import Settings
from tracebench.errors import Unreachable
from tracebench.evidence.findings import Findings
from tracebench.evidence.record import Component, RunEvidence
from tracebench.store.opening import local_store


class WatchedRun:
    """A run with its open recording, and those that other processes write for it."""

    def __init__(self, job: JobRun, settings: Settings, faults: Faults) -> None:
        self.job, self._settings, self._faults = job, settings, faults
        self.writer = RunWriter(settings, faults, job.describe(), settings.segment_seconds)
        self.calls = CallWriter(self.writer, job.enclosing_request)
        self._invited: list[str] = []

    def invite(self) -> str:
        """Reserve a recording for another process to write.

        It shows as a gap until it is sealed at the run's end.
        """
        self.adopt([name := os.urandom(8).hex()])
        return name

    def adopt(self, recordings: Iterable[str]) -> None:
        """Take on recordings that other processes write for this run."""
        for name in recordings:
            self._invited.append(name)
            with self._faults.guard("reach the tracker"):
                publishing.announce(self.writer.run.open(), name)

    def flush(self) -> None:
        """Seal and attach what every process has recorded so far, and carry on."""
        self.writer.seal()
        self._seal_invited(close=False)

    def _seal_invited(self, close: bool) -> None:
        for spool in spools(local_store()) if self._invited else ():
            with self._faults.guard(
                "seal another process's decisions; `tracebench seal` will do it", always=True
            ):
                if spool.recording in self._invited and (segments := seal_spool(spool, close)):
                    publishing.publish(self.writer.run.open(), segments, self._settings.store)

    def finish(
        self, job: JobRun, pins: Sequence[Pin], seeds: Mapping[str, str], has_unseen_calls: bool
    ) -> None:
        from tracebench.audit.proving import prove_or_audit

        try:
            self._seal_invited(close=True)
            if has_unseen_calls:  # All the uncounted calls together are scored as one dropped decision.
                with self._faults.guard("count a call that is not recorded"):
                    self.writer.recording().drop(1)
            with self._faults.guard("seal what the run logged"):
                self._backfill(job, pins, seeds)
        finally:
            self.writer.close()
        run = self.writer.run.open()
        if labels := job.labels(pins):
            run.set_labels(labels)
        if why := job.why_unaudited():
            self._faults.report("audit the run", why, always=True)
        else:
            prove_or_audit(run, self._settings, self._faults)

    def _backfill(self, job: JobRun, pins: Sequence[Pin], seeds: Mapping[str, str]) -> None:
        """Add the run's traces, tables and logged models to its recording."""
        recording = self.writer.recording()
        self.writer.seal()  # Seal first, to detect logged decisions that duplicate recorded calls.
        job.flush()
        with recording.storing() as ingest:
            own = {Component.RUNTIME: artifacts.runtime_part(ingest)}
            if seeds:
                source = f"set by the job: {', '.join(f'{name}({value})' for name, value in seeds.items())}"
                own[Component.SEED] = held(ingest, source, {"seeds.json": json.dumps(seeds).encode()})

            def evidence() -> RunEvidence:
                seen = Findings()
                for component, part in own.items():
                    (seen.need if component is Component.RUNTIME else seen.hint)(
                        component, part.as_evidence()
                    )
                for pin in pins:
                    if pin.component is Component.MODEL:
                        seen.absorb(pin.findings())
                    else:
                        seen.hint(pin.component, pin.part.as_evidence())
                return job.evidence(self._settings.known_names(), seen, pins)

            stored = [*own.values(), *(part for pin in pins for part in pin.parts())]
            backfill = Backfill(
                recording, {part.as_evidence(): part for part in stored}, self._settings.payloads == "digests"
            )
            found = evidence()
            contents = read_contents(tracker_location(self.writer.run.open()), keys.load_trust())
            pending = unsealed(contents, iter(found.decisions), lambda: evidence().decisions, backfill.notes)
            for draft in backfill.drafts(pending, found.signals, ingest):
                recording.append([draft])
            is_empty = not any(segment.manifest.decisions for segment in contents.segments)
            if is_empty and not recording.spool.kept():
                recording.bind(backfill.context(found.needs, found.signals, ingest))


def within(seconds: float, work: Callable[[], None], run: str) -> None:
    """Do the work, but keep the job waiting no longer than this."""
    faults: list[Exception] = []

    def attempt() -> None:
        try:
            work()
        except Exception as error:
            faults.append(error)

    worker = threading.Thread(target=attempt, daemon=True)
    try:
        worker.start()
    except RuntimeError:  # From Python 3.12, no thread starts at exit.
        attempt()
    else:
        worker.join(seconds)
    if worker.is_alive():
        raise Unreachable(f"it took over {seconds:g} s: `tracebench seal {run}` finishes it")
    if faults:
        raise faults[0]
