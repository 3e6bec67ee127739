"""Opens a location's signed records, and checks that they name this run and that none is left out."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar

from tracebench.capsule.crypto.envelope import Predicate, Signed, open_envelope
from tracebench.capsule.crypto.keys import Trust
from tracebench.capsule.format.manifest import ENVELOPE, Claim, Manifest, Tombstone, segment_folder
from tracebench.capsule.format.verdicts import Verdict, verdict_key
from tracebench.capsule.read.location import Location, SegmentStorage
from tracebench.errors import Damaged, TraceBenchError, Unreachable
from tracebench.store import strict_json

_P = TypeVar("_P", bound=Predicate)


class Problem(NamedTuple):
    """Something in a capsule that is damaged, untrusted or unreachable."""

    kind: Literal["damaged", "untrusted", "unreachable"]
    message: str


def problem_of(error: TraceBenchError | OSError) -> Problem:
    if isinstance(error, OSError):
        return Problem(
            "unreachable",
            f"{error.filename2 or error.filename or 'a file'}: {error.strerror or 'it is gone'}",
        )
    return Problem("damaged" if isinstance(error, Damaged) else "unreachable", str(error))


@dataclass
class Segment:
    """One sealed section of a recording, whose manifest has a valid signature."""

    location: Location
    manifest: Manifest
    digest: str
    key: str
    trusted: bool
    erased: set[int] = field(default_factory=set)
    read_tombstones: Callable[[], None] | None = field(default=None, compare=False, repr=False)

    def was_erased_since(self, position: int) -> bool:
        """Look again for a blank entry's tombstone, since an erasure may have run after the location was opened."""
        if self.read_tombstones:
            self.read_tombstones()
        if position not in self.erased:
            self.read_tombstones = None  # It is lost. Do not list the tombstones again for each lost entry.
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
    """These are kept apart, because a damaged or untrusted verdict does not discredit the evidence."""
    problems: list[Problem] = field(default_factory=list)
    unfinished: list[str] = field(default_factory=list)
    """Recordings with no final segment: the job is running, or was killed."""

    @contextmanager
    def noting(self) -> Iterator[None]:
        try:
            yield
        except TraceBenchError as error:
            self.problems.append(problem_of(error))

    def is_trusted(self, signed: Signed[_P]) -> bool:
        return self.trust.status(signed.key) == "trusted"

    def open(self, key: str, kind: type[_P]) -> Signed[_P]:
        records = self.location.records
        try:
            signed = open_envelope(records.read(key, strict_json.SIZE_LIMIT), kind, records.place(key))
        except FileNotFoundError:
            raise Damaged(f"{records.place(key)}: it is gone") from None
        if signed.predicate.run != self.location.run:
            raise Damaged(
                f"{records.place(key)}: it belongs to {signed.predicate.run}, not {self.location.run}"
            )
        if not self.is_trusted(signed):
            how = "is revoked" if self.trust.status(signed.key) == "revoked" else "you have not trusted"
            problem = Problem("untrusted", f"a valid signature, but by key {signed.key[:16]}, which {how}")
            if problem not in self.problems:
                self.problems.append(problem)
        return signed

    def add_tombstones(self, keys: list[str]) -> None:
        for key in keys:
            with self.noting():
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
            if self.is_trusted(each) and (self.location.excerpt or set(each.predicate.positions) <= capsules)
        ]
        return trusted, [each for each in signed if each not in trusted]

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
    for recording, present in sorted(numbers.items()):
        if location.only is None or recording in location.only:
            _read_recording(contents, recording, present, location.claims.get(recording, Claim()))
    contents.segments.sort(key=lambda each: (each.manifest.recording, each.manifest.segment))
    contents.add_tombstones(tombstones)
    _read_verdicts(contents)
    return contents


def _read_verdicts(contents: Contents) -> None:
    location = contents.location
    apart = Contents(location, contents.trust)
    with apart.noting():
        listed = [key for key, _ in location.records.walk("verdicts")]
        for key in dict.fromkeys([*listed, *map(verdict_key, location.verdicts)]):
            with apart.noting():
                signed = apart.open(key, Verdict)
                if key != verdict_key(signed.digest):
                    raise Damaged(f"{location.records.place(key)}: it is another verdict than its name says")
                contents.verdicts[key] = signed
    known = {signed.digest for signed in contents.verdicts.values()}
    for signed in filter(contents.is_trusted, contents.verdicts.values()):
        for key in map(verdict_key, set(signed.predicate.follows) - known):
            apart.problems.append(Problem("damaged", f"{location.records.place(key)}: it is gone"))
    contents.verdict_problems = [problem for problem in apart.problems if problem.kind != "untrusted"]


def _read_recording(contents: Contents, recording: str, present: set[int], claim: Claim) -> None:
    location = contents.location
    first_absent = next(number for number in range(1, len(present) + 2) if number not in present)
    is_gap = first_absent <= max([claim.segments, *present]) and not location.excerpt
    read: dict[int, Segment] = {}
    for number in sorted(present | ({first_absent} if is_gap else set())):
        key = f"{segment_folder(recording, number)}/{ENVELOPE}"
        place = location.records.place(key)
        with contents.noting():
            manifest, digest, signer = signed = contents.open(key, Manifest)
            if (manifest.recording, manifest.segment) != (recording, number):
                raise Damaged(f"{place}: it is segment {manifest.segment} of recording {manifest.recording}")
            if (before := read.get(number - 1)) and (
                before.digest != manifest.previous or before.manifest.final
            ):
                raise Damaged(f"{place}: it does not follow the segment before it")
            if number == claim.segments and digest != claim.head:
                raise Damaged(f"{place}: its digest is {digest}, but {claim.head} is on record")
            read[number] = Segment(
                location,
                manifest,
                digest,
                signer,
                contents.is_trusted(signed),
                read_tombstones=contents.read_new_tombstones,
            )
    contents.segments += read.values()
    last = read.get(max(present, default=0))
    if not (is_gap or location.excerpt) and (not present or (last and not last.manifest.final)):
        contents.unfinished.append(recording)
