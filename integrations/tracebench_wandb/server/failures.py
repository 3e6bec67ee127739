"""Classify a failed request, and retry it for as long as that is worthwhile."""

import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TypeVar

_T = TypeVar("_T")
_CAUSES = {
    401: "the API key was refused (401); set WANDB_API_KEY or run `wandb login`",
    403: "access was denied (403)",
    404: "the address was not found (404)",
    429: "the rate limit was reached (429)",
}
_TIMEOUTS_PER_RESET = 6
"""A rate limit is waited out for this many timeouts. By default that is two windows of a minute."""


class RequestFailure(Exception):
    """A failed request, with how long it is worth retrying."""

    def __init__(self, cause: str, patience: float = 0, status: int = 0, reset: float | None = None) -> None:
        super().__init__(cause)
        self.patience = patience  # The most seconds for which trying again is worthwhile.
        self.status = status
        self.reset = reset  # The seconds until the rate limit ends, if the server said.


def reset_of(headers: Mapping[str, str]) -> float | None:
    for name in ("RateLimit-Reset", "Retry-After"):
        with suppress(KeyError, ValueError):
            if (seconds := float(headers[name])) >= 0:
                return seconds
    return None


def status_failure(status: int, reset: float | None = None) -> RequestFailure:
    is_passing = status in (408, 429) or status >= 500
    cause, reset = _CAUSES.get(status, f"it answered HTTP {status}"), reset if status == 429 else None
    if reset is not None:
        cause += f", and resets in {reset:.0f} s"
    return RequestFailure(cause, float("inf") if is_passing else 0, status, reset)


def network_failure(text: str) -> RequestFailure | None:
    if re.search("connection refused|actively refused", text, re.IGNORECASE):
        return RequestFailure("the connection was refused", 1)
    if re.search("no such host|NameResolutionError", text):
        return RequestFailure("its name could not be resolved", 1)
    if re.search("timeout|timed out|deadline exceeded|respond in time", text, re.IGNORECASE):
        return RequestFailure("it did not answer in time")
    if re.search("EOF|connection (reset|aborted|broken)", text, re.IGNORECASE):
        return RequestFailure("the connection was dropped", 5)
    return None


def retried(attempt: Callable[[], _T], timeout: float) -> _T:
    started, backoff = time.monotonic(), 0.1
    while True:
        try:
            return attempt()
        except RequestFailure as failure:
            pause, limit = backoff, min(failure.patience, timeout)
            if failure.reset is not None:
                pause, limit = failure.reset + backoff, timeout * _TIMEOUTS_PER_RESET
            if time.monotonic() - started + pause > limit:
                raise
        time.sleep(pause)
        backoff = min(backoff * 2, 4)
