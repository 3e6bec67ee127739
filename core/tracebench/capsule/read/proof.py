"""Proof: whether a replay from the capsule alone has succeeded. The score says only that the evidence is there."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Literal, get_args

from pydantic import Field

from tracebench.capsule.crypto.envelope import Signed
from tracebench.capsule.format.combinations import can_prove, can_replay, combination
from tracebench.capsule.format.manifest import Context
from tracebench.capsule.format.verdicts import (
    SAMPLE_SIZE,
    Outcome,
    Reason,
    Trait,
    Verdict,
    VerdictSummary,
    summarise_verdicts,
)
from tracebench.capsule.read.contents import Contents
from tracebench.capsule.read.entries import scan
from tracebench.errors import TraceBenchError
from tracebench.evidence.capture_gap import CaptureGap
from tracebench.store.strict_json import Document
from tracebench.text.safe_text import counted

ProofState = Literal["proved", "failed", "untried", "no_replayer"]
_HOW_TO_CLEAR = (
    "`tracebench replay RUN` shows why; a later replay that passes on the recorded runtime clears it"
)
_HOW_TO_RECORD = (
    "call tracebench.autolog() at the top of the job, so that the calls of its model are captured"
)
_HOW_TO_TRY = "tracebench replay RUN --attach  # with --trust-code if the model has code of its own"
_HOW_TO_CLOSE = "close the gaps that the audit names, and run the job again"
PROBED_GAPS = {
    Trait.HASH_ORDER: CaptureGap(
        what="Python's hash seed, on which the answer depends, as it does on the order of a set",
        fix="start the job with PYTHONHASHSEED=0, or put sorted(...) around the set",
    ),
    Trait.MISPAIRED: CaptureGap(
        what="the row that each answer belongs to, since the model reorders a batch's rows",
        fix="return the answers with the input's index, without reset_index(), or in the order of the rows",
    ),
}
"""The gap that each harmful trait is reported as."""


class Obstacle(StrEnum):
    """Why a job could not replay a sample of its own decisions."""

    TERMINATED = auto()
    MEMORY = auto()
    GPU = auto()
    UNCONFINED = auto()
    TIME = auto()
    BUDGET = auto()
    INTERRUPTED = auto()


WHY_UNTRIED: dict[str, str] = {
    Obstacle.TERMINATED: "the job was stopped by SIGTERM or Ctrl-C, so it replayed no sample as it ended",
    Obstacle.MEMORY: "the job's memory limit had no room to replay a sample",
    Obstacle.GPU: "the job uses a GPU, which its own sample never takes",
    Obstacle.UNCONFINED: "the job's system cannot confine its code, so it was not replayed automatically",
    Obstacle.TIME: "the job's sample took longer than `prove_seconds`",
    Obstacle.BUDGET: "the job's earlier runs had used up `prove_seconds`",
    Obstacle.INTERRUPTED: "the replay of the job's sample was killed, or has not finished",
}


class Proof(Document):
    """Whether a run's decisions have been shown to replay."""

    state: ProofState
    summary: str
    next: str | None = Field(None, description="What to do about it.")
    replayed: int = Field(0, description="Decisions that passed a replay which can prove.")
    of: int = Field(0, description="Sealed decisions that are not erased. 0 if none has passed a replay.")
    diverged: int = 0
    not_replayable: int = Field(0, description="Decisions whose replay failed for a cause in the capsule.")

    def sentence(self) -> str:
        return f"Proof: {self.state} ({self.summary})"


NO_CAPSULE = Proof(state="no_replayer", summary="nothing can replay it", next=_HOW_TO_RECORD)
UNVERIFIED = Proof(
    state="untried", summary="its capsule or a verdict does not verify", next="tracebench verify RUN"
)


def verdicts_of(contents: Contents, fresh: Verdict | None = None) -> VerdictSummary:
    """Summarise the run's verdicts. `fresh` is a verdict that this process just reached, and so trusts."""
    trusted, untrusted = contents.split_verdicts()
    return summarise_verdicts([*trusted, Signed(fresh, "", "")] if fresh else trusted, untrusted)


