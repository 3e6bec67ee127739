"""Choose the version of each artifact that was in force when a decision was made."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from tracebench.evidence.record import ARTIFACTS, Component, Decision, Evidence, Needs, State

_LATE_LOGGING_GRACE = 3_600_000_000
"""How long after its decisions a job may log its model, prompt or config: one hour."""


class DecisionTime(NamedTuple):
    """When a decision was made. A table's row is only known to lie between two times."""

    earliest: int
    latest: int
    last_in_run: int = 0
    """The time of the run's last decision, or of the latest decision read so far."""


def in_force(needs: Needs, when: DecisionTime) -> Needs:
    """Replace each artifact that was logged too late with the version before it, or else mark it `lost`."""
    dated = {
        component: tuple(_versions_at(component, needs[component], when))
        for component in ARTIFACTS
        if any(part.logged for part in needs.get(component, ()))
    }
    return {**needs, **dated} if dated else needs


def with_versions_in_force(decision: Decision, when: DecisionTime) -> Decision:
    return decision._replace(needs=in_force(decision.needs, when))


def in_period(needs: Needs, began: int, ended: int) -> Needs:
    """Drop the evidence that came into use after a decision ended, or was replaced before it began."""

    def was_in_use(part: Evidence) -> bool:
        return part.period is None or (part.period.start <= ended and began < part.period.stop)

    if all(was_in_use(part) for parts in needs.values() for part in parts):
        return needs
    return {
        component: kept for component, parts in needs.items() if (kept := tuple(filter(was_in_use, parts)))
    }


def _versions_at(component: Component, parts: Sequence[Evidence], when: DecisionTime) -> Iterator[Evidence]:
    pending = list(reversed(parts))
    while pending:
        part = pending.pop()
        if (logged := part.logged) is None:
            yield part
        elif logged.replaced and when.latest <= logged.earliest:
            pending += reversed(logged.replaced())
        elif _is_version_uncertain(component, part, when):
            fix = f"log the {component} before the decisions that use it, or record it with rec.artifact"
            why = f"{part.source} may be newer than the decision, and the version that the decision used is not known"
            yield Evidence(State.LOST, why, fix)
        else:
            yield part


def _is_version_uncertain(component: Component, part: Evidence, when: DecisionTime) -> bool:
    assert part.logged
    _, latest, replaced = part.logged
    if latest < when.latest:
        before = replaced() if replaced else ()  # A table's rows may span two versions.
        return any(each.logged and each.logged.earliest >= when.earliest for each in before)
    if part.state is State.PRESERVED or replaced:
        return True  # The artifact has several versions, and none is known to predate the decision.
    is_logged_at_job_end = when.last_in_run <= latest < when.latest + _LATE_LOGGING_GRACE
    return component is Component.INDEX or not is_logged_at_job_end


class Timeline:
    """A cache of `in_force` for one run. Decisions that used the same versions share one `Needs`."""

    def __init__(self, needs: Needs) -> None:
        self._needs = needs
        self._periods: dict[int, Needs] = {}

    @cached_property
    def _changes(self) -> list[int]:
        times: set[int] = set()
        pending = [part for parts in self._needs.values() for part in parts]
        while pending:
            if logged := pending.pop().logged:
                times |= {logged.earliest, logged.latest, logged.latest - _LATE_LOGGING_GRACE}
                pending += logged.replaced() if logged.replaced else ()
        return sorted(time + 1 for time in times)

    def at(self, time: int) -> Needs:
        if (period := bisect_right(self._changes, time)) not in self._periods:
            self._periods[period] = in_force(self._needs, DecisionTime(time, time))
        return self._periods[period]
