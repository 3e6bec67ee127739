"""What one run adds to its fleet's report: its counts, why decisions fail, and what expires."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import date

from tracebench.config import Level
from tracebench.evidence.record import Component, Evidence, State
from tracebench.instants import DAY, NEVER, day_of
from tracebench.report.build import Assessment, expiry_of, fix_for
from tracebench.report.fleet_model import Cause, Expiry, RunLabel, RunRow
from tracebench.safe_text import one_line, shorten
from tracebench.scoring.sufficiency import RECONSTRUCTION, REPLAY, counts, representatives

_CauseKey = tuple[State, str | None, str]
_HELD = (State.PRESERVED, State.STORED, State.PINNED, State.REFERENCE)


def _target(part: Evidence) -> str | None:
    name = part.target or part.name
    return one_line(shorten(name, 200)) if name else None


def _fix(part: Evidence, usual: str) -> str:
    """Choose the fix to show.

    Prefer sealing while it is still possible: a code change helps only later runs.
    """
    if part.state is State.REFERENCE and part.proved and part.contents:
        return "tracebench audit SCOPE --seal # while its target can still be proved"
    return fix_for(part, usual)


def _causes(assessed: Assessment, level: Level) -> Iterator[Cause]:
    horizon, rules = max(assessed.scores) * DAY, assessed.rules
    affected: dict[_CauseKey, dict[Component, None]] = defaultdict(dict)
    decisions: Counter[_CauseKey] = Counter()
    saves: Counter[_CauseKey] = Counter()
    gains: dict[_CauseKey, float] = defaultdict(float)
    for cohort in assessed.cohorts:
        for decided, count in representatives(cohort, horizon, rules):
            failing: dict[_CauseKey, None] = {}
            for component in REPLAY if level == "replayable" else RECONSTRUCTION:
                for part in cohort.needs[component]:
                    if part.state is not State.NOT_APPLICABLE and not counts(
                        component, part, decided, horizon, rules
                    ):
                        key: _CauseKey = (part.state, _target(part), _fix(part, assessed.fixes[component]))
                        failing[key] = affected[key][component] = None
            for key in failing:
                decisions[key] += count
                saves[key] += count * (len(failing) == 1)
                gains[key] += count / len(failing)
    for key, components in affected.items():
        yield Cause(
            components=list(components),
            state=key[0],
            target=key[1],
            fix=key[2],
            decisions=decisions[key],
            saves=saves[key],
            gain=gains[key],
        )


def _expiries(assessed: Assessment) -> Iterator[Expiry]:
    rules = assessed.rules
    first: dict[tuple[Component, str | None], tuple[date, str]] = {}
    decisions: Counter[tuple[Component, str | None]] = Counter()
    for needs, times in assessed.cohorts:
        ending = set()
        for component, part in (
            (component, part) for component, parts in needs.items() for part in parts if part.state in _HELD
        ):
            time, basis = expiry_of(component, part, times[0], rules)
            if basis and rules.today <= time < NEVER:
                ending.add(key := (component, _target(part)))
                first[key] = min(first.get(key, (date.max, "")), (day_of(time), basis.partition(":")[0]))
        decisions.update(dict.fromkeys(ending, len(times)))
    for (component, target), (day, basis) in first.items():
        yield Expiry(
            day=day, component=component, target=target, basis=basis, decisions=decisions[component, target]
        )


def row_of(
    label: RunLabel, assessed: Assessment, level: Level, sealed: int | None, failures: list[str]
) -> RunRow:
    return RunRow(
        label=label,
        audit=assessed.audit,
        replayable=[scored.complete(REPLAY) for scored in assessed.scores.values()],
        reconstructable=[scored.complete(RECONSTRUCTION) for scored in assessed.scores.values()],
        causes=list(_causes(assessed, level)),
        expiries=list(_expiries(assessed)),
        sealed=sealed,
        failures=failures,
    )
