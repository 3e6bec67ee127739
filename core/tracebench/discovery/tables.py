"""Parse a logged table, and turn its rows into decisions."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from tracebench.discovery import logged_values
from tracebench.discovery.csv_rows import MISALIGNED, delimited_rows
from tracebench.discovery.params import Resolver
from tracebench.errors import BadInput, TraceBenchError, import_extra
from tracebench.evidence.findings import Findings
from tracebench.evidence.names import Match, Names, short_name
from tracebench.evidence.record import PAYLOADS, Component, Decision, Evidence, Gap, State
from tracebench.evidence.subjects import subject_name
from tracebench.text.safe_text import counted, shorten
from tracebench.text.user_files import decode

SIZE_LIMIT = 512 << 20

_COMPRESSED = (b"\x1f\x8b", b"PK\x03\x04", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")

Row = dict[str, Any]


class Malformed(BadInput):
    """The error for a table that cannot be parsed."""


def unread_table_evidence(name: str, error: FileNotFoundError | TraceBenchError) -> Evidence:
    """Return the evidence for an unread table: `lost` if it is gone or malformed, and otherwise `unknown`."""
    state = State.LOST if isinstance(error, Malformed | FileNotFoundError) else State.UNKNOWN
    why = "it is gone" if isinstance(error, FileNotFoundError) else error
    return Evidence(state, f"{name}: {why}", gap=Gap.UNREAD_TABLE)


def unread_decision(time: int, run: Findings, why: Evidence, is_counted: bool = False) -> Decision:
    """Return a placeholder for decisions that cannot be read. `is_counted` says that it stands for exactly one."""
    why = replace(why, is_count_unknown=not is_counted)
    return Decision(time, {**run.needs(), **dict.fromkeys(PAYLOADS, (why,))})


def read_declared_rows(name: str, data: bytes, names: Names, notes: list[str]) -> Iterator[Row]:
    """Read a table in the config's `tables`. The config says that it holds decisions, so finding none is an error."""
    if not data.strip():
        raise BadInput("it is empty")
    has_rows = has_decisions = False
    for row in read_rows(name, data, names, notes):
        has_rows = True
        has_decisions = has_decisions or not columns_of(list(row), names).keys().isdisjoint(PAYLOADS)
        yield row
    if not has_rows:
        raise BadInput("it has no rows")
    if not has_decisions:
        raise BadInput("it has no known request or output column: name them in the config")


def read_rows(name: str, data: bytes, names: Names, notes: list[str] | None = None) -> Iterator[Row]:
    """Yield a table's rows. If any are skipped, append a note to `notes`."""
    if data.startswith(_COMPRESSED):
        raise BadInput("it is compressed, and compressed tables are not read")
    skipped: list[int] = []
    try:
        if name.lower().endswith(".parquet"):
            for batch in import_parquet().ParquetFile(io.BytesIO(data)).iter_batches():
                yield from batch.to_pylist()
        elif name.lower().endswith((".jsonl", ".ndjson")):
            yield from (dict(json.loads(line)) for line in decode(data).split("\n") if line.strip())
        elif name.lower().endswith(".json"):
            yield from _json_rows(json.loads(decode(data)))
        else:
            yield from delimited_rows(decode(data), names, skipped)
    except BadInput:
        raise
    except UnicodeError as error:
        raise BadInput(str(error)) from error
    except (ValueError, TypeError, KeyError, OSError, RecursionError, csv.Error) as error:
        raise Malformed(f"it is malformed: {error}") from error
    if skipped and notes is not None:
        notes.append(
            f"table {name}: {counted(len(skipped), 'row')} taken for a title, a header, units or totals, "
            f"and not counted: row {shorten(', '.join(map(str, skipped)), 80)}"
        )


def import_parquet() -> Any:
    return import_extra("pyarrow.parquet", "parquet", "reading a Parquet table")


def _json_rows(table: Any) -> Iterator[Row]:
    if isinstance(table, list):
        return (dict(row) for row in table)
    return (dict(zip(table["columns"], row, strict=True)) for row in table["data"])


def columns_of(header: Sequence[str], names: Names) -> dict[Component, dict[str, Match]]:
    """Group column names by component. Columns that the config declares outrank inferred ones."""
    columns: dict[Component, dict[str, Match]] = {}
    for name in header:
        if match := names.key("columns", str(name)):
            columns.setdefault(match.component, {})[name] = match
    for component, group in columns.items():
        columns[component] = {name: match for name, match in group.items() if match.declared} or group
    if Component.OUTPUT in columns and Component.REQUEST not in columns:
        # These columns are the request only beside an output. Alone, they mark a dataset.
        texts = [name for name in header if short_name(str(name)) in ("text", "sentence")]
        if texts:
            columns[Component.REQUEST] = dict.fromkeys(texts, Match(Component.REQUEST, declared=False))
    return columns


def _is_empty(cell: object) -> bool:
    return cell is None or cell != cell or (isinstance(cell, str) and not cell.strip())


def _subject(cell: object) -> str | None:
    try:
        return None if cell is MISALIGNED else subject_name(cell)
    except BadInput:
        return str(cell)


def table_decisions(
    name: str, rows: Iterable[Row], time: int, run: Findings, names: Names, resolve: Resolver
) -> Iterator[Decision]:
    """Yield a decision for each row, or nothing if the table has no request or output column."""
    header: list[str] = []
    columns: dict[Component, dict[str, Match]] = {}
    rows_without_payload: list[int] = []
    has_decisions = False
    for number, row in enumerate(rows):
        if list(row) != header:
            header = list(row)
            columns = columns_of(header, names)
            others = [each for each in header if not any(each in columns.get(part, ()) for part in PAYLOADS)]
            subject_column = names.subject_among(header)
        if not any(component in columns for component in PAYLOADS):
            rows_without_payload.append(number)
            continue
        has_decisions = True
        own = Findings()
        payloads: dict[Component, object] = {}
        for component, group in columns.items():
            match = next(iter(group.values()))
            source = match.describe(f"column {', '.join(group)} of {name}")
            cells = {column: row[column] for column in group}
            if all(map(_is_empty, cells.values())):
                own.default(component, Evidence(State.MISSING, f"empty cell in {source}"))
            elif MISALIGNED in cells.values():
                why = f"{source}: a row has more cells than the header"
                own.default(component, Evidence(State.LOST, why))
            elif component in PAYLOADS:
                own.default(component, logged_values.classify_payload(cells, source))
                payloads[component] = cells if len(cells) > 1 else next(iter(cells.values()))
            else:
                for value in map(str, cells.values()):
                    if resolved := resolve(component, value, source, {}):
                        own.absorb(resolved)
                    else:
                        own.default(component, logged_values.classify(component, value, source, State.STORED))
        trace = next((row[column] for column in header if short_name(str(column)) == "trace_id"), None)
        origin = trace if isinstance(trace, str) and trace else f"{name}#{number}"
        request, output = (payloads.get(component) for component in PAYLOADS)
        subject = None if subject_column is None else _subject(row[subject_column])
        rest = {str(column): row[column] for column in others if row[column] is not MISALIGNED}
        yield Decision(time, run.needs(own), origin, request, output, frozenset(own.signals), subject, rest)
    if has_decisions and rows_without_payload:
        missing = dict.fromkeys(PAYLOADS, (Evidence(State.MISSING, f"a row of {name} has no such column"),))
        needs = {**run.needs(), **missing}
        yield from (Decision(time, needs, f"{name}#{number}") for number in rows_without_payload)
