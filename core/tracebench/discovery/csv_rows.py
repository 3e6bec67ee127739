"""Read the data rows of a CSV file, and skip any title, units row or totals."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from math import isclose

from tracebench.evidence.names import Names
from tracebench.evidence.record import PAYLOADS

MISALIGNED = object()
"""Replaces every cell of a row that is longer than the header, since no cell's column is known."""

_MAX_HEADER_ROW = 20
_FENCE = "```"  # Ends a table that was pasted from Markdown.
_NO_VALUE = {"", "NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null", "None", "<NA>"}
_TOTAL = re.compile(r"(?:grand |sub-?)?totals?|sum|mean|average", re.IGNORECASE)
_UNIT = re.compile(
    r"[(\[][A-Za-z%$€£µ°/ -]{1,20}[)\]]|:?-+:?|[%$€£]|ms|kg|USD|EUR|GBP|units?|text|string|int|float|bool"
)


def delimited_rows(text: str, names: Names, skipped: list[int]) -> Iterator[dict[str, object]]:
    """Yield each row as a dict.

    The separator and header row are those that give the most known column names. The numbers of the
    skipped rows, other than blank ones, are appended to `skipped`.
    """
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    known_columns, _, minus_header_index, separator = max(
        (
            (sum(names.key("columns", cell) is not None for cell in row), len(row), -at, separator)
            for separator in ",;\t|"
            for at, row in enumerate(islice(_split(text, separator), _MAX_HEADER_ROW))
        ),
        default=(0, 0, 0, ","),
    )
    lines = enumerate(_split(text, separator, strict=True), 1)
    above_header = islice(lines, -minus_header_index if known_columns else 0)
    skipped += (number for number, row in above_header if any(map(str.strip, row)))
    _, header = next(lines, (0, []))
    filled = ((number, row) for number, row in lines if any(map(str.strip, row)))
    totals = _Totals() if _TOTAL.search(text) else None
    for index, (number, row) in enumerate(filled):
        if (
            row == header
            or row == [_FENCE]
            or (index == 0 and _is_units(row, header, names))
            or (totals and totals.is_total(row))
        ):
            skipped.append(number)
        elif any(map(str.strip, row[len(header) :])):
            yield dict.fromkeys(header, MISALIGNED)
        else:
            cells = [None if cell.strip() in _NO_VALUE else cell for cell in row]
            yield dict(zip(header, cells + [None] * (len(header) - len(cells)), strict=False))


def _split(text: str, separator: str, strict: bool = False) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)


def _is_units(row: list[str], header: list[str], names: Names) -> bool:
    """Detect a units row. A request can also be "(text)", so a lone unit counts only in other columns."""
    cells = {at: cell.strip() for at, cell in enumerate(row) if cell.strip()}
    columns = (names.key("columns", name) for at, name in enumerate(header) if at in cells)
    has_payload = any(each and each.component in PAYLOADS for each in columns)
    return (len(cells) > 1 or not has_payload) and all(map(_UNIT.fullmatch, cells.values()))


def _numbers(row: list[str]) -> dict[int, float]:
    digits = (cell.strip(" $€£%").replace(",", "") for cell in row)
    return {at: float(cell) for at, cell in enumerate(digits) if re.fullmatch(r"-?\d+(?:\.\d+)?", cell)}


class _Totals:
    """Recognises the rows of totals in a table, given all its rows in order."""

    def __init__(self) -> None:
        self._whole, self._section = _Sums(), _Sums()

    def is_total(self, row: list[str]) -> bool:
        """Detect a totals row. A request can also be "total", so a number must match the rows above."""
        numbers, label = _numbers(row), next(cell for cell in row if cell.strip())
        sums = self._whole, self._section
        if _TOTAL.fullmatch(label.strip(" :")) and any(each.match_any(numbers) for each in sums):
            self._section = _Sums()
            return True
        for each in sums:
            each.add(numbers)
        return False


class _Sums:
    """Running column sums, used to recognise a row of totals, means or counts."""

    def __init__(self) -> None:
        self._rows = 0
        self._columns: dict[int, float] = defaultdict(float)

    def add(self, numbers: dict[int, float]) -> None:
        self._rows += 1
        for at, number in numbers.items():
            self._columns[at] += number

    def match_any(self, numbers: dict[int, float]) -> bool:
        return self._rows > 0 and any(
            isclose(number, summary, abs_tol=0.005)
            for at, number in numbers.items()
            for total in [self._columns.get(at)]
            for summary in ((self._rows,) if total is None else (total, total / self._rows))
        )
