"""Exports a run's capsules, or chosen decisions of some runs, to a single file."""

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import BinaryIO, NamedTuple

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tracebench.capsule.crypto import envelope, keys, timestamps
from tracebench.capsule.crypto.envelope import RunName
from tracebench.capsule.format.entry import NO_KEY, Entry
from tracebench.capsule.format.manifest import ENVELOPE, KEYS, LEDGER, PAYLOADS, run_folder
from tracebench.capsule.read import archive, decisions, entries
from tracebench.capsule.read.contents import Contents, Segment
from tracebench.capsule.read.export_index import (
    INDEX,
    Index,
    Person,
    RunIndex,
    Withheld,
    archive_locations,
    is_listed,
)
from tracebench.capsule.read.export_tables import write_table
from tracebench.capsule.read.subjects import Search
from tracebench.capsule.read.verifier import BlobChecker, check_all
from tracebench.errors import BadInput, Damaged, Unreachable
from tracebench.store import blobs, durable, instants
from tracebench.store.locations import local_store
from tracebench.store.objects import Objects


class Choice(NamedTuple):
    """What to export of one run."""

    contents: Contents
    chosen: Sequence[tuple[Segment, Entry]] | None = None
    """None for all of it."""

    def entries(self) -> Iterator[tuple[Segment, Entry]]:
        every = ((segment, entry) for segment in self.contents.segments for entry in entries.scan(segment))
        return every if self.chosen is None else iter(self.chosen)

    def size(self) -> int:
        return (
            sum(len(each.positions()) for each in self.contents.segments)
            if self.chosen is None
            else len(self.chosen)
        )


def choose(every: Sequence[Contents], decision: str | None) -> list[Choice]:
    """One decision, or all that a target has."""
    for contents in every:
        decisions.require_sound(contents, allow_untrusted=True)
    if decision is None:
        return [
            Choice(each, list(Choice(each).entries()) if each.location.excerpts else None) for each in every
        ]
    for contents in every:
        for segment in contents.segments:
            for entry in decisions.select(segment, decisions.Query(decision)):
                return [Choice(contents, [(segment, entry)])]
    raise BadInput(f"{every[0].location.run} has no sealed decision '{decision}'")


def choose_for_person(search: Search, query: decisions.Query) -> tuple[list[Choice], Person]:
    """Their decisions, but for those that are about others too."""
    withheld = [
        Withheld(run=contents.location.run, decision=entry.record.id, subjects=entry.record.subjects)
        for contents, _, matches in search.found
        for _, entry in matches
        if entry.record.subjects > 1
    ]
    choices = [
        Choice(contents, own)
        for contents, _, matches in search.found
        if (own := [each for each in matches if each[1].record.subjects <= 1])
    ]
    if not choices:
        named = ", ".join(f"{each.decision} of {each.run}" for each in withheld[:5])
        raise BadInput(
            f"every match is about other people too, and is withheld ({named}): --decision exports one"
        )
    person = Person(
        withheld=withheld,
        unsearched=len({*search.problems, *search.gaps()}),
        since=query.since,
        until=query.until,
    )
    return choices, person


def require_exportable(output: Path) -> None:
    if output.is_dir():
        raise BadInput(f"{output} is a folder: name a file")
    if output.suffix in (".csv", ".json", ".jsonl", ".zip", ".gz"):
        raise BadInput(f"there is no {output.suffix} export: name a .tar, .parquet or .jsonl.zst file")


def export(
    choices: Sequence[Choice], output: Path, person: Person | None, timestamp_url: str | None
) -> list[str]:
    """Return warnings. The file appears only once it is whole and has been checked."""
    for contents, _ in choices:
        decisions.require_sound(contents, allow_untrusted=True)
        if contents.verdict_problems:
            raise Damaged(contents.verdict_problems[0].message)
    durable.make_folder(output.parent)
    staged, warnings = durable.temporary_name(output.parent), list[str]()
    is_table, first = output.name.endswith((".parquet", ".jsonl.zst")), choices[0].contents
    try:
        with durable.synced_file(staged, 0o600) as stream:
            if is_table:
                write_table(
                    stream,
                    (each for choice in choices for each in choice.entries()),
                    output.suffix == ".parquet",
                )
            else:
                warnings = _ArchiveWriter(stream).write(choices, person, timestamp_url)
        if not is_table:
            written = archive.Archive(staged, Path(first.location.records.location))
            for contents in check_all(archive_locations(written), first.trust, BlobChecker())[0]:
                decisions.require_sound(contents, allow_untrusted=True)
                warnings += (each.message for each in contents.stamp_problems)
        note_copy({each.contents.location.run for each in choices}, output)
        durable.move_into_place(staged, output)
    finally:
        staged.unlink(missing_ok=True)
    return warnings


def note_copy(runs: Iterable[RunName], output: Path) -> None:
    """Record the path of an export or a page, so that `erase` can list this copy."""
    path = str(output.resolve()).encode(errors="surrogateescape")
    with suppress(OSError):  # An auditor's home may be read-only.
        for run in runs:
            local_store(create=True).put(f"{run_folder(run)}/exports/{blobs.digest_of(path)}", path)


class _ArchiveWriter:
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
        if records.size(beside := timestamps.stamp_key(key)) is not None:
            self._copy(records, beside, prefix)

    def _segment(self, segment: Segment, chosen: list[Entry] | None, prefix: str) -> None:
        storage, folder, trees = segment.storage(), segment.folder, segment.manifest.trees()
        self._copy_envelope(segment.location.records, f"{folder}/{ENVELOPE}", prefix)
        self._manifests[f"{prefix}{folder}/{ENVELOPE}"] = segment
        if chosen is None:
            self._copy(storage.data, f"{folder}/{LEDGER}", prefix)
            self._copy(storage.data, f"{folder}/{PAYLOADS}", prefix)
        else:
            self._put(
                f"{prefix}{folder}/{PAYLOADS}", b"".join(each.encrypted or each.data for each in chosen)
            )
            contexts = {each.record.context for each in chosen}
            trees = [tree for name in sorted(contexts) for tree in segment.manifest.contexts[name].trees()]
        if segment.is_encrypted:
            own = segment.keys() if chosen is None else b"".join(each.key or NO_KEY for each in chosen)
            self._put(f"{prefix}{folder}/{KEYS}", own)
        for digest in (
            digest for tree in dict.fromkeys(trees) for digest in blobs.blobs_of(storage.blobs, tree)
        ):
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
            excerpts[name] = list(
                entries.excerpts_of(segments[0], {each.position for each in members}).values()
            )
        return RunIndex(run=contents.location.run, folder=folder, excerpts=excerpts)

    def _signer(self) -> tuple[Ed25519PrivateKey, str | None]:
        """A key that the auditor trusts already, if there is one at hand, with the manifest that vouches for it."""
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
        runs = [self._run(each, f"runs/{at}" if choices[1:] else "") for at, each in enumerate(choices, 1)]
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
            if timestamp_url and not voucher:  # It then outlives the revocation of its key.
                self._put(timestamps.stamp_key(INDEX), timestamps.request_stamp(timestamp_url, data))
        except Unreachable as error:
            warnings.append(f"the file's index has no timestamp: {error}")
        archive.write_end(self._stream)
        return warnings
