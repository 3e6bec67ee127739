"""Open a location's signed records, and check that they all name this run and that none is missing."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import TypeVar

from tracebench.capsule.crypto import timestamps
from tracebench.capsule.crypto.envelope import Predicate, Signed, open_envelope
from tracebench.capsule.crypto.keys import Trust
from tracebench.capsule.crypto.timestamps import Stamp
from tracebench.capsule.format.combinations import combination
from tracebench.capsule.format.entry import KEY_SIZE, NO_KEY, Entry
from tracebench.capsule.format.manifest import ENVELOPE, KEYS, Claim, Manifest, Tombstone, segment_folder
from tracebench.capsule.format.verdicts import Trait, Verdict, verdict_key
from tracebench.capsule.read.key_store import NOT_SET, KeyFile, KeyStore
from tracebench.capsule.read.location import Excerpt, Export, Location, SegmentStorage
from tracebench.capsule.read.problems import Problem, problem_of, without_untrusted
from tracebench.errors import Damaged, TraceBenchError, Unreachable
from tracebench.evidence.capture_gap import CaptureGap
from tracebench.store import strict_json
from tracebench.store.objects import Objects

_P = TypeVar("_P", bound=Predicate)
UNPAIRED = "unpaired"
"""The form that is shown for an answer which may belong to another row of its batch."""


@dataclass
class Segment:
    """One sealed section of a recording, whose manifest has a valid signature."""

    location: Location
    manifest: Manifest
    digest: str
    key: str
    trusted: bool
    erased: set[int] = field(default_factory=set)
    mispaired: set[str] = field(default_factory=set)
    """The contexts whose model was found, by a replay, to reorder a batch's rows."""
    read_tombstones: Callable[[], None] | None = field(default=None, compare=False, repr=False)
    key_store: Callable[[], KeyStore] | None = field(default=None, compare=False, repr=False)

    @property
    def is_encrypted(self) -> bool:
        return self.manifest.key_holder is not None

    @property
    def id(self) -> tuple[str, int]:
        return self.manifest.recording, self.manifest.segment

    @property
    def excerpts(self) -> Sequence[Excerpt] | None:
        excerpts = self.location.excerpts
        return None if excerpts is None else excerpts.get(self.folder, ())

    def positions(self) -> Sequence[int]:
        """Return the ledger positions of the decisions that this copy has."""
        if self.excerpts is None:
            return range(self.manifest.decisions)
        return [each.position for each in self.excerpts]

    def is_unpaired(self, entry: Entry) -> bool:
        """Return whether the entry's answer may be that of another row."""
        batch = entry.record.batch
        return entry.record.context in self.mispaired and not entry.erased and bool(batch and batch.size > 1)

    def key_file(self) -> KeyFile:
        if self.key_store is None:
            raise Unreachable(f"{self.manifest.run}: {NOT_SET}")
        return self.key_store().file(self.manifest, self.digest)

    def keys(self) -> bytes:
        """Return the decryption keys, in the order of `positions`.

        A decision whose key is destroyed is added to `erased`, even if this copy has no tombstone for it.
        """
        positions = self.positions()
        size = KEY_SIZE * len(positions)
        if self.location.export:
            records, name = self.location.records, f"{self.folder}/{KEYS}"
            keys, place = b"" if records.size(name) is None else records.read(name, size), records.place(name)
        else:
            file = self.key_file()
            keys, place = file.keys(), file.place
        if len(keys) != size:
            raise Damaged(f"{place}: it does not have a key for each decision")
        at = -1
        while (at := keys.find(NO_KEY, at + 1)) >= 0:
            if at % KEY_SIZE == 0:
                self.erased.add(positions[at // KEY_SIZE])
        return keys

    def was_erased_since(self, position: int) -> bool:
        """Look again for a blank entry's tombstone, since an erasure may have run after the location was opened."""
        if self.read_tombstones:
            self.read_tombstones()
        if position not in self.erased:
            self.read_tombstones = None  # The entry is lost. Do not list the tombstones again for each one.
        return position in self.erased

    @property
    def folder(self) -> str:
        return segment_folder(self.manifest.recording, self.manifest.segment)

    def storage(self) -> SegmentStorage:
        return self.location.storage(self.manifest.recording)


@dataclass
class Contents:
    """The segments, tombstones and verdicts read from one location, and the problems found there."""

    location: Location
    trust: Trust
    segments: list[Segment] = field(default_factory=list)
    tombstones: dict[str, Signed[Tombstone]] = field(default_factory=dict)
    """Every tombstone, trusted or not, by its object key."""
    verdicts: dict[str, Signed[Verdict]] = field(default_factory=dict)
    verdict_problems: list[Problem] = field(default_factory=list)
    """Kept apart from `problems`, because a damaged or untrusted verdict does not discredit the evidence."""
    problems: list[Problem] = field(default_factory=list)
    unfinished: list[str] = field(default_factory=list)
    """Recordings with no final segment: the job is running, or was killed."""
    stamp_problems: list[Problem] = field(default_factory=list)
    _stamps: dict[str, Stamp | None] = field(default_factory=dict)
    _stamped_early: set[str] = field(default_factory=set)
    """The digests of the records that a revoked key signed before it was revoked."""

    @contextmanager
    def collect_errors(self) -> Iterator[None]:
        try:
            yield
        except TraceBenchError as error:
            self.problems.append(problem_of(error))

    def is_trusted(self, signed: Signed[_P]) -> bool:
        return self.trust.status(signed.key) == "trusted" or signed.digest in self._stamped_early

    def stamp(self, key: str, records: Objects | None = None) -> Stamp | None:
        """Return an envelope's timestamp, if any. An invalid one goes to `stamp_problems` instead."""
        records, stamp_key = records or self.location.records, timestamps.stamp_key(key)
        if (place := records.place(stamp_key)) not in self._stamps:
            self._stamps[place] = None
            try:
                if records.size(stamp_key) is not None:
                    reply = records.read(stamp_key, timestamps.SIZE_LIMIT)
                    envelope = records.read(key, strict_json.SIZE_LIMIT)
                    self._stamps[place] = timestamps.open_stamp(reply, envelope, self.trust.roots, place)
            except (TraceBenchError, OSError) as error:
                self.stamp_problems.append(problem_of(error))
        return self._stamps[place]

    def why_untrusted(self, signer: str, key: str, records: Objects | None = None) -> str | None:
        """Return why the signer of an envelope is not trusted, or None if it is trusted."""
        stamp = self.stamp(key, records) if self.trust.revoked.get(signer) else None
        status = self.trust.status(signer, stamp)
        if status == "revoked":
            hint = "; its timestamp may show that it signed earlier: give --timestamp-root"
            return f"key {signer[:16]}, which is revoked{hint if stamp and not stamp.is_checked else ''}"
        return None if status == "trusted" else f"key {signer[:16]}, which you have not trusted"

    def envelopes(self) -> list[str]:
        return [*(f"{each.folder}/{ENVELOPE}" for each in self.segments), *self.tombstones, *self.verdicts]

    def all_problems(self) -> list[Problem]:
        return self.problems + self.verdict_problems + self.stamp_problems

    def open(self, key: str, kind: type[_P]) -> Signed[_P]:
        """Read one of the run's envelopes and check its signature. Add an untrusted signer to `problems`."""
        records, place = self.location.records, self.location.records.place(key)
        try:
            signed = open_envelope(records.read(key, strict_json.SIZE_LIMIT), kind, place)
        except FileNotFoundError:
            raise Damaged(f"{place}: it is gone") from None
        if signed.predicate.run != self.location.run:
            raise Damaged(f"{place}: it belongs to {signed.predicate.run}, not {self.location.run}")
        if why := self.why_untrusted(signed.key, key):
            if (problem := Problem("untrusted", f"a valid signature, but by {why}")) not in self.problems:
                self.problems.append(problem)
        elif signed.key in self.trust.revoked:
            self._stamped_early.add(signed.digest)
        return signed

    def add_tombstones(self, keys: list[str]) -> None:
        for key in (each for each in keys if not each.endswith(timestamps.SUFFIX)):
            with self.collect_errors():
                signed = self.open(key, Tombstone)
                erased = signed.predicate.erased
                if self.location.only is None or any(each.digest in erased for each in self.segments):
                    self.tombstones[key] = signed
                for segment in self.segments if self.is_trusted(signed) else ():
                    segment.erased.update(erased.get(segment.digest, ()))

    def read_new_tombstones(self) -> None:
        records = self.location.records
        records.refresh()
        self.add_tombstones([key for key, _ in records.walk("tombstones") if key not in self.tombstones])

    def split_verdicts(self) -> tuple[list[Signed[Verdict]], list[Signed[Verdict]]]:
        """Return the verdicts that a trusted key signed about these segments, and then all the others."""
        capsules, signed = {segment.digest for segment in self.segments}, list(self.verdicts.values())
        trusted = [
            each
            for each in signed
            if self.is_trusted(each) and (self.location.excerpts or set(each.predicate.positions) <= capsules)
        ]
        return trusted, [each for each in signed if each not in trusted]

    def uncounted(self) -> list[CaptureGap]:
        """List the calls whose decisions were neither recorded nor counted."""
        return list(dict.fromkeys(gap for each in self.segments for gap in each.manifest.uncounted))

    def erased_batches(self) -> set[str]:
        return {batch for signed in self.tombstones.values() for batch in signed.predicate.batches}


def read_contents(location: Location, trust: Trust) -> Contents:
    contents = Contents(location, trust, problems=list(map(problem_of, location.faults)))
    numbers: dict[str, set[int]] = defaultdict(set, {recording: set() for recording in location.claims})
    try:
        for key, _ in location.records.walk("capsules"):
            if match := re.fullmatch(r"capsules/([^/]+)/([0-9]{6,12})/[^/]+", key):
                numbers[match[1]].add(int(match[2]))
        tombstones = [key for key, _ in location.records.walk("tombstones")]
    except Unreachable as error:
        contents.problems.append(problem_of(error))
        return contents
    key_store = cache(partial(KeyStore, trust.key_store)) if trust.key_store else None
    for recording, present in sorted(numbers.items()):
        if location.only is None or recording in location.only:
            _read_recording(contents, recording, present, location.claims.get(recording, Claim()))
    contents.segments.sort(key=lambda each: each.id)
    for segment in contents.segments:
        segment.key_store = key_store
    contents.add_tombstones(tombstones)
    _read_verdicts(contents)
    _mark_mispaired(contents)
    if location.export:
        _check_export(contents, location.export)
    return contents


def read_verdicts(location: Location, trust: Trust) -> Contents:
    """Read the verdicts and no segment, since a service may have thousands."""
    _read_verdicts(contents := Contents(location, trust))
    return contents


def _mark_mispaired(contents: Contents) -> None:
    traits = (signed.predicate.traits for signed in contents.verdicts.values())
    names = {name for each in traits for name in each.get(Trait.MISPAIRED, ())}
    for segment in contents.segments if names else ():
        contexts = segment.manifest.contexts
        segment.mispaired = {digest for digest, each in contexts.items() if combination(each) in names}


def _check_export(contents: Contents, export: Export) -> None:
    formats = [each.manifest.format for each in contents.segments]
    verdict_formats = [each.predicate.format for each in contents.verdicts.values()]
    if export.signer is None and not all(each.endswith("/v1") for each in (*formats, *verdict_formats)):
        message = "its index is not signed, but its records are of a version that always has a signed index"
        contents.problems.append(Problem("damaged", f"{export.files.location}: {message}"))
    elif export.signer and (why := contents.why_untrusted(export.signer, export.envelope, export.files)):
        message = f"the file's index is signed by {why}, so a recording or a verdict may have been taken out"
        contents.problems.append(Problem("untrusted", message))


def _read_verdicts(contents: Contents) -> None:
    location = contents.location
    reader = replace(contents, problems=[])  # A copy, to collect the verdicts' problems separately.
    with reader.collect_errors():
        listed = [key for key, _ in location.records.walk("verdicts") if not key.endswith(timestamps.SUFFIX)]
        for key in dict.fromkeys([*listed, *map(verdict_key, location.verdicts)]):
            with reader.collect_errors():
                signed = reader.open(key, Verdict)
                if key != verdict_key(signed.digest):
                    raise Damaged(f"{location.records.place(key)}: its digest does not match its name")
                contents.verdicts[key] = signed
    known = {signed.digest for signed in contents.verdicts.values()}
    for signed in filter(contents.is_trusted, contents.verdicts.values()):
        for key in map(verdict_key, set(signed.predicate.follows) - known):
            reader.problems.append(Problem("damaged", f"{location.records.place(key)}: it is gone"))
    contents.verdict_problems = without_untrusted(reader.problems)


def _read_recording(contents: Contents, recording: str, present: set[int], claim: Claim) -> None:
    """Read a recording's manifests, and check that they form one chain that ends at the claimed digest."""
    location = contents.location
    first_absent = next(number for number in range(1, len(present) + 2) if number not in present)
    is_gap = first_absent <= max([claim.segments, *present]) and not location.excerpts
    segments: dict[int, Segment] = {}
    for number in sorted(present | ({first_absent} if is_gap else set())):
        key = f"{segment_folder(recording, number)}/{ENVELOPE}"
        place = location.records.place(key)
        with contents.collect_errors():
            manifest, digest, signer = signed = contents.open(key, Manifest)
            if (manifest.recording, manifest.segment) != (recording, number):
                raise Damaged(f"{place}: it is segment {manifest.segment} of recording {manifest.recording}")
            before = segments.get(number - 1)
            if before and (before.digest != manifest.previous or before.manifest.final):
                raise Damaged(f"{place}: it does not follow the segment before it")
            if number == claim.segments and digest != claim.head:
                raise Damaged(f"{place}: its digest is {digest}, but {claim.head} is on record")
            trusted, refresh = contents.is_trusted(signed), contents.read_new_tombstones
            segments[number] = Segment(location, manifest, digest, signer, trusted, read_tombstones=refresh)
    contents.segments += segments.values()
    last = segments.get(max(present, default=0))
    if not (is_gap or location.excerpts) and (not present or (last and not last.manifest.final)):
        contents.unfinished.append(recording)
