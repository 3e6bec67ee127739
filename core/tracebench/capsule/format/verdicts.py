"""The signed result of a replay, and the summary of all of a run's verdicts."""

from collections.abc import Iterable, Mapping
from enum import StrEnum, auto
from typing import Any, Literal, NamedTuple

from pydantic import Field, NonNegativeInt

from tracebench.capsule.crypto.envelope import Predicate, Signed
from tracebench.capsule.format.steps import Kind
from tracebench.store import versions
from tracebench.store.blobs import Digest
from tracebench.store.strict_json import Document

Outcome = Literal["exact", "within_tolerance", "not_replayable", "diverged"]
"""The results that a replayed decision can have, from best to worst."""
PASSING: tuple[Outcome, ...] = ("exact", "within_tolerance")


class Reason(StrEnum):
    """Why a decision did not replay `exact`. Logic reads this code, and never the message beside it."""

    ROUNDING = auto()
    THREADS = auto()
    ANSWER_DIFFERS = auto()
    STEP_DIFFERS = auto()
    # Replay blockers whose cause lies in the capsule.
    NOT_CAPTURED = auto()
    PAYLOAD_NOT_KEPT = auto()
    UNSEALED_CODE = auto()
    REACHED_OUT = auto()
    RAISED = auto()
    # Replay blockers that are not the capsule's fault.
    NO_REPLAYER = auto()
    ERASED = auto()
    PARTIAL_BATCH = auto()
    NEEDS_TRUST = auto()
    OTHER_RUNTIME = auto()
    OUT_OF_MEMORY = auto()
    UNDETERMINED = auto()
    UNSEEDED = auto()


CAPSULE_BLOCKERS = (
    Reason.NOT_CAPTURED,
    Reason.PAYLOAD_NOT_KEPT,
    Reason.UNSEALED_CODE,
    Reason.REACHED_OUT,
    Reason.RAISED,
)
Isolation = Literal["no_code", "os", "python", "none"]
"""How the user's code was confined, from best to worst: none ran, by the operating system, by a Python-level guard, or not at all."""
Decisions = set[tuple[str, int]]
"""Decisions, each as its segment's digest and its position in the ledger."""
Spans = list[tuple[NonNegativeInt, NonNegativeInt]]
"""Half-open ranges of positions in a ledger."""


class Finding(Document):
    """A decision that did not replay `exact`, and why."""

    decision: str
    verdict: Outcome
    reason: str | None
    position: int | None = Field(description="Of the first differing token, counted from 0.")
    margin: float | None
    code: Reason | None = None
    step: int | None = Field(None, description="The first step that differs, counted from 1.")


class Sample(Document):
    """The random sample that a replay drew, and the divergence rate estimated from it."""

    size: int
    seed: int
    compared: int
    diverged_pct: tuple[float, float] | None = Field(
        description="Wilson's 95 % interval, over those compared."
    )


class AskedServer(Document):
    """The model server to which a replay sent the requests again."""

    address: str
    build: str | None
    calls: NonNegativeInt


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
    isolation: Isolation | None = None
    """Version 1 has neither this nor `reasons`, and so proves nothing."""
    reasons: dict[Digest, dict[Reason, Spans]] = {}
    steps: dict[Kind, NonNegativeInt] = {}
    """How many steps of each kind were taken. A `model` ran again, and every other came from the record."""
    server: AskedServer | None = None
    """If set, the verdict is about that server and not the capsule alone. Its calls are not among `steps`."""

    def subjects(self) -> Mapping[str, str]:
        return {f"capsule/{digest}": digest for digest in self.positions}

    def decisions_with(self, *kinds: Outcome | Reason) -> Decisions:
        """Return the decisions that had one of these outcomes or reasons."""
        tables: list[Mapping[str, Mapping[Any, Spans]]] = [self.positions, self.reasons]
        return {
            (capsule, position)
            for table in tables
            for capsule, spans in table.items()
            for kind in kinds
            for start, end in spans.get(kind, ())
            for position in range(start, min(end, start + self.covered))
        }

    def proves(self) -> Decisions:
        """Return the decisions that passed with no user code, or with it confined by the operating system."""
        return self.decisions_with(*PASSING) if self.isolation in ("no_code", "os") else set()

    def clears_divergence(self) -> Decisions:
        """Return the decisions whose earlier divergence this verdict clears.

        Only a replay in the recorded runtime can show that the divergence came from the machine.
        """
        if self.isolation is None:
            return self.decisions_with("exact")
        if self.runtime_differences:
            return set()
        return self.proves() & self.decisions_with("exact", Reason.THREADS)


def verdict_key(digest: str) -> str:
    return f"verdicts/{digest[:32]}.json"


def spans_of(positions: Iterable[int]) -> Spans:
    spans: Spans = []
    for position in sorted(positions):
        start = spans.pop()[0] if spans and spans[-1][1] == position else position
        spans.append((start, position + 1))
    return spans


class VerdictSummary(NamedTuple):
    """The combined result of all of a run's verdicts."""

    latest: Signed[Verdict] | None
    """The most recent trusted verdict."""
    diverged: Decisions
    """The decisions that diverged, and have not been cleared since."""
    blocked: Decisions
    """The decisions that could not be replayed for a cause in the capsule, and have not passed since."""
    proved: Decisions


def summarise_verdicts(trusted: list[Signed[Verdict]], untrusted: list[Signed[Verdict]]) -> VerdictSummary:
    """Count failures from any signer, trusted or not. Only a later trusted replay clears one."""
    trusted = [each for each in trusted if not each.predicate.server]
    untrusted = [each for each in untrusted if not each.predicate.server]
    diverged: Decisions = set()
    blocked: Decisions = set()
    for signed in trusted + untrusted:
        still_diverged = signed.predicate.decisions_with("diverged")
        still_blocked = signed.predicate.decisions_with(*CAPSULE_BLOCKERS)
        for later in trusted if still_diverged or still_blocked else ():
            if signed.digest in later.predicate.follows:
                still_diverged -= later.predicate.clears_divergence()
                still_blocked -= later.predicate.proves()
        diverged |= still_diverged
        blocked |= still_blocked
    latest = max(
        trusted, key=lambda each: (len(each.predicate.follows), each.predicate.signed_at), default=None
    )
    proved: Decisions = set().union(*(each.predicate.proves() for each in trusted))
    return VerdictSummary(latest, diverged, blocked - diverged, proved - diverged - blocked)
