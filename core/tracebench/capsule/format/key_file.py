"""One encrypted segment's file in the key store: its entries' keys, and an index of its subjects.

An index row is a hash of a subject, keyed by the file's own salt, and a position in the ledger. The first four bytes
of every row's hash come first, so that a search reads little. Erasure overwrites keys and rows with zeros, in place.
"""

import os
import struct
from collections.abc import Collection, Iterator
from hashlib import blake2b
from typing import BinaryIO, NamedTuple, Self

from tracebench.capsule.format.entry import KEY_SIZE, Subject, erase_entries
from tracebench.errors import Damaged

DIGEST_SIZE, _PREFIX_SIZE = 16, 4
_MAGIC = b"TBK1"
_HEADER = struct.Struct("<4s16s32sIIII?")
_REST = struct.Struct(f"<{DIGEST_SIZE - _PREFIX_SIZE}sI")
HEADER_SIZE = _HEADER.size
_KEY_BLOCK = struct.Struct(f"{KEY_SIZE}s" * 256)


def subject_digests(subject: Subject) -> bytes:
    """Hash a decision's subjects for the journal. Sealing hashes these again with the key file's salt."""
    if isinstance(subject, str):
        return blake2b(subject.encode(errors="surrogatepass"), digest_size=DIGEST_SIZE).digest()
    return b"".join(map(subject_digests, subject or ()))


class Header(NamedTuple):
    """The start of a key file."""

    salt: bytes
    signing_key: bytes
    """The private half of the manifest's `key_holder`."""
    decisions: int
    rows: int
    without_subject: int
    note_size: int
    is_final: bool
    """Whether this is the last segment of its recording."""

    @classmethod
    def parse(cls, data: bytes, size: int, place: str) -> Self:
        if len(data) < HEADER_SIZE or not data.startswith(_MAGIC):
            newer = "; it needs a newer TraceBench" if data.startswith(b"TBK") and data[:4] > _MAGIC else ""
            raise Damaged(f"{place}: this is not a key file of version 1{newer}")
        header = cls(*_HEADER.unpack_from(data)[1:])
        if size != header.note_start + header.note_size:
            raise Damaged(f"{place}: the key file is cut short, or has extra bytes")
        return header

    @property
    def rest_start(self) -> int:
        return HEADER_SIZE + _PREFIX_SIZE * self.rows

    @property
    def keys_start(self) -> int:
        return self.rest_start + _REST.size * self.rows

    @property
    def note_start(self) -> int:
        return self.keys_start + KEY_SIZE * self.decisions

    def token(self, subject: str) -> bytes:
        """Return the subject's hash in this file's index."""
        return blake2b(subject_digests(subject), key=self.salt, digest_size=DIGEST_SIZE).digest()

    def candidates(self, start: bytes, token: bytes) -> Iterator[int]:
        """Yield the index rows whose first bytes match the token. `start` is the file up to `rest_start`."""
        at = HEADER_SIZE - 1
        while (at := start.find(token[:_PREFIX_SIZE], at + 1, self.rest_start)) >= 0:
            if (at - HEADER_SIZE) % _PREFIX_SIZE == 0:
                yield (at - HEADER_SIZE) // _PREFIX_SIZE

    def rest_of(self, first: int, last: int) -> tuple[int, int]:
        """Return the offset and size of these rows' remaining bytes: the rest of each hash, and its position."""
        return self.rest_start + _REST.size * first, _REST.size * (last - first + 1)


def positions_in(rests: bytes, token: bytes) -> list[int]:
    return [position for rest, position in _REST.iter_unpack(rests) if rest == token[_PREFIX_SIZE:]]


class KeyFileWriter:
    """Makes a segment's keys and its index, as its decisions are staged."""

    def __init__(self) -> None:
        self._salt, self.signing_key = os.urandom(16), os.urandom(32)
        self._subjects: list[bytes] = []
        self._keys: list[bytes] = []
        self._unused: list[bytes] = []

    def add(self, subjects: bytes) -> bytes:
        """Index the next decision under its `subject_digests`, and return its new key."""
        if not self._unused:
            self._unused = list(_KEY_BLOCK.unpack(os.urandom(_KEY_BLOCK.size)))
        self._subjects.append(subjects)
        self._keys.append(key := self._unused.pop())
        return key

    def _rows(self) -> tuple[bytearray, bytearray]:
        prefixes, rest, salted = bytearray(), bytearray(), blake2b(key=self._salt, digest_size=DIGEST_SIZE)
        for position, subjects in enumerate(self._subjects):
            for at in (0,) if len(subjects) == DIGEST_SIZE else range(0, len(subjects), DIGEST_SIZE):
                (keyed := salted.copy()).update(subjects[at : at + DIGEST_SIZE])
                token = keyed.digest()
                prefixes += token[:_PREFIX_SIZE]
                rest += _REST.pack(token[_PREFIX_SIZE:], position)
        return prefixes, rest

    def finish(self, note: bytes, is_final: bool) -> bytes:
        """Return the key file's bytes. `note` names the run and its tracker."""
        prefixes, rest = self._rows()
        counts = len(self._keys), len(prefixes) // _PREFIX_SIZE, self._subjects.count(b"")
        header = _HEADER.pack(_MAGIC, self._salt, self.signing_key, *counts, len(note), is_final)
        return b"".join((header, prefixes, rest, *self._keys, note))


def spans_to_erase(stream: BinaryIO, positions: Collection[int], place: str) -> list[tuple[int, int]]:
    """Return the (offset, size) of these decisions' keys and index rows that are not zeros yet.

    Keys come first, so that a retry can still find them by their rows.
    """
    size = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    header = Header.parse(stream.read(HEADER_SIZE), size, place)
    stream.seek(header.rest_start)
    rests, keys = stream.read(_REST.size * header.rows), stream.read(KEY_SIZE * header.decisions)
    spans = [
        (header.keys_start + KEY_SIZE * each, KEY_SIZE)
        for each in positions
        if any(keys[KEY_SIZE * each : KEY_SIZE * (each + 1)])
    ]
    for row, (rest, position) in enumerate(_REST.iter_unpack(rests)):
        if position in positions and any(rest):
            spans += [(HEADER_SIZE + _PREFIX_SIZE * row, _PREFIX_SIZE), header.rest_of(row, row)]
    return spans


def erase_keys(positions: Collection[int], place: str, stream: BinaryIO) -> None:
    erase_entries(stream, spans_to_erase(stream, positions, place))
