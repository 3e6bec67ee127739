"""Checks that the changing values which a decision read were still as they had been recorded when it began.

A replay starts from that record, and repeats only the decision's own changes. It cannot repeat those of a step, of another
thread, or of a decision that ran at the same time.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from tracebench.evidence.capture_gap import CaptureGap
from tracebench.process.session import SessionState


class StateRead(NamedTuple):
    """A value that a decision may read, and that may change."""

    claims: frozenset[Hashable]
    """Its label, with each key if only some are read. Two decisions with a claim in common may disturb each other."""
    is_changed_from_outside: bool
    gap_if_changed: Callable[[], CaptureGap | None]


class _RunningReaders(SessionState):
    def __init__(self) -> None:
        self.readers: set[weakref.ref[StateReader]] = set()

    def after_fork(self) -> None:
        self.readers.clear()


class StateReader:
    """One running decision that reads changing values."""

    def __init__(self, reads: tuple[StateRead, ...]) -> None:
        self._reads, self._claims = reads, frozenset().union(*(each.claims for each in reads))
        self._contested: set[Hashable] = set()
        running = _RunningReaders.current().readers
        running.add(reference := weakref.ref(self, running.discard))
        for each in running - {reference}:
            if (other := each()) and (common := self._claims & other._claims):
                self._contested |= common
                other._contested |= common
        # Another thread may have come and gone since the snapshot.
        self._gaps = list(filter(None, (each.gap_if_changed() for each in reads)))

    def end(self) -> Iterator[CaptureGap]:
        _RunningReaders.current().readers.discard(weakref.ref(self))
        yield from self._gaps
        for read in self._reads:
            is_at_risk = read.is_changed_from_outside or not read.claims.isdisjoint(self._contested)
            if is_at_risk and (gap := read.gap_if_changed()):
                yield gap
