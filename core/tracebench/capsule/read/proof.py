"""Proof: whether a replay from the capsule alone has succeeded. The score says only that the evidence is there."""

from collections.abc import Hashable, Iterable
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
    """A context's model, code and call. Proof needs one replayed decision of each."""
    parts = (context.components.get(each, ()) for each in (Component.MODEL, Component.CONFIG))
    return context.replayer, context.not_replayable, tuple(part.tree for each in parts for part in each)


def verdicts_of(contents: Contents, fresh: Verdict | None = None) -> VerdictSummary:
    """`fresh` is a verdict that this process has just reached, and so trusts."""
    trusted, untrusted = contents.split_verdicts()
    return summarise_verdicts([*trusted, Signed(fresh, "", "")] if fresh else trusted, untrusted)


def proof_of(contents: Contents, fresh: Verdict | None = None, unsealed: int = 0) -> Proof:
    """`unsealed` counts the run's decisions that are in no capsule. Those, and dropped ones, can never be proved."""
    summary = verdicts_of(contents, fresh)
    counts = {"diverged": len(summary.diverged), "not_replayable": len(summary.blocked)}
    if failures := [
        f"{counted(count, 'decision')} {name.replace('_', ' ')}" for name, count in counts.items() if count
    ]:
        advice = (
            "`tracebench replay RUN` shows why; a later replay that passes on the recorded runtime clears it"
        )
        return Proof(
            state="failed",
            summary=" and ".join(failures),
            next=advice,
            replayed=len(summary.proved),
            **counts,
        )
    contexts = [
        each
        for segment in contents.segments
        if segment.manifest.decisions
        for each in segment.manifest.contexts.values()
    ]
    if not any(map(can_replay, contexts)):
        return NO_CAPSULE
    command = "tracebench replay RUN --attach  # with --trust-code if the model has code of its own"
    if not summary.proved:
        tried = "no replay so far can prove it" if contents.verdicts or fresh else "it has not been replayed"
        if strangers := [
            each.key[:16] for each in contents.verdicts.values() if not contents.is_trusted(each)
        ]:
            tried += f"; a verdict is signed by key {strangers[0]}, which you have not trusted"
        return Proof(state="untried", summary=tried, next=command)
    try:
        replayed, untried, beyond, _ = _coverage(contents, summary.proved)
    except TraceBenchError:
        replayed = untried = beyond = -1
    if replayed < 0 or contents.problems or contents.verdict_problems:
        return Proof(
            state="untried", summary="its capsule or a verdict does not verify", next="tracebench verify RUN"
        )
    done = f"{counted(replayed, 'decision')} replayed from the capsule alone"
    if untried or contents.unfinished:
        left = (
            f"none of {counted(untried, 'other combination')} of model, code and call"
            if untried
            else "more may be unsealed"
        )
        return Proof(state="untried", summary=f"{done}, but {left}", next=command, replayed=replayed)
    if beyond := beyond + unsealed + sum(each.manifest.dropped for each in contents.segments):
        return Proof(
            state="no_replayer",
            summary=f"{done}, but nothing can replay {beyond:,} more",
            next=_HOW_TO_RECORD,
            replayed=replayed,
        )
    if not replayed:
        return Proof(state="untried", summary="no decision that is here has been replayed", next=command)
    return Proof(state="proved", summary=done, replayed=replayed)


def worst_proof(proofs: Iterable[Proof]) -> Proof:
    """The proof of several runs together."""
    every = sorted(proofs, key=lambda each: ("failed", "no_replayer", "untried", "proved").index(each.state))
    if len(every) == 1:
        return every[0]
    alike = sum(each.state == every[0].state for each in every)
    totals = {
        name: sum(getattr(each, name) for each in every)
        for name in ("replayed", "diverged", "not_replayable")
    }
    return every[0].model_copy(
        update={
            **totals,
            "summary": f"in {alike:,} of {len(every):,} runs, such as one where {every[0].summary}"
            if every[0].next
            else f"in all {alike:,} runs",
        }
    )


def proved_combinations(contents: Contents, fresh: Verdict | None = None) -> set[Hashable]:
    """Those of which a decision has replayed from the capsule alone, while no failure stands."""
    summary = verdicts_of(contents, fresh)
    if not summary.proved or summary.diverged or summary.blocked or contents.verdict_problems:
        return set()
    try:
        return _coverage(contents, summary.proved)[-1]
    except TraceBenchError:
        return set()


def _coverage(contents: Contents, proved: Decisions) -> tuple[int, int, int, set[Hashable]]:
    """Count the proved decisions, the combinations with none, and the decisions that nothing can run.

    The combinations that are proved come last.
    """
    replayed = beyond = 0
    wanted: set[Hashable] = set()
    covered: set[Hashable] = set()
    for segment in contents.segments:
        kinds = {
            name: combination(each) for name, each in segment.manifest.contexts.items() if can_replay(each)
        }
        for entry in scan(segment, decrypt=False):
            kind, is_proved = kinds.get(entry.record.context), (segment.digest, entry.position) in proved
            replayed += is_proved
            beyond += not (kind or entry.erased)
            if kind and (is_proved or not entry.erased):
                (covered if is_proved else wanted).add(kind)
    return replayed, len(wanted - covered), beyond, covered
