"""Coordinate a fleet audit: list the runs, get them audited, attach verdicts and total the results."""

import gc
import importlib.util
import json
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import IO

from tracebench.audit.attachments import attach_replayed
from tracebench.errors import BadInput, TraceBenchError, Unreachable
from tracebench.evidence.record import State
from tracebench.fleet import pool
from tracebench.fleet.cache import AuditCache
from tracebench.fleet.database import Database, absolute_address
from tracebench.fleet.job import Job, Order, Reusable, RunResult, Selection, split_key, task_key
from tracebench.fleet.queue import Queue, Task
from tracebench.fleet.worker import Worker
from tracebench.report.fleet_model import Fleet, RunLabel, RunRow
from tracebench.report.fleet_totals import Totals
from tracebench.report.model import RunReport
from tracebench.store import instants
from tracebench.store.locations import home
from tracebench.text.safe_text import counted, one_line
from tracebench.trackers.scope import ListedRun, Scope

_PAGE = 200
_SLOW_RUN_SECONDS = 0.02
_START_POOL_AFTER_SECONDS = 5


@dataclass(frozen=True)
class Placement:
    """The options for where and how fast a fleet job runs."""

    queue: str | None = None
    cluster: str | None = None
    workers: int | None = None
    """The size of the local pool. None starts one only if the work proves slow; 0 never does."""
    lease_seconds: float = 30
    runs_per_second: float | None = None
    fresh: bool = False


