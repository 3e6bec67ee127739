"""The decisions in a run's tables. W&B cuts the copy in the run at 10,000 rows, and its artifact at 200,000."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import repeat

from tracebench.errors import TraceBenchError
from tracebench.evidence import tables
from tracebench.evidence.fields import Resolver
from tracebench.evidence.findings import Findings
from tracebench.evidence.names import Names, matches_path
from tracebench.evidence.record import PAYLOADS, Decision, Evidence, State
from tracebench.safe_text import counted
from tracebench.store.blobs import digest_of
from tracebench_wandb._source import OWN, Artifact, Source, Table

_MOST_ROWS_CUT = 10_000_000
_MOST_ROWS_IN_RUN = 10_000
_SUFFIX = ".table.json"


@dataclass
class TableReader:
    source: Source
    artifacts: Sequence[Artifact]
    found: Findings
    names: Names
    resolve: Resolver

    def decisions(self, notes: list[str]) -> Iterator[Decision]:
        count, gaps = 0, self.source.account.gaps
        for decision in self._all():
            count += 1
            yield decision
        if count and gaps:
            yield self._unread(Evidence(State.UNKNOWN, gaps[0]))
        if count:
            notes.append(f"its tables hold {counted(count, 'decision')}")

    def _all(self) -> Iterator[Decision]:
        distinct: dict[object, Table] = {}
        try:
            for table in self.source.tables():
                # A mutable table is logged whole each time. Any other is new rows if its bytes are new.
                is_mutable = table.fields.get("log_mode") == "MUTABLE"
                if not table.key.startswith(f"{OWN}/"):
                    distinct[table.key, None if is_mutable else str(table.fields.get("sha256"))] = table
            declared = [
                (files, key)
                for files, listing in (self.source.listings() if self.names.tables else ())
                for key, _ in listing
                if any(matches_path(key, pattern) for pattern in self.names.tables)
            ]
        except TraceBenchError as error:
            declared = []
            yield self._unread(Evidence(State.UNKNOWN, f"cannot list the run's tables: {error}"))
        for table in distinct.values():
            yield from self._logged(table)
        for files, key in declared:
            try:
                rows = tables.read_rows(key, files.read(key, tables.SIZE_LIMIT), self.names)
                yield from self._rows(key, key, rows, self.source.account.started)
            except (FileNotFoundError, TraceBenchError) as error:
                yield self._unread(tables.why_unread(f"table {key}", error))
        yield from self._in_artifacts()

    def _unread(self, why: Evidence) -> Decision:
        return Decision(
            self.source.account.started, {**self.found.needs(), **dict.fromkeys(PAYLOADS, (why,))}
        )

    def _rows(
        self, name: str, place: str, rows: Iterator[tables.Row], time: int, ends: int | None = None
    ) -> Iterator[Decision]:
        found = tables.table_decisions(name, rows, time, self.found, self.names, self.resolve)
        for number, decision in enumerate(found, 1):
            dated = {
                part: tuple(replace(each, ends=ends) for each in decision.needs.get(part, ()))
                for part in (PAYLOADS if ends else ())
            }
            yield decision._replace(origin=f"{place}#{number}", needs={**decision.needs, **dated})

    def _logged(self, table: Table) -> Iterator[Decision]:
        name, path, count = f"table {table.key}", str(table.fields.get("path")), 0
        logged = table.fields.get("nrows")
        # An increment's `nrows` counts the earlier parts too.
        total = logged if isinstance(logged, int) and table.fields.get("log_mode") != "INCREMENTAL" else 0
        try:
            data, ends = table.files.read(path, tables.SIZE_LIMIT), None
            if table.fields.get("sha256") not in (None, digest_of(data)):
                raise tables.Malformed("it no longer has its digest")
            if total > _MOST_ROWS_IN_RUN:
                data, ends = self._longer_copy(data, total) or (data, None)
            for decision in self._rows(
                name, path, tables.read_rows(_SUFFIX, data, self.names), table.time, ends
            ):
                count += 1
                yield decision
        except (FileNotFoundError, TraceBenchError) as error:
            yield self._unread(tables.why_unread(name, error))
        else:
            if 0 < count < total:
                cut = Evidence(State.UNKNOWN, f"{name} has {total:,} rows, and only {count:,} could be read")
                yield from repeat(self._unread(cut), min(total - count, _MOST_ROWS_CUT))

    def _longer_copy(self, start: bytes, total: int) -> tuple[bytes, int | None] | None:
        """A server does not say which artifact a table was logged with, so it is told by its first rows."""
        for artifact in self.artifacts:
            try:
                for file in artifact.files() if artifact.type == "run_table" and not artifact.instead else ():
                    if file.path.endswith(_SUFFIX) and len(start) < file.size <= tables.SIZE_LIMIT:
                        with file.open() as stream:
                            rows, first = json.loads(data := stream.read())["data"], json.loads(start)["data"]
                        if len(first) < len(rows) <= total and json.dumps(rows[: len(first)]) == json.dumps(
                            first
                        ):
                            return data, artifact.ends
            except (TraceBenchError, OSError, ValueError, KeyError, TypeError, RecursionError):
                continue
        return None

    def _in_artifacts(self) -> Iterator[Decision]:
        """Tables that the config names, as ARTIFACT/PATH. Any other may be a dataset."""
        last_logged = {each.name: each for each in self.artifacts if not each.is_used}
        for name, artifact in last_logged.items():
            if not any(pattern.split("/")[0] == name for pattern in self.names.tables):
                continue
            try:
                if artifact.instead:
                    yield self._unread(
                        replace(artifact.instead, source=f"{artifact.source}: {artifact.instead.source}")
                    )
                for file in () if artifact.instead else artifact.files():
                    if any(matches_path(place := f"{name}/{file.path}", each) for each in self.names.tables):
                        with file.open() as stream:
                            rows = tables.read_rows(place, stream.read(tables.SIZE_LIMIT), self.names)
                        yield from self._rows(place, place, rows, self.source.account.started, artifact.ends)
            except (FileNotFoundError, TraceBenchError) as error:
                yield self._unread(tables.why_unread(artifact.source, error))
