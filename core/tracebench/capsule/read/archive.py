"""The exported capsule file: a tar with one canonical byte layout. It is read in place, never unpacked."""

import io
import os
import tarfile
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from itertools import islice, takewhile
from pathlib import Path
from typing import BinaryIO

from tracebench.errors import BadInput, Damaged
from tracebench.store.blobs import BLOCK, digest_of_stream
from tracebench.store.objects import Objects, is_safe_key
from tracebench.store.ranges import seekable

MAX_ENTRIES = 1_000_000
_RECORD = 512
_END = bytes(2 * _RECORD)


def _header(name: str, size: int) -> bytes:
    info = tarfile.TarInfo(name)
    info.size = size
    return info.tobuf(tarfile.GNU_FORMAT, "utf-8")


def write_entry(archive: BinaryIO, name: str, source: BinaryIO) -> None:
    size = source.seek(0, io.SEEK_END)
    source.seek(0)
    archive.write(_header(name, size))
    while block := source.read(BLOCK):
        archive.write(block)
    archive.write(bytes(-size % _RECORD))


def write_end(archive: BinaryIO) -> None:
    archive.write(_END)


class Archive(Objects):
    """An exported file, opened as a read-only object store."""

    def __init__(self, path: Path, shown_as: Path | None = None) -> None:
        self._path = path
        self.location = str(shown_as or path)
        self._read: set[str] = set()
        with path.open("rb") as stream:
            self._entries: Mapping[str, tuple[int, int]] = self._list(stream)
        self._names = sorted(self._entries)

    def _list(self, stream: BinaryIO) -> dict[str, tuple[int, int]]:
        entries: dict[str, tuple[int, int]] = {}
        end, at = stream.seek(0, io.SEEK_END) - len(_END), stream.seek(0)
        while at < end or not entries:
            header, where = stream.read(_RECORD), f"{self.location}: the entry at byte {at}"
            try:
                info = tarfile.TarInfo.frombuf(header, "utf-8", "strict")
            except (tarfile.HeaderError, ValueError):
                hint = "" if entries else "; this is not a capsule file, or it is compressed"
                raise Damaged(f"{where} has a damaged header{hint}") from None
            if not is_safe_key(info.name) or info.name in entries:
                raise Damaged(f"{where} has an unsafe or repeated name, '{info.name}'")
            if info.size < 0 or header != _header(info.name, info.size):
                raise Damaged(f"{where}, '{info.name}', is not a plain file as TraceBench writes it")
            if len(entries) == MAX_ENTRIES:
                raise Damaged(f"{self.location}: it is over the limit of {MAX_ENTRIES:,} entries")
            entries[info.name] = (at + _RECORD, info.size)
            padding = -info.size % _RECORD
            at += _RECORD + info.size + padding
            if at > end:
                raise Damaged(f"{self.place(info.name)}: the file is cut short")
            stream.seek(at - padding)
            if any(stream.read(padding)):
                raise Damaged(f"{self.place(info.name)}: the padding after it is altered")
        if stream.read() != _END:
            raise Damaged(f"{self.location}: its end marker is altered")
        return entries

    def require_all_read(self) -> None:
        """Raise if an entry was never opened, which means that no signed record refers to it."""
        if unread := [name for name in self._entries if name not in self._read]:
            raise Damaged(f"{self.place(unread[0])}: nothing that is signed accounts for it")

    def digest(self, key: str) -> str:
        """Hash an entry, without counting it as read."""
        with self._stream(key) as stream:
            return digest_of_stream(stream)

    def place(self, key: str) -> str:
        return f"{self.location}, entry {key}"

    def walk(self, folder: str = "") -> Iterator[tuple[str, int]]:
        prefix = f"{folder}/" if folder else ""
        names = islice(self._names, bisect_left(self._names, prefix), None)
        in_folder = takewhile(lambda name: name.startswith(prefix), names)
        return ((name, self._entries[name][1]) for name in in_folder)

    def size(self, key: str) -> int | None:
        return self._entries[key][1] if key in self._entries else None

    def open(self, key: str) -> BinaryIO:
        self._read.add(key)
        return self._stream(key)

    def _stream(self, key: str) -> BinaryIO:
        if key not in self._entries:
            raise FileNotFoundError(self.place(key))
        offset, size = self._entries[key]

        def fetch(start: int, end: int) -> bytes:
            with self._path.open("rb", buffering=0) as stream:
                return os.pread(stream.fileno(), end - start, offset + start)

        return seekable(fetch, size, BLOCK // 4)

    def put_file(self, key: str, source: Path) -> None:
        raise BadInput(f"{self.location} is an exported file, which is never changed")

    def delete(self, key: str) -> None:
        raise BadInput(f"{self.location} is an exported file, which is never changed")
