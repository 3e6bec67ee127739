"""A batch as a journal holds it: by column, so that recording it takes one write and no work for each row.

Sealing splits it into the entries and ledger lines that its rows would have had. That needs no library of the job's.
"""

import math
import sys
from collections.abc import Iterator
from itertools import repeat
from typing import Any, NamedTuple

import msgspec

from tracebench.capsule.format import payloads
from tracebench.capsule.format.cells import Cells
from tracebench.capsule.format.entry import Subject, encode_rows, within_limit
from tracebench.capsule.format.ledger import Record, to_line
from tracebench.capsule.format.table import Shape, Table
from tracebench.errors import BadInput

_ROWS_AT_ONCE = 512
_MOST_BYTES = 1 << 31
_OWN_NODES = {str, bool, type(None)}


class Columns(NamedTuple):
    """A batch of decisions, by column. `first_detail` stands in place of the first row of `details`."""

    requests: Table
    outputs: Table
    subjects: list[Subject]
    details: Table
    first_detail: dict[str, Any]


class _Numbers(msgspec.Struct, array_like=True, tag="numbers"):
    """A column of numbers in this machine's byte order. `code` is their `struct` format, and `shape` one cell's."""

    code: str
    shape: list[int]
    data: memoryview

    def nodes(self, start: int, end: int) -> list[Any]:
        width = math.prod(self.shape)
        flat: list[Any] = self.data.cast(self.code)[start * width : end * width].tolist()  # type: ignore[call-overload]
        if not (
            math.isfinite(sum(flat))
            if self.code in "fd"
            else max(-min(flat), max(flat)) < payloads.EXACT_IN_JSON
        ):
            flat = payloads.number_nodes(flat)
        for size in reversed(self.shape):
            flat = list(zip(*[iter(flat)] * size, strict=True))
        return flat


class _Nodes(msgspec.Struct, array_like=True, tag="nodes"):
    """Any other column, as nodes of the payload encoding. With `places`, each row names one of the `values`."""

    values: list[Any]
    places: list[int] | None = None

    def nodes(self, start: int, end: int) -> list[Any]:
        if self.places is None:
            return self.values[start:end]
        return [self.values[at] for at in self.places[start:end]]


class _Rows(msgspec.Struct, array_like=True):
    """The requests, the outputs or the details of a batch."""

    shape: Shape
    names: list[Any]
    columns: list[_Numbers | _Nodes]

    def encoded(self, start: int, end: int) -> list[bytes]:
        """These rows, each exactly as `payloads.encode` gives it."""
        columns = [each.nodes(start, end) for each in self.columns]
        if self.shape == "cell":
            return payloads.encode_nodes(columns[0])
        if self.shape == "list":
            return payloads.encode_nodes(zip(*columns, strict=True))
        return payloads.encode_dicts(self.names, columns)


class _Batch(msgspec.Struct, array_like=True):
    """All that a batch's decisions hold. `like` has the ledger fields that they share."""

    like: Record
    requests: _Rows
    outputs: _Rows
    details: _Rows | None
    first_detail: bytes
    subjects: list[Subject] | None


class _NeedsRows(Exception):
    """The error for a batch that can only be recorded row by row."""


_encode, _decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(_Batch).decode


def pack(like: Record, batch: Columns) -> bytes | None:
    """None if a cell is more than JSON, as bytes and tensors are, or cannot be encoded at all."""
    try:
        data = _encode(
            _Batch(
                like,
                _rows(batch.requests),
                _rows(batch.outputs),
                _rows(batch.details) if batch.details.columns else None,
                within_limit(payloads.encode(batch.first_detail)) if batch.first_detail else b"",
                batch.subjects if any(batch.subjects) else None,
            )
        )
    except (_NeedsRows, BadInput, UnicodeEncodeError):
        return None
    return data if len(data) < _MOST_BYTES else None


def _rows(table: Table) -> _Rows:
    if not table.columns:
        raise _NeedsRows
    return _Rows(table.shape, payloads.to_nodes(table.names), list(map(_column, table.columns)))


def _column(cells: Cells) -> _Numbers | _Nodes:
    if type(cells) is not list:
        if not cells.size:
            raise _NeedsRows
        dtype = "f4" if cells.dtype.char == "e" else cells.dtype.newbyteorder("=")
        array = sys.modules["numpy"].ascontiguousarray(cells, dtype)
        return _Numbers(array.dtype.char, list(array.shape[1:]), memoryview(array.reshape(-1).view("u1")))
    if set(map(type, cells)) <= _OWN_NODES:
        return _Nodes(cells)
    distinct = dict(zip(map(id, cells), cells, strict=True))
    if 2 * len(distinct) > len(cells):
        return _Nodes(payloads.to_nodes(cells))
    places = {key: at for at, key in enumerate(distinct)}
    return _Nodes(payloads.to_nodes(list(distinct.values())), list(map(places.__getitem__, map(id, cells))))


def unpack(data: bytes, journal: str, first: int, count: int) -> Iterator[tuple[list[bytes], list[bytes]]]:
    """Yield the batch's ledger lines and entries, some rows at a time. `first` is its first row's number in the journal."""
    batch = _decode(data)
    for start in range(0, count, _ROWS_AT_ONCE):
        end = min(start + _ROWS_AT_ONCE, count)
        details = batch.details.encoded(start, end) if batch.details else [b""] * (end - start)
        if start == 0:
            details[0] = batch.first_detail
        rows = zip(
            range(start, end),
            batch.requests.encoded(start, end),
            batch.outputs.encoded(start, end),
            details,
            batch.subjects[start:end] if batch.subjects else repeat(None),
            strict=False,
        )
        lines, entries = [], []
        for record, entry in encode_rows(batch.like, list(rows)):
            record.id = f"{journal}-{first + record.row}"
            lines.append(to_line(record))
            entries.append(entry)
        yield lines, entries
