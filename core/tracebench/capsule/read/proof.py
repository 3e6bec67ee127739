"""Proof: whether a replay from the capsule alone has succeeded. The score says only that the evidence is there."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Literal

from pydantic import Field

from tracebench.capsule.crypto.envelope import Signed
from tracebench.capsule.format.manifest import Context
from tracebench.capsule.format.verdicts import Decisions, Verdict, VerdictSummary, summarise_verdicts
from tracebench.capsule.read.contents import Contents
from tracebench.capsule.read.entries import scan
from tracebench.errors import TraceBenchError
from tracebench.evidence.record import Component
from tracebench.store.strict_json import Document
from tracebench.text.safe_text import counted

ProofState = Literal["proved", "failed", "untried", "no_replayer"]
_HOW_TO_CLEAR = (
    "`tracebench replay RUN` shows why; a later replay that passes on the recorded runtime clears it"
)
_HOW_TO_RECORD = (
    "call tracebench.autolog() at the top of the job, so that the calls of its model are captured"
)


class Proof(Document):
    """Whether a run's decisions have been shown to replay."""

    state: ProofState
    summary: str
    next: str | None = Field(None, description="What to do about it.")
    replayed: int = Field(0, description="Decisions that passed a replay which can prove.")
    diverged: int = 0
    not_replayable: int = Field(0, description="Decisions whose replay failed for a cause in the capsule.")

    def sentence(self) -> str:
        return f"Proof: {self.state} ({self.summary})"


NO_CAPSULE = Proof(state="no_replayer", summary="nothing can replay it", next=_HOW_TO_RECORD)


def can_replay(context: Context) -> bool:
    return bool(context.replayer and not context.not_replayable)


def combination(context: Context) -> Hashable:
    """Return a context's model, code and call. A proof needs one replayed decision of each combination."""
    parts = (context.components.get(each, ()) for each in (Component.MODEL, Component.CONFIG))
    trees = tuple(part.tree for each in parts for part in each)
    return context.replayer, context.not_replayable, context.gaps, trees


def verdicts_of(contents: Contents, fresh: Verdict | None = None) -> VerdictSummary:
    """Summarise the run's verdicts. `fresh` is a verdict that this process just reached, and so trusts."""
    trusted, untrusted = contents.split_verdicts()
    return summarise_verdicts([*trusted, Signed(fresh, "", "")] if fresh else trusted, untrusted)


def proof_of(contents: Contents, fresh: Verdict | None = None, unsealed: int = 0) -> Proof:
    """Work out a run's proof. Neither dropped decisions nor `unsealed` ones (in no capsule) can be proved."""
    summary = verdicts_of(contents, fresh)
    counts = {"diverged": len(summary.diverged), "not_replayable": len(summary.blocked)}
    failures = [f"{counted(n, 'decision')} {name.replace('_', ' ')}" for name, n in counts.items() if n]
    if failures:
        text, replayed = " and ".join(failures), len(summary.proved)
        return Proof(state="failed", summary=text, next=_HOW_TO_CLEAR, replayed=replayed, **counts)
    manifests = (each.manifest for each in contents.segments if each.manifest.decisions)
    if not any(can_replay(context) for each in manifests for context in each.contexts.values()):
        return NO_CAPSULE
    command = "tracebench replay RUN --attach  # with --trust-code if the model has code of its own"
    if not summary.proved:
        tried = "no replay so far can prove it" if contents.verdicts or fresh else "it has not been replayed"
        if signers := [each.key[:16] for each in contents.verdicts.values() if not contents.is_trusted(each)]:
            tried += f"; a verdict is signed by key {signers[0]}, which you have not trusted"
        return Proof(state="untried", summary=tried, next=command)
    coverage = _coverage(contents, summary.proved)
    if coverage is None or contents.problems or contents.verdict_problems:
        why = "its capsule or a verdict does not verify"
        return Proof(state="untried", summary=why, next="tracebench verify RUN")
    replayed = coverage.replayed
    done = f"{counted(replayed, 'decision')} replayed from the capsule alone"
    if coverage.untried or contents.unfinished:
        others = f"none of {counted(len(coverage.untried), 'other combination')} of model, code and call"
        left = others if coverage.untried else "more may be unsealed"
        return Proof(state="untried", summary=f"{done}, but {left}", next=command, replayed=replayed)
    dropped = sum(each.manifest.dropped for each in contents.segments)
    if unprovable := coverage.without_replayer + unsealed + dropped:
        why = f"{done}, but nothing can replay {unprovable:,} more"
        return Proof(state="no_replayer", summary=why, next=_HOW_TO_RECORD, replayed=replayed)
    if not replayed:
        return Proof(state="untried", summary="no decision in this copy has been replayed", next=command)
    return Proof(state="proved", summary=done, replayed=replayed)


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
    counts = ("replayed", "diverged", "not_replayable")
    totals = {name: sum(getattr(each, name) for each in ranked) for name in counts}
    return worst.model_copy(update={**totals, "summary": summary})


def proved_combinations(contents: Contents, fresh: Verdict | None = None) -> set[Hashable]:
    """Return the combinations with a decision that replayed from the capsule alone: none if a failure stands."""
    summary = verdicts_of(contents, fresh)
    if not summary.proved or summary.diverged or summary.blocked or contents.verdict_problems:
        return set()
    coverage = _coverage(contents, summary.proved)
    return coverage.proved if coverage else set()


@dataclass
class _Coverage:
    """How much of a run the replays have covered: two counts of decisions, and two sets of combinations."""

    replayed: int = 0
    without_replayer: int = 0
    proved: set[Hashable] = field(default_factory=set)
    untried: set[Hashable] = field(default_factory=set)


def _coverage(contents: Contents, proved: Decisions) -> _Coverage | None:
    """Return None if a ledger cannot be read."""
    coverage = _Coverage()
    for segment in contents.segments:
        contexts = segment.manifest.contexts.items()
        combinations = {name: combination(each) for name, each in contexts if can_replay(each)}
        try:
            for entry in scan(segment, decrypt=False):
                kind = combinations.get(entry.record.context)
                is_proved = (segment.digest, entry.position) in proved
                coverage.replayed += is_proved
                coverage.without_replayer += not (kind or entry.erased)
                if kind and (is_proved or not entry.erased):
                    (coverage.proved if is_proved else coverage.untried).add(kind)
        except TraceBenchError:
            return None
    coverage.untried -= coverage.proved
    return coverage
