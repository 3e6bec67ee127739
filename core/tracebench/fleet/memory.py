"""Cache audits on this machine for the next pass. The cache only saves time, and is safe to delete."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

from pydantic import ValidationError

from tracebench.errors import TraceBenchError, Unreachable
from tracebench.fleet.database import Database, marks
from tracebench.fleet.job import Job, Reusable
from tracebench.process.parallel import parallel_map
from tracebench.store.locations import home
from tracebench.text.safe_text import counted
from tracebench.trackers.scope import ListedRun, Scope

_TABLE = """CREATE TABLE IF NOT EXISTS tracebench_audits (
    listing TEXT NOT NULL, run TEXT NOT NULL, locator TEXT NOT NULL, job TEXT NOT NULL,
    scoring TEXT, reusable TEXT, outcome TEXT, PRIMARY KEY (listing, run))"""

_KEPT_NS = 90 * 86_400 * 10**9
UNCHECKED_DAYS = 7
"""How long an audit is reused if some change to its run would not be seen."""
_REQUESTS_AT_ONCE = 8


def _mark(time: int) -> str:
    """Format when a run was last listed, for the column `job`, as text that sorts by time."""
    return f"t{time:020}"


class Memory:
    """The cache of earlier audits, for one choice of scopes and filters."""

    def __init__(self, job: Job) -> None:
        self._job, self._listing, self._scoring = job, job.order.listing_digest(), job.order.scoring_digest()
        self._database = Database(str(home() / "fleet" / "audits.db"), create=True)
        self._mark = _mark(job.attempt)
        self._unchecked: set[str] = set()
        try:
            self._database.prepare("audits", [1], [_TABLE])
        except Unreachable as error:
            raise Unreachable(f"{error}; it only saves time, and can be removed") from None

    def close(self) -> None:
        self._database.close()

    def note_listed(self, runs: Mapping[str, ListedRun]) -> None:
        rows = [
            value
            for run, listed in runs.items()
            for value in (self._listing, run, listed.locator, self._mark)
        ]
        self._database.run(
            f"INSERT INTO tracebench_audits (listing, run, locator, job) VALUES {marks(len(runs), 4)} "
            "ON CONFLICT (listing, run) DO UPDATE SET job = max(job, excluded.job)",
            rows,
        )

    def unchanged(
        self, scope: Scope, runs: Mapping[str, ListedRun], pace: Callable[[int], None] | None
    ) -> Iterator[tuple[str, str]]:
        """Yield each run whose dependencies are unchanged since its last audit, with that result.

        `pace` is called before each run whose check takes requests. Without it, several are checked at once.
        """
        rows = self._database.run(
            "SELECT run, reusable, outcome FROM tracebench_audits "
            f"WHERE listing = ? AND scoring = ? AND run IN ({marks(len(runs))})",
            [self._listing, self._scoring, *runs],
        )
        kept: dict[str, Reusable] = {}
        for run, reusable, _ in rows:
            with suppress(ValidationError):
                kept[run] = Reusable.model_validate_json(reusable)

        def check(run: str) -> bool:
            if pace:
                pace(1)
            return self._is_unchanged(kept[run], scope, runs[run])

        remote = [run for run, each in kept.items() if each.footprint.unchecked]
        found = dict(zip(remote, parallel_map(check, remote, 1 if pace else _REQUESTS_AT_ONCE), strict=True))
        for run, _, outcome in rows:
            if found.get(run):
                self._note_unchecked(kept[run])
                yield run, outcome
            elif run in kept and run not in found and self.stands(kept[run], scope, runs[run]):
                yield run, outcome

    def stands(self, kept: Reusable, scope: Scope, listed: ListedRun) -> bool:
        if is_unchanged := self._is_unchanged(kept, scope, listed):
            self._note_unchecked(kept)
        return is_unchanged

    def _note_unchecked(self, kept: Reusable) -> None:
        self._unchecked |= kept.footprint.unchecked

    def caveat(self) -> str | None:
        """Say which changes this pass would have missed in the audits that it reused."""
        if not self._unchecked:
            return None
        return (
            f"reused audits would not show {', or '.join(sorted(self._unchecked))}: their runs are read again "
            f"after {counted(UNCHECKED_DAYS, 'day')}, and with --fresh or --require"
        )

    def _is_unchanged(self, kept: Reusable, scope: Scope, listed: ListedRun) -> bool:
        try:
            is_current = kept.stamp == listed.stamp and kept.since <= self._job.today < kept.until
            return is_current and kept.footprint.is_unchanged(scope.fact)
        except (TraceBenchError, OSError):
            return False

    def keep(self, outcomes: Sequence[tuple[str, Reusable | None, str | None]]) -> None:
        rows = [
            value
            for run, reusable, outcome in outcomes
            for value in (
                self._listing,
                run,
                "",
                self._mark,
                reusable and self._scoring,
                reusable and reusable.model_dump_json(),
                outcome,
            )
        ]
        if rows:
            self._database.run(
                f"INSERT INTO tracebench_audits VALUES {marks(len(outcomes), 7)} ON CONFLICT (listing, run) DO UPDATE "
                "SET scoring = excluded.scoring, reusable = excluded.reusable, outcome = excluded.outcome",
                rows,
            )

    def vanished(self) -> tuple[int, list[str]]:
        """Count the runs that the last pass listed and this one did not, and name a few."""
        gone, values = "FROM tracebench_audits WHERE listing = ? AND job < ?", [self._listing, self._mark]
        some = [locator for [locator] in self._database.run(f"SELECT locator {gone} LIMIT 3", values)]
        return int(self._database.run(f"SELECT count(*) {gone}", values)[0][0]), some

    def forget_vanished(self) -> None:
        self._database.run(
            "DELETE FROM tracebench_audits WHERE (listing = ? AND job < ?) OR job < ?",
            [self._listing, self._mark, _mark(self._job.attempt - _KEPT_NS)],
        )
