"""Checks every byte of a run's capsules."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from functools import partial
from typing import Literal

from pydantic import Field

from tracebench import instants
from tracebench.capsule.crypto.envelope import RunName
from tracebench.capsule.crypto.keys import Trust
from tracebench.capsule.read.archive import Archive
from tracebench.capsule.read.contents import Contents, Problem, Segment, problem_of, read_contents
from tracebench.capsule.read.entries import scan
from tracebench.capsule.read.location import Location
from tracebench.capsule.read.proof import Proof, proof_of
from tracebench.errors import TraceBenchError
from tracebench.parallel import parallel_map
from tracebench.safe_text import counted, one_line
from tracebench.store import blobs
from tracebench.store.dependencies import Memo
from tracebench.store.objects import Objects
from tracebench.store.strict_json import Document

NO_CAPSULE = "has no capsule: `tracebench seal` makes one"
_PROBLEMS_SHOWN = 20
Status = Literal["verified", "untrusted", "failed", "unknown"]


class ProblemReport(Document):
    """A `Problem` as it appears in a command's result."""

    kind: str
    message: str


class RecordingReport(Document):
    """One recording in a verification, described by its last segment."""

    recording: str
    segments: int
    digest: str
    key: str
    sealed: str
    signed_at: datetime = Field(description="The signer's own claim.")


class Verification(Document):
    """The result of `tracebench verify`."""

    format: Literal["tracebench/verification/v1"] = Field("tracebench/verification/v1", alias="schema")
    verdict: Status
    run: RunName | None = None
    decisions: int = 0
    erased: int = 0
    dropped: int = 0
    blobs: int = 0
    complete: bool = Field(
        False, description="Every recording has its final segment, and none dropped a decision."
    )
    has_capsule: bool = True
    proof: Proof | None = Field(None, description="What the attached replay verdicts add up to.")
    recordings: list[RecordingReport] = []
    problems: list[ProblemReport] = []
    notes: list[str] = []


class BlobChecker:
    """Checks blobs against their digests, and caches the results so that each copy is hashed once."""

    def __init__(self, remembers: int | None = None) -> None:
        """`remembers` limits the size of the cache. When it is set, `count` stays 0."""
        self._memo = Memo(remembers or sys.maxsize)
        self._seen: set[str] | None = None if remembers else set()

    @property
    def count(self) -> int:
        return len(self._seen or ())

    def _once(self, key: tuple[str, ...], check: Callable[[], list[Problem]]) -> list[Problem]:
        def is_final(found: list[Problem]) -> bool:
            """With a limited cache, as in a long pass, do not cache a failure to reach a place."""
            return self._seen is not None or all(each.kind == "damaged" for each in found)

        return self._memo.get(key, check, is_final)

    def tree(self, place: Objects, tree: str) -> list[Problem]:
        def check() -> list[Problem]:
            try:
                return self.blobs(place, blobs.blobs_of(place, tree)[:-1])
            except TraceBenchError as error:
                return [problem_of(error)]

        return self._once(("tree", place.location, tree), check)

    def blobs(self, place: Objects, digests: Sequence[str]) -> list[Problem]:
        def check(digest: str) -> list[Problem]:
            return self._once((place.location, digest), partial(_blob_problems, place, digest))

        if self._seen is not None:
            self._seen.update(digests)
        return [
            problem
            for found in parallel_map(check, digests, min(8, os.cpu_count() or 1))
            for problem in found
        ]


def _blob_problems(place: Objects, digest: str) -> list[Problem]:
    try:
        blobs.check_blob(place, digest)
    except TraceBenchError as error:
        return [problem_of(error)]
    return []


def check_segment(contents: Contents, segment: Segment, checker: BlobChecker) -> int:
    """Adds what is wrong to `contents.problems`, and returns how many of its decisions are erased."""
    trees, erased, faults = segment.manifest.trees(), 0, 0
    with contents.noting():
        for entry in scan(segment):
            erased += entry.erased
            if entry.fault and (faults := faults + 1) <= _PROBLEMS_SHOWN:
                contents.problems.append(Problem("damaged", entry.fault))
            if segment.location.excerpt:
                trees = segment.manifest.contexts[entry.record.context].trees()
    if faults > _PROBLEMS_SHOWN:
        contents.problems.append(
            Problem("damaged", f"{segment.folder}: {faults:,} payloads in all are damaged")
        )
    with contents.noting():
        for tree in trees:
            contents.problems += checker.tree(segment.storage().blobs, tree)
    return erased


