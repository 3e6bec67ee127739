"""Logged tables whose rows are decisions."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from tracebench.errors import BadInput, TraceBenchError, import_extra
from tracebench.evidence import values
from tracebench.evidence.fields import Resolver
from tracebench.evidence.findings import Findings
from tracebench.evidence.names import Match, Names, plain
from tracebench.evidence.record import PAYLOADS, Component, Decision, Evidence, State
from tracebench.evidence.subjects import subject_name
from tracebench.user_files import decode

SIZE_LIMIT = 512 << 20
_HEADER_WITHIN = 20
_NO_VALUE = {"", "NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null", "None", "<NA>"}

Row = dict[str, Any]


class Malformed(BadInput):
    pass


def why_unread(name: str, error: FileNotFoundError | TraceBenchError) -> Evidence:
    """A table that is gone or malformed is lost. Any other failure says nothing about it."""
    if isinstance(error, Malformed):
        return Evidence(State.LOST, f"{name}: {error}")
    if isinstance(error, FileNotFoundError):
        return Evidence(State.LOST, f"{name}: it is gone")
    return Evidence(State.UNKNOWN, f"{name}: {error}")


def read_rows(name: str, data: bytes, names: Names) -> Iterator[Row]:
    try:
        if name.endswith(".parquet"):
            parquet = import_extra("pyarrow.parquet", "mlflow", "reading a Parquet table")
            for batch in parquet.ParquetFile(io.BytesIO(data)).iter_batches():
                yield from batch.to_pylist()
        elif name.endswith((".jsonl", ".ndjson")):
            yield from (dict(json.loads(line)) for line in decode(data).split("\n") if line.strip())
        elif name.endswith(".json"):
            yield from _json_rows(json.loads(decode(data)))
        else:
            yield from _delimited_rows(decode(data), names)
    except BadInput:
        raise
    except (ValueError, TypeError, KeyError, OSError, RecursionError, csv.Error) as error:
        raise Malformed(f"it is malformed: {error}") from error


def _json_rows(table: Any) -> Iterator[Row]:
    if isinstance(table, list):
        return (dict(row) for row in table)
    return (dict(zip(table["columns"], row, strict=True)) for row in table["data"])


def _delimited_rows(text: str, names: Names) -> Iterator[Row]:
    """The header is the row, under the separator, with the most names that we know."""
    csv.field_size_limit(max(csv.field_size_limit(), SIZE_LIMIT))
    known, _, at, separator = max(
        (
            (sum(names.key("columns", cell) is not None for cell in row), len(row), -at, separator)
            for separator in ",;\t|"
            for at, row in enumerate(islice(_split(text, separator), _HEADER_WITHIN))
        ),
        default=(0, 0, 0, ","),
    )
    rows = islice(_split(text, separator, strict=True), -at if known else 0, None)
    header = next(rows, [])
    for row in rows:
        if row != header and any(cell.strip() for cell in row):
            cells = [None if cell.strip() in _NO_VALUE else cell for cell in row]
            yield dict(zip(header, cells + [None] * (len(header) - len(cells)), strict=False))


def _split(text: str, separator: str, strict: bool = False) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)


def _columns(header: Sequence[str], names: Names) -> dict[Component, dict[str, Match]]:
    columns: dict[Component, dict[str, Match]] = {}
    for name in header:
        if match := names.key("columns", str(name)):
            columns.setdefault(match.component, {})[name] = match
    for component, group in columns.items():
        columns[component] = {name: match for name, match in group.items() if match.declared} or group
    return columns


def _is_empty(cell: object) -> bool:
    return cell is None or cell != cell


def _subject(cell: object) -> str | None:
    try:
        return subject_name(cell)
    except BadInput:
        return str(cell)


def table_decisions(
    name: str, rows: Iterable[Row], time: int, run: Findings, names: Names, resolve: Resolver
) -> Iterator[Decision]:
    """Rows with no request and no output column are not decisions, and yield nothing."""
    header: list[str] = []
    columns: dict[Component, dict[str, Match]] = {}
    for number, row in enumerate(rows):
        if list(row) != header:
            header = list(row)
            columns = _columns(header, names)
        if not any(component in columns for component in PAYLOADS):
            continue
        own = Findings()
        payloads: dict[Component, object] = {}
        for component, group in columns.items():
            match = next(iter(group.values()))
            source = match.describe(f"column {', '.join(group)} of {name}")
            cells = {column: row[column] for column in group}
            if all(map(_is_empty, cells.values())):
                own.default(component, Evidence(State.MISSING, f"empty cell in {source}"))
            elif component in PAYLOADS:
                own.default(component, Evidence(State.STORED, source))
                payloads[component] = cells if len(cells) > 1 else next(iter(cells.values()))
            else:
                for cell in cells.values():
                    read_value(component, str(cell), source, resolve, own)
        trace = next((row[column] for column in header if plain(str(column)) == "trace_id"), None)
        origin = trace if isinstance(trace, str) and trace else f"{name}#{number}"
        request, output = (payloads.get(component) for component in PAYLOADS)
        subject = next((_subject(row[column]) for column in header if plain(str(column)) == "subject"), None)
        yield Decision(time, run.needs(own), origin, request, output, frozenset(own.signals), subject)


def read_value(component: Component, value: str, source: str, resolve: Resolver, own: Findings) -> None:
    """Read a value that one decision logged for itself."""
    if resolved := resolve(component, value, source, {}):
        own.absorb(resolved)
    else:
        own.default(component, values.judge(component, value, source, State.STORED))
