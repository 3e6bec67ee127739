"""The framing of a `.wandb` log: records cut into checksummed chunks, in blocks of 32 KiB."""

import struct
from collections.abc import Iterable, Iterator
from typing import BinaryIO
from zlib import crc32

HEADER = b":W&B\xe1\xbe\x00"
BLOCK = 32768
RECORD_LIMIT = 256 << 20
_CHUNK = struct.Struct("<IHB")
WHOLE, FIRST, MIDDLE, LAST = 1, 2, 3, 4
_KINDS = {(True, True): WHOLE, (True, False): FIRST, (False, False): MIDDLE, (False, True): LAST}
"""A chunk's kind, by whether it starts its record and whether it ends it."""


def _checksum(kind: int, data: bytes) -> int:
    return crc32(data, crc32(bytes([kind])))


class Frames:
    """An iterator over a log's intact records. Afterwards, `gaps` has each offset where data was lost."""

    def __init__(self, stream: BinaryIO) -> None:
        """The header counts towards the first block, so the stream must be at its start."""
        self._stream = stream
        self.gaps: list[int] = []
        self.is_cut = False
        """Whether the last gap is the end of the file, in the middle of a record."""

    def _chunks(self) -> Iterator[tuple[int, int | None, bytes]]:
        """Yield each chunk's offset, kind and data.

        A damaged chunk has the kind None, and the rest of its block is skipped as possible noise.
        """
        start = 0
        while block := self._stream.read(BLOCK):
            at = 0 if start else len(HEADER)
            while at < len(block) and BLOCK - at >= _CHUNK.size:
                checksum, size, kind = _CHUNK.unpack(block[at : at + _CHUNK.size].ljust(_CHUNK.size, b"\0"))
                data = block[at + _CHUNK.size : at + _CHUNK.size + size]
                is_good = WHOLE <= kind <= LAST and len(data) == size and _checksum(kind, data) == checksum
                self.is_cut = len(block) < at + _CHUNK.size + size <= BLOCK
                yield start + at, kind if is_good else None, data
                at = at + _CHUNK.size + size if is_good else BLOCK
            start += BLOCK

    def __iter__(self) -> Iterator[bytes]:
        record: bytearray | None = None
        record_start = 0
        for offset, kind, data in self._chunks():
            is_broken_off = record is not None and (kind in (WHOLE, FIRST) or len(record) > RECORD_LIMIT)
            if kind is None or is_broken_off:
                self.gaps.append(offset if record is None else record_start)
                record = None
            if kind == WHOLE:
                yield data
            elif kind == FIRST:
                record, record_start = bytearray(data), offset
            elif record is not None:
                record += data
                if kind == LAST:
                    yield bytes(record)
                    record = None
            elif kind is not None and not self.gaps:  # After a gap, the rest of its record is expected.
                self.gaps.append(offset)
        if record is not None:
            self.gaps.append(record_start)
            self.is_cut = True


def framed(records: Iterable[bytes]) -> bytes:
    """Encode these records as a complete log."""
    log = bytearray(HEADER)
    for record in records:
        at, is_first = 0, True
        while is_first or at < len(record):
            if (room := -len(log) % BLOCK) < _CHUNK.size:
                log += bytes(room)
                room = BLOCK
            part = record[at : at + room - _CHUNK.size]
            at += len(part)
            kind = _KINDS[is_first, at == len(record)]
            log += _CHUNK.pack(_checksum(kind, part), len(part), kind) + part
            is_first = False
    return bytes(log)
