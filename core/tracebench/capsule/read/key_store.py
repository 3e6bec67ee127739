"""The key store: a folder or a bucket with one file of keys for each encrypted segment."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property, partial
from typing import Literal, NamedTuple

from pydantic import Field

from tracebench.capsule.format import key_file
from tracebench.capsule.format.entry import KEY_SIZE
from tracebench.capsule.format.key_file import Header
from tracebench.capsule.format.manifest import Manifest, run_folder
from tracebench.capsule.read.location import RunNote
from tracebench.errors import TraceBenchError, Unreachable
from tracebench.process.parallel import parallel_map
from tracebench.store import durable, strict_json
from tracebench.store.blobs import digest_of
from tracebench.store.folder import FolderObjects
from tracebench.store.locations import home, local_store, objects_at
from tracebench.store.objects import Objects

_MARKER = "key-store.json"
_NAME = re.compile(r"(runs/[^/]+)/([0-9a-f]{16})-(\d{6,12})-([0-9a-f]{64})\.keys")
_HEAD = 64 << 10
_REQUESTS_AT_ONCE = 32
NOT_SET = "its decisions are encrypted: set `key_store`, or TRACEBENCH_KEY_STORE, to read them"


class _Marker(strict_json.Document):
    """The file that marks a key store."""

    format: Literal["tracebench/key-store/v1"] = Field("tracebench/key-store/v1", alias="schema")


class KeyFile:
    """One segment's decryption keys, and its index of subjects."""

    def __init__(self, objects: Objects, name: re.Match[str], size: int) -> None:
        self._objects, self._name, self._size = objects, name[0], size
        self.run_folder, self.recording, self.number, self.digest = name[1], name[2], int(name[3]), name[4]
        self.place = objects.place(self._name)

    def _part(self, start: int, length: int) -> bytes:
        try:
            return self._objects.part(self._name, start, length) if length else b""
        except FileNotFoundError:
            raise Unreachable(f"{self.place} is gone") from None

    @cached_property
    def header(self) -> Header:
        return Header.parse(self._part(0, key_file.HEADER_SIZE), self._size, self.place)

    def keys(self) -> bytes:
        return self._part(self.header.keys_start, KEY_SIZE * self.header.decisions)

    def note(self) -> RunNote:
        data = self._part(self.header.note_start, self.header.note_size)
        return strict_json.parse(RunNote, data, self.place)

    def positions_of(self, subject: str) -> list[int]:
        start = self._part(0, _HEAD)
        self.header = header = Header.parse(start, self._size, self.place)
        start += self._part(len(start), max(0, header.rest_start - len(start)))
        rows = list(header.candidates(start, token := header.token(subject)))
        return key_file.positions_in(self._part(*header.rest_of(rows[0], rows[-1])), token) if rows else []

    def erase_keys(self, positions: Collection[int]) -> None:
        """Overwrite these decisions' keys and index rows, and read the file back to check."""
        for is_edited in (False, True):
            with self._objects.open(self._name) as stream:
                if not key_file.spans_to_erase(stream, positions, self.place):
                    return
            if not is_edited:
                scratch = local_store().path(f"scratch/erasing-{self.digest}")
                self._objects.edit(self._name, partial(key_file.erase_keys, positions, self.place), scratch)
        raise Unreachable(f"{self.place} still holds the key of an erased decision")

    def is_versioned(self) -> bool:
        return self._objects.is_versioned(self._name)


class IndexLookup(NamedTuple):
    """The positions at which one key file's index lists a subject."""

    file: KeyFile
    positions: list[int]


class KeyStore:
    """An open key store. The constructor raises Unreachable if there is none at the address."""

    def __init__(self, address: str, create: bool = False) -> None:
        self.objects = objects = objects_at(address)
        # An unmounted folder looks like a new one, and keys written there would be hidden by the next mount.
        # So remember each key store that this machine has written to.
        used_before = home() / "key-stores" / digest_of(objects.location.encode(errors="surrogateescape"))
        try:
            strict_json.parse(_Marker, objects.read(_MARKER, 4096), objects.place(_MARKER))
        except FileNotFoundError:
            if not create or used_before.exists():
                advice = f"; to start a new one there, remove {used_before}" if create else ""
                message = f"there is no key store at {objects.location}, as seen from this machine"
                raise Unreachable(message + advice) from None
            if isinstance(objects, FolderObjects):
                durable.make_folder(objects.root, 0o770)
            objects.put(_MARKER, _Marker().canonical())
        if create and not used_before.exists():
            with suppress(OSError):
                durable.write(used_before, b"")

    def put(self, manifest: Manifest, digest: str, data: bytes) -> None:
        self.objects.put(_name_of(manifest, digest), data)

    def file(self, manifest: Manifest, digest: str) -> KeyFile:
        name = _name_of(manifest, digest)
        if (size := self.objects.size(name)) is None or not (parsed := _NAME.fullmatch(name)):
            raise Unreachable(f"{self.objects.place(name)} is missing: it is lost, or in another key store")
        return KeyFile(self.objects, parsed, size)

    def files(self) -> Iterator[KeyFile]:
        for key, size in self.objects.walk("runs"):
            if name := _NAME.fullmatch(key):
                yield KeyFile(self.objects, name, size)

    def look_up(self, subject: str, failures: list[TraceBenchError] | None = None) -> list[IndexLookup]:
        """Search every key file's index. Skip an unreadable file, and add its error to `failures`."""

        def search(file: KeyFile) -> IndexLookup | None:
            try:
                return IndexLookup(file, file.positions_of(subject))
            except TraceBenchError as error:
                if failures is not None:
                    failures.append(error)
                return None

        files, is_folder = list(self.files()), isinstance(self.objects, FolderObjects)
        lookups = map(search, files) if is_folder else parallel_map(search, files, _REQUESTS_AT_ONCE)
        return list(filter(None, lookups))


def _name_of(manifest: Manifest, digest: str) -> str:
    return f"{run_folder(manifest.run)}/{manifest.recording}-{manifest.segment:06d}-{digest}.keys"
