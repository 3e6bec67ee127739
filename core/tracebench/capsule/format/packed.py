"""Packs a batch by column for the journal, so that recording it takes one write and no work for each row.

Sealing unpacks it into an entry and a ledger line for each row, without importing the job's libraries.
"""

import math
import struct
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from tracebench.capsule.format import compact, payloads
from tracebench.capsule.format.cells import Cells
from tracebench.capsule.format.entry import Subject, encode_rows, within_limit
from tracebench.capsule.format.ledger import ENTRY_LIMIT, Record
from tracebench.capsule.format.table import Shape, Table
from tracebench.errors import BadInput

_ROWS_AT_ONCE = 1024
_MAX_BYTES, _SURELY_SMALL = 1 << 31, 16 << 20
_JSON_TYPES = {str, bool, type(None)}


class Columns(NamedTuple):
    """A batch of decisions, by column. `first_detail` replaces the first row of `details`."""

    requests: Table
    outputs: Table
    subjects: list[Subject]
    details: Table
    first_detail: dict[str, Any]


class _Numbers(msgspec.Struct, array_like=True, tag="numbers"):
    """A column of little-endian numbers. `shape` is that of one cell."""

    code: compact.Code
    shape: list[int]
    data: memoryview

    @property
    def width(self) -> int:
        return struct.calcsize(f"<{math.prod(self.shape)}{self.code}")

    def nodes(self, start: int, end: int) -> list[Any]:
        numbers = struct.unpack_from(f"<{end - start}{self.code}", self.data, start * self.width)
        return payloads.to_nodes(numbers)


class _Nodes(msgspec.Struct, array_like=True, tag="nodes"):
    """Any other column, as payload nodes. With `places`, `values` are distinct, and each row is an index into them."""

    values: list[Any]
    places: list[int] | None = None

    def largest(self) -> int:
        """Return an upper bound on the size of the largest cell."""
        size = len(msgspec.json.encode(self.values))
        return size if size < _SURELY_SMALL else max(map(len, map(msgspec.json.encode, self.values)))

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
        """Return the payload of each row from `start` to `end`."""
        numbers = [each for each in self.columns if isinstance(each, _Numbers)]
        if self.shape == "cell" and not (numbers and numbers[0].shape):
            return payloads.encode_nodes(self.columns[0].nodes(start, end))
        formats = [(each.code, each.shape) if isinstance(each, _Numbers) else None for each in self.columns]
        rows = _interleave(compact.head(self.shape, self.names, formats), numbers, start, end)
        if others := [each.nodes(start, end) for each in self.columns if isinstance(each, _Nodes)]:
            return list(map(bytes.__add__, rows, map(msgspec.json.encode, zip(*others, strict=True))))
        return rows


def _interleave(head: bytes, columns: list[_Numbers], start: int, end: int) -> list[bytes]:
    """Return `head` and its cells' bytes for each row. Strided copies do this with no loop over the rows."""
    at = len(head)
    size = at + sum(each.width for each in columns)
    block = bytearray(head.ljust(size)) * (end - start)
    for column in columns:
        width = column.width
        cells = bytes(column.data[start * width : end * width])
        for byte in range(width):
            block[at + byte :: size] = cells[byte::width]
        at += width
    data = bytes(block)
    return [data[offset : offset + size] for offset in range(0, len(data), size)]


class _Batch(msgspec.Struct, array_like=True):
    """A packed batch. `template` has the ledger fields that its decisions share."""

    template: Record
    requests: _Rows
    outputs: _Rows
    details: _Rows | None
    first_detail: bytes
    subjects: list[Subject] | None


class _CannotPack(Exception):
    """The batch cannot be packed, and must be recorded row by row."""


_encode, _decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(_Batch).decode


def pack(template: Record, batch: Columns) -> bytes | None:
    """Pack a batch. Return None if a cell needs a binary buffer, as bytes and tensors do, or cannot be encoded."""
    try:
        requests, outputs = _pack_table(batch.requests), _pack_table(batch.outputs)
        details = _pack_table(batch.details) if batch.details.columns else None
        first_detail = within_limit(payloads.encode(batch.first_detail)) if batch.first_detail else b""
        subjects = batch.subjects if any(batch.subjects) else None
        data = _encode(_Batch(template, requests, outputs, details, first_detail, subjects))
    except (_CannotPack, BadInput, UnicodeEncodeError):
        return None
    return data if len(data) < _MAX_BYTES else None


def _pack_table(table: Table) -> _Rows:
    if not table.columns:
        raise _CannotPack
    rows = _Rows(table.shape, payloads.to_nodes(table.names), list(map(_pack_column, table.columns)))
    row_size = sum(each.width if isinstance(each, _Numbers) else each.largest() for each in rows.columns)
    if row_size > ENTRY_LIMIT // 2:  # Only recording row by row can refuse a single oversized row.
        raise _CannotPack
    return rows


def _pack_column(cells: Cells) -> _Numbers | _Nodes:
    if type(cells) is not list:
        if not cells.size:
            raise _CannotPack
        array = sys.modules["numpy"].ascontiguousarray(cells, cells.dtype.newbyteorder("<"))
        data = memoryview(array.reshape(-1).view("u1"))
        return _Numbers(compact.CODES[array.dtype.str[1:]], list(array.shape[1:]), data)
    if set(map(type, cells)) <= _JSON_TYPES:
        return _Nodes(cells)
    distinct = dict(zip(map(id, cells), cells, strict=True))
    if 2 * len(distinct) > len(cells):
        return _Nodes(payloads.to_nodes(cells))
    places = {key: at for at, key in enumerate(distinct)}
    return _Nodes(payloads.to_nodes(list(distinct.values())), list(map(places.__getitem__, map(id, cells))))


def unpack(
    data: bytes, journal: str, first: int, count: int
) -> Iterator[tuple[list[bytes], list[bytes], list[Subject]]]:
    """Yield a batch's ledger lines, entries and subjects in groups. `first` is its first row's number in the journal."""
    batch = _decode(data)
    for start in range(0, count, _ROWS_AT_ONCE):
        end = min(start + _ROWS_AT_ONCE, count)
        details = batch.details.encoded(start, end) if batch.details else [b""] * (end - start)
        if start == 0:
            details[0] = batch.first_detail
        subjects: list[Subject] = batch.subjects[start:end] if batch.subjects else [None] * (end - start)
        requests, outputs = batch.requests.encoded(start, end), batch.outputs.encoded(start, end)
        rows = list(zip(requests, outputs, details, subjects, strict=True))
        yield *encode_rows(batch.template, rows, start, journal, first), subjects
