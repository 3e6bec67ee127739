"""The decisions in a run's tables. W&B cuts the copy in the run at 10,000 rows, and its artifact at 200,000."""

import json
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, repeat
from typing import Any

from tracebench.discovery import tables
from tracebench.discovery.params import Resolver
from tracebench.discovery.table_search import Candidate, TableSearch
from tracebench.discovery.timeline import DecisionTime, with_versions_in_force
from tracebench.errors import BadInput, TraceBenchError
from tracebench.evidence.findings import Findings
from tracebench.evidence.names import Names
from tracebench.evidence.record import PAYLOADS, Decision, Evidence, RunEvidence, State
from tracebench.store import instants
from tracebench.store.blobs import digest_of
from tracebench.text.safe_text import counted
from tracebench_wandb.evidence.source import NAMESPACE, Artifact, ArtifactFile, LoggedTable, RunSource

_MOST_ROWS_CUT = 10_000_000
_MOST_ROWS_IN_RUN = 10_000
_SUFFIX = ".table.json"
_TABLE_TYPES = ("run_table", "wandb-run-incremental-table")
# For a media cell, the run's copy of a table has only its class's name, and an artifact's has a path.
_MEDIA_NAME = "Image|Audio|Video|Html|Object3D|Molecule|Table|Bokeh|Plotly|Graph|ImageMask|BoundingBoxes2D"
_MAY_HAVE_MEDIA = re.compile(rf'"(?:{_MEDIA_NAME})"|-file"'.encode())
_MEDIA = object()
_NOT_RESULTS = (f"{NAMESPACE}/", "media/", "code/", "artifact/")
_NO_DECISIONS = re.compile(
    rf".*data.?set|(?:model|code|job|run_table|index|prompt|config)$|wandb-|{NAMESPACE}-"
)


def _is_media(cell: object) -> bool:
    if isinstance(cell, dict):
        return str(cell.get("_type")).endswith("-file") or any(map(_is_media, cell.values()))
    if isinstance(cell, list):
        return any(map(_is_media, cell))
    return isinstance(cell, str) and re.fullmatch(_MEDIA_NAME, cell) is not None


def _media_columns(rows: Iterable[tables.Row]) -> set[str]:
    """Find the columns that hold media.

    A column has one type, so one plain cell shows that "Image" in another row is only a word.
    """
    verdicts: dict[str, bool] = {}
    for row in rows:
        for column, cell in row.items():
            if cell not in (None, [], {}) and verdicts.get(column, True):
                verdicts[column] = _is_media(cell)
    return {column for column, is_media in verdicts.items() if is_media}


def _without_media(decision: Decision, name: str) -> Decision:
    why = Evidence(State.UNKNOWN, f"{name} has media there, whose bytes are not in the table")
    for component, field in zip(PAYLOADS, ("request", "output"), strict=True):
        value = getattr(decision, field)
        if value is _MEDIA or (isinstance(value, dict) and _MEDIA in value.values()):
            changes: dict[str, Any] = {field: None, "needs": {**decision.needs, component: (why,)}}
            decision = decision._replace(**changes)
    return decision


def _bytes_of(table: LoggedTable) -> bytes:
    data = table.files.read(str(table.fields.get("path")), tables.SIZE_LIMIT)
    if table.fields.get("sha256") not in (None, digest_of(data)):
        raise tables.Malformed("it no longer has its digest")
    return data


def _whole(file: ArtifactFile) -> bytes:
    if file.size > tables.SIZE_LIMIT:
        raise BadInput(f"{file.path} is over the limit of {tables.SIZE_LIMIT:,} bytes")
    with file.open() as stream:
        return stream.read(file.size)


def _with_sizes(logged: Iterable[LoggedTable]) -> Iterator[tuple[LoggedTable, int]]:
    """Pair each table with the number of rows logged in it. An increment's `nrows` includes earlier ones."""
    before: dict[str, int] = {}
    for table in logged:
        total = rows if isinstance(rows := table.fields.get("nrows"), int) else 0
        if table.fields.get("log_mode") == "INCREMENTAL":
            earlier = before.get(table.key, 0) if table.fields.get("increment_num") else 0
            before[table.key] = total
            added = total - earlier if total > earlier else total  # A resumed run counts afresh.
            total = added if added > _MOST_ROWS_IN_RUN else 0
        yield table, total


