"""The life of one watched run, the same for every tracker: record, seal what it logged, audit, attach."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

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
from tracebench.capture.calls import CallWriter
from tracebench.capture.interface import JobRun
from tracebench.capture.pins import Pin
from tracebench.capture.traces import MadeTraces, Seen
from tracebench.errors import Unreachable
from tracebench.evidence.record import Decision
from tracebench.settings.config import Settings
from tracebench.store.locations import local_store
from tracebench.text.safe_text import counted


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
                publisher.announce(self.writer.run.open(), name)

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
                    publisher.publish(run := self.writer.run.open(), segments, self._settings.store)
                    Stamper(self._settings.timestamp_url, self._faults, run.identity.id).stamp(run, segments)

    def finish(
        self,
        job: JobRun,
        pins: Sequence[Pin],
        seen: Callable[[], Seen],
        traces: MadeTraces,
        has_unseen_calls: bool,
    ) -> None:
        from tracebench.audit.automatic_proof import prove_or_audit

        has_others = False
        try:
            self._seal_invited(close=True)
            if has_unseen_calls:  # All the uncounted calls together are scored as one dropped decision.
                with self._faults.guard("count a call that is not recorded"):
                    self.writer.recording().drop(1)
            with self._faults.guard("seal what the run logged"):
                has_others = self._backfill(job, seen(), traces)
        finally:
            self.writer.close()
        if has_others:
            with self._faults.guard("seal the traces that this job did not make"):
                seal_run(self.writer.run.open(), self._settings, dry_run=False)
        run = self.writer.run.open()
        if labels := job.labels(pins):
            run.set_labels(labels)
        if why := job.why_unaudited():
            self._faults.report("audit the run", why, always=True)
        else:
            prove_or_audit(run, self._settings, self._faults)

    def _backfill(self, job: JobRun, seen: Seen, made: MadeTraces) -> bool:
        """Add the run's tables, logged models and the traces that this job `made` to its recording. Return whether it has others."""
        recording, has_others = self.writer.recording(), False
        if not self.writer.seal():  # Only what is sealed shows which logged decisions repeat recorded calls.
            return False
        job.flush()
        if made.every:
            with self._faults.guard("link the traces that reached the tracker in part"):
                job.claim(made.every.values())
        backfill = Backfill(recording, seen.stored(), self._settings.payloads == "digests")
        found = job.evidence(self._settings.known_names(), seen.findings(), list(seen.pins))
        contents = read_contents(
            tracker_location(self.writer.run.open()), keys.load_trust(settings=self._settings)
        )
        traces, is_listed = made.unrecorded, True

        def made_here() -> Iterator[Decision]:
            nonlocal has_others, is_listed
            for decision in logged:
                is_listed &= decision.origin is not None
                if traces.pop(decision.origin or "") or not decision.spans:
                    yield decision
                else:
                    has_others = True

        logged, found.decisions = found.decisions, made_here()
        for decision in unsealed(contents, found, backfill.notes):
            recording.append([backfill.draft(decision, found.signals)])
        deque(found.decisions, 0)
        if traces and is_listed:
            recording.drop(len(traces))
            why = (
                f"{counted(len(traces), 'trace')} never reached the tracker, as when its export queue is full"
            )
            self._faults.report("seal every trace", why, always=True)
        is_empty = not any(segment.manifest.decisions for segment in contents.segments)
        if is_empty and not recording.spool.kept():
            backfill.bound(found.needs, found.signals)
        return has_others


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
