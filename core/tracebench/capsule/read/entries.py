"""Read a segment's decisions. Each is checked against the signed Merkle root before it is returned."""

import io
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import groupby
from typing import BinaryIO

from tracebench.capsule.format.entry import KEY_SIZE, Entry, open_encrypted, open_entry
from tracebench.capsule.format.ledger import LINE_LIMIT, Record, from_line
from tracebench.capsule.format.manifest import CHUNK, LEDGER, PAYLOADS
from tracebench.capsule.read.contents import Segment
from tracebench.capsule.read.location import Excerpt
from tracebench.errors import Damaged, TraceBenchError
from tracebench.store import merkle


def _open(segment: Segment, name: str) -> tuple[BinaryIO, str]:
    """Return a file of the segment, and its location for messages. A missing file reads as empty."""
    data, key = segment.storage().data, f"{segment.folder}/{name}"
    try:
        return data.open(key), data.place(key)
    except FileNotFoundError:
        return io.BytesIO(), f"{data.place(key)} (which is gone)"


def _chunk_offsets(segment: Segment, chunk: int) -> tuple[int, int]:
    """Return where a chunk starts in the ledger and in the payloads file."""
    before = segment.manifest.chunks[chunk - 1]
    return (before.ledger_end, before.payloads_end) if chunk else (0, 0)


def _chunk(segment: Segment, ledger: BinaryIO, place: str, chunk: int) -> tuple[list[bytes], list[bytes]]:
    """Read and verify a chunk. Return its ledger lines and their Merkle leaves."""
    start, signed = ledger.seek(_chunk_offsets(segment, chunk)[0]), segment.manifest.chunks[chunk]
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
        if (actual := _record(lines[at], where).id) != decision:
            raise Damaged(f"{where} was dropped or moved: {actual} is in its place")
    raise Damaged(f"{place}: one of records {first + 1} to {first + expected} was edited, with its checksum")


def _record(line: bytes, where: str) -> Record:
    try:
        return from_line(line)
    except ValueError as error:
        raise Damaged(f"{where} is altered: {error}") from None


def _entry(
    segment: Segment, position: int, record: Record, payloads: BinaryIO, offset: int, place: str, key: bytes
) -> Entry:
    if record.context not in segment.manifest.contexts:
        raise Damaged(f"{place}: decision {record.id} names a context that its manifest lacks")
    if bool(record.cipher) != segment.is_encrypted:
        raise Damaged(f"{place}: decision {record.id} and its manifest disagree on whether it is encrypted")
    data = payloads.read(record.stored_size)
    if record.cipher:
        return open_encrypted(position, record, offset, data, key, position in segment.erased, place)
    is_erased = position in segment.erased or (not any(data) and segment.was_erased_since(position))
    return open_entry(position, record, offset, data, is_erased, place)


def scan(segment: Segment, chunks: Iterable[int] | None = None, decrypt: bool = True) -> Iterator[Entry]:
    """Yield a segment's entries. A damaged payload gives an entry with a `fault`; a damaged ledger raises.

    Without `decrypt` no key is needed, and an encrypted entry has no data.
    """
    keys = segment.keys() if decrypt and segment.is_encrypted else b""
    if segment.excerpts is not None:
        yield from _scan_excerpts(segment, segment.excerpts, keys)
        return
    ledger, ledger_place = _open(segment, LEDGER)
    payloads, payloads_place = _open(segment, PAYLOADS)
    with ledger, payloads:
        for chunk in range(len(segment.manifest.chunks)) if chunks is None else chunks:
            offset = payloads.seek(_chunk_offsets(segment, chunk)[1])
            for at, line in enumerate(_chunk(segment, ledger, ledger_place, chunk)[0], chunk * CHUNK):
                record, key = _record(line, ledger_place), keys and keys[at * KEY_SIZE : (at + 1) * KEY_SIZE]
                yield _entry(segment, at, record, payloads, offset, payloads_place, key)
                offset += record.stored_size
        ends = zip((ledger, payloads), (ledger_place, payloads_place), segment.manifest.sizes(), strict=True)
        for stream, place, size in ends:
            if chunks is None and stream.seek(0, io.SEEK_END) > size:
                raise Damaged(f"{place}: it goes on past byte {size}, where it was sealed")


def _scan_excerpts(segment: Segment, excerpts: Sequence[Excerpt], keys: bytes) -> Iterator[Entry]:
    payloads, place = _open(segment, PAYLOADS)
    with payloads:
        for at, excerpt in enumerate(excerpts):
            line, path = excerpt.line.encode(errors="replace"), list(map(bytes.fromhex, excerpt.proof))
            position = excerpt.position
            root = merkle.root_from_proof(merkle.leaf(line), position, segment.manifest.decisions, path)
            if root is None or root.hex() != segment.manifest.root:
                raise Damaged(f"{place}: its inclusion proof does not lead to the signed root")
            key = keys[at * KEY_SIZE : (at + 1) * KEY_SIZE]
            yield _entry(segment, position, _record(line, place), payloads, payloads.tell(), place, key)
        if payloads.read(1):
            raise Damaged(f"{place}: it goes on past its last decision")


def why_locked(segment: Segment) -> TraceBenchError | None:
    """Return the error that prevents reading an encrypted segment's keys, if there is one."""
    try:
        if segment.is_encrypted:
            segment.keys()
    except TraceBenchError as error:
        return error
    return None


def at_positions(segment: Segment, positions: Collection[int]) -> Iterator[Entry]:
    """Return the entries at these positions. Only the chunks that hold them are read."""
    chunks = sorted({each // CHUNK for each in positions if each < segment.manifest.decisions})
    return (entry for entry in (scan(segment, chunks) if chunks else ()) if entry.position in positions)


def find(segment: Segment, decision: str) -> Entry | None:
    position = segment.manifest.position_of(decision)
    return None if position is None else next(at_positions(segment, {position}), None)


def excerpts_of(segment: Segment, positions: Collection[int]) -> dict[int, Excerpt]:
    if segment.excerpts is not None:
        return {each.position: each for each in segment.excerpts if each.position in positions}
    (ledger, place), excerpts = _open(segment, LEDGER), {}
    with ledger:
        for chunk, members in groupby(sorted(positions), lambda each: each // CHUNK):
            lines, leaves = _chunk(segment, ledger, place, chunk)
            chunk_path = merkle.proof(segment.manifest.chunk_roots(), chunk)
            for position in members:
                path = [each.hex() for each in merkle.proof(leaves, position % CHUNK) + chunk_path]
                line = lines[position % CHUNK].decode()
                excerpts[position] = Excerpt(position=position, line=line, proof=path)
    return excerpts