def probed_gaps(summary: VerdictSummary, context: Context) -> list[CaptureGap]:
    name = combination(context)
    return [gap for trait, gap in PROBED_GAPS.items() if name in summary.traits[trait]]


def sampled_segments(contents: Contents, summary: VerdictSummary) -> set[str]:
    """Return the digests of the segments that a sample stands for. Every decision of that sample must have passed."""
    erased = {(each.digest, position) for each in contents.segments for position in each.erased}
    digests: set[str] = set()
    for sample in summary.samples:
        doubtful = sample.decisions_with(*get_args(Outcome)) - sample.decisions_with(Reason.NO_REPLAYER)
        if not doubtful - summary.proved - erased:
            digests.update(sample.positions)
    return digests


def proof_of(
    contents: Contents, fresh: Verdict | None = None, unsealed: int = 0, has_uncounted: bool = False
) -> Proof:
    """Work out a run's proof. Neither dropped decisions nor `unsealed` ones (in no capsule) can be proved."""
    summary = verdicts_of(contents, fresh)
    counts = {"diverged": len(summary.diverged), "not_replayable": len(summary.blocked)}
    failures = [f"{counted(n, 'decision')} {name.replace('_', ' ')}" for name, n in counts.items() if n]
    if failures:
        text, replayed = " and ".join(failures), len(summary.proved)
        return Proof(state="failed", summary=text, next=_HOW_TO_CLEAR, replayed=replayed, **counts)
    with_decisions = [each for each in contents.segments if each.manifest.decisions]
    contexts = [context for each in with_decisions for context in each.manifest.contexts.values()]
    if not any(map(can_replay, contexts)):
        is_blocked = any(context.not_replayable for context in contexts)
        return NO_CAPSULE.model_copy(update={"next": _HOW_TO_CLOSE}) if is_blocked else NO_CAPSULE
    if all(each.erased.issuperset(each.positions()) for each in with_decisions):
        return Proof(state="no_replayer", summary="every decision was erased")
    if any(summary.traits[trait] for trait in PROBED_GAPS):
        for gap in (gap for each in contexts for gap in probed_gaps(summary, each)):
            return Proof(state="untried", summary=f"a replay found a gap: {gap.what}", next=gap.fix)
    if not any(map(can_prove, contexts)):
        return Proof(state="untried", summary="a decision with a gap proves nothing", next=_HOW_TO_CLOSE)
    if not summary.proved:
        return Proof(state="untried", summary=_why_none_passed(contents, fresh), next=_HOW_TO_TRY)
    coverage = _coverage(contents, summary)
    if coverage is None or contents.problems or contents.verdict_problems:
        return UNVERIFIED
    unprovable = unsealed + sum(each.manifest.dropped for each in contents.segments)
    unprovable += coverage.counts[_Standing.NO_REPLAYER]
    return _proof_by_coverage(contents, coverage, unprovable, has_uncounted or bool(contents.uncounted()))


def _why_none_passed(contents: Contents, fresh: Verdict | None) -> str:
    why = "no replay so far can prove it" if contents.verdicts or fresh else "it has not been replayed"
    why = WHY_UNTRIED.get(contents.location.why_untried or "", why)
    if signers := [each.key[:16] for each in contents.verdicts.values() if not contents.is_trusted(each)]:
        why += f"; a verdict is signed by key {signers[0]}, which you have not trusted"
    return why


