"""The exported capsule file: a tar with one canonical byte layout.

It is read in place, and never unpacked.
"""

import io
import os
import tarfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from pydantic import Field, PositiveInt

from tracebench import versions
from tracebench.capsule.crypto.envelope import RunName
from tracebench.capsule.format.manifest import Claim, RecordingId, segment_folder
from tracebench.capsule.read.location import Excerpt, Location, SegmentStorage
from tracebench.errors import BadInput, Damaged
from tracebench.store import strict_json
from tracebench.store.blobs import BLOCK, Digest, digest_of
from tracebench.store.objects import Objects, is_safe_key
from tracebench.store.ranges import seekable

INDEX = "export.json"
MOST_ENTRIES = 1_000_000
_RECORD = 512
_END = bytes(2 * _RECORD)


class Head(strict_json.Document):
    """The number and digest of a recording's last segment in an exported file."""

    segments: PositiveInt
    digest: Digest


class Index(strict_json.Document):
    """The table of contents of an exported file, stored as `export.json`."""

    format: versions.EXPORT = Field(versions.newest(versions.EXPORT), alias="schema")
    run: RunName
    recordings: dict[RecordingId, Head]
    excerpt: Excerpt | None
    unsealed: list[RecordingId]
    """Recordings that the run announced, and that have no segment."""
    unsealed_sha256: Digest
    """The digest of `unsealed`. No signature covers that list, so only this detects a flipped byte."""


def unsealed_digest(recordings: list[str]) -> str:
    return digest_of(strict_json.canonical(recordings))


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
            if len(entries) == MOST_ENTRIES:
                raise Damaged(f"{self.location}: it is over the limit of {MOST_ENTRIES:,} entries")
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
        if unread := [name for name in self._entries if name not in self._read]:
            raise Damaged(f"{self.place(unread[0])}: nothing that is signed accounts for it")

    def place(self, key: str) -> str:
        return f"{self.location}, entry {key}"

    def walk(self, folder: str = "") -> Iterator[tuple[str, int]]:
        prefix = f"{folder}/" if folder else ""
        return ((name, size) for name, (_, size) in self._entries.items() if name.startswith(prefix))

    def size(self, key: str) -> int | None:
        return self._entries[key][1] if key in self._entries else None

    def open(self, key: str) -> BinaryIO:
        if key not in self._entries:
            raise FileNotFoundError(self.place(key))
        self._read.add(key)
        offset, size = self._entries[key]

        def fetch(start: int, end: int) -> bytes:
            with self._path.open("rb", buffering=0) as stream:
                return os.pread(stream.fileno(), end - start, offset + start)

        return seekable(fetch, size, BLOCK // 4)

    def put_file(self, key: str, source: Path) -> None:
        raise BadInput(f"{self.location} is an exported file, which is never changed")

    def delete(self, key: str) -> None:
        raise BadInput(f"{self.location} is an exported file, which is never changed")


def archive_location(archive: Archive) -> Location:
    if archive.size(INDEX) is None:
        raise Damaged(f"{archive.place(INDEX)}: it is gone")
    data = archive.read(INDEX, strict_json.SIZE_LIMIT)
    index = strict_json.parse(Index, data, archive.place(INDEX))
    claims = {
        name: Claim(segments=head.segments, head=head.digest) for name, head in index.recordings.items()
    }
    folders = {key.rpartition("/")[0] for key, _ in archive.walk("capsules")}
    heads = {segment_folder(name, head.segments) for name, head in index.recordings.items()}
    in_order = sorted(folders, key=lambda folder: (len(folder), folder))
    is_whole = heads == set({folder.rpartition("/")[0]: folder for folder in in_order}.values())
    is_whole &= index.unsealed_sha256 == unsealed_digest(index.unsealed)
    claims = {**dict.fromkeys(index.unsealed, Claim()), **claims}
    if data != index.canonical() or not is_whole or (index.excerpt and len(folders) != 1):
        raise Damaged(f"{archive.place(INDEX)}: it does not list the capsules that the file holds")
    return Location(
        index.run, archive, lambda _: SegmentStorage(archive, archive), claims, excerpt=index.excerpt
    )
