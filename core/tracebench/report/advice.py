"""Chooses the change that closes each gap, and ranks the changes by how much evidence each restores."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from tracebench.evidence.findings import HOSTED_RUNTIME, is_hosted
from tracebench.evidence.record import CONTROLS, CUT_SHORT, PAYLOADS, Component, Evidence, Gap, Needs, State
from tracebench.report.model import FixReport, GapReport
from tracebench.scoring.sufficiency import Cohort, Rules, counts, representatives
from tracebench.store.instants import DAY
from tracebench.text.safe_text import one_line

_AUTOLOG = "tracebench.autolog()  # at the top of the job"
_WITH_DECISION = f"{_AUTOLOG}, and @tracebench.decision on the function that decides"
_HOSTED_MODEL = "none: the provider holds the model, and may retire it"
_KEPT = (State.PRESERVED, State.STORED, State.PINNED)


class Fix(NamedTuple):
    """The advice for one gap."""

    text: str
    gains: bool = True
    """False if nothing closes the gap, or if the evidence could not be read."""


class Failure(NamedTuple):
    """The gaps that some decisions share at a horizon."""

    decisions: int
    needs: Needs
    parts: list[tuple[Component, Evidence]]


def failures(cohorts: Sequence[Cohort], days: int, rules: Rules) -> Iterator[Failure]:
    for cohort in cohorts:
        for decided, count in representatives(cohort, days * DAY, rules):
            parts = [
                (component, part)
                for component in Component
                for part in cohort.needs[component]
                if part.state is not State.NOT_APPLICABLE
                and not counts(component, part, decided, days * DAY, rules)
            ]
            if parts:
                yield Failure(count, cohort.needs, parts)


def gap_reports(cohorts: Sequence[Cohort]) -> list[GapReport]:
    """List the gaps in the decisions' recordings. Each has a fix of its own, and is left out of the ranked fixes."""
    decisions: Counter[tuple[str, int, str, str]] = Counter()
    for needs, times in (each for each in cohorts if each.size):
        gaps = filter(None, (part.capture_gap for part in needs[Component.CONFIG]))
        decisions.update({(gap.file or "", gap.line or 0, gap.what, gap.fix): len(times) for gap in gaps})
    return [
        GapReport(
            what=one_line(what),
            fix=one_line(fix),
            file=one_line(file) or None,
            line=line or None,
            decisions=count,
        )
        for (file, line, what, fix), count in sorted(decisions.items(), key=lambda each: (-each[1], each[0]))
    ]


def without_gaps(cohorts: Sequence[Cohort]) -> list[Cohort]:
    """Return the cohorts with only the real parts of their config, so that a gap is not reported as a missing config."""

    def real_parts(parts: tuple[Evidence, ...]) -> tuple[Evidence, ...]:
        return tuple(part for part in parts if not part.capture_gap) or parts

    return [
        Cohort({**needs, Component.CONFIG: real_parts(needs[Component.CONFIG])}, times)
        for needs, times in cohorts
    ]


@dataclass(frozen=True)
class Advisor:
    """The fixes that can apply to one run."""

    usual: Mapping[Component, str]
    """For each component that the run's tracker can log, the line of code that logs it."""
    only_trained: bool = False
    autolog: str | None = None
    """Set if autologging is the first fix."""

    def with_autolog(self, failed: Sequence[Failure], profile: str) -> Self:
        """Offer autologging, unless a single other line closes the same gaps."""
        lines = {
            None if component in PAYLOADS else self.fix(component, part, each.needs)
            for each in failed
            for component, part in each.parts
            if self._is_capturable(component, part, each.needs)
        }
        if len(lines) < 2 and None not in lines:
            return self
        return replace(self, autolog=_AUTOLOG if profile in ("tabular", "classifier") else _WITH_DECISION)

    def _is_capturable(self, component: Component, part: Evidence, needs: Needs) -> bool:
        is_out_of_reach = self.only_trained or part.hosted or (component in CONTROLS and is_hosted(needs))
        return part.state in (State.MISSING, State.REFERENCE) and not (
            is_out_of_reach or part.is_final or part.capture_gap
        )

    def by_autolog(self, component: Component, part: Evidence, needs: Needs) -> Fix | None:
        return Fix(self.autolog) if self.autolog and self._is_capturable(component, part, needs) else None

    def fix(self, component: Component, part: Evidence, needs: Needs) -> Fix | None:
        """Return the change that closes just this gap, if there is one."""
        if self.only_trained and component not in (Component.MODEL, Component.RUNTIME):
            return None
        if part.state is State.UNKNOWN:
            return Fix(one_line(part.fix or "restore access, and audit again"), gains=False)
        if component in CONTROLS and is_hosted(needs) and part.state not in _KEPT:
            part = HOSTED_RUNTIME
        if part.fix:
            return Fix(one_line(part.fix), not part.is_final)
        if part.collectable and part.state in _KEPT:
            return Fix("restore the deleted run before it is garbage-collected")
        if part.hosted:
            return Fix(_HOSTED_MODEL, gains=False)
        if part.state is State.STORED:
            return Fix("tracebench seal RUN")
        return Fix(self.usual[component]) if component in self.usual else None

    def ranked(self, failed: Sequence[Failure], total: int) -> list[FixReport]:
        """Rank the fixes for the failures at all horizons. `total` is the number of decisions times that of horizons.

        A fix for an unknown number of decisions comes first. A fix restores a component only if it closes all that component's gaps.
        """
        closes: dict[Fix, set[Component]] = defaultdict(set)
        gains: dict[Fix, float] = defaultdict(float)
        urgent: set[Fix] = set()
        for decisions, needs, parts in failed:
            required = sum(any(p.state is not State.NOT_APPLICABLE for p in each) for each in needs.values())
            for choose in (self.by_autolog, self.fix):
                wanted: dict[Component, set[Fix | None]] = defaultdict(set)
                for component, part in parts:
                    wanted[component].add(fix := None if part.capture_gap else choose(component, part, needs))
                    if fix and part.state is not State.ERASED:
                        closes[fix].add(component)
                        if part.gap in (*CUT_SHORT, Gap.UNCOUNTED):
                            urgent.add(fix)
                for first, *others in wanted.values():
                    if first and first.gains and not others:
                        gains[first] += 100 * decisions / (required * total)
        order = sorted(
            closes, key=lambda fix: (fix not in urgent, -round(gains[fix], 6), fix.text != self.autolog)
        )
        return [
            FixReport(
                components=[each for each in Component if each in closes[fix]],
                fix=fix.text,
                gain_pct=gains[fix] and max(0.001, round(gains[fix], 3)),
            )
            for fix in order
        ]
