"""The signed result of a replay, and the summary of all of a run's verdicts."""

from collections.abc import Iterable, Mapping
from enum import StrEnum, auto
from typing import Literal, NamedTuple

from pydantic import Field, NonNegativeInt

from tracebench import versions
from tracebench.capsule.crypto.envelope import Predicate, Signed
from tracebench.store.blobs import Digest
from tracebench.store.strict_json import Document

Outcome = Literal["exact", "within_tolerance", "not_replayable", "diverged"]
"""The results that a replayed decision can have, from best to worst."""
PASSING = ("exact", "within_tolerance")


class Reason(StrEnum):
    """Why a decision did not replay `exact`. Logic reads this code, and never the message beside it."""

    ROUNDING = auto()
    ANSWER_DIFFERS = auto()
    NO_REPLAYER = auto()
    NOT_CAPTURED = auto()
    PAYLOAD_NOT_KEPT = auto()
    ERASED = auto()
    PARTIAL_BATCH = auto()
    RAISED = auto()
    NEEDS_TRUST = auto()
    OTHER_RUNTIME = auto()
    OUT_OF_MEMORY = auto()


Spans = list[tuple[NonNegativeInt, NonNegativeInt]]
"""Half-open ranges of positions in a ledger."""


class Finding(Document):
    """A decision that did not replay `exact`, and why."""

    decision: str
    verdict: Outcome
    reason: str | None
    position: int | None = Field(description="Of the first differing token, counted from 0.")
    margin: float | None


class Sample(Document):
    """The random sample that a replay drew, and the divergence rate estimated from it."""

    size: int
    seed: int
    compared: int
    diverged_pct: tuple[float, float] | None = Field(
        description="Wilson's 95 % interval, over those compared."
    )


class Verdict(Predicate):
    """The result of a replay, which is signed when it is attached to the run."""

    format: versions.VERDICT = Field(versions.newest(versions.VERDICT), alias="schema")
    verdict: Outcome
    covered: int
    decisions: int
    counts: dict[Outcome, int]
    positions: dict[Digest, dict[Outcome, Spans]]
    """The ledger positions that had each outcome, by segment digest."""
    follows: list[Digest]
    """The verdicts that were attached before this one. Verdicts are ordered by this, not by a clock."""
    sample: Sample | None
    findings: list[Finding]
    runtime_differences: list[str]
    notes: list[str]

    def subjects(self) -> Mapping[str, str]:
        return {f"capsule/{digest}": digest for digest in self.positions}

    def decisions_with(self, outcome: Outcome) -> set[tuple[str, int]]:
        return {
            (capsule, position)
            for capsule, found in self.positions.items()
            for start, end in found.get(outcome, ())
            for position in range(start, min(end, start + self.covered))
        }


def verdict_key(digest: str) -> str:
    return f"verdicts/{digest[:32]}.json"


def spans_of(positions: Iterable[int]) -> Spans:
    spans: Spans = []
    for position in sorted(positions):
        start = spans.pop()[0] if spans and spans[-1][1] == position else position
        spans.append((start, position + 1))
    return spans


class VerdictSummary(NamedTuple):
    """What a run's verdicts say when taken together."""

    latest: Signed[Verdict] | None
    """The most recent trusted verdict."""
    diverged: int
    """Decisions that have diverged, and not replayed `exact` since."""


def summarise_verdicts(trusted: list[Signed[Verdict]], untrusted: list[Signed[Verdict]]) -> VerdictSummary:
    """Count divergences from any signer, trusted or not. Only a later trusted replay clears one."""
    diverged: set[tuple[str, int]] = set()
    for signed in trusted + untrusted:
        still = signed.predicate.decisions_with("diverged")
        for later in trusted if still else ():
            if signed.digest in later.predicate.follows:
                still -= later.predicate.decisions_with("exact")
        diverged |= still
    latest = max(
        trusted, key=lambda each: (len(each.predicate.follows), each.predicate.signed_at), default=None
    )
    return VerdictSummary(latest, len(diverged))
