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
SAMPLE_SIZE = 20
"""How many random decisions a sample needs before it stands for the others."""


class Reason(StrEnum):
    """Why a decision did not replay `exact`. Logic reads this code, and never the message beside it."""

    ROUNDING = auto()
    THREADS = auto()
    OTHER_DTYPE = auto()
    """It matched, but under rounding so coarse that a changed request might have matched too."""
    ANSWER_DIFFERS = auto()
    STEP_DIFFERS = auto()
    # Replay blockers whose cause lies in the capsule.
    NOT_CAPTURED = auto()
    PAYLOAD_NOT_KEPT = auto()
    UNSEALED_CODE = auto()
    REACHED_OUT = auto()
    RAISED = auto()
    # Gaps that a probe found.
    HASH_ORDER = auto()
    MISPAIRED = auto()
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


class Trait(StrEnum):
    """A property that a probe found in one combination of model, code and call."""

    HASH_ORDER = auto()
    """Its answers change with Python's hash seed, which the job did not set."""
    MISPAIRED = auto()
    """It returns a batch's answers in another order than the rows."""
    INDEPENDENT_ROWS = auto()
    """Rows of a batch gave their recorded answers when they ran alone."""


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
    drawn: bool = False
    """TraceBench chose the decisions, from all those of the capsules in `positions`."""
    traits: dict[Trait, list[Digest]] = {}
    """The combinations in which the probes found each trait."""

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
        if self.isolation not in ("no_code", "os") or self._is_released_on_other_dtype():
            return set()
        return self.decisions_with(*PASSING) - self.decisions_with(Reason.OTHER_DTYPE)

    def _is_released_on_other_dtype(self) -> bool:
        """Version 2 has no code for this, so read the texts that it stored."""
        return self.format.endswith("/v2") and (
            any(each.startswith("dtype ") for each in self.runtime_differences)
            or any("float16 rounding" in each for each in self.notes)
        )

    def is_representative(self) -> bool:
        """Return whether its decisions stand for their whole capsules, since the user did not choose them."""
        return self.drawn or bool(self.sample and self.sample.size >= SAMPLE_SIZE)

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
    """The decisions that passed a replay which can prove."""
    samples: list[Verdict]
    """The trusted verdicts whose decisions stand for their whole capsules."""
    traits: dict[Trait, set[str]]
    """The combinations with each trait. No later replay takes a trait away, since a match may be luck."""


def summarise_verdicts(trusted: list[Signed[Verdict]], untrusted: list[Signed[Verdict]]) -> VerdictSummary:
    """Count failures from any signer, trusted or not. Only a later trusted replay clears one."""
    trusted = [each for each in trusted if not each.predicate.server]
    untrusted = [each for each in untrusted if not each.predicate.server]
    diverged: Decisions = set()
    blocked: Decisions = set()
    traits: dict[Trait, set[str]] = {trait: set() for trait in Trait}
    for signed in trusted + untrusted:
        for trait, combinations in signed.predicate.traits.items():
            if trait is not Trait.INDEPENDENT_ROWS or signed in trusted:
                traits[trait].update(combinations)
        still_diverged = signed.predicate.decisions_with("diverged")
        still_blocked = signed.predicate.decisions_with(*CAPSULE_BLOCKERS)
        for later in trusted if still_diverged or still_blocked else ():
            if signed.digest in later.predicate.follows:
                still_diverged -= later.predicate.clears_divergence()
                still_diverged -= later.predicate.decisions_with(Reason.HASH_ORDER)
                still_blocked -= later.predicate.proves()
        diverged |= still_diverged
        blocked |= still_blocked
    latest = max(
        trusted, key=lambda each: (len(each.predicate.follows), each.predicate.signed_at), default=None
    )
    proved: Decisions = set().union(*(each.predicate.proves() for each in trusted))
    samples = [each.predicate for each in trusted if each.predicate.is_representative()]
    return VerdictSummary(latest, diverged, blocked - diverged, proved - diverged - blocked, samples, traits)
