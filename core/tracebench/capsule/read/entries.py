"""Reads a segment's decisions.

Each record is checked against the signed Merkle root before it is returned.
"""

import io
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from tracebench.capsule.format.entry import Entry, open_entry
from tracebench.capsule.format.ledger import LINE_LIMIT, Record, from_line
from tracebench.capsule.format.manifest import CHUNK, LEDGER, PAYLOADS
from tracebench.capsule.read.contents import Segment
from tracebench.capsule.read.location import Excerpt
from tracebench.errors import Damaged
from tracebench.store import merkle


def _open(segment: Segment, name: str) -> tuple[BinaryIO, str]:
    data, key = segment.storage().data, f"{segment.folder}/{name}"
    try:
        return data.open(key), data.place(key)
    except FileNotFoundError:
        return io.BytesIO(), f"{data.place(key)} (which is gone)"


def _starts(segment: Segment, chunk: int) -> tuple[int, int]:
    before = segment.manifest.chunks[chunk - 1]
    return (before.ledger_end, before.payloads_end) if chunk else (0, 0)


def _chunk(segment: Segment, ledger: BinaryIO, place: str, chunk: int) -> tuple[list[bytes], list[bytes]]:
    """Read and verify a chunk. Return its ledger lines and their Merkle leaves."""
    start, signed = ledger.seek(_starts(segment, chunk)[0]), segment.manifest.chunks[chunk]
    lines = io.BytesIO(ledger.read(max(0, min(signed.ledger_end - start, CHUNK * LINE_LIMIT)))).readlines()
    leaves = list(map(merkle.leaf, lines))
    first = chunk * CHUNK
    expected = min(CHUNK, segment.manifest.decisions - first)
    if len(lines) == expected and merkle.root(leaves).hex() == signed.root:
        return lines, leaves
    for at, decision in enumerate(segment.manifest.ids(first, first + expected)):
        where = f"{place}: record {first + at + 1} (decision {decision})"
        if at >= len(lines):
            raise Damaged(f"{where} is gone: the ledger is cut short")
        if (found := _record(lines[at], where).id) != decision:
            raise Damaged(f"{where} was dropped or moved: {found} is in its place")
    raise Damaged(f"{place}: one of records {first + 1} to {first + expected} was edited, with its checksum")


def _record(line: bytes, where: str) -> Record:
    try:
        return from_line(line)
    except ValueError as error:
        raise Damaged(f"{where} is altered: {error}") from None


def _entry(
    segment: Segment, position: int, record: Record, payloads: BinaryIO, offset: int, place: str
) -> Entry:
    if record.context not in segment.manifest.contexts:
        raise Damaged(f"{place}: decision {record.id} names a context that its manifest lacks")
    data = payloads.read(record.entry_size)
    is_erased = position in segment.erased or (not any(data) and segment.was_erased_since(position))
    return open_entry(position, record, offset, data, is_erased, place)


def scan(segment: Segment, chunks: Iterable[int] | None = None) -> Iterator[Entry]:
    """Yield a segment's entries. A damaged payload gives an entry with a `fault`; a damaged ledger raises."""
    if excerpt := segment.location.excerpt:
        yield from _scan_excerpt(segment, excerpt)
        return
    ledger, ledger_place = _open(segment, LEDGER)
    payloads, payloads_place = _open(segment, PAYLOADS)
    with ledger, payloads:
        for chunk in range(len(segment.manifest.chunks)) if chunks is None else chunks:
            offset = payloads.seek(_starts(segment, chunk)[1])
            for position, line in enumerate(_chunk(segment, ledger, ledger_place, chunk)[0], chunk * CHUNK):
                record = _record(line, ledger_place)
                yield _entry(segment, position, record, payloads, offset, payloads_place)
                offset += record.entry_size
        ends = zip((ledger, payloads), (ledger_place, payloads_place), segment.manifest.sizes(), strict=True)
        for stream, place, size in ends if chunks is None else ():
            if stream.seek(0, io.SEEK_END) > size:
                raise Damaged(f"{place}: it goes on past byte {size}, where it was sealed")


def _scan_excerpt(segment: Segment, excerpt: Excerpt) -> Iterator[Entry]:
    line, path = excerpt.line.encode(errors="replace"), list(map(bytes.fromhex, excerpt.proof))
    root = merkle.root_from_proof(merkle.leaf(line), excerpt.position, segment.manifest.decisions, path)
    place = segment.location.records.place("export.json")
    if root is None or root.hex() != segment.manifest.root:
        raise Damaged(f"{place}: its inclusion proof does not lead to the signed root")
    record = _record(line, place)
    payloads, place = _open(segment, PAYLOADS)
    with payloads:
        yield _entry(segment, excerpt.position, record, payloads, 0, place)
        if payloads.read(1):
            raise Damaged(f"{place}: it goes on past its one decision")


def find(segment: Segment, decision: str) -> Entry | None:
    """Look up a decision by its id. It reads only one chunk, however long the ledger is."""
    if (position := segment.manifest.position_of(decision)) is None:
        return None
    return next((entry for entry in scan(segment, [position // CHUNK]) if entry.position == position), None)


def excerpt_of(segment: Segment, position: int) -> Excerpt:
    if segment.location.excerpt:
        return segment.location.excerpt
    chunk, at = divmod(position, CHUNK)
    ledger, place = _open(segment, LEDGER)
    with ledger:
        lines, leaves = _chunk(segment, ledger, place, chunk)
    path = merkle.proof(leaves, at) + merkle.proof(segment.manifest.chunk_roots(), chunk)
    return Excerpt(position=position, line=lines[at].decode(), proof=[each.hex() for each in path])
