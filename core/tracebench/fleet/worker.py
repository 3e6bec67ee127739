"""A fleet worker: it leases runs from the queue, audits them, and reports one result for each."""

import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import groupby

from tracebench.audit.assessment import assess
from tracebench.audit.attachments import attach_audit, refresh_audit
from tracebench.audit.replays import rerun
from tracebench.capsule.maintain.recovery import seal_run
from tracebench.capsule.read.integrity import BlobChecker
from tracebench.errors import BadInput, TraceBenchError, Unreachable
from tracebench.fleet.cache import UNCHECKED_DAYS
from tracebench.fleet.database import Database
from tracebench.fleet.job import Job, Reusable, RunResult, split_key, task_key
from tracebench.fleet.queue import Lease, Queue, Report, Status
from tracebench.process.mode import Mode
from tracebench.process.session import SessionState
from tracebench.report.fleet_model import RunLabel, RunRow
from tracebench.report.fleet_rows import build_row
from tracebench.store import dependencies, instants
from tracebench.text.safe_text import one_line
from tracebench.trackers.interface import AccessOptions, open_handle
from tracebench.trackers.scope import ListedRun, Scope

MAX_CLAIMS = 5
_REPORT_EVERY_SECONDS = 1


class _LeaseLost(Unreachable):
    """This worker no longer holds a run's lease."""