@dataclass
class TableReader:
    """A reader that turns the rows of a run's tables into decisions."""

    source: RunSource
    artifacts: Sequence[Artifact]
    found: Findings
    names: Names
    resolve: Resolver
    run: RunEvidence

    def decisions(self) -> Iterator[Decision]:
        count, gaps = 0, self.source.metadata.gaps
        discovery = TableSearch(self._candidates(), self.names, self.run)
        for decision in chain(discovery.remember(self._all()), self._discovered(discovery)):
            count += 1
            yield decision
        if count and gaps:
            yield self._unread(gaps[0])
        if count:
            self.run.notes.append(f"its tables hold {counted(count, 'decision')}")

    def _candidates(self) -> Iterator[Candidate]:
        """What cannot be listed is reported where the run's files and artifacts are read."""
        with suppress(TraceBenchError):
            for files, listing in self.source.listings():
                yield from (
                    Candidate.at(files, *each) for each in listing if not each[0].startswith(_NOT_RESULTS)
                )
        for artifact in self.artifacts:
            if not (artifact.is_used or artifact.unavailable or _NO_DECISIONS.match(artifact.type)):
                with suppress(TraceBenchError, FileNotFoundError):
                    for file in (each for each in artifact.files() if not each.ref):
                        yield Candidate(
                            f"{artifact.name}/{file.path}", file.size, file.part, partial(_whole, file)
                        )

    def _discovered(self, discovery: TableSearch) -> Iterator[Decision]:
        started = self.source.metadata.started

        def read(name: str, data: bytes) -> Iterator[Decision]:
            read_rows = partial(tables.read_rows, notes=self.run.notes)
            return self._rows(name, name, data, started, None, read_rows, f"@{digest_of(data)[:8]}")

        for file in discovery.tables:
            try:
                for decision in discovery.decisions(file, partial(read, file.name)):
                    yield with_versions_in_force(decision, DecisionTime(started, instants.now()))
            except (FileNotFoundError, TraceBenchError) as error:
                yield self._unread(tables.unread_table_evidence(f"table {file.name}", error))
        yield from map(self._unread, discovery.gaps)

    def _all(self) -> Iterator[Decision]:
        logged: dict[str, LoggedTable] = {}
        composed: dict[str, object] = {}
        try:
            for table in self.source.tables():
                if not str(kind := table.fields.get("_type")).endswith("table-file"):
                    composed[table.key] = kind
                elif not table.key.startswith(f"{NAMESPACE}/"):
                    # One file can be under several keys, and in both the summary and the history.
                    logged.pop(path := str(table.fields.get("path")), None)
                    logged[path] = table
            declared = [
                (files, key)
                for files, listing in (self.source.listings() if self.names.tables else ())
                for key, _ in listing
                if self.names.is_table(key)
            ]
        except TraceBenchError as error:
            declared = []
            yield self._unread(Evidence(State.UNKNOWN, f"cannot list the run's tables: {error}"))
        for key, kind in composed.items():
            yield self._unread(Evidence(State.UNKNOWN, f"table {key} is a {kind}, whose rows are not read"))
        times = sorted(each.time for each in logged.values())
        for table, total in _with_sizes(self._distinct(logged.values())):
            before = bisect_left(times, table.time)
            yield from self._logged(table, total, times[before - 1] if before else None)
        for files, key in declared:
            try:
                yield from self._named(key, files.read(key, tables.SIZE_LIMIT))
            except (FileNotFoundError, TraceBenchError) as error:
                yield self._unread(tables.unread_table_evidence(f"table {key}", error))
        yield from self._in_artifacts()

    def _distinct(self, logged: Iterable[LoggedTable]) -> Iterator[LoggedTable]:
        mutable: dict[str, list[LoggedTable]] = defaultdict(list)
        others: dict[object, LoggedTable] = {}
        for table in logged:
            if (mode := table.fields.get("log_mode")) == "MUTABLE":
                mutable[table.key].append(table)
            else:  # An increment is always new rows. Any other table is, if its bytes are new.
                digest = None if mode == "INCREMENTAL" else table.fields.get("sha256")
                others[table.key, str(digest or table.fields.get("path"))] = table
        yield from others.values()
        for versions in mutable.values():
            # A mutable table is logged whole each time, but a job may start another under the same key.
            while versions:
                yield (last := versions.pop())
                grew_into_last = partial(self._grew_into, last)
                is_one_table = not versions or grew_into_last(versions[0])
                del versions[0 if is_one_table else bisect_left(versions, True, key=grew_into_last) :]

    def _grew_into(self, later: LoggedTable, earlier: LoggedTable) -> bool:
        try:
            old, new = (
                list(tables.read_rows(_SUFFIX, _bytes_of(each), self.names)) for each in (earlier, later)
            )
        except (FileNotFoundError, TraceBenchError):
            return False
        return len(old) <= len(new) and all(
            json.dumps(cell) == json.dumps(after.get(column)) or cell is None
            for row, after in zip(old, new, strict=False)
            for column, cell in row.items()
        )

    def _unread(self, why: Evidence) -> Decision:
        return tables.unread_decision(self.source.metadata.started, self.found, why)

    def _named(self, place: str, data: bytes, ends: int | None = None, label: str = "") -> Iterator[Decision]:
        """Read a table that the config names. `label` tells apart the versions of one place."""
        started, read = self.source.metadata.started, partial(tables.read_declared_rows, notes=self.run.notes)
        try:
            for decision in self._rows(place, place, data, started, ends, read, label):
                yield with_versions_in_force(decision, DecisionTime(started, instants.now()))
        except TraceBenchError as error:
            yield self._unread(tables.unread_table_evidence(f"table {place}", error))

    def _rows(
        self,
        name: str,
        place: str,
        data: bytes,
        time: int,
        ends: int | None,
        read_rows: Callable[[str, bytes, Names], Iterator[tables.Row]] = tables.read_rows,
        label: str = "",
    ) -> Iterator[Decision]:
        read = partial(read_rows, place, data, self.names)
        media = _media_columns(read()) if place.endswith(_SUFFIX) and _MAY_HAVE_MEDIA.search(data) else set()
        rows = (row | {key: _MEDIA for key in media if row.get(key) is not None} for row in read())
        found = tables.table_decisions(name, rows, time, self.found, self.names, self.resolve)
        for number, decision in enumerate(found, 1):
            dated = {
                component: tuple(replace(each, ends=ends) for each in decision.needs.get(component, ()))
                for component in (PAYLOADS if ends else ())
            }
            placed = decision._replace(origin=f"{place}{label}#{number}", needs={**decision.needs, **dated})
            yield _without_media(placed, name) if media else placed

    def _logged(self, table: LoggedTable, total: int, previous: int | None) -> Iterator[Decision]:
        """Its rows were made after the `previous` table was logged, unless it is one that grows or has no date."""
        started = self.source.metadata.started
        since = None if table.fields.get("log_mode") == "MUTABLE" else previous
        when = DecisionTime(since or started, table.time if table.time > started else instants.now())
        name, path, count = f"table {table.key}", str(table.fields.get("path")), 0
        try:
            data, ends = _bytes_of(table), None
            if total > _MOST_ROWS_IN_RUN:
                data, ends = self._longer_copy(data, total) or (data, None)
            for decision in self._rows(name, path, data, table.time, ends):
                count += 1
                yield with_versions_in_force(decision, when)
        except (FileNotFoundError, TraceBenchError) as error:
            yield self._unread(tables.unread_table_evidence(name, error))
        else:
            if 0 < count < total:
                cut = Evidence(State.UNKNOWN, f"{name} has {total:,} rows, and only {count:,} could be read")
                yield from repeat(self._unread(cut), min(total - count, _MOST_ROWS_CUT))

    def _longer_copy(self, start: bytes, total: int) -> tuple[bytes, int | None] | None:
        """Find the artifact with more rows of a table that W&B cut short.

        A server does not say which artifact belongs to a table, so they are matched by their first rows.
        """
        for artifact in self.artifacts:
            try:
                for file in (
                    artifact.files() if artifact.type in _TABLE_TYPES and not artifact.unavailable else ()
                ):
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
        """Read the tables that the config names as ARTIFACT/PATH. Any other may be a dataset."""
        seen: set[tuple[str, str]] = set()
        for artifact in (each for each in reversed(self.artifacts) if not each.is_used):
            name = artifact.name
            if not any(pattern.split("/")[0] == name for pattern in self.names.tables):
                continue
            try:
                if artifact.unavailable:
                    yield self._unread(
                        replace(
                            artifact.unavailable, source=f"{artifact.source}: {artifact.unavailable.source}"
                        )
                    )
                for file in () if artifact.unavailable else artifact.files():
                    if self.names.is_table(place := f"{name}/{file.path}"):
                        data = _whole(file)
                        if (version := (place, digest_of(data))) not in seen:
                            seen.add(version)
                            yield from self._named(place, data, artifact.ends, f"@{version[1][:8]}")
            except (FileNotFoundError, TraceBenchError) as error:
                yield self._unread(tables.unread_table_evidence(artifact.source, error))