def _proof_by_coverage(
    contents: Contents, coverage: "_Coverage", unprovable: int, has_uncounted: bool
) -> Proof:
    counts = coverage.counts
    replayed, total = counts[_Standing.REPLAYED], counts.total()
    done = f"{replayed:,} of {counted(total, 'decision')} replayed from the capsule alone"

    def short_of_proof(state: ProofState, why: str, advice: str) -> Proof:
        return Proof(state=state, summary=f"{done}, but {why}", next=advice, replayed=replayed, of=total)

    if left := counts[_Standing.UNSAMPLED]:
        why = f"no sample of {SAMPLE_SIZE} or more that TraceBench drew covers the other {left:,}"
        obstacle = WHY_UNTRIED.get(contents.location.why_untried or "")
        return short_of_proof("untried", f"{why}; {obstacle}" if obstacle else why, _HOW_TO_TRY)
    if coverage.untried:
        why = f"none of {counted(len(coverage.untried), 'other combination')} of model, code and call"
        return short_of_proof("untried", why, _HOW_TO_TRY)
    if contents.unfinished:
        return short_of_proof("untried", "more may be unsealed", _HOW_TO_TRY)
    if with_gap := counts[_Standing.HAS_GAP]:
        return short_of_proof("untried", f"a gap keeps {with_gap:,} more from being proved", _HOW_TO_CLOSE)
    if has_uncounted:
        return short_of_proof("no_replayer", "nothing can replay an unknown number more", _HOW_TO_CLOSE)
    if unprovable:
        return short_of_proof("no_replayer", f"nothing can replay {unprovable:,} more", _HOW_TO_RECORD)
    if not replayed:
        return Proof(state="untried", summary="no decision in this copy has been replayed", next=_HOW_TO_TRY)
    return Proof(state="proved", summary=done, replayed=replayed, of=total)


def worst_proof(proofs: Iterable[Proof]) -> Proof:
    """Combine the proofs of several runs. The result has the worst of their states."""
    ranked = sorted(proofs, key=lambda each: ("failed", "no_replayer", "untried", "proved").index(each.state))
    worst = ranked[0]
    if len(ranked) == 1:
        return worst
    alike = sum(each.state == worst.state for each in ranked)
    summary = f"in all {alike:,} runs"
    if worst.next:
        summary = f"in {alike:,} of {len(ranked):,} runs, such as one where {worst.summary}"
    counts = ("replayed", "of", "diverged", "not_replayable")
    totals = {name: sum(getattr(each, name) for each in ranked) for name in counts}
    return worst.model_copy(update={**totals, "summary": summary})


def proved_combinations(contents: Contents, summary: VerdictSummary) -> set[str]:
    """Return the combinations with a decision that replayed from the capsule alone: none if a failure stands."""
    if not summary.proved or summary.diverged or summary.blocked or contents.verdict_problems:
        return set()
    coverage = _coverage(contents, summary)
    return coverage.proved if coverage else set()


class _Standing(StrEnum):
    """What the replays so far say about one decision that is not erased."""

    REPLAYED = auto()
    SAMPLED = auto()
    """A sample of its segment passed."""
    UNSAMPLED = auto()
    HAS_GAP = auto()
    NO_REPLAYER = auto()


@dataclass
class _Coverage:
    """How much of a run the replays have covered: its decisions by their standing, and two sets of combinations."""

    counts: Counter[_Standing] = field(default_factory=Counter)
    proved: set[str] = field(default_factory=set)
    untried: set[str] = field(default_factory=set)


def _coverage(contents: Contents, summary: VerdictSummary) -> _Coverage | None:
    """Return None if a ledger cannot be read."""
    coverage, sampled = _Coverage(), sampled_segments(contents, summary)
    for segment in contents.segments:
        contexts = segment.manifest.contexts
        combinations = {name: combination(each) for name, each in contexts.items() if can_prove(each)}
        not_replayed = _Standing.SAMPLED if segment.digest in sampled else _Standing.UNSAMPLED
        try:
            for entry in scan(segment, decrypt=False):
                if not (name := combinations.get(entry.record.context)):
                    is_runnable = can_replay(contexts[entry.record.context])
                    standing = _Standing.HAS_GAP if is_runnable else _Standing.NO_REPLAYER
                elif (segment.digest, entry.position) in summary.proved:
                    standing = _Standing.REPLAYED
                    coverage.proved.add(name)
                else:
                    standing = not_replayed
                    if not entry.erased:
                        coverage.untried.add(name)
                coverage.counts[standing] += not entry.erased
        except TraceBenchError:
            return None
    coverage.untried -= coverage.proved
    return coverage
