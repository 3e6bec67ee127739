"""Decide which components still count at a horizon, and what share of the decisions has them all."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

from tracebench.evidence.record import ARTIFACTS, PAYLOADS, Component, Evidence, Needs, State
from tracebench.scoring.drift import Scenario, lifetime

RECONSTRUCTION = (*ARTIFACTS, *PAYLOADS)
REPLAY = tuple(Component)


@dataclass(frozen=True)
class Rules:
    """The inputs to scoring other than evidence: today's date, the drift scenario and strictness."""

    today: int
    scenario: Scenario = field(default_factory=Scenario)
    strict: bool = False


class Cohort(NamedTuple):
    """Decisions with the same evidence."""

    needs: Needs
    times: Sequence[int]
    """When each decision was made, in ascending order."""

    @property
    def is_placeholder(self) -> bool:
        """Whether it stands for an unknown number of decisions."""
        return any(part.is_count_unknown for part in self.needs.get(Component.REQUEST, ()))

    @property
    def size(self) -> int:
        """The number of its decisions that are known to have been made."""
        return 0 if self.is_placeholder else len(self.times)


class Gaps(NamedTuple):
    """The components that apply to a decision, and those of them that do not count."""

    applicable: frozenset[Component]
    failing: frozenset[Component]


def drifts_at(component: Component, reference: Evidence, decided: int, rules: Rules) -> int:
    """Return the time at which a movable reference is expected to lose the version that a decision used."""
    start = decided if reference.since is None else reference.since
    return start + lifetime(component, reference, rules.scenario).span


def counts(component: Component, evidence: Evidence, decided: int, horizon: int, rules: Rules) -> bool:
    """Whether a piece of evidence is still usable `horizon` microseconds after the decision."""
    audited = decided + horizon
    observed = audited <= rules.today
    if rules.strict and evidence.state is not State.PRESERVED:
        return False
    if evidence.ends is not None and audited >= evidence.ends:
        return False
    if evidence.collectable and not observed:
        return False
    match evidence.state:
        case State.PRESERVED | State.STORED | State.PINNED:
            return True
        case State.REFERENCE if observed:
            return evidence.proved
        case State.REFERENCE:
            return not evidence.moved and audited < drifts_at(component, evidence, decided, rules)
        case State.LOST:
            return observed and evidence.ends is not None
        case _:
            return False


def outcome(needs: Needs, decided: int, horizon: int, rules: Rules) -> Gaps:
    applicable, failing = set(), set()
    for component in Component:
        evidence = needs.get(component, ())
        parts = [part for part in evidence if part.state is not State.NOT_APPLICABLE]
        if evidence and not parts:
            continue
        applicable.add(component)
        if not (parts and all(counts(component, part, decided, horizon, rules) for part in parts)):
            failing.add(component)
    return Gaps(frozenset(applicable), frozenset(failing))


def _deadlines(needs: Needs, rules: Rules) -> Iterator[int]:
    """Yield the audit times at which a result can change. Decisions between two of them score alike."""
    yield rules.today + 1
    for component, parts in needs.items():
        for part in parts:
            if part.ends is not None:
                yield part.ends
            if part.since is not None:
                yield drifts_at(component, part, part.since, rules)


@dataclass
class Score:
    """The number of decisions that have each combination of gaps, at one horizon."""

    outcomes: Counter[Gaps] = field(default_factory=Counter)
    observed: bool = True
    """Whether every decision has reached the horizon."""

    def coverage(self, group: Sequence[Component]) -> Fraction:
        """Return the mean share of the group's applicable components that count."""
        total = Fraction()
        for (applicable, failing), decisions in self.outcomes.items():
            required = applicable.intersection(group)
            total += decisions * (Fraction(len(required - failing), len(required)) if required else 1)
        return total / self.outcomes.total()

    def complete(self, group: Sequence[Component]) -> int:
        """Return the number of decisions with no gap in the group."""
        return sum(count for each, count in self.outcomes.items() if each.failing.isdisjoint(group))

    def completeness(self, group: Sequence[Component]) -> Fraction:
        return Fraction(self.complete(group), self.outcomes.total())

    def failing(self, group: Sequence[Component] = REPLAY) -> list[Component]:
        return [component for component in group if any(component in each.failing for each in self.outcomes)]


def representatives(cohort: Cohort, horizon: int, rules: Rules) -> Iterator[tuple[int, int]]:
    """Split a cohort into groups that score alike. Yield each group's first time and its size."""
    needs, times = cohort
    cuts = {bisect_left(times, deadline - horizon) for deadline in _deadlines(needs, rules)}
    return ((times[start], end - start) for start, end in pairwise(sorted(cuts | {0, len(times)})))


def score(cohorts: Iterable[Cohort], horizon: int, rules: Rules) -> Score:
    result = Score()
    for cohort in cohorts:
        for decided, count in representatives(cohort, horizon, rules):
            result.outcomes[outcome(cohort.needs, decided, horizon, rules)] += count
        result.observed &= cohort.times[-1] + horizon <= rules.today
    return result


def percent(share: Fraction) -> float:
    """Round to three decimal places, but never up to 100 or down to 0."""
    rounded = float(round(share * 100, 3))
    return rounded if share in (0, 1) else min(max(rounded, 0.001), 99.999)
