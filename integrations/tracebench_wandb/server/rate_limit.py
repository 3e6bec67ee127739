"""Spread requests over a server's rate limit, so that a long audit leaves room for others who share the key."""

import time
from collections.abc import Callable, Mapping

_ASK_EVERY = 20
"""Asking costs a request. An audit of one run makes fewer than this, and never asks."""


class Pacer:
    """Lets requests go at once until half of the limit is spent, and spaces out the rest until it resets."""

    def __init__(self, ask: Callable[[], Mapping[str, str] | None], longest: float) -> None:
        """`ask` returns the headers of a new reply, or None if it failed. No pause is longer than `longest`."""
        self._ask, self._longest = ask, longest
        self._before_asking: float = _ASK_EVERY
        self._pause = 0.0

    def wait(self) -> None:
        if self._before_asking <= 0:
            self._before_asking = _ASK_EVERY
            if (headers := self._ask()) is not None:
                self._adjust(headers)
        self._before_asking -= 1
        time.sleep(self._pause)

    def _adjust(self, headers: Mapping[str, str]) -> None:
        try:
            limit, left, reset = (
                float(headers[f"RateLimit-{name}"]) for name in ("Limit", "Remaining", "Reset")
            )
        except (KeyError, ValueError):
            self._pause, self._before_asking = 0, float("inf")  # This server states no limit.
            return
        self._pause = max(0, min(self._longest, reset / max(1, left))) if left < limit / 2 else 0
        self._before_asking = max(1, min(_ASK_EVERY, left - 1))
