"""The index of an exported file, `export.json`: its schema, its checks, and the runs that it lists."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt, StringConstraints

from tracebench.capsule.crypto.envelope import RunName, Signable, Signed, open_envelope
from tracebench.capsule.crypto.timestamps import stamp_key
from tracebench.capsule.format.manifest import LEDGER, PAYLOADS, Claim, Manifest, RecordingId, segment_folder
from tracebench.capsule.read.archive import Archive
from tracebench.capsule.read.location import Excerpt, Export, Location, SegmentStorage
from tracebench.errors import Damaged
from tracebench.store import strict_json, versions
from tracebench.store.blobs import Digest, digest_of
from tracebench.store.strict_json import Document
from tracebench.text.safe_text import counted, shorten

INDEX = "export.json"
MAY_MENTION_OTHERS = (
    "a decision's steps, such as a query or a document that it read, may mention other people"
)
_UNSIGNED = "this file's index is unsigned: a recording or the newest verdicts may have been taken out"


class RunIndex(Document):
    """The part of the index that describes one run."""

    run: RunName
    folder: Annotated[str, StringConstraints(pattern=r"^(runs/[0-9]{1,9})?$")]
    unsealed: list[RecordingId] = []
    """Recordings that the run announced, and that have no segment."""
    excerpts: dict[str, list[Excerpt]] | None = None


class Withheld(Document):
    """A decision that is about several people, and so is left out of one person's file."""

    run: RunName
    decision: str
    subjects: int


class Person(Document):
    """The limits of one subject's export. It does not name the subject."""

    withheld: list[Withheld]
    unsearched: NonNegativeInt
    """How many places the search for their decisions could not reach or read."""
    since: int | None
    until: int | None


class Index(Signable):
    """The signed list of a file's contents."""

    format: versions.EXPORT = Field(versions.newest(versions.EXPORT), alias="schema")
    runs: Annotated[list[RunIndex], Field(min_length=1)]
    files: dict[str, Digest]
    """The digest of every entry for which `is_listed` is true."""
    voucher: str | None = None
    """The manifest whose `key_holder` signed this index, if one did."""
    person: Person | None = None

    def subjects(self) -> Mapping[str, str]:
        return {"files": digest_of(strict_json.canonical(self.files))}


def is_listed(name: str) -> bool:
    """Whether the index lists an entry. Blobs, ledgers and payloads are covered by the manifests instead."""
    is_index = name in (INDEX, stamp_key(INDEX))
    return not (is_index or name.startswith("blobs/") or name.endswith((f"/{LEDGER}", f"/{PAYLOADS}")))


def person_notes(person: Person) -> list[str]:
    notes = [MAY_MENTION_OTHERS]
    if person.since is not None or person.until is not None:
        notes.append("the file has only the decisions in a range of dates")
    if withheld := person.withheld:
        named = shorten(", ".join(f"{each.decision} of {each.run}" for each in withheld), 2000)
        notes.append(f"{counted(len(withheld), 'decision')} about several people withheld: {named}")
    if person.unsearched:
        places = counted(person.unsearched, "place")
        notes.append(f"there may be more decisions: the search could not read {places}")
    return notes


def read_index(archive: Archive) -> Signed[Index] | None:
    """Return the signed index, or None for a version 1 file, whose index is unsigned."""
    if archive.size(INDEX) is None:
        raise Damaged(f"{archive.place(INDEX)}: it is gone")
    data = archive.read(INDEX, strict_json.SIZE_LIMIT)
    return open_envelope(data, Index, archive.place(INDEX)) if data.startswith(b'{"payload":') else None


def archive_locations(archive: Archive) -> list[Location]:
    """Check an exported file against its index, and return a location for each of its runs."""
    if (signed := read_index(archive)) is None:
        return [_unsigned_location(archive)]
    index, present = signed.predicate, {name for name, _ in archive.walk() if is_listed(name)}
    for name in sorted(present | index.files.keys()):
        if name not in present:
            raise Damaged(f"{archive.place(name)}: it is in the signed index, and has been taken out")
        if name not in index.files:
            raise Damaged(f"{archive.place(name)}: nothing that is signed accounts for it")
        if (digest := archive.digest(name)) != index.files[name]:
            raise Damaged(f"{archive.place(name)}: it has SHA-256 {digest}, not {index.files[name]}")
    export = Export(archive, signed.key, INDEX, tuple(person_notes(index.person)) if index.person else ())
    if index.voucher:
        if index.voucher not in present:
            raise Damaged(f"{archive.place(INDEX)}: the manifest that vouches for its key is not in the file")
        data = archive.read(index.voucher, strict_json.SIZE_LIMIT)
        voucher = open_envelope(data, Manifest, archive.place(index.voucher))
        if voucher.predicate.key_holder != index.signer:
            raise Damaged(f"{archive.place(INDEX)}: its signer is not the key that its manifest names")
        export = export._replace(signer=voucher.key, envelope=index.voucher)
    return [_location(archive, each, export) for each in index.runs]


def _location(archive: Archive, run: RunIndex, export: Export) -> Location:
    records = archive.below(run.folder)
    claims = dict.fromkeys(run.unsealed, Claim())
    storage = SegmentStorage(records, archive)
    return Location(run.run, records, lambda _: storage, claims, export=export, excerpts=run.excerpts)


class _Head(Document):
    """The number and digest of a recording's last segment."""

    segments: PositiveInt
    digest: Digest


class _UnsignedIndex(Document):
    """Version 1 of the index."""

    format: versions.UNSIGNED_EXPORT = Field(alias="schema")
    run: RunName
    recordings: dict[RecordingId, _Head]
    excerpt: Excerpt | None
    unsealed: list[RecordingId]
    unsealed_sha256: Digest
    """The digest of `unsealed`. No signature covers that list, so only this detects a flipped byte."""


def _unsigned_location(archive: Archive) -> Location:
    data = archive.read(INDEX, strict_json.SIZE_LIMIT)
    index = strict_json.parse(_UnsignedIndex, data, archive.place(INDEX))
    folders = {key.rpartition("/")[0] for key, _ in archive.walk("capsules")}
    heads = {segment_folder(name, head.segments) for name, head in index.recordings.items()}
    in_order = sorted(folders, key=lambda folder: (len(folder), folder))
    is_whole = heads == set({folder.rpartition("/")[0]: folder for folder in in_order}.values())
    is_whole &= index.unsealed_sha256 == digest_of(strict_json.canonical(index.unsealed))
    if data != index.canonical() or not is_whole or (index.excerpt and len(folders) != 1):
        raise Damaged(f"{archive.place(INDEX)}: it does not list the capsules that the file holds")
    excerpts = index.excerpt and {folders.pop(): [index.excerpt]}
    run = RunIndex(run=index.run, folder="", unsealed=index.unsealed, excerpts=excerpts)
    location = _location(archive, run, Export(archive, notes=(_UNSIGNED,)))
    for name, head in index.recordings.items():
        location.claims[name] = Claim(segments=head.segments, head=head.digest)
    return location
