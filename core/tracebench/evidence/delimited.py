"""Reads the rows of a CSV file that may also have a title, a line of units, or totals."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from math import isclose

from tracebench.evidence.names import Names

MISALIGNED = object()
"""Stands for each cell of a row that has more cells than the header, so that none has a known column."""

_HEADER_WITHIN = 20
_NO_VALUE = {"", "NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null", "None", "<NA>"}
_TOTAL = re.compile(r"(?:grand |sub-?)?totals?|sum|mean|average", re.IGNORECASE)
_UNIT = re.compile(
    r"[(\[][A-Za-z%$€£µ°/ -]{1,20}[)\]]|:?-{3,}:?|[%$€£]|ms|kg|USD|EUR|GBP|units?|text|string|int|float|bool"
)


def delimited_rows(text: str, names: Names) -> Iterator[dict[str, object]]:
    """Yield each row as a dict.

    The separator and header row are those that give the most known column names.
    """
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    known, _, at, separator = max(
        (
            (sum(names.key("columns", cell) is not None for cell in row), len(row), -at, separator)
            for separator in ",;\t|"
            for at, row in enumerate(islice(_split(text, separator), _HEADER_WITHIN))
        ),
        default=(0, 0, 0, ","),
    )
    lines = islice(_split(text, separator, strict=True), -at if known else 0, None)
    header = next(lines, [])
    filled = (row for row in lines if row != header and any(map(str.strip, row)))
    rows = (row for number, row in enumerate(filled) if number or not _is_units(row))
    for row in _without_totals(rows) if _TOTAL.search(text) else rows:
        if any(map(str.strip, row[len(header) :])):
            yield dict.fromkeys(header, MISALIGNED)
        else:
            cells = [None if cell.strip() in _NO_VALUE else cell for cell in row]
            yield dict(zip(header, cells + [None] * (len(header) - len(cells)), strict=False))


def _split(text: str, separator: str, strict: bool = False) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)


def _is_units(row: list[str]) -> bool:
    cells = [cell.strip() for cell in row if cell.strip()]
    return len(cells) > 1 and all(map(_UNIT.fullmatch, cells))


def _numbers(row: list[str]) -> dict[int, float]:
    plain = (cell.strip(" $€£%").replace(",", "") for cell in row)
    return {at: float(cell) for at, cell in enumerate(plain) if re.fullmatch(r"-?\d+(?:\.\d+)?", cell)}


def _without_totals(rows: Iterator[list[str]]) -> Iterator[list[str]]:
    """Drop rows of totals.

    A request may also read "total", so a number in the row must match the rows above.
    """
    whole, section = _Sums(), _Sums()
    for row in rows:
        numbers, label = _numbers(row), next(cell for cell in row if cell.strip())
        if _TOTAL.fullmatch(label.strip(" :")) and (whole.explain(numbers) or section.explain(numbers)):
            section = _Sums()
        else:
            whole.add(numbers)
            section.add(numbers)
            yield row


class _Sums:
    """Running column sums, used to recognise a row of totals, means or counts."""

    def __init__(self) -> None:
        self._rows = 0
        self._columns: dict[int, float] = defaultdict(float)

    def add(self, numbers: dict[int, float]) -> None:
        self._rows += 1
        for at, number in numbers.items():
            self._columns[at] += number

    def explain(self, numbers: dict[int, float]) -> bool:
        return self._rows > 0 and any(
            isclose(number, summary, abs_tol=0.005)
            for at, number in numbers.items()
            for total in [self._columns.get(at)]
            for summary in ((self._rows,) if total is None else (total, total / self._rows))
        )
