"""Turn the rows of a run's tables into decisions.

W&B keeps two copies of a logged table. It truncates the run's file at 10,000 rows, and the artifact at 200,000.
"""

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
from tracebench.store.objects import Objects
from tracebench.text.safe_text import counted
from tracebench_wandb.evidence.source import NAMESPACE, Artifact, ArtifactFile, LoggedTable, RunSource

_MAX_PLACEHOLDER_ROWS = 10_000_000
_MAX_ROWS_IN_RUN = 10_000
_SUFFIX = ".table.json"
_TABLE_TYPES = ("run_table", "wandb-run-incremental-table")
# For a media cell, the run's copy of a table has only its class's name, and an artifact's has a path.
_MEDIA_NAME = "Image|Audio|Video|Html|Object3D|Molecule|Table|Bokeh|Plotly|Graph|ImageMask|BoundingBoxes2D"
_MAY_HAVE_MEDIA = re.compile(rf'"(?:{_MEDIA_NAME})"|-file"'.encode())
_MEDIA = object()
_SKIPPED_FOLDERS = (f"{NAMESPACE}/", "media/", "code/", "artifact/")
_SKIPPED_TYPES = rf".*data.?set|(?:model|code|job|run_table|index|prompt|config)$|wandb-|{NAMESPACE}-"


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
    has_media: dict[str, bool] = {}
    for row in rows:
        for column, cell in row.items():
            if cell not in (None, [], {}) and has_media.get(column, True):
                has_media[column] = _is_media(cell)
    return {column for column, is_media in has_media.items() if is_media}


def _without_media(decision: Decision, name: str) -> Decision:
    why = Evidence(State.UNKNOWN, f"{name} has media in this cell, and the table does not hold its bytes")
    for component, field in zip(PAYLOADS, ("request", "output"), strict=True):
        value = getattr(decision, field)
        if value is _MEDIA or (isinstance(value, dict) and _MEDIA in value.values()):
            changes: dict[str, Any] = {field: None, "needs": {**decision.needs, component: (why,)}}
            decision = decision._replace(**changes)
    return decision


def _read_table(table: LoggedTable) -> bytes:
    data = table.files.read(str(table.fields.get("path")), tables.SIZE_LIMIT)
    if table.fields.get("sha256") not in (None, digest_of(data)):
        raise tables.Malformed("the file has changed: it does not match its digest")
    return data


def _read_file(file: ArtifactFile) -> bytes:
    if file.size > tables.SIZE_LIMIT:
        raise BadInput(f"{file.path} is over the limit of {tables.SIZE_LIMIT:,} bytes")
    with file.open() as stream:
        return stream.read(file.size)


def _with_row_counts(logged: Iterable[LoggedTable]) -> Iterator[tuple[LoggedTable, int]]:
    """Pair each table with the number of rows that the job logged in it.

    An increment's `nrows` includes earlier increments. One that is too small to have been truncated gets 0.
    """
    before: dict[str, int] = {}
    for table in logged:
        total = rows if isinstance(rows := table.fields.get("nrows"), int) else 0
        if table.fields.get("log_mode") == "INCREMENTAL":
            earlier = before.get(table.key, 0) if table.fields.get("increment_num") else 0
            before[table.key] = total
            added = total - earlier if total > earlier else total  # A resumed run counts afresh.
            total = added if added > _MAX_ROWS_IN_RUN else 0
        yield table, total


