"""The file to which a process appends decisions until they are sealed.

Each append is one unbuffered write, so killing the process cannot lose a recorded decision.
"""

import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple
from zlib import crc32

SUFFIX = ".journal"
_MAGIC = b"TBJ"
_DECISION, _BATCH = b"TBJ1", b"TBJ2"
_FIELDS = struct.Struct("<4sIIII")
"""The magic, the sequence number, the line's size or a batch's row count, the entry's size, and a checksum of both."""
_HEADER = struct.Struct(f"<{_FIELDS.size}sI")
"""The fields and their own checksum, which distinguishes an unfinished write from a damaged size."""


def frame(sequence: int, line: bytes, entry: bytes) -> bytes:
    fields = _FIELDS.pack(_DECISION, sequence, len(line), len(entry), crc32(entry, crc32(line)))
    return b"".join((_HEADER.pack(fields, crc32(fields)), line, entry))


def with_subjects(entry: bytes, subjects: bytes) -> bytes:
    """Append the subjects' digests to an entry. A recording with a key store needs them for its index."""
    return b"".join((entry, subjects, len(subjects).to_bytes(4, "little")))


def split_subjects(data: bytes) -> tuple[bytes, bytes]:
    end = -4 - int.from_bytes(data[-4:], "little")
    return data[:end], data[end:-4]


def batch_frame(sequence: int, rows: int, packed: bytes) -> bytes:
    """Build one frame for a batch that is packed by column. Its rows are numbered from `sequence`."""
    fields = _FIELDS.pack(_BATCH, sequence, rows, len(packed), crc32(packed))
    return _HEADER.pack(fields, crc32(fields)) + packed


class JournalWriter:
    """Appends to a new journal, and keeps it locked for as long as more may be written."""

    def __init__(self, folder: Path, number: int) -> None:
        self.id = os.urandom(6).hex()
        self.sequence = 0
        path = folder / f"{number:08d}-{self.id}{SUFFIX}"
        unlocked = path.with_suffix(".new")
        self._descriptor = os.open(unlocked, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)
            os.replace(unlocked, path)
        except OSError:
            self.close()
            raise

    def append(self, frames: bytes, count: int) -> None:
        written = os.write(self._descriptor, frames)
        while written < len(frames):
            written += os.write(self._descriptor, frames[written:])
        self.sequence += count

    def close(self) -> None:
        with suppress(OSError):
            os.close(self._descriptor)


def journal_id(path: Path) -> str:
    return path.stem.partition("-")[2]


def is_locked(path: Path) -> bool:
    with suppress(FileNotFoundError), path.open("rb") as stream:
        try:
            fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


class Frame(NamedTuple):
    """One decision in a journal, or a batch of `rows` that are packed in `entry`. `end` is the offset just after it."""

    sequence: int
    line: bytes
    entry: bytes
    end: int
    rows: int = 0


class JournalReader:
    """Yields a journal's intact frames.

    Afterwards, `torn` says that the last write was cut short, and `damaged_tail` counts damaged decisions at the end.
    """

    def __init__(self, stream: BinaryIO, start: int) -> None:
        self._stream = stream
        self._size = stream.seek(0, os.SEEK_END)
        self.end = start
        self.torn = False
        self.damaged_tail = 0

    def __iter__(self) -> Iterator[Frame]:
        stream, at = self._stream, self._stream.seek(self.end)
        while at + _HEADER.size <= self._size:
            fields, checksum = _HEADER.unpack(stream.read(_HEADER.size))
            if crc32(fields) != checksum:
                self.damaged_tail = 1
                at = self.end = stream.seek(self._next_magic(at + 1))
                continue
            magic, sequence, size, entry_size, checksum = _FIELDS.unpack(fields)
            line_size, rows = (0, size) if magic == _BATCH else (size, 0)
            end = at + _HEADER.size + line_size + entry_size
            if end > self._size:
                break
            line, entry = stream.read(line_size), stream.read(entry_size)
            at = self.end = end
            self.damaged_tail = 0 if crc32(entry, crc32(line)) == checksum else rows or 1
            if not self.damaged_tail:
                yield Frame(sequence, line, entry, end, rows)
        self.torn = at < self._size

    def _next_magic(self, start: int) -> int:
        for at in range(start, self._size, 1 << 16):
            self._stream.seek(at)
            if (offset := self._stream.read((1 << 16) + len(_MAGIC) - 1).find(_MAGIC)) >= 0:
                return at + offset
        return self._size
