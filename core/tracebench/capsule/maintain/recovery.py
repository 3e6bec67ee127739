"""`tracebench seal`: recover killed jobs, upload or repair this machine's capsules, then backfill the rest."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice
from typing import Literal

from pydantic import Field

from tracebench.capsule.crypto import keys
from tracebench.capsule.crypto.envelope import RunName
from tracebench.capsule.format.manifest import run_folder
from tracebench.capsule.maintain import tombstones
from tracebench.capsule.maintain.backfill import Backfill, BackfilledPart, is_sealable
from tracebench.capsule.read.contents import Contents, read_contents
from tracebench.capsule.read.duplicates import SealedDecisions
from tracebench.capsule.read.integrity import BlobChecker, check_contents, check_segment
from tracebench.capsule.read.location import local_location, tracker_location
from tracebench.capsule.read.problems import (
    Problem,
    ProblemReport,
    collect_errors,
    problem_of,
    report_problems,
    without_untrusted,
)
from tracebench.capsule.write import publisher
from tracebench.capsule.write.recording import Recording
from tracebench.capsule.write.sealer import seal_spool, sealed_segments
from tracebench.capsule.write.spool import spools, unreadable_spools
from tracebench.capsule.write.stamper import stamp_run
from tracebench.errors import TraceBenchError
from tracebench.evidence.record import Decision, RunEvidence
from tracebench.settings.config import Settings
from tracebench.store.locations import local_store
from tracebench.store.strict_json import Document
from tracebench.text.safe_text import one_line
from tracebench.trackers.runs import TrackedRun
from tracebench.trackers.scope import Scope

_MAX_LISTED = 50


class SealReport(Document):
    """The result of `tracebench seal`."""

    format: Literal["tracebench/seal/v1"] = Field("tracebench/seal/v1", alias="schema")
    run: RunName
    dry_run: bool
    recovered: list[str] = Field(description="Recordings sealed from the journals on this machine.")
    attached: list[str] = Field(description="Recordings attached or repaired from the local store.")
    capsule: str | None = Field(description="The digest of the segment that was sealed after the fact.")
    decisions: int
    components: list[BackfilledPart]
    problems: list[ProblemReport]
    notes: list[str]
    stamped: int = Field(0, description="Records that were given a timestamp.")
    runs: int = Field(1, description="For a scope: the number of its runs and groups of traces.")


@dataclass
class _RunSealer:
    """Seals one run in stages (recover, attach, backfill, stamp), and keeps each stage's results."""

    run: TrackedRun
    settings: Settings
    dry_run: bool
    recovered: list[str] = field(default_factory=list)
    attached: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    capsule: str | None = None
    decisions: int = 0

    @cached_property
    def name(self) -> RunName:
        return RunName.of(self.run.identity)

    def recover(self) -> None:
        """Seal the run's journals on this machine."""
        own = local_location(self.run, tracker_location(self.run)).only
        self.notes += (
            f"{folder} does not say which run it belongs to, so it was not recovered"
            for folder in unreadable_spools(local_store())
        )
        for spool in spools(local_store(), self.name):
            is_being_backfilled = spool.after_the_fact and not spool.is_abandoned()
            if is_being_backfilled or (own is not None and spool.recording not in own):
                continue
            self.recovered.append(spool.recording)
            if not self.dry_run:
                self.notes += (note for last in seal_spool(spool)[-1:] for note in last.predicate.notes)

    def attach(self) -> None:
        """Upload each local recording that the tracker lacks, or holds in a damaged form."""
        store, name, trust = local_store(), self.name, keys.load_trust()
        local = read_contents(local_location(self.run, tracker_location(self.run)), trust)
        if not local.segments:
            self.problems += local.problems
            return
        remote, _ = check_contents(tracker_location(self.run), trust, BlobChecker())
        is_damaged = bool(without_untrusted(remote.problems))
        if not all(map(remote.is_trusted, remote.tombstones.values())):
            risk = "it could undo an erasure whose key you have not trusted"
            self.notes.append(f"nothing is attached from this machine: {risk}")
            return
        self._finish_erasures([remote, local])  # A repair must not restore decisions erased elsewhere.
        checker = BlobChecker()
        for recording in dict.fromkeys(segment.manifest.recording for segment in local.segments):
            own = [segment for segment in local.segments if segment.manifest.recording == recording]
            was_interrupted = publisher.pending_marker(name, recording).exists()
            if not (is_damaged or was_interrupted or self._is_behind(remote, recording, own[-1].digest)):
                continue
            checked = Contents(local.location, trust)
            for segment in own:
                check_segment(checked, segment, checker)
            self.problems += checked.problems
            if not checked.problems:
                self.attached.append(recording)
                if not self.dry_run:
                    segments = sealed_segments(store.below(run_folder(name)), recording, [])
                    publisher.publish(self.run, segments, self.settings.store, repair=is_damaged)
        if self.attached:  # Another machine may have erased something while we were attaching.
            self.run.refresh()
            self._finish_erasures([read_contents(tracker_location(self.run), trust), local])

    def _finish_erasures(self, copies: list[Contents]) -> None:
        if any(each.tombstones for each in copies) and not self.dry_run:
            self.problems += tombstones.apply_tombstones(copies)

    def _is_behind(self, remote: Contents, recording: str, head: str) -> bool:
        claim = remote.location.claims.get(recording)
        return claim is None or claim.head != head or remote.location.storage(recording).blobs_collectable

    def backfill(self, require_turn: Callable[[], None]) -> Backfill:
        """Seal the tracker's decisions that no capsule holds. Start again if the run changed meanwhile."""
        run, names = self.run, self.settings.known_names()
        contents = self._read_tracker()
        self.problems += without_untrusted(contents.problems)
        self.notes += [
            f"recording {recording} is still open: if its job is dead, run `tracebench seal` where it ran"
            for recording in contents.unfinished
        ]
        evidence = run.evidence(names)
        pending = unsealed(contents, evidence, self.notes)
        first = next(pending, None)
        is_recorded = contents.segments or contents.unfinished or self.recovered or self.attached
        if first is None and (is_recorded or not Backfill(None).context(evidence.needs, (), None).components):
            return Backfill(None)
        recording = None
        if not self.dry_run:
            new_id = os.urandom(8).hex()
            recording = Recording(new_id, run.identity, self.settings.key_store, after_the_fact=True)
        backfill = Backfill(recording, digests_only=self.settings.payloads == "digests")
        if first is None:
            backfill.bound(evidence.needs, evidence.signals)
        for decision in chain([first] if first else [], pending):
            draft = backfill.draft(decision, evidence.signals)
            self.decisions += 1
            if recording:
                recording.append([draft])
        self.notes += evidence.notes
        if recording and not self._commit(recording, contents, require_turn):
            self.decisions = 0
            return self.backfill(require_turn)
        return backfill

    def _commit(self, recording: Recording, before: Contents, require_turn: Callable[[], None]) -> bool:
        """Seal and attach a backfill. Discard it if another `seal` or an `erase` has changed the run meanwhile."""
        with publisher.run_lock(self.name):
            try:
                require_turn()
                is_current = _backfills_and_erasures(self._read_tracker()) == _backfills_and_erasures(before)
            except TraceBenchError:
                recording.discard()
                raise
            if not is_current:
                recording.discard()
                return False
            segments = recording.seal(
                True, lambda sealed: publisher.publish(self.run, sealed, self.settings.store)
            )
        self.capsule = segments[-1].digest
        return True

    def stamp(self) -> int:
        """Timestamp the records that have no timestamp yet, and return their number."""
        if self.settings.timestamp_url and not self.dry_run:
            contents = self._read_tracker()
            with collect_errors(self.problems):
                return stamp_run(self.settings.timestamp_url, self.run, contents.envelopes())
        return 0

    def _read_tracker(self) -> Contents:
        with publisher.run_lock(self.name):
            self.run.refresh()
            return read_contents(tracker_location(self.run), keys.load_trust())