@dataclass
class TableReader:
    """Reads three kinds of table: logged with `run.log`, declared under `tables`, and discovered among the files."""

    source: RunSource
    artifacts: Sequence[Artifact]
    findings: Findings
    names: Names
    resolve: Resolver
    run: RunEvidence

    def decisions(self) -> Iterator[Decision]:
        count, gaps = 0, self.source.metadata.gaps
        search = TableSearch(self._candidates(), self.names, self.run)
        for decision in chain(search.remember(self._read_known()), self._read_discovered(search)):
            count += 1
            yield decision
        if count and gaps:
            yield self._unread(gaps[0])
        if count:
            self.run.notes.append(f"its tables hold {counted(count, 'decision')}")

    def _candidates(self) -> Iterator[Candidate]:
        """Yield the files that may be tables of decisions. `RunReader` reports any failure to list them."""
        with suppress(TraceBenchError):
            for files, listing in self.source.listings():
                for path, size in listing:
                    if not path.startswith(_SKIPPED_FOLDERS):
                        yield Candidate.at(files, path, size)
        for artifact in self.artifacts:
            if not (artifact.is_used or re.match(_SKIPPED_TYPES, artifact.type)):
                with suppress(TraceBenchError, FileNotFoundError):
                    for file in (each for each in artifact.files() if not each.ref):
                        path = f"{artifact.name}/{file.path}"
                        yield Candidate(path, file.size, file.part, partial(_read_file, file))

    def _read_discovered(self, search: TableSearch) -> Iterator[Decision]:
        started = self.source.metadata.started

        def read(name: str, data: bytes) -> Iterator[Decision]:
            read_rows = partial(tables.read_rows, notes=self.run.notes)
            return self._row_decisions(name, name, data, started, None, read_rows, f"@{digest_of(data)[:8]}")

        for file in search.tables:
            try:
                for decision in search.decisions(file, partial(read, file.name)):
                    yield with_versions_in_force(decision, DecisionTime(started, instants.now()))
            except (FileNotFoundError, TraceBenchError) as error:
                yield self._unread(tables.unread_table_evidence(f"table {file.name}", error))
        yield from map(self._unread, search.gaps)

    def _read_known(self) -> Iterator[Decision]:
        """Read the logged and the declared tables."""
        logged: dict[str, LoggedTable] = {}
        unsupported: dict[str, object] = {}
        declared: list[tuple[Objects, str]] = []
        try:
            for table in self.source.tables():
                if not str(kind := table.fields.get("_type")).endswith("table-file"):
                    unsupported[table.key] = kind
                elif not table.key.startswith(f"{NAMESPACE}/"):
                    # One file can be under several keys, and in both the summary and the history.
                    logged.pop(path := str(table.fields.get("path")), None)
                    logged[path] = table
            for files, listing in self.source.listings() if self.names.tables else ():
                declared += [(files, key) for key, _ in listing if self.names.is_table(key)]
        except TraceBenchError as error:
            declared = []
            yield self._unread(Evidence(State.UNKNOWN, f"cannot list the run's tables: {error}"))
        for key, kind in unsupported.items():
            yield self._unread(Evidence(State.UNKNOWN, f"table {key} is a {kind}, whose rows are not read"))
        times = sorted(each.time for each in logged.values())
        for table, total in _with_row_counts(self._distinct(logged.values())):
            before = bisect_left(times, table.time)
            yield from self._read_logged(table, total, times[before - 1] if before else None)
        for files, key in declared:
            try:
                yield from self._read_declared(key, files.read(key, tables.SIZE_LIMIT), None, "")
            except (FileNotFoundError, TraceBenchError) as error:
                yield self._unread(tables.unread_table_evidence(f"table {key}", error))
        yield from self._read_declared_in_artifacts()

    def _distinct(self, logged: Iterable[LoggedTable]) -> Iterator[LoggedTable]:
        """Drop tables that were logged again unchanged, and the earlier states of mutable tables."""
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
            old = list(tables.read_rows(_SUFFIX, _read_table(earlier), self.names))
            new = list(tables.read_rows(_SUFFIX, _read_table(later), self.names))
        except (FileNotFoundError, TraceBenchError):
            return False
        return len(old) <= len(new) and all(
            json.dumps(cell) == json.dumps(after.get(column)) or cell is None
            for row, after in zip(old, new, strict=False)
            for column, cell in row.items()
        )

    def _unread(self, why: Evidence, is_counted: bool = False) -> Decision:
        """Return a placeholder decision, so that rows that could not be read count as a gap."""
        return tables.unread_decision(self.source.metadata.started, self.findings, why, is_counted)

    def _read_declared(self, place: str, data: bytes, ends: int | None, label: str) -> Iterator[Decision]:
        """Read a table that is declared under `tables`. `label` tells apart the versions of one path."""
        started, read = self.source.metadata.started, partial(tables.read_declared_rows, notes=self.run.notes)
        try:
            for decision in self._row_decisions(place, place, data, started, ends, read, label):
                yield with_versions_in_force(decision, DecisionTime(started, instants.now()))
        except TraceBenchError as error:
            yield self._unread(tables.unread_table_evidence(f"table {place}", error))

    def _row_decisions(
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
        decisions = tables.table_decisions(name, rows, time, self.findings, self.names, self.resolve)
        for number, decision in enumerate(decisions, 1):
            needs = dict(decision.needs)
            for component in PAYLOADS if ends else ():
                needs[component] = tuple(replace(each, ends=ends) for each in needs.get(component, ()))
            placed = decision._replace(origin=f"{place}{label}#{number}", needs=needs)
            yield _without_media(placed, name) if media else placed

    def _read_logged(self, table: LoggedTable, total: int, previous: int | None) -> Iterator[Decision]:
        """Read a logged table. Its rows date from after the `previous` table, unless it is mutable or undated."""
        started = self.source.metadata.started
        since = None if table.fields.get("log_mode") == "MUTABLE" else previous
        when = DecisionTime(since or started, table.time if table.time > started else instants.now())
        name, path, count = f"table {table.key}", str(table.fields.get("path")), 0
        try:
            data, ends = _read_table(table), None
            if total > _MAX_ROWS_IN_RUN:
                data, ends = self._longer_copy(data, total) or (data, None)
            for decision in self._row_decisions(name, path, data, table.time, ends):
                count += 1
                yield with_versions_in_force(decision, when)
        except (FileNotFoundError, TraceBenchError) as error:
            yield self._unread(tables.unread_table_evidence(name, error))
        else:
            if 0 < count < total:
                cut = Evidence(State.UNKNOWN, f"{name} has {total:,} rows, and only {count:,} could be read")
                if total - count > _MAX_PLACEHOLDER_ROWS:
                    yield self._unread(cut)
                else:
                    yield from repeat(self._unread(cut, is_counted=True), total - count)

    def _longer_copy(self, truncated: bytes, total: int) -> tuple[bytes, int | None] | None:
        """Find the artifact with more rows of a table that W&B truncated.

        A server does not say which artifact belongs to a table, so they are matched by their first rows.
        """
        for artifact in (each for each in self.artifacts if each.type in _TABLE_TYPES):
            with suppress(TraceBenchError, OSError, ValueError, KeyError, TypeError, RecursionError):
                for file in artifact.files():
                    if file.path.endswith(_SUFFIX) and len(truncated) < file.size <= tables.SIZE_LIMIT:
                        data = _read_file(file)
                        rows, first = json.loads(data)["data"], json.loads(truncated)["data"]
                        starts_alike = json.dumps(rows[: len(first)]) == json.dumps(first)
                        if starts_alike and len(first) < len(rows) <= total:
                            return data, artifact.ends
        return None

    def _read_declared_in_artifacts(self) -> Iterator[Decision]:
        """Read the tables that are declared as ARTIFACT/PATH. An undeclared table may be a dataset."""
        versions_read: set[tuple[str, str]] = set()
        for artifact in (each for each in reversed(self.artifacts) if not each.is_used):
            name = artifact.name
            if not any(pattern.split("/")[0] == name for pattern in self.names.tables):
                continue
            if why := artifact.unavailable:
                yield self._unread(replace(why, source=f"{artifact.source}: {why.source}"))
            try:
                for file in artifact.files():
                    if self.names.is_table(place := f"{name}/{file.path}"):
                        data = _read_file(file)
                        if (version := (place, digest_of(data))) not in versions_read:
                            versions_read.add(version)
                            yield from self._read_declared(place, data, artifact.ends, f"@{version[1][:8]}")
            except (FileNotFoundError, TraceBenchError) as error:
                yield self._unread(tables.unread_table_evidence(artifact.source, error))
