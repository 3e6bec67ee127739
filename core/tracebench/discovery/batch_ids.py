"""Checks the batch ids that a run logged for all its decisions against those decisions."""

from collections.abc import Iterator
from itertools import chain, islice

from tracebench.evidence.record import Component, Decision, Evidence, Needs, State
from tracebench.text.safe_text import counted


def with_batch_checked(run: Needs, decisions: Iterator[Decision]) -> Iterator[Decision]:
    """Mark the run's batch ids `missing`, unless there is one id for each of its decisions."""
    listed = run.get(Component.BATCH, ())
    if not listed or any(part.members is None for part in listed):
        yield from decisions
        return
    members = sum(part.members or 0 for part in listed)
    first = list(islice(decisions, members + 1))
    if len(first) == members:
        yield from first
        return
    made = "more decisions" if len(first) > members else counted(len(first), "decision")
    wrong = Evidence(
        State.MISSING, f"{listed[0].source} lists {counted(members, 'id')}, but the run has {made}"
    )
    for each in chain(first, decisions):
        is_the_runs = each.needs.get(Component.BATCH) == listed
        yield each._replace(needs={**each.needs, Component.BATCH: (wrong,)}) if is_the_runs else each