class FleetAudit:
    """One audit of every run in some scopes. Create it with `fleet_pass`."""

    def __init__(
        self,
        job: Job,
        scopes: Sequence[Scope],
        queue: Queue,
        cache: AuditCache,
        collected: IO[bytes],
        placement: Placement,
        progress: Callable[[int, int | None], None],
    ) -> None:
        self._job, self._order, self._scopes, self._queue = job, job.order, scopes, queue
        self._cache, self._placement, self._progress = cache, placement, progress
        self._worker = Worker(job, queue, scopes)
        self._title = one_line(", ".join(scope.title for scope in scopes))
        self._as_of = instants.to_datetime(job.today)
        self._collected = collected
        self._notes: list[str] = []
        self._unlisted = queue.runs()
        """The runs of a resumed job that this audit has not listed so far."""
        self._attach_failures: dict[str, str] = {}
        self._worked = self._reused = self._resumed = 0
        self._seconds_worked = self._next_start = 0.0
        self._may_pool = placement.workers is None and importlib.util.find_spec("distributed") is not None

    def run(self) -> Fleet:
        self._enqueue_all()
        if self._resumed:
            done = f"{counted(self._resumed, 'run')} had been done, as of {self._as_of:%Y-%m-%d %H:%M} UTC"
            self._notes.append(f"an unfinished job was resumed: {done}")
        self._work_until_done()
        while not self._collect():
            self._work_until_done()
        if self._order.attach and self._order.replay:
            self._attach_verdicts()
        return self._summarise()

    def _wants_pool(self) -> bool:
        if self._placement.cluster or self._placement.workers:
            return True
        is_slow = self._seconds_worked > max(_START_POOL_AFTER_SECONDS, _SLOW_RUN_SECONDS * self._worked)
        return self._may_pool and (is_slow or self._order.replay is not None)

    def _throttle(self, runs: int) -> None:
        if rate := self._placement.runs_per_second:
            time.sleep(max(0, self._next_start - time.monotonic()))
            self._next_start = time.monotonic() + runs / rate

    def _work_in_process(self, runs: list[str], prefetched: dict[str, ListedRun] | None = None) -> None:
        self._throttle(len(runs))
        start = time.monotonic()
        self._worker.work(runs, prefetched)
        self._worked += len(runs)
        self._seconds_worked += time.monotonic() - start

    def _batch_size(self) -> int:
        """Size a batch at about a second's work, so that progress shows and a pool can take over."""
        rate = self._worked / (self._seconds_worked or 1)
        return max(1, int(min(rate, self._worked, self._placement.runs_per_second or rate)))

    def _enqueue_all(self) -> None:
        position, selection = 0, self._order.selection
        # Writing to a run can remove it from a search, whose later pages would then skip other runs.
        may_work = self._order.only_reads or not selection.query
        # Overlapping scopes with the same tracker and URI give a run the same key, so it is audited once.
        places = [(scope.handle.tracker, scope.handle.uri) for scope in self._scopes]
        for scope, place in zip(self._scopes, places, strict=True):
            first, listing = position, filter(selection.matches, scope.runs(selection.query))
            while page := {task_key(places.index(place), each.key): each for each in islice(listing, _PAGE)}:
                waiting, position = self._enqueue_page(scope, page, position), position + len(page)
                while waiting and may_work and not self._wants_pool():
                    self._work_in_process(waiting[: (size := self._batch_size())], page)
                    del waiting[:size]
                    self._progress(self._worked + self._reused + self._resumed, None)
                self._progress(self._worked + self._reused + self._resumed, None)
            if position == first:
                self._notes.append(f"there is no run to audit in {scope.title}")
        if not position and (self._order.only_reads or not self._unlisted):
            self._queue.remove()
            filtered = "" if selection == Selection() else ", with these filters"
            raise BadInput(f"there is no run to audit in {self._title}{filtered}")

    def _enqueue_page(self, scope: Scope, page: dict[str, ListedRun], position: int) -> list[str]:
        """Add a page of runs to the queue, and return those that have no valid result yet."""
        may_reuse = self._order.only_reads and not self._placement.fresh
        pace = self._throttle if self._placement.runs_per_second else None
        cached = dict(self._cache.unchanged(scope, page, pace)) if may_reuse else {}
        self._cache.mark_listed(page)
        tasks = [
            Task(run, at, "" if run in cached else _label(listed), cached.get(run))
            for at, (run, listed) in enumerate(page.items(), position)
        ]
        added = set(self._queue.add(tasks))
        self._reused += len(added & cached.keys())
        to_do = added - cached.keys()
        earlier = [run for run in page if run in self._unlisted]
        self._unlisted.difference_update(earlier)
        for run, generation, body in self._queue.reports_on(earlier):
            if self._is_still_valid(scope, page[run], body) if generation else cached.get(run) == body:
                self._resumed += 1
            else:
                self._queue.reopen(run, _label(page[run]), body)
                to_do.add(run)
        return [run for run in page if run in to_do]

    def _is_still_valid(self, scope: Scope, listed: ListedRun, body: str) -> bool:
        """Return whether a result from the resumed job is still valid."""
        outcome = RunResult.model_validate_json(body)
        if outcome.verdict:
            return True
        if outcome.reusable:
            return self._cache.is_valid(outcome.reusable, scope, listed)
        audit = outcome.row.audit
        if audit is None or audit.gate or outcome.row.failures:
            return False
        return all(each.state is not State.UNKNOWN for each in audit.components.values())

    def _start_pool(self, stack: ExitStack, left: int) -> pool.Dispatcher | None:
        cluster, workers = self._placement.cluster, self._placement.workers
        if not (cluster or workers or (left > 1 and self._wants_pool())):
            return None
        try:
            client = stack.enter_context(pool.connected(self._job, cluster, workers, left))
        except Unreachable as error:
            if cluster or workers:
                raise
            self._may_pool = False
            self._notes.append(f"no pool was used: {error}")
            return None
        return pool.Dispatcher(client, self._job, self._queue, self._throttle)

    def _work_until_done(self) -> None:
        with ExitStack() as stack:
            dispatcher, idle_since, total = None, time.monotonic(), self._queue.count()
            while left := self._queue.count(only_open=True):
                self._progress(total - left, total)
                dispatcher = dispatcher or self._start_pool(stack, left)
                if dispatcher is None:
                    if claimable := self._queue.claimable(self._batch_size()):
                        is_suspect = any(generation for _, generation in claimable)
                        self._work_in_process([run for run, _ in claimable[: 1 if is_suspect else None]])
                    else:
                        time.sleep(0.2)  # Wait for a lost worker's leases to expire.
                elif dispatcher.step():
                    idle_since = time.monotonic()
                elif time.monotonic() - idle_since > pool.WORKERLESS_SECONDS:
                    raise Unreachable("the cluster has no workers: add some, and run it again to resume")

    def _collect(self) -> bool:
        """Copy the reports to a local file, since another command may change the job.

        Return False if a run has been reopened, and so has no report.
        """
        self._collected.seek(0)
        self._collected.truncate()
        reported = 0
        for run, generation, body in self._queue.reports():
            reported += 1
            if not (self._order.only_reads and run in self._unlisted):
                self._collected.write(f"{json.dumps([run, generation])}\t{body}\n".encode())
        total = self._queue.count()
        if not (total and self._queue.exists()):
            raise Unreachable("another command has removed this job from the queue: run it again")
        return reported == total

    def _outcomes(self) -> Iterator[tuple[str, int, RunResult]]:
        self._collected.seek(0)
        for line in self._collected:
            task, _, body = line.partition(b"\t")
            run, generation = json.loads(task)
            yield run, generation, RunResult.model_validate_json(body)

    def _attach_verdicts(self) -> None:
        """Sign and attach the verdicts that the queue accepted. Repeating this is safe: signing is deterministic."""
        order = self._order
        for key, _, outcome in self._outcomes():
            if outcome.verdict is None:
                continue
            scope, name = split_key(key)
            self._attach_failures[key] = "not attached: it is no longer there"
            try:
                for listed in self._scopes[scope].fetch([name]):
                    attach_replayed(listed.open(), outcome.verdict, order.settings, order.as_of)
                    del self._attach_failures[key]
            except (TraceBenchError, OSError) as error:
                self._attach_failures[key] = one_line(f"not attached: {error}")

    def _row(self, run: str, outcome: RunResult) -> RunRow:
        row = outcome.row
        if row.audit and row.audit.as_of != self._as_of:  # The audit is reused from the last pass.
            row = row.model_copy(update={"audit": row.audit.model_copy(update={"as_of": self._as_of})})
        if run in self._attach_failures:
            return row.model_copy(update={"failures": [*row.failures, self._attach_failures[run]]})
        return row

    def rows(self) -> Iterator[RunRow]:
        return (self._row(run, outcome) for run, _, outcome in self._outcomes())

    def _summarise(self) -> Fleet:
        totals = Totals(self._order.settings, self._job.today, bool(self._order.replay))
        outcomes = self._outcomes()
        while page := list(islice(outcomes, _PAGE)):
            audited: list[tuple[str, Reusable | None, str | None]] = []
            for run, generation, outcome in page:
                totals.add(self._row(run, outcome))
                if generation and self._order.only_reads:
                    body = outcome.model_dump_json(exclude={"reusable"}) if outcome.reusable else None
                    audited.append((run, outcome.reusable, body))
            self._cache.save(audited)
        if caveat := self._cache.caveat():
            self._notes.append(caveat)
        vanished, examples = self._cache.vanished()
        if vanished:
            self._notes.append(
                f"{counted(vanished, 'run')} that the last audit listed, such as {', '.join(examples)}, "
                "went unscored: deleted, or no longer in the scope"
            )
        return totals.fleet(self._title, self._reused, [one_line(note) for note in self._notes])


