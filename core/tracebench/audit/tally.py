"""Count each of a run's decisions once, from its tracker and its capsules, and group them by their evidence."""

from array import array
from collections.abc import Iterable
from dataclasses import replace
from itertools import repeat

from tracebench.audit.capsules import (
    REPAIR,
    SPANS_GONE,
    SealedEvidence,
    lacks_spans,
    lost_or_unknown,
    merge_needs,
)
from tracebench.capsule.read.contents import Contents, Segment
from tracebench.capsule.read.duplicates import SealedDecisions, TrackerDecisions
from tracebench.capsule.read.entries import scan, why_locked
from tracebench.capsule.read.problems import Problem, problem_of, without_untrusted
from tracebench.capsule.read.verifier import capsule_notes
from tracebench.discovery.timeline import Timeline
from tracebench.errors import TraceBenchError
from tracebench.evidence.capture_gap import CaptureGap
from tracebench.evidence.record import (
    PAYLOADS,
    Component,
    Decision,
    Evidence,
    Gap,
    Needs,
    RunEvidence,
    Signal,
    State,
)
from tracebench.scoring.sufficiency import Cohort

_MAX_DROPPED = 10_000_000
_PER_DECISION = (Component.BATCH, *PAYLOADS)


class Tally:
    """A run's decisions, and the facts about the run that were learnt by reading them.

    The constructor does all the reading. It keeps only each decision's time, which takes 8 bytes. Its results are
    attributes of the tally: it adds nothing to the tracker's `evidence`.
    """

    def __init__(
        self,
        evidence: RunEvidence,
        capsules: Contents | Problem | None,
        sealed_evidence: SealedEvidence,
        origin: str | None,
    ) -> None:
        """Read the decisions. With an `origin`, count only the sealed decisions of that trace."""
        self._started, self._sealed_evidence, self._origin = evidence.started, sealed_evidence, origin
        self._times: dict[tuple[tuple[Component, tuple[Evidence, ...]], ...], array[int]] = {}
        self._last: tuple[Needs | None, array[int]] = (None, array("q"))
        self.needs = evidence.needs
        """The run-wide evidence, on which a run with no decisions is scored."""
        self.signals: set[Signal] = set()
        self.notes: list[str] = []
        self.uncounted: dict[Evidence, CaptureGap] = {}
        """For the evidence of each placeholder that stands for unrecorded calls, the gap that the job sealed."""
        self.sealed = 0
        """The number of decisions that a capsule holds, or counts as dropped."""
        self.uses_recorder = False
        """The job calls `record()`, so fixes are given in its terms."""
        self.is_watched = False
        """The job sealed a capsule as it ran, by `record()` or by autologging."""
        if isinstance(capsules, Contents):
            # The tracker's reader asks for this while it reads, to skip tables that copy captured decisions.
            evidence.captured = SealedDecisions(capsules).captured_sizes
            self._add_capsules(capsules, evidence.decisions)
        else:
            if capsules:
                self._add_placeholder(lost_or_unknown(capsules), self.needs)
            self._add_all(evidence.decisions)
        self.signals |= evidence.signals
        self.notes = evidence.notes + self.notes

    def cohorts(self) -> list[Cohort]:
        return [Cohort(dict(needs), array("q", sorted(times))) for needs, times in self._times.items()]

    def _times_of(self, needs: Needs) -> "array[int]":
        # Hashing evidence is slow, and neighbouring decisions mostly share the same object.
        if needs is not self._last[0]:
            self._last = needs, self._times.setdefault(tuple(needs.items()), array("q"))
        return self._last[1]

    def _add_all(self, decisions: Iterable[Decision]) -> None:
        for decision in decisions:
            self._times_of(decision.needs).append(decision.time)
            self.signals |= decision.signals

    def _add_gap(self, why: Evidence, needs: Needs, count: int, time: int = 0) -> None:
        """Add a known number of decisions whose requests and outputs cannot be read."""
        if count > _MAX_DROPPED:
            self._add_placeholder(why, needs)
        needs = {**needs, **dict.fromkeys(PAYLOADS, (why,))}
        self._times_of(needs).extend(repeat(time or self._started, min(count, _MAX_DROPPED)))

    def _add_placeholder(self, why: Evidence, needs: Needs) -> None:
        """Note that there is an unknown number of other decisions."""
        self._add_gap(replace(why, is_count_unknown=True), needs, 1)

    def _add_uncounted(self, gap: CaptureGap, needs: Needs) -> None:
        why = Evidence(
            State.MISSING,
            gap.sentence(),
            gap.fix,
            target=gap.what,
            gap=Gap.UNCOUNTED,
            is_count_unknown=True,
        )
        self.uncounted[why] = gap
        self._add_placeholder(why, needs)

    def _add_capsules(self, contents: Contents, logged: Iterable[Decision]) -> None:
        has_live_segment = any(each.manifest.sealed != "after_the_fact" for each in contents.segments)
        self.is_watched = has_live_segment or bool(contents.unfinished)
        tracked = TrackerDecisions(logged, match_by_content=has_live_segment)
        self.notes += [problem.message for problem in contents.problems] + capsule_notes(contents)
        for segment in contents.segments:
            self._add_segment(segment, tracked, contents.erased_batches())
        for problem in without_untrusted(contents.problems):
            self._add_placeholder(lost_or_unknown(problem), self.needs)
        if not self._origin:
            for recording in contents.unfinished:
                why = f"recording {recording} is not sealed to its end"
                self._add_placeholder(Evidence(State.UNKNOWN, why, REPAIR, gap=Gap.UNSEALED), self.needs)
        self._add_all(tracked.unsealed())

    def _add_segment(self, segment: Segment, tracked: TrackerDecisions, erased_batches: set[str]) -> None:
        manifest, builder = segment.manifest, self._sealed_evidence
        contexts = {name: builder.of_context(segment, each) for name, each in manifest.contexts.items()}
        self.signals.update(signal for each in manifest.contexts.values() for signal in each.signals)
        is_live = manifest.sealed != "after_the_fact"
        run_wide: Needs = {name: parts for name, parts in self.needs.items() if name not in _PER_DECISION}
        default = merge_needs(next(iter(contexts.values()), {}), run_wide if is_live else self.needs, is_live)
        if contexts and not manifest.decisions:
            self.needs = default
        cache: dict[object, Needs] = {}
        timeline = Timeline(run_wide if is_live else {})
        scanned, key_error = 0, why_locked(segment)
        try:
            for entry in scan(segment, decrypt=not key_error):
                scanned += 1
                record = entry.record
                if self._origin and not record.is_from(self._origin):
                    continue
                duplicate, logged = tracked.pop_match(entry), timeline.at(record.time)
                is_batch_erased = record.batch.id in erased_batches if record.batch else None
                shape = (
                    record.context,
                    record.request[0],
                    record.output[0],
                    record.seed is None,
                    not record.detail,
                )
                key = (
                    *shape,
                    is_batch_erased,
                    entry.erased,
                    entry.fault,
                    id(logged),
                    duplicate and id(duplicate.needs),
                )
                if key not in cache:
                    context = manifest.contexts[record.context]
                    self.uses_recorder |= not (record.origin or context.replayer or context.not_replayable)
                    own = builder.of_entry(segment, entry, is_batch_erased, key_error)
                    from_tracker = {**logged, **duplicate.needs} if duplicate else logged
                    cache[key] = merge_needs({**contexts[record.context], **own}, from_tracker, is_live)
                    if not duplicate and lacks_spans(context, entry):
                        cache[key] = {**cache[key], Component.PROMPT: (SPANS_GONE,)}
                self.sealed += 1
                self._times_of(cache[key]).append(record.time)
                if duplicate:
                    self.signals |= duplicate.signals
        except TraceBenchError as error:
            if self._origin or scanned >= manifest.decisions:
                self._add_placeholder(lost_or_unknown(problem_of(error)), default)
            else:
                self.sealed += manifest.decisions - scanned
                self._add_gap(lost_or_unknown(problem_of(error)), default, manifest.decisions - scanned)
        for gap in () if self._origin else manifest.uncounted:
            self._add_uncounted(gap, default)
        if manifest.dropped and not self._origin:
            self.sealed += manifest.dropped
            why = f"dropped by recording {manifest.recording}"
            dropped = Evidence(State.LOST, why, "see the job's log for the fault", gap=Gap.DROPPED)
            self._add_gap(dropped, default, manifest.dropped, manifest.signed_at)
