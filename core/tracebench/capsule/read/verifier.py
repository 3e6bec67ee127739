"""`tracebench verify`: check a run's capsules, and build the report."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from itertools import chain
from typing import Literal

from pydantic import Field

from tracebench.capsule.crypto.envelope import RunName
from tracebench.capsule.crypto.keys import Trust
from tracebench.capsule.crypto.timestamps import Stamp
from tracebench.capsule.format.manifest import ENVELOPE
from tracebench.capsule.read.contents import Contents, Segment
from tracebench.capsule.read.integrity import (
    BlobChecker,
    check_all,
    check_contents,
)
from tracebench.capsule.read.location import Location
from tracebench.capsule.read.problems import Problem, ProblemReport, Status, report_problems, status_of
from tracebench.capsule.read.proof import Proof, proof_of, worst_proof
from tracebench.store import instants
from tracebench.store.strict_json import Document
from tracebench.text.safe_text import counted, one_line

NO_CAPSULE = "has no capsule: `tracebench seal` makes one"


class RecordingReport(Document):
    """One recording in a verification, described by its last segment."""

    recording: str
    segments: int
    digest: str
    key: str
    sealed: str
    signed_at: datetime = Field(description="The signer's own claim.")
    stamped_at: datetime | None = Field(None, description="When a timestamp authority saw the segment.")
    timestamped: bool = Field(False, description="The timestamp verifies against the timestamp root.")
    run: RunName | None = None


class Verification(Document):
    """The result of `tracebench verify`."""

    format: Literal["tracebench/verification/v1"] = Field("tracebench/verification/v1", alias="schema")
    verdict: Status
    run: RunName | None = Field(None, description="Null for a file that has several.")
    runs: int = 0
    decisions: int = 0
    erased: int = 0
    dropped: int = 0
    blobs: int = 0
    complete: bool = Field(
        False,
        description="Every recording has its final segment, and none dropped a decision or left calls uncounted.",
    )
    has_capsule: bool = True
    timestamped: bool = Field(False, description="Every segment has a verified timestamp.")
    index_signed: bool | None = Field(None, description="For an exported file.")
    proof: Proof | None = Field(None, description="The combined result of the attached replay verdicts.")
    recordings: list[RecordingReport] = []
    problems: list[ProblemReport] = []
    notes: list[str] = []


def verify(
    locations: Sequence[Location],
    trust: Trust,
    checkpoints: Iterable[str] = (),
    copies: Sequence[Location] = (),
) -> Verification:
    """Verify a run's capsules, or those of each run in a file. The run's other `copies` must be intact too."""
    checker = BlobChecker()
    all_contents, erased = check_all(locations, trust, checker)
    first, others = all_contents[0], [check_contents(location, trust, checker)[0] for location in copies]
    problems = [problem for each in (*all_contents, *others) for problem in each.all_problems()]
    segments = [(each, segment) for each in all_contents for segment in each.segments]
    if not (has_capsule := bool(segments or first.problems)):
        problems.append(Problem("damaged", f"{first.location.run} {NO_CAPSULE}"))
    digests = {segment.digest for _, segment in segments}
    local_digests = [segment.digest for copy in others for segment in copy.segments]
    if not first.problems and (absent := [each for each in local_digests if each not in digests]):
        message = f"capsule {absent[0][:16]} is in the local store but not on the run: `tracebench seal` attaches it"
        problems.append(Problem("damaged", message))
    if not first.problems and any(set(copy.tombstones) - set(first.tombstones) for copy in others):
        message = "an erasure has not reached the tracker: run `tracebench erase` again"
        problems.append(Problem("damaged", message))
    for checkpoint in checkpoints:
        if checkpoint.removeprefix("sha256:") not in digests:
            problems.append(Problem("damaged", f"no segment has the checkpoint's digest {checkpoint}"))
    dropped = sum(segment.manifest.dropped for _, segment in segments)
    stamps = [each.stamp(f"{segment.folder}/{ENVELOPE}") for each, segment in segments]
    is_partial = any(each.unfinished or each.problems or each.location.excerpts for each in all_contents)
    is_partial |= any(each.uncounted() for each in all_contents)
    last = {each.manifest.recording: (each, stamp) for (_, each), stamp in zip(segments, stamps, strict=True)}
    notes = dict.fromkeys(chain(*map(capsule_notes, all_contents), _timestamp_notes(stamps, trust)))
    runs, export = {each.run for each in locations}, first.location.export
    return Verification(
        verdict=status_of(problems),
        run=first.location.run if len(runs) == 1 else None,
        runs=len(runs),
        decisions=sum(len(segment.positions()) for _, segment in segments),
        erased=erased,
        dropped=dropped,
        blobs=checker.count,
        has_capsule=has_capsule,
        timestamped=bool(stamps) and all(each and each.is_checked for each in stamps),
        index_signed=export and export.signer is not None,
        proof=worst_proof(map(proof_of, all_contents)) if has_capsule else None,
        complete=bool(segments) and not (is_partial or dropped),
        recordings=[_recording_report(*each) for each in last.values()],
        problems=report_problems(problems),
        notes=list(map(one_line, notes)),
    )


def _recording_report(last: Segment, stamp: Stamp | None) -> RecordingReport:
    return RecordingReport(
        recording=last.manifest.recording,
        segments=last.manifest.segment,
        digest=last.digest,
        key=last.key,
        sealed=last.manifest.sealed,
        signed_at=instants.to_datetime(last.manifest.signed_at),
        stamped_at=stamp and instants.to_datetime(stamp.time),
        timestamped=bool(stamp and stamp.is_checked),
        run=last.manifest.run,
    )


def _timestamp_notes(stamps: Sequence[Stamp | None], trust: Trust) -> Iterator[str]:
    if any(stamps) and not trust.roots:
        yield "the timestamps were not checked: give their authority's certificate as --timestamp-root FILE"
    if (lacking := stamps.count(None)) and (trust.roots or any(stamps)):
        yield f"{lacking:,} of {counted(len(stamps), 'segment')} lack a valid timestamp, so only the signer dates them"


def capsule_notes(contents: Contents) -> list[str]:
    """Return the caveats about a run's capsules that every report should show."""
    notes = [
        f"recording {recording} has no final segment: its job is running or was killed, "
        "and its later decisions are not covered"
        for recording in contents.unfinished
    ]
    for manifest in (segment.manifest for segment in contents.segments):
        name, day = f"recording {manifest.recording}", instants.day_of(manifest.signed_at)
        notes += manifest.notes
        if manifest.sealed == "after_the_fact":
            when = f"on {day} by its signer's clock"
            notes.append(f"{name} was sealed after the fact, {when}: earlier edits cannot be detected")
        if manifest.sealed == "recovered":
            notes.append(f"{name} was recovered from the journal of a job that did not seal it")
        if manifest.dropped:
            notes.append(f"{name} dropped {counted(manifest.dropped, 'decision')}")
    notes += [
        f"an unknown number of decisions were not recorded: {gap.sentence()}" for gap in contents.uncounted()
    ]
    if contents.location.excerpts:
        notes.append("this file holds only some decisions of the run, each with proof that it was sealed")
    if contents.location.export:
        notes += contents.location.export.notes
    return list(dict.fromkeys(notes))
