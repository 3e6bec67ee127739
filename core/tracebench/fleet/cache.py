"""Caches audits on this machine for the next fleet audit. The cache only saves time, and is safe to delete."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

from pydantic import ValidationError

from tracebench.errors import TraceBenchError, Unreachable
from tracebench.fleet.database import Database, flatten, placeholders
from tracebench.fleet.job import Job, Reusable
from tracebench.process.parallel import parallel_map
from tracebench.store.locations import home
from tracebench.text.safe_text import counted
from tracebench.trackers.scope import ListedRun, Scope

_TABLE = """CREATE TABLE IF NOT EXISTS tracebench_audits (
    listing TEXT NOT NULL, run TEXT NOT NULL, locator TEXT NOT NULL, job TEXT NOT NULL,
    scoring TEXT, reusable TEXT, outcome TEXT, PRIMARY KEY (listing, run))"""

_RETENTION_NS = 90 * 86_400 * 10**9
UNCHECKED_DAYS = 7
"""For how many days an audit is reused if some changes to its run cannot be detected."""
_REQUESTS_AT_ONCE = 8


def _sortable_time(time: int) -> str:
    """Format when a run was last listed, for the column `job`, as text that sorts by time."""
    return f"t{time:020}"


class AuditCache:
    """The cache of earlier audits, for one choice of scopes and filters."""

    def __init__(self, job: Job) -> None:
        self._job, self._listing, self._scoring = job, job.order.listing_digest(), job.order.scoring_digest()
        self._database = Database(str(home() / "fleet" / "audits.db"), create=True)
        self._listed_at = _sortable_time(job.attempt)
        self._unchecked: set[str] = set()
        try:
            self._database.prepare("audits", [1], [_TABLE])
        except Unreachable as error:
            raise Unreachable(f"{error}; it is only a cache, and can be removed") from None

    def close(self) -> None:
        self._database.close()

    def mark_listed(self, runs: Mapping[str, ListedRun]) -> None:
        rows = [(self._listing, run, listed.locator, self._listed_at) for run, listed in runs.items()]
        self._database.run(
            f"INSERT INTO tracebench_audits (listing, run, locator, job) VALUES {placeholders(len(runs), 4)} "
            "ON CONFLICT (listing, run) DO UPDATE SET job = max(job, excluded.job)",
            flatten(rows),
        )

    def unchanged(
        self, scope: Scope, runs: Mapping[str, ListedRun], pace: Callable[[int], None] | None
    ) -> Iterator[tuple[str, str]]:
        """Yield each run whose dependencies are unchanged since its last audit, with that result.

        `pace` is called before each check that needs the network. Without `pace`, such checks run in parallel.
        """
        rows = self._database.run(
            "SELECT run, reusable, outcome FROM tracebench_audits "
            f"WHERE listing = ? AND scoring = ? AND run IN ({placeholders(len(runs))})",
            [self._listing, self._scoring, *runs],
        )
        cached: dict[str, Reusable] = {}
        for run, reusable, _ in rows:
            with suppress(ValidationError):
                cached[run] = Reusable.model_validate_json(reusable)

        def check(run: str) -> bool:
            if pace:
                pace(1)
            return self._is_unchanged(cached[run], scope, runs[run])

        remote = [run for run, each in cached.items() if each.footprint.unchecked]
        answers = parallel_map(check, remote, 1 if pace else _REQUESTS_AT_ONCE)
        is_fresh = dict(zip(remote, answers, strict=True))
        for run, _, outcome in rows:
            if is_fresh.get(run):
                self._unchecked |= cached[run].footprint.unchecked
                yield run, outcome
            elif run in cached and run not in is_fresh and self.is_valid(cached[run], scope, runs[run]):
                yield run, outcome

    def is_valid(self, cached: Reusable, scope: Scope, listed: ListedRun) -> bool:
        if is_unchanged := self._is_unchanged(cached, scope, listed):
            self._unchecked |= cached.footprint.unchecked
        return is_unchanged

    def caveat(self) -> str | None:
        """Say which changes this pass would have missed in the audits that it reused."""
        if not self._unchecked:
            return None
        return (
            f"reused audits would not show {', or '.join(sorted(self._unchecked))}: their runs are read again "
            f"after {counted(UNCHECKED_DAYS, 'day')}, and with --fresh or --require"
        )

    def _is_unchanged(self, cached: Reusable, scope: Scope, listed: ListedRun) -> bool:
        try:
            is_current = cached.stamp == listed.stamp and cached.since <= self._job.today < cached.until
            return is_current and cached.footprint.is_unchanged(scope.fact)
        except (TraceBenchError, OSError):
            return False

    def save(self, outcomes: Sequence[tuple[str, Reusable | None, str | None]]) -> None:
        rows = []
        for run, reusable, outcome in outcomes:
            validity = (self._scoring, reusable.model_dump_json()) if reusable else (None, None)
            rows.append((self._listing, run, "", self._listed_at, *validity, outcome))
        if rows:
            self._database.run(
                f"INSERT INTO tracebench_audits VALUES {placeholders(len(outcomes), 7)} ON CONFLICT (listing, run) DO UPDATE "
                "SET scoring = excluded.scoring, reusable = excluded.reusable, outcome = excluded.outcome",
                flatten(rows),
            )

    def vanished(self) -> tuple[int, list[str]]:
        """Count the runs that the last pass listed and this one did not, and name a few."""
        gone = "FROM tracebench_audits WHERE listing = ? AND job < ?"
        values = [self._listing, self._listed_at]
        examples = [locator for [locator] in self._database.run(f"SELECT locator {gone} LIMIT 3", values)]
        return int(self._database.run(f"SELECT count(*) {gone}", values)[0][0]), examples

    def forget_vanished(self) -> None:
        self._database.run(
            "DELETE FROM tracebench_audits WHERE (listing = ? AND job < ?) OR job < ?",
            [self._listing, self._listed_at, _sortable_time(self._job.attempt - _RETENTION_NS)],
        )
