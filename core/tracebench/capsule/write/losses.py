"""Holds the count of decisions that were not recorded, until a recording can be told of them."""

import threading
from collections.abc import Callable

from tracebench.evidence.capture_gap import CaptureGap

Loss = int | CaptureGap
"""A number of dropped decisions, or calls whose number of decisions is unknown."""


class Losses:
    """The losses that no recording has taken yet. The fault that lost a decision often blocks its counting too."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._dropped = 0
        self._uncounted: dict[CaptureGap, None] = {}

    def __bool__(self) -> bool:
        return bool(self._dropped or self._uncounted)

    def add(self, loss: Loss) -> None:
        with self._lock:
            if isinstance(loss, int):
                self._dropped += loss
            else:
                self._uncounted[loss] = None

    def hand_to(self, take: Callable[[Loss], None]) -> None:
        """Give each loss to `take`, once. If it raises, the losses that it has not taken are kept."""
        with self._lock:
            waiting: list[Loss] = [self._dropped, *self._uncounted] if self._dropped else [*self._uncounted]
            self._dropped, self._uncounted = 0, {}
        try:
            while waiting:
                take(waiting[0])
                del waiting[0]
        finally:
            for loss in waiting:
                self.add(loss)
