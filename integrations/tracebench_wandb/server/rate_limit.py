"""Spread requests over a server's rate limit, so that a long audit leaves room for others who share the key."""

import time
from collections.abc import Callable, Mapping

_CHECK_EVERY = 20
"""Checking the limit costs a request. An audit of one run makes fewer requests than this, and never checks."""


class Pacer:
    """Lets requests go at once until half of the limit is spent, and spaces out the rest until it resets."""

    def __init__(self, fetch_headers: Callable[[], Mapping[str, str] | None], max_pause: float) -> None:
        """`fetch_headers` sends a request and returns the reply's headers, or None if it failed."""
        self._fetch_headers, self._max_pause = fetch_headers, max_pause
        self._until_check: float = _CHECK_EVERY
        self._pause = 0.0

    def wait(self) -> None:
        if self._until_check <= 0:
            self._until_check = _CHECK_EVERY
            if (headers := self._fetch_headers()) is not None:
                self._adjust(headers)
        self._until_check -= 1
        time.sleep(self._pause)

    def _adjust(self, headers: Mapping[str, str]) -> None:
        try:
            values = [float(headers[f"RateLimit-{name}"]) for name in ("Limit", "Remaining", "Reset")]
        except (KeyError, ValueError):
            self._pause, self._until_check = 0, float("inf")  # This server states no limit.
            return
        limit, left, reset = values
        self._pause = max(0, min(self._max_pause, reset / max(1, left))) if left < limit / 2 else 0
        self._until_check = max(1, min(_CHECK_EVERY, left - 1))