def _label(listed: ListedRun) -> str:
    identity = listed.identity
    run = RunReport(tracker=identity.tracker, id=identity.id, name=one_line(identity.name))
    started = instants.to_datetime(listed.started)
    return RunLabel(run=run, locator=one_line(listed.locator), started=started).model_dump_json()


@contextmanager
def _less_garbage_collection() -> Iterator[None]:
    """Make Python collect garbage less often.

    Each full collection walks everything that the tracker's library has imported, which took a fifth of a
    pass.
    """
    before = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(50_000, 1, 1)
    try:
        yield
    finally:
        gc.set_threshold(*before)
        gc.unfreeze()


@contextmanager
def fleet_pass(
    order: Order, scopes: Sequence[Scope], placement: Placement, progress: Callable[[int, int | None], None]
) -> Iterator[FleetAudit]:
    """Start or resume a job, and yield its audit. The job can be resumed until the block ends without an error."""
    address = absolute_address(placement.queue or str(home() / "fleet" / "queue.db"))
    today = instants.now() if order.as_of is None else order.as_of
    if placement.cluster or placement.workers:
        pool.check(placement.cluster)
    with closing(Database(address, create=True)) as database, _less_garbage_collection():
        queue, began = Queue.open(database, order.digest(), today, resume=not placement.fresh)
        rechecks_every_run = order.settings.require is not None and not order.replay
        job = Job(queue.job, address, order, today if rechecks_every_run else began, placement.lease_seconds)
        with closing(AuditCache(job)) as cache, tempfile.TemporaryFile(dir=home() / "fleet") as collected:
            try:
                yield FleetAudit(job, scopes, queue, cache, collected, placement, progress)
            finally:
                if order.replay and order.replay.payloads:  # `erase` cannot reach payloads in a queue.
                    queue.remove()
            queue.finish()
            cache.forget_vanished()
