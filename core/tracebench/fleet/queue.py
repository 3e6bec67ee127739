"""The queue of a job's runs, which workers lease.

Each step is one conditional SQL statement, so the database alone decides which worker holds a run.
"""

import secrets
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from tracebench.errors import TraceBenchError
from tracebench.fleet.database import Database, flatten, placeholders

Status = Literal["completed", "failed", "cancelled"]
RESUMABLE_HOURS = 24
_FINISHED_KEPT_MS = 10 * 60_000
_PAGE = 500
_TABLES = (
    """CREATE TABLE IF NOT EXISTS tracebench_jobs (
        id TEXT PRIMARY KEY, spec TEXT NOT NULL, today BIGINT NOT NULL, created BIGINT NOT NULL, finished BIGINT)""",
    """CREATE TABLE IF NOT EXISTS tracebench_tasks (
        job TEXT NOT NULL, run TEXT NOT NULL, position BIGINT NOT NULL, label TEXT NOT NULL,
        generation INTEGER NOT NULL DEFAULT 0, holder TEXT, expires BIGINT NOT NULL DEFAULT 0,
        status TEXT, report_id TEXT, report TEXT, PRIMARY KEY (job, run))""",
    "CREATE INDEX IF NOT EXISTS tracebench_tasks_in_order ON tracebench_tasks (job, position, run)",
    "CREATE INDEX IF NOT EXISTS tracebench_tasks_open ON tracebench_tasks (job, position) WHERE status IS NULL",
)


class Conflict(TraceBenchError):
    """A report's id was already used for a report with other contents."""


class Task(NamedTuple):
    """A run to add to the queue."""

    run: str
    position: int
    label: str
    """The run's identity as JSON, so that it can be reported even if it is never read."""
    report: str | None = None
    """The cached result, if the run needs no work."""


class Lease(NamedTuple):
    """A worker's temporary claim on a run. Each new claim has a higher generation."""

    run: str
    holder: str
    generation: int


class Report(NamedTuple):
    """The final result that a worker submits under its lease."""

    lease: Lease
    id: str
    status: Status
    body: str


