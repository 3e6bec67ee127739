"""Check that the batch ids which a run logged are as many as its decisions."""

from collections.abc import Iterator
from itertools import chain, islice

from tracebench.evidence.record import Component, Decision, Evidence, Needs, State
from tracebench.text.safe_text import counted


def with_batch_checked(run: Needs, decisions: Iterator[Decision]) -> Iterator[Decision]:
    """Mark the run's batch ids `missing`, unless there is one id for each of its decisions."""
    id_lists = run.get(Component.BATCH, ())
    if not id_lists or any(part.members is None for part in id_lists):
        yield from decisions
        return
    id_count = sum(part.members or 0 for part in id_lists)
    head = list(islice(decisions, id_count + 1))
    if len(head) == id_count:
        yield from head
        return
    actual = "more decisions" if len(head) > id_count else counted(len(head), "decision")
    why = f"{id_lists[0].source} lists {counted(id_count, 'id')}, but the run has {actual}"
    mismatch = {Component.BATCH: (Evidence(State.MISSING, why),)}
    for each in chain(head, decisions):
        uses_run_ids = each.needs.get(Component.BATCH) == id_lists
        yield each._replace(needs={**each.needs, **mismatch}) if uses_run_ids else each
