"""Read a request trace in the common CSV dialects. A bad row is reported with its line number."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

from dateutil import parser as dates

from tracebench.bench.input_files import read_input
from tracebench.errors import BadInput
from tracebench.store import instants
from tracebench.store.blobs import digest_of
from tracebench.text.safe_text import shorten

DateOrder = Literal["dmy", "mdy"]
SIZE_LIMIT = 2 << 30
_HEADER_WITHIN = 50
_SECONDS = re.compile(r"\d{1,19}(?:[.,]\d{1,12})?(?:[eE]\+?\d)?")
_GROUPED = re.compile(r"\d{1,3}(?:([,.' \xa0\u202f])\d{3})(?:\1\d{3})*")
_DAY_AND_MONTH = re.compile(r"(\d{1,2})[./-](\d{1,2})[./-]\d{2,4}\b")
_SPREADSHEET_DAYS_AT_1970 = 25_569


class Columns(NamedTuple):
    """The header names of a trace's timestamp, input-token and output-token columns."""

    time: str
    input: str
    output: str


@dataclass
class Trace:
    """A parsed request trace: its arrival times, and histograms of its token counts."""

    sha256: str
    times: list[int] = field(default_factory=list)
    """Sorted, in microseconds."""
    inputs: Counter[int] = field(default_factory=Counter)
    outputs: Counter[int] = field(default_factory=Counter)


def _name_key(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _rows(file: Path, text: str, columns: Columns) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the wanted cells of each row below the header."""
    wanted = list(map(_name_key, columns))
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        try:
            header = next(
                (row for row in islice(reader, _HEADER_WITHIN) if {*map(_name_key, row)} >= {*wanted}), None
            )
            if header is None:
                continue
            names = list(map(_name_key, header))
            if duplicates := [column for column in columns if names.count(_name_key(column)) > 1]:
                raise BadInput(f"{file}, line {reader.line_num}: two columns are called {duplicates[0]}")
            indexes = [names.index(name) for name in wanted]
            for row in reader:
                if row != header and any(cell.strip() for cell in row):
                    if len(row) <= max(indexes) or any(cell.strip() for cell in row[len(header) :]):
                        raise BadInput(
                            f"{file}, line {reader.line_num}: it has {len(row)} cells, not {len(header)}"
                        )
                    yield reader.line_num, [row[index].strip() for index in indexes]
        except csv.Error as error:
            raise BadInput(f"{file}, line {reader.line_num}: {error}") from None
        return
    raise BadInput(f"{file} has no header with {', '.join(columns)} in its first {_HEADER_WITHIN} lines")


def _parse_count(cell: str) -> int:
    if cell.isascii() and cell.isdigit() and len(cell) < 13:
        return int(cell)
    # A count is a whole number, so the point in 4.808 separates thousands. 4.000 is ambiguous.
    if _GROUPED.fullmatch(cell) and len(cell) < 17 and not re.fullmatch(r"\d+\.000", cell):
        return int(re.sub(r"\D", "", cell))
    if whole := re.fullmatch(r"([0-9]{1,12})[.,]0{1,2}", cell):
        return int(whole[1])
    if re.fullmatch(r"[0-9](?:\.[0-9]{1,12})?[eE]\+?0?[0-9]", cell) and Decimal(cell) % 1 == 0:
        return int(Decimal(cell))
    raise ValueError("is not a whole number of tokens")


class _TimeParser:
    """A parser of timestamp cells, which learns from the data whether the day or the month comes first."""

    def __init__(self, in_seconds: bool, order: DateOrder | None) -> None:
        self._in_seconds, self._order = in_seconds, order

    def learn(self, cell: str) -> None:
        if self._order is None and (parts := _DAY_AND_MONTH.match(cell)):
            if int(parts[1]) > 12:
                self._order = "dmy"
            elif int(parts[2]) > 12:
                self._order = "mdy"

    def read(self, cell: str) -> int:
        if re.fullmatch(r"\d{1,3}(?:([,.' \xa0\u202f])\d{3})(?:\1\d{3})+", cell):
            cell = re.sub(r"\D", "", cell)
        if _SECONDS.fullmatch(cell):
            return self._parse_number(cell)
        try:
            return instants.from_date(datetime.fromisoformat(cell))
        except ValueError:
            return instants.from_date(self._parse_text(cell))

    def _parse_number(self, cell: str) -> int:
        """Read a number as seconds, epoch milliseconds or a spreadsheet's day number, judging by its size."""
        if self._in_seconds and re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell):
            raise ValueError(
                "could have a decimal or a thousands comma: save it without grouping, or with a point"
            )
        number = Decimal(cell.replace(",", "."))
        if self._in_seconds or 10**8 < number < 10**11:
            return int(number * 10**6)
        if 10**11 <= number < 10**14:
            return int(number * 1000)
        if _SPREADSHEET_DAYS_AT_1970 < number < 10**5:
            return round((number - _SPREADSHEET_DAYS_AT_1970) * instants.DAY)
        raise ValueError("is not a date and time")

    def _parse_text(self, cell: str) -> datetime:
        parts = _DAY_AND_MONTH.match(cell)
        if parts and self._order is None and int(parts[1]) != int(parts[2]):
            raise ValueError("could be day or month first: pass --date-order dmy or mdy")
        if parts and int(parts[2 if self._order == "dmy" else 1]) > 12:
            raise ValueError(f"is not in the order {self._order}")
        try:
            # The parser fills missing fields from the default, so parsing with two defaults reveals them.
            first, second = (
                dates.parse(
                    cell,
                    default=default,
                    dayfirst=bool(parts) and self._order == "dmy",
                    tzinfos=_require_offset,
                )
                for default in (datetime(2001, 1, 1), datetime(2002, 3, 3, 1))  # noqa: DTZ001
            )
        except (ValueError, OverflowError, ArithmeticError):
            raise ValueError("is not a date and time") from None
        if first != second:
            raise ValueError("lacks part of its date or time")
        return first


def _require_offset(name: str | None, offset: int | None) -> int | None:
    if name and offset is None:
        raise ValueError  # A name such as CST stands for several offsets.
    return offset


def read_trace(file: Path, columns: Columns, in_seconds: bool, order: DateOrder | None) -> Trace:
    data, text = read_input(file, "trace", SIZE_LIMIT)
    trace, time_parser = Trace(digest_of(data)), _TimeParser(in_seconds, order)
    if _DAY_AND_MONTH.search(text[: 1 << 16]):
        for _, cells in _rows(file, text, columns):
            time_parser.learn(cells[0])
    readers = (time_parser.read, _parse_count, _parse_count)
    for line, cells in _rows(file, text, columns):
        values = []
        for name, cell, read in zip(columns, cells, readers, strict=True):
            try:
                values.append(read(cell))
            except (ValueError, OverflowError) as error:
                raise BadInput(f"{file}, line {line}: {name} '{shorten(cell, 40)}' {error}") from None
        trace.times.append(values[0])
        trace.inputs[values[1]] += 1
        trace.outputs[values[2]] += 1
    trace.times.sort()
    if len({*trace.times[:1], *trace.times[-1:]}) < 2:
        raise BadInput(f"{file} needs rows at two different times, to give a rate")
    for name, counts in ((columns.input, trace.inputs), (columns.output, trace.outputs)):
        if not max(counts):
            raise BadInput(f"{file}: {name} is 0 in every row")
    return trace
