"""Write the chosen capsules or decisions into an export archive, and sign its index."""

import io
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import BinaryIO, NamedTuple

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tracebench.capsule.crypto import envelope, keys, timestamps
from tracebench.capsule.format.entry import NO_KEY, Entry
from tracebench.capsule.format.manifest import ENVELOPE, KEYS, LEDGER, PAYLOADS
from tracebench.capsule.read import archive, entries
from tracebench.capsule.read.contents import Contents, Segment
from tracebench.capsule.read.export_index import (
    INDEX,
    Index,
    Person,
    RunIndex,
    is_listed,
)
from tracebench.errors import BadInput, Damaged, Unreachable
from tracebench.store import blobs, instants
from tracebench.store.objects import Objects


class Choice(NamedTuple):
    """The decisions of one run that are to be exported."""

    contents: Contents
    chosen: Sequence[tuple[Segment, Entry]] | None = None
    """None means the whole run."""

    def entries(self) -> Iterator[tuple[Segment, Entry]]:
        every = ((segment, entry) for segment in self.contents.segments for entry in entries.scan(segment))
        return every if self.chosen is None else iter(self.chosen)

    def size(self) -> int:
        if self.chosen is None:
            return sum(len(each.positions()) for each in self.contents.segments)
        return len(self.chosen)


class ArchiveWriter:
    """Writes an exported file's entries, and then the signed index of them."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._written: set[str] = set()
        self._listed: dict[str, str] = {}
        self._manifests: dict[str, Segment] = {}

    def _put(self, name: str, data: bytes) -> None:
        if is_listed(name):
            self._listed[name] = blobs.digest_of(data)
        archive.write_entry(self._stream, name, io.BytesIO(data))

    def _copy(self, place: Objects, key: str, prefix: str = "") -> None:
        if (name := prefix + key) in self._written:
            return
        self._written.add(name)
        try:
            with place.open(key) as source:
                if is_listed(name):
                    self._put(name, source.read())
                else:
                    archive.write_entry(self._stream, name, source)
        except FileNotFoundError:
            raise Damaged(f"{place.place(key)}: it is gone") from None

    def _copy_envelope(self, records: Objects, key: str, prefix: str) -> None:
        self._copy(records, key, prefix)
        if records.size(stamp_key := timestamps.stamp_key(key)) is not None:
            self._copy(records, stamp_key, prefix)

    def _segment(self, segment: Segment, chosen: list[Entry] | None, prefix: str) -> None:
        storage, folder, trees = segment.storage(), segment.folder, segment.manifest.trees()
        self._copy_envelope(segment.location.records, f"{folder}/{ENVELOPE}", prefix)
        self._manifests[f"{prefix}{folder}/{ENVELOPE}"] = segment
        if chosen is None:
            self._copy(storage.data, f"{folder}/{LEDGER}", prefix)
            self._copy(storage.data, f"{folder}/{PAYLOADS}", prefix)
        else:
            data = b"".join(each.encrypted or each.data for each in chosen)
            self._put(f"{prefix}{folder}/{PAYLOADS}", data)
            contexts = {each.record.context for each in chosen}
            trees = [tree for name in sorted(contexts) for tree in segment.manifest.contexts[name].trees()]
        if segment.is_encrypted:
            own = segment.keys() if chosen is None else b"".join(each.key or NO_KEY for each in chosen)
            self._put(f"{prefix}{folder}/{KEYS}", own)
        for tree in dict.fromkeys(trees):
            for digest in blobs.blobs_of(storage.blobs, tree):
                self._copy(storage.blobs, blobs.blob_key(digest))

    def _run(self, choice: Choice, folder: str) -> RunIndex:
        (contents, chosen), prefix = choice, folder and f"{folder}/"
        for key in (*contents.tombstones, *contents.verdicts):
            self._copy_envelope(contents.location.records, key, prefix)
        if chosen is None:
            for segment in contents.segments:
                self._segment(segment, None, prefix)
            sealed = {each.manifest.recording for each in contents.segments}
            unsealed = [each for each in contents.unfinished if each not in sealed]
            return RunIndex(run=contents.location.run, folder=folder, unsealed=unsealed)
        excerpts = {}
        in_order = sorted(chosen, key=lambda each: (each[0].folder, each[1].position))
        for name, group in groupby(in_order, lambda each: each[0].folder):
            segments, members = zip(*group, strict=True)
            self._segment(segments[0], list(members), prefix)
            positions = {each.position for each in members}
            excerpts[name] = list(entries.excerpts_of(segments[0], positions).values())
        return RunIndex(run=contents.location.run, folder=folder, excerpts=excerpts)

    def _signer(self) -> tuple[Ed25519PrivateKey, str | None]:
        """Return the key that signs the index, and the name of the manifest that vouches for that key, if
        any.

        Prefer an encrypted segment's own key: an auditor who trusts its manifest need trust no other signer.
        """
        for name, segment in self._manifests.items():
            if segment.is_encrypted and segment.trusted and not segment.location.export:
                return Ed25519PrivateKey.from_private_bytes(segment.key_file().header.signing_key), name
        try:
            return keys.signing_key(), None
        except OSError as error:
            raise BadInput(
                f"an export is signed, and no key can be made here ({error.strerror}): set TRACEBENCH_SIGNING_KEY"
            ) from None

    def write(self, choices: Sequence[Choice], person: Person | None, timestamp_url: str | None) -> list[str]:
        runs = [self._run(run, f"runs/{at}" if len(choices) > 1 else "") for at, run in enumerate(choices, 1)]
        (key, voucher), warnings = self._signer(), []
        index = Index(
            signed_at=instants.now(),
            signer=envelope.signer_of(key),
            runs=runs,
            files=self._listed,
            voucher=voucher,
            person=person,
        )
        self._put(INDEX, data := envelope.sign(index, key))
        if not voucher and all(each.manifest.signer != index.signer for each in self._manifests.values()):
            warnings.append(
                "the file's index is signed by your own key, which the auditor must trust too: `tracebench keys export`"
            )
        try:
            if timestamp_url and not voucher:  # A timestamp keeps the index valid if its key is revoked.
                self._put(timestamps.stamp_key(INDEX), timestamps.request_stamp(timestamp_url, data))
        except Unreachable as error:
            warnings.append(f"the file's index has no timestamp: {error}")
        archive.write_end(self._stream)
        return warnings