def _backfills_and_erasures(contents: Contents) -> set[str]:
    backfills = (each.digest for each in contents.segments if each.manifest.sealed == "after_the_fact")
    return {*backfills, *contents.tombstones}


def unsealed(contents: Contents, evidence: RunEvidence, notes: list[str]) -> Iterator[Decision]:
    """Return the tracker's decisions that no capsule holds. `notes` is complete when this returns."""
    sealed = SealedDecisions(contents)
    evidence.is_sealed, evidence.captured = sealed.has_origin, sealed.captured_sizes
    pending = (each for each in evidence.decisions if is_sealable(each) and not sealed.match(each))
    first = list(islice(pending, 1))
    if first and sealed.has_unmatchable():
        notes.append("the run's traces and tables are not sealed: they may hold erased or redacted data")
        return iter(())
    return chain(first, pending)


def seal_run(
    run: TrackedRun, settings: Settings, dry_run: bool, require_turn: Callable[[], None] = lambda: None
) -> SealReport:
    """Recover, attach and backfill a run. `require_turn` raises if another process may have taken it over."""
    if not dry_run:
        run.require_writable()
    sealer = _RunSealer(run, settings, dry_run)
    sealer.recover()
    with publisher.run_lock(sealer.name):
        run.refresh()
        sealer.attach()
    backfill = sealer.backfill(require_turn)
    stamped = sealer.stamp()
    return SealReport(
        run=sealer.name,
        stamped=stamped,
        dry_run=dry_run,
        recovered=sealer.recovered,
        attached=sealer.attached,
        capsule=sealer.capsule,
        decisions=sealer.decisions,
        components=list(backfill.report.values()),
        problems=report_problems(sealer.problems),
        notes=[one_line(note) for note in sealer.notes + backfill.notes],
    )


def seal_scope(
    scope: Scope, settings: Settings, dry_run: bool, on_sealed: Callable[[TrackedRun], None]
) -> SealReport:
    """Seal each undeleted run of a scope. A run that fails becomes a problem, and the rest go on."""
    recovered, attached, problems = list[str](), list[str](), list[ProblemReport]()
    runs = decisions = stamped = 0
    parts: dict[BackfilledPart, None] = {}
    notes: dict[str, None] = {}
    for listed in (each for each in scope.runs(None) if not each.deleted):
        runs += 1
        try:
            report = seal_run(run := listed.open(), settings, dry_run)
            on_sealed(run)
        except (TraceBenchError, OSError) as error:
            kind, message = problem_of(error)
            problems += report_problems([Problem(kind, f"{listed.locator}: {message}")])
            continue
        recovered += report.recovered
        attached += report.attached
        problems += report.problems
        decisions += report.decisions
        stamped += report.stamped
        parts |= dict.fromkeys(report.components[: max(0, _MAX_LISTED - len(parts))])
        notes |= dict.fromkeys(
            f"{listed.locator}: {each}" for each in report.notes if len(notes) < _MAX_LISTED
        )
    return SealReport(
        run=RunName(tracker=scope.handle.tracker, id=one_line(scope.handle.locator)),
        dry_run=dry_run,
        recovered=recovered,
        attached=attached,
        capsule=None,
        decisions=decisions,
        components=list(parts),
        problems=problems,
        notes=list(notes),
        stamped=stamped,
        runs=runs,
    )
