"""One pass over a fleet: list, work, deliver, add up."""

import gc
import importlib.util
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import islice

from tracebench import instants
from tracebench.audit import attach_replayed
from tracebench.errors import BadInput, TraceBenchError, Unreachable
from tracebench.evidence.scope import Listed, Scope
from tracebench.fleet import pool
from tracebench.fleet.database import Database, absolute_address
from tracebench.fleet.job import Job, Order, Outcome, Reusable, split_key, task_key
from tracebench.fleet.memory import Memory
from tracebench.fleet.queue import Queue, Task
from tracebench.fleet.worker import Worker
from tracebench.report.fleet_model import Fleet, RunLabel, RunRow
from tracebench.report.fleet_totals import Totals
from tracebench.report.model import RunReport
from tracebench.safe_text import counted, one_line
from tracebench.store.opening import home

_PAGE = 200
_SLOW_RUN_SECONDS = 0.02
_POOL_PAYS_AFTER_SECONDS = 5


@dataclass(frozen=True)
class Placement:
    queue: str | None = None
    cluster: str | None = None
    workers: int | None = None
    """None starts a pool once the work has shown itself slow enough to repay that. 0 starts none."""
    lease_seconds: float = 30
    runs_per_second: float | None = None
    fresh: bool = False


class Pass:
    """Made by `fleet_pass`."""

    def __init__(
        self,
        job: Job,
        scopes: Sequence[Scope],
        queue: Queue,
        memory: Memory,
        placement: Placement,
        progress: Callable[[int, int | None], None],
    ) -> None:
        self._job, self._order, self._scopes, self._queue = job, job.order, scopes, queue
        self._memory, self._placement, self._progress = memory, placement, progress
        self._worker = Worker(job, queue, scopes)
        self._as_of = instants.to_datetime(job.today)
        self._notes: list[str] = []
        self._undelivered: dict[str, str] = {}
        self._worked = self._reused = 0
        self._seconds_worked = self._next_start = 0.0
        self._may_pool = placement.workers is None and importlib.util.find_spec("distributed") is not None

    def run(self) -> Fleet:
        if (before := self._queue.count()) and (done := before - self._queue.count(only_open=True)):
            since = instants.to_datetime(self._job.today)
            self._notes.append(
                f"an interrupted job was resumed: {counted(done, 'run')} had been done, as of {since:%Y-%m-%d %H:%M} UTC"
            )
        self._list()
        if not (total := self._queue.count()):
            self._queue.remove()
            raise BadInput(f"there is no run to audit in {self._title()}, with these filters")
        self._drain(total)
        if self._order.attach and self._order.replay:
            self._deliver()
        return self._add_up()

    def _title(self) -> str:
        return one_line(", ".join(scope.title for scope in self._scopes))

    def _wants_pool(self) -> bool:
        if self._placement.cluster or self._placement.workers:
            return True
        is_slow = self._seconds_worked > max(_POOL_PAYS_AFTER_SECONDS, _SLOW_RUN_SECONDS * self._worked)
        return self._may_pool and (is_slow or self._order.replay is not None)

    def _pace(self, runs: int) -> None:
        if rate := self._placement.runs_per_second:
            time.sleep(max(0, self._next_start - time.monotonic()))
            self._next_start = time.monotonic() + runs / rate

    def _work_here(self, runs: list[str], at_hand: dict[str, Listed] | None = None) -> None:
        self._pace(len(runs))
        start = time.monotonic()
        self._worker.work(runs, at_hand)
        self._worked, self._seconds_worked = (
            self._worked + len(runs),
            self._seconds_worked + time.monotonic() - start,
        )

    def _batch_size(self) -> int:
        """About a second's work, so that the bar moves and a pool can take over."""
        rate = self._worked / (self._seconds_worked or 1)
        return max(1, int(min(rate, self._worked, self._placement.runs_per_second or rate)))

    def _list(self) -> None:
        position, selection = 0, self._order.selection
        # Scopes can overlap. Those in one tracker at one address name a run by the same key.
        places = [(scope.handle.tracker, scope.handle.uri) for scope in self._scopes]
        for scope, place in zip(self._scopes, places, strict=True):
            listing = filter(selection.takes, scope.runs(selection.query))
            while page := {task_key(places.index(place), each.key): each for each in islice(listing, _PAGE)}:
                may_reuse = self._order.only_reads and not self._placement.fresh
                known = dict(self._memory.unchanged(scope, page)) if may_reuse else {}
                self._memory.note_listed(page)
                tasks = [
                    Task(run, at, "" if run in known else _label(listed), known.get(run))
                    for at, (run, listed) in enumerate(page.items(), position)
                ]
                added, position = set(self._queue.add(tasks)), position + len(tasks)
                self._reused += len(added & known.keys())
                waiting = [run for run in page if run in added and run not in known]
                while waiting and not self._wants_pool():
                    self._work_here(waiting[: (size := self._batch_size())], page)
                    del waiting[:size]
                    self._progress(self._worked + self._reused, None)
                self._progress(self._worked + self._reused, None)

    def _drain(self, total: int) -> None:
        with ExitStack() as stack:
            dispatcher, idle_since = None, time.monotonic()
            while left := self._queue.count(only_open=True):
                self._progress(total - left, total)
                is_worth_it = left > 1 or self._placement.cluster or self._placement.workers
                if dispatcher is None and self._wants_pool() and is_worth_it:
                    workers = min(self._placement.workers or os.cpu_count() or 1, left)
                    client = stack.enter_context(pool.connected(self._job, self._placement.cluster, workers))
                    dispatcher = pool.Dispatcher(client, self._job, self._queue, self._pace)
                if dispatcher is None:
                    if claimable := self._queue.claimable(self._batch_size()):
                        is_suspect = any(generation for _, generation in claimable)
                        self._work_here([run for run, _ in claimable[: 1 if is_suspect else None]])
                    else:
                        time.sleep(0.2)  # Until a lost worker's leases lapse.
                elif dispatcher.step():
                    idle_since = time.monotonic()
                elif time.monotonic() - idle_since > pool.WORKERLESS_SECONDS:
                    raise Unreachable("the cluster has no workers: add some, and run it again to resume")

    def _outcomes(self) -> Iterator[tuple[str, int, Outcome]]:
        return (
            (run, generation, Outcome.model_validate_json(body))
            for run, generation, body in self._queue.reports()
        )

    def _deliver(self) -> None:
        """Only the verdict that the queue accepted is signed. Signing it again gives the same bytes."""
        order = self._order
        for key, _, outcome in self._outcomes():
            if outcome.verdict is None:
                continue
            scope, name = split_key(key)
            self._undelivered[key] = "not attached: it is no longer there"
            try:
                for listed in self._scopes[scope].fetch([name]):
                    attach_replayed(listed.open(), outcome.verdict, order.settings, order.as_of)
                    del self._undelivered[key]
            except (TraceBenchError, OSError) as error:
                self._undelivered[key] = one_line(f"not attached: {error}")

    def _row(self, run: str, outcome: Outcome) -> RunRow:
        row = outcome.row
        if row.audit and row.audit.as_of != self._as_of:  # It is from the last pass, and stands.
            row = row.model_copy(update={"audit": row.audit.model_copy(update={"as_of": self._as_of})})
        if run in self._undelivered:
            return row.model_copy(update={"failures": [*row.failures, self._undelivered[run]]})
        return row

    def rows(self) -> Iterator[RunRow]:
        return (self._row(run, outcome) for run, _, outcome in self._outcomes())

    def _add_up(self) -> Fleet:
        totals, outcomes = (
            Totals(self._order.settings, self._job.today, bool(self._order.replay)),
            self._outcomes(),
        )
        while page := list(islice(outcomes, _PAGE)):
            read: list[tuple[str, Reusable | None, str | None]] = []
            for run, generation, outcome in page:
                totals.add(self._row(run, outcome))
                if generation and self._order.only_reads:
                    body = outcome.model_dump_json(exclude={"reusable"}) if outcome.reusable else None
                    read.append((run, outcome.reusable, body))
            self._memory.keep(read)
        if (vanished := self._memory.vanished())[0]:
            self._notes.append(
                f"{counted(vanished[0], 'run')} that the last pass listed, such as {', '.join(vanished[1])}, "
                "can no longer be found, and cannot be scored"
            )
        return totals.fleet(self._title(), self._reused, [one_line(note) for note in self._notes])


def _label(listed: Listed) -> str:
    identity = listed.identity
    run = RunReport(tracker=identity.tracker, id=identity.id, name=one_line(identity.name))
    started = instants.to_datetime(listed.started)
    return RunLabel(run=run, locator=one_line(listed.locator), started=started).model_dump_json()


@contextmanager
def _fewer_collections() -> Iterator[None]:
    """Each full collection would walk all that the tracker's library has imported, and took a fifth of a pass."""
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
) -> Iterator[Pass]:
    """The job can be resumed until the block ends without an error."""
    address = absolute_address(placement.queue or str(home() / "fleet" / "queue.db"))
    today = instants.now() if order.as_of is None else order.as_of
    with closing(Database(address, create=True)) as database, _fewer_collections():
        queue, today = Queue.open(database, order.digest(), today, resume=not placement.fresh)
        job = Job(queue.job, address, order, today, placement.lease_seconds)
        with closing(Memory(job)) as memory:
            try:
                yield Pass(job, scopes, queue, memory, placement, progress)
            finally:
                if order.replay and order.replay.payloads:  # `erase` does not look in a queue.
                    queue.remove()
            queue.finish()
            memory.forget_vanished()