class Worker:
    """Claims runs from a queue, seals, replays and audits them, and reports the results."""

    def __init__(self, job: Job, queue: Queue, scopes: Sequence[Scope] = ()) -> None:
        self.job, self._order, self._queue = job, job.order, queue
        self._scopes = dict(enumerate(scopes))
        self._holder = f"{socket.gethostname()}/{os.getpid()}"
        self._lease_ms = round(job.lease_seconds * 1000)

    @cached_property
    def _shared_checker(self) -> BlobChecker:
        return BlobChecker(remembers=4096)

    def work(self, runs: Sequence[str], prefetched: Mapping[str, ListedRun] | None = None) -> None:
        # Reopening a run resets its generation, so every claim needs a unique holder name.
        claimed = self._queue.claim(runs, f"{self._holder}/{secrets.token_hex(6)}", self._lease_ms)
        reports: list[Report] = []
        with self._renewing([lease for lease, _ in claimed]):
            wanted = [lease.run for lease, _ in claimed if lease.generation <= MAX_CLAIMS]
            fetched = prefetched or self._fetch(wanted)
            last_report = time.monotonic()
            try:
                for lease, label in claimed:
                    with suppress(_LeaseLost):
                        status, outcome = self._attempt(lease, label, fetched.get(lease.run))
                        report_id = f"{lease.holder}/{lease.generation}"
                        reports.append(Report(lease, report_id, status, outcome.model_dump_json()))
                    if not self._order.only_reads or time.monotonic() - last_report > _REPORT_EVERY_SECONDS:
                        self._queue.report(reports)
                        reports, last_report = [], time.monotonic()
            finally:
                self._queue.report(reports)

    @contextmanager
    def _renewing(self, leases: list[Lease]) -> Iterator[None]:
        def beat() -> None:
            while not stop.wait(self.job.lease_seconds / 4):
                with suppress(Unreachable):  # If the outage lasts, the leases expire, as they should.
                    self._queue.heartbeat(leases, self._lease_ms)

        stop, thread = threading.Event(), threading.Thread(target=beat, daemon=True)
        thread.start()
        try:
            yield
        except BaseException:
            stop.set()
            thread.join()
            self._queue.heartbeat(leases, 0)
            raise
        finally:
            stop.set()

    def _fetch(self, runs: Sequence[str]) -> dict[str, ListedRun | TraceBenchError]:
        fetched: dict[str, ListedRun | TraceBenchError] = {}
        access = AccessOptions(write=self._order.attach or self._order.seal, own_process=True, many_runs=True)
        for number, group in groupby(map(split_key, runs), lambda each: each[0]):
            keys = [key for _, key in group]
            if number not in self._scopes:
                self._scopes[number] = open_handle(self._order.scopes[number], access)
            try:
                fetched |= {task_key(number, each.key): each for each in self._scopes[number].fetch(keys)}
            except TraceBenchError as error:
                fetched |= {task_key(number, key): error for key in keys}
        return fetched

    def _attempt(
        self, lease: Lease, label: str, listed: ListedRun | TraceBenchError | None
    ) -> tuple[Status, RunResult]:
        status: Status = "failed"
        run_label = RunLabel.model_validate_json(label)
        if lease.generation > MAX_CLAIMS:
            reason = f"{MAX_CLAIMS} workers were lost while auditing this run"
        elif listed is None:
            status, reason = "cancelled", "the run was listed, but is no longer there"
        elif isinstance(listed, TraceBenchError):
            reason = str(listed)
        else:
            try:
                return "completed", self._audit_run(lease, run_label, listed)
            except _LeaseLost:
                raise
            except Exception as error:  # An unreadable run becomes one failed row, and the job goes on.
                reason = str(error) if isinstance(error, TraceBenchError | OSError) else repr(error)
        return status, RunResult(row=RunRow(label=run_label, error=one_line(reason)))

    def _require_lease(self, lease: Lease) -> None:
        if not self._queue.heartbeat([lease], self._lease_ms):
            raise _LeaseLost("another worker has taken the run over")

    @contextmanager
    def _step(self, action: str, failures: list[str]) -> Iterator[None]:
        """Record a step's error in `failures`, so that the run still gets its audit."""
        try:
            yield
        except _LeaseLost:
            raise
        except (TraceBenchError, OSError) as error:
            failures.append(one_line(f"not {action}: {error}"))

    def _audit_run(self, lease: Lease, label: RunLabel, listed: ListedRun) -> RunResult:
        order, failures = self._order, list[str]()
        sealed = replay = None
        with dependencies.recording() as reads:
            run = listed.open()
            with self._step("sealed", failures):
                if order.seal:
                    self._require_lease(lease)
                    result = seal_run(run, order.settings, False, lambda: self._require_lease(lease))
                    sealed = result.decisions
                    failures += [f"not sealed: {each.message}" for each in result.problems[:1]]
            checker = BlobChecker() if order.seal else self._shared_checker  # Sealing can repair a blob.
            with self._step("replayed", failures):
                replay = rerun(run, order.trust, order.replay, checker) if order.replay else None
            assessed = assess(run, order.settings, order.as_of, order.trust, checker, replay, self.job.today)
        with self._step("attached", failures):
            if order.attach and not replay:  # A verdict is attached only once the queue has accepted it.
                self._require_lease(lease)
                attach_audit(run, assessed.audit)
            elif order.seal and not order.attach:
                self._require_lease(lease)
                refresh_audit(run, order.settings)
        row = build_row(label, assessed, order.settings.level, sealed, failures)
        reusable = self._reusable(listed, reads, assessed.stands_until()) if order.only_reads else None
        return RunResult(row=row, verdict=replay.verdict if replay else None, reusable=reusable)

    def _reusable(self, listed: ListedRun, reads: dependencies.Dependencies, until: int) -> Reusable | None:
        is_gate = self._order.settings.require is not None
        # A gate must not pass on an audit that an undetected change may have made wrong.
        if not listed.stamp or reads.is_volatile or (reads.unchecked and is_gate):
            return None
        if reads.unchecked:
            until = min(until, self.job.today + UNCHECKED_DAYS * instants.DAY)
        return Reusable(stamp=listed.stamp, footprint=reads, since=self.job.today, until=until)


class _PoolWorker(SessionState):
    """The worker of a Dask process. Its connections and caches are reused within one command only."""

    latest: Worker | None = None


def work_remotely(job: Job, runs: Sequence[str]) -> None:
    """Process some of a job's runs. Dask calls this in its worker processes."""
    Mode.current().start_replaying()
    state = _PoolWorker.current()
    worker = state.latest
    if worker is None or (worker.job.id, worker.job.attempt) != (job.id, job.attempt):
        if not (queue := Queue(Database(job.queue), job.id)).exists():
            raise BadInput(
                f"a worker cannot find the job in {queue.database.name}: pass --queue postgresql://…"
            )
        worker = state.latest = Worker(job, queue)
    worker.work(runs)