def check_contents(location: Location, trust: Trust, checker: BlobChecker) -> tuple[Contents, int]:
    contents = read_contents(location, trust)
    erased = sum(check_segment(contents, segment, checker) for segment in contents.segments)
    if isinstance(location.records, Archive) and all(each.kind == "untrusted" for each in contents.problems):
        with contents.noting():
            location.records.require_all_read()
    return contents, erased


def status_of(problems: Iterable[Problem]) -> Status:
    kinds = {problem.kind for problem in problems}
    return (
        "failed"
        if "damaged" in kinds
        else "untrusted"
        if "untrusted" in kinds
        else "unknown"
        if kinds
        else "verified"
    )


def report_problems(problems: Iterable[Problem]) -> list[ProblemReport]:
    return [ProblemReport(kind=kind, message=one_line(message)) for kind, message in dict.fromkeys(problems)]


def verify(locations: Sequence[Location], trust: Trust, checkpoints: Iterable[str] = ()) -> Verification:
    """Verify a run's capsules and report on the first location.

    The others are copies, which must be intact too.
    """
    checker = BlobChecker()
    (contents, erased), *copies = (check_contents(location, trust, checker) for location in locations)
    problems = [
        problem
        for each in (contents, *(copy for copy, _ in copies))
        for problem in each.problems + each.verdict_problems
    ]
    segments = contents.segments
    if not (has_capsule := bool(segments or contents.problems)):
        problems.append(Problem("damaged", f"{contents.location.run} {NO_CAPSULE}"))
    digests = {segment.digest for segment in segments}
    kept_here = [segment.digest for copy, _ in copies for segment in copy.segments]
    if not contents.problems and (absent := [each for each in kept_here if each not in digests]):
        message = f"capsule {absent[0][:16]} is in the local store but not on the run: `tracebench seal` attaches it"
        problems.append(Problem("damaged", message))
    if not contents.problems and any(set(copy.tombstones) - set(contents.tombstones) for copy, _ in copies):
        problems.append(
            Problem("damaged", "an erasure has not reached the tracker: run `tracebench erase` again")
        )
    for checkpoint in checkpoints:
        if checkpoint.removeprefix("sha256:") not in digests:
            problems.append(Problem("damaged", f"no segment has the checkpoint's digest {checkpoint}"))
    excerpt = contents.location.excerpt
    dropped = sum(segment.manifest.dropped for segment in segments)
    return Verification(
        verdict=status_of(problems),
        run=contents.location.run,
        decisions=len(segments) if excerpt else sum(segment.manifest.decisions for segment in segments),
        erased=erased,
        dropped=dropped,
        blobs=checker.count,
        has_capsule=has_capsule,
        proof=proof_of(contents) if has_capsule else None,
        complete=bool(segments) and not (contents.unfinished or dropped or excerpt or contents.problems),
        recordings=list(map(_recording, {each.manifest.recording: each for each in segments}.values())),
        problems=report_problems(problems),
        notes=[one_line(note) for note in notes_on(contents)],
    )


def _recording(last: Segment) -> RecordingReport:
    return RecordingReport(
        recording=last.manifest.recording,
        segments=last.manifest.segment,
        digest=last.digest,
        key=last.key,
        sealed=last.manifest.sealed,
        signed_at=instants.to_datetime(last.manifest.signed_at),
    )


def notes_on(contents: Contents) -> list[str]:
    notes = [
        f"recording {recording} has no final segment: its job is running or was killed, "
        "and its later decisions are not covered"
        for recording in contents.unfinished
    ]
    for manifest in (segment.manifest for segment in contents.segments):
        name, day = f"recording {manifest.recording}", instants.day_of(manifest.signed_at)
        notes += manifest.notes
        if manifest.sealed == "after_the_fact":
            notes.append(
                f"{name} was sealed after the fact, on {day} by its signer's clock: earlier edits are unseen"
            )
        if manifest.sealed == "recovered":
            notes.append(f"{name} was recovered from the journal of a job that did not seal it")
        if manifest.dropped:
            notes.append(f"{name} dropped {counted(manifest.dropped, 'decision')}")
    if contents.location.excerpt:
        notes.append("this file holds one decision of its run, with the proof that it was sealed")
    return list(dict.fromkeys(notes))
