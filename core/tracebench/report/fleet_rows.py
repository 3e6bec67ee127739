"""Builds one run's row of a fleet report: its counts, the causes of its gaps, and its expiring evidence."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import date
from typing import NamedTuple

from tracebench.evidence.record import Component, Evidence, Gap, Needs, State
from tracebench.report.advice import Advisor, Fix, failures
from tracebench.report.build import Assessment, expiry_of
from tracebench.report.fleet_model import Cause, Expiry, RunLabel, RunRow
from tracebench.scoring.sufficiency import RECONSTRUCTION, REPLAY, Cohort
from tracebench.settings.config import Level
from tracebench.store.instants import NEVER, day_of
from tracebench.text.safe_text import one_line, shorten

_CAN_EXPIRE = (State.PRESERVED, State.STORED, State.PINNED, State.REFERENCE)


class _CauseKey(NamedTuple):
    """The fields that gaps with the same cause share."""

    state: State
    target: str | None
    fix: Fix
    gap: Gap | None


def _target(part: Evidence) -> str | None:
    name = part.target or part.name
    return one_line(shorten(name, 200)) if name else None


def _fix(component: Component, part: Evidence, needs: Needs, advisor: Advisor) -> Fix:
    """Prefer sealing while it is still possible: a code change helps only later runs."""
    if part.state is State.REFERENCE and part.proved and part.contents:
        return Fix("tracebench audit SCOPE --seal # now, while the version that was used can still be proved")
    specific, autolog = advisor.fix(component, part, needs), advisor.by_autolog(component, part, needs)
    if autolog and part.state is State.MISSING:
        return autolog
    return specific or autolog or Fix("no fix is known", False)


def _causes(assessed: Assessment, level: Level) -> Iterator[Cause]:
    affected: dict[_CauseKey, dict[Component, None]] = defaultdict(dict)
    decisions: Counter[_CauseKey] = Counter()
    saves: Counter[_CauseKey] = Counter()
    gains: dict[_CauseKey, float] = defaultdict(float)
    for count, needs, parts in failures(assessed.cohorts, max(assessed.scores), assessed.rules):
        failing: dict[_CauseKey, None] = {}
        count = 0 if Cohort(needs, ()).is_placeholder else count
        for component, part in parts:
            if level == "replayable" or component in RECONSTRUCTION:
                fix = _fix(component, part, needs, assessed.advisor)
                is_cause = part.state is State.UNKNOWN or part.capture_gap or part.gap is Gap.UNCOUNTED
                gap = part.gap if is_cause else None
                key = _CauseKey(part.state, _target(part), fix, gap)
                failing[key] = affected[key][component] = None
        for key in failing:
            decisions[key] += count
            if key.fix.gains:
                saves[key] += count if len(failing) == 1 else 0
                gains[key] += count / len(failing)
    for key, components in affected.items():
        yield Cause(
            components=[] if key.gap is Gap.NOT_RECORDED else list(components),
            state=key.state,
            target=key.target,
            fix=key.fix.text,
            decisions=decisions[key],
            saves=saves[key],
            gain=gains[key],
            gap=key.gap,
        )


def _expiries(assessed: Assessment) -> Iterator[Expiry]:
    rules = assessed.rules
    first: dict[tuple[Component, str | None], tuple[date, str]] = {}
    decisions: Counter[tuple[Component, str | None]] = Counter()
    for cohort in assessed.cohorts:
        (needs, times), ending = cohort, set()
        all_parts = ((component, part) for component, parts in needs.items() for part in parts)
        for component, part in all_parts:
            time, basis = expiry_of(component, part, times[0], rules)
            if part.state in _CAN_EXPIRE and basis and rules.today <= time < NEVER:
                ending.add(key := (component, _target(part)))
                first[key] = min(first.get(key, (date.max, "")), (day_of(time), basis.partition(":")[0]))
        decisions.update(dict.fromkeys(ending, cohort.size))
    for (component, target), (day, basis) in first.items():
        yield Expiry(
            day=day, component=component, target=target, basis=basis, decisions=decisions[component, target]
        )


def build_row(
    label: RunLabel, assessed: Assessment, level: Level, sealed: int | None, failed: list[str]
) -> RunRow:
    return RunRow(
        label=label,
        audit=assessed.audit,
        replayable=[scored.complete(REPLAY) for scored in assessed.scores.values()],
        reconstructable=[scored.complete(RECONSTRUCTION) for scored in assessed.scores.values()],
        causes=[] if assessed.audit.training else list(_causes(assessed, level)),
        expiries=list(_expiries(assessed)),
        sealed=sealed,
        failures=failed,
    )