class Queue:
    """The tasks of one job, in a database that all its workers share."""

    def __init__(self, database: Database, job: str) -> None:
        self.database, self.job = database, job

    @classmethod
    def open(cls, database: Database, spec: str, today: int, resume: bool) -> tuple["Queue", int]:
        """Resume the unfinished job with digest `spec`, or start one. Also return the time that it scores as of."""
        database.prepare("queue", [1], _TABLES)
        too_old = f"created < {database.now} - {RESUMABLE_HOURS * 3_600_000}"
        rows = database.run(
            f"SELECT id, today FROM tracebench_jobs WHERE spec = ? AND finished IS NULL AND NOT {too_old} "
            "ORDER BY created DESC",
            [spec],
        )
        is_abandoned = (
            f"finished IS NULL AND {too_old} AND NOT EXISTS (SELECT 1 FROM tracebench_tasks "
            f"WHERE job = id AND expires > {database.now} - {RESUMABLE_HOURS * 3_600_000})"
        )
        stale = f"finished < {database.now} - {_FINISHED_KEPT_MS} OR ({is_abandoned})"
        for [job] in database.run(f"SELECT id FROM tracebench_jobs WHERE {stale}"):
            cls(database, job).remove()
        if rows and resume:
            return cls(database, rows[0][0]), rows[0][1]
        database.run(
            f"UPDATE tracebench_jobs SET finished = {database.now} WHERE spec = ? AND finished IS NULL",
            [spec],
        )
        database.run(
            f"INSERT INTO tracebench_jobs VALUES (?, ?, ?, {database.now}, NULL) ON CONFLICT DO NOTHING",
            [job := secrets.token_hex(8), spec, today],
        )
        return cls(database, job), today

    def exists(self) -> bool:
        return bool(self.database.run("SELECT 1 FROM tracebench_jobs WHERE id = ?", [self.job]))

    def finish(self) -> None:
        self.database.run(
            f"UPDATE tracebench_jobs SET finished = {self.database.now} WHERE id = ?", [self.job]
        )

    def remove(self) -> None:
        self.database.run("DELETE FROM tracebench_tasks WHERE job = ?", [self.job])
        self.database.run("DELETE FROM tracebench_jobs WHERE id = ?", [self.job])

    def add(self, tasks: Sequence[Task]) -> list[str]:
        """Add tasks, and return the runs that were not in the job before."""
        rows = [(self.job, *task, None if task.report is None else "completed") for task in tasks]
        statement = (
            f"INSERT INTO tracebench_tasks (job, run, position, label, report, status) VALUES {placeholders(len(rows), 6)} "
            "ON CONFLICT DO NOTHING RETURNING run"
        )
        return [run for [run] in self.database.run(statement, flatten(rows))] if rows else []

    def reopen(self, run: str, label: str, report: str) -> None:
        """Withdraw an outdated report, unless another has already replaced it."""
        self.database.run(
            "UPDATE tracebench_tasks SET label = ?, generation = 0, expires = 0, status = NULL, report_id = NULL, "
            "report = NULL WHERE job = ? AND run = ? AND report = ?",
            [label, self.job, run, report],
        )

    def claim(self, runs: Sequence[str], holder: str, milliseconds: int) -> list[tuple[Lease, str]]:
        """Lease those runs that are neither finished nor leased, and return each lease with its label."""
        now = self.database.now
        statement = (
            f"UPDATE tracebench_tasks SET generation = generation + 1, holder = ?, expires = {now} + ? "
            f"WHERE job = ? AND run IN ({placeholders(len(runs))}) AND status IS NULL AND expires <= {now} "
            "RETURNING position, run, generation, label"
        )
        rows = self.database.run(statement, [holder, milliseconds, self.job, *runs]) if runs else []
        return [(Lease(run, holder, generation), label) for _, run, generation, label in sorted(rows)]

    def _update_leased(
        self, assignments: str, columns: str, rows: Sequence[Sequence[object]], *values: object
    ) -> set[Lease]:
        """Update the tasks whose lease is current and unexpired. Each row starts with a lease."""
        if not rows:
            return set()
        statement = (
            f"WITH given (given_run, given_holder, given_generation{columns}) AS (VALUES {placeholders(len(rows), len(rows[0]))}) "
            f"UPDATE tracebench_tasks SET {assignments} FROM given "
            "WHERE job = ? AND run = given_run AND holder = given_holder AND generation = given_generation "
            f"AND run IN (SELECT given_run FROM given) AND status IS NULL AND expires > {self.database.now} "
            "RETURNING run, holder, generation"
        )
        return set(map(Lease._make, self.database.run(statement, [*flatten(rows), *values, self.job])))

    def heartbeat(self, leases: Sequence[Lease], milliseconds: int) -> set[Lease]:
        """Renew leases, and return those still held. A duration of 0 releases them."""
        return self._update_leased(f"expires = {self.database.now} + ?", "", leases, milliseconds)

    def report(self, reports: Sequence[Report]) -> list[bool]:
        """Submit reports, and return whether each was accepted as its run's one final report.

        Sending the same report again is accepted, and changes nothing.
        """
        accepted = self._update_leased(
            "status = given_status, report_id = given_id, report = given_body",
            ", given_id, given_status, given_body",
            [(*each.lease, *each[1:]) for each in reports],
        )
        return [each.lease in accepted or self._is_repeat(each) for each in reports]

    def _is_repeat(self, report: Report) -> bool:
        rows = self.database.run(
            "SELECT status, report FROM tracebench_tasks WHERE job = ? AND run = ? AND report_id = ?",
            [self.job, report.lease.run, report.id],
        )
        if rows and tuple(rows[0]) != (report.status, report.body):
            raise Conflict(f"report {report.id} on {report.lease.run} was already made, with other contents")
        return bool(rows)

    def claimable(self, limit: int) -> list[tuple[str, int]]:
        """Return the first runs that nobody holds, each with how often it has been claimed."""
        statement = (
            "SELECT run, generation FROM tracebench_tasks "
            f"WHERE job = ? AND status IS NULL AND expires <= {self.database.now} ORDER BY position LIMIT ?"
        )
        return [(run, generation) for run, generation in self.database.run(statement, [self.job, limit])]

    def count(self, only_open: bool = False) -> int:
        condition = " AND status IS NULL" if only_open else ""
        statement = f"SELECT count(*) FROM tracebench_tasks WHERE job = ?{condition}"
        return int(self.database.run(statement, [self.job])[0][0])

    def runs(self) -> set[str]:
        return {
            run for [run] in self.database.run("SELECT run FROM tracebench_tasks WHERE job = ?", [self.job])
        }

    def reports_on(self, runs: Sequence[str]) -> list[tuple[str, int, str]]:
        statement = (
            "SELECT run, generation, report FROM tracebench_tasks "
            f"WHERE job = ? AND run IN ({placeholders(len(runs))}) AND report IS NOT NULL"
        )
        return self.database.run(statement, [self.job, *runs]) if runs else []

    def reports(self) -> Iterator[tuple[str, int, str]]:
        """Yield each run, its generation and its report, in listing order, reading a page at a time."""
        last: Sequence[object] = (-1, "")
        while page := self.database.run(
            "SELECT position, run, generation, report FROM tracebench_tasks "
            "WHERE job = ? AND (position, run) > (?, ?) ORDER BY position, run LIMIT ?",
            [self.job, *last, _PAGE],
        ):
            yield from ((run, generation, body) for _, run, generation, body in page if body is not None)
            last = page[-1][:2]
