"""Classify a failed request by its HTTP status or exception type, and retry the failures that may pass."""

import math
import socket
import ssl
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from http.client import IncompleteRead
from typing import TypeVar

_T = TypeVar("_T")
_STATUS_CAUSES = {
    401: "the API key was refused (401); set WANDB_API_KEY or run `wandb login`",
    403: "access was denied (403)",
    404: "the address was not found (404)",
    429: "the rate limit was reached (429)",
}
_NETWORK_CAUSES = (
    (ConnectionRefusedError, "the connection was refused", 1),
    (socket.gaierror, "the host name could not be resolved", 1),
    (TimeoutError, "the server did not answer in time", 0),
    ((ConnectionError, IncompleteRead, ssl.SSLEOFError), "the connection was dropped", 5),
)
"""The exception type, the message, and the seconds to keep retrying. The first match wins."""
_TIMEOUTS_PER_RESET = 6
"""Wait up to this many timeouts for a rate limit to reset. By default that is two windows of a minute."""


class RequestFailure(Exception):
    """A failed request, which is worth retrying for `retry_for` seconds."""

    def __init__(self, cause: str, retry_for: float = 0, status: int = 0, reset: float | None = None) -> None:
        super().__init__(cause)
        self.retry_for, self.status = retry_for, status
        self.reset = reset  # The seconds until the rate limit ends, if the server said.


def _seconds_to_reset(headers: Mapping[str, str]) -> float | None:
    for name in ("RateLimit-Reset", "Retry-After"):
        with suppress(KeyError, ValueError):
            if (seconds := float(headers[name])) >= 0:
                return seconds
    return None


def status_failure(status: int, headers: Mapping[str, str]) -> RequestFailure:
    cause = _STATUS_CAUSES.get(status, f"the server answered HTTP {status}")
    reset = _seconds_to_reset(headers) if status == 429 else None
    if reset is not None:
        cause += f", and resets in {reset:.0f} s"
    is_temporary = status in (408, 429) or status >= 500
    return RequestFailure(cause, math.inf if is_temporary else 0, status, reset)


def network_failure(error: BaseException | None) -> RequestFailure | None:
    """Find the socket's error in an exception's chain, where `requests` and the SDK both leave it."""
    while error is not None:
        for error_type, cause, retry_for in _NETWORK_CAUSES:
            if isinstance(error, error_type):
                return RequestFailure(cause, retry_for)
        error = error.__cause__ or error.__context__
    return None


def with_retries(attempt: Callable[[], _T], timeout: float) -> _T:
    started, backoff = time.monotonic(), 0.1
    while True:
        try:
            return attempt()
        except RequestFailure as failure:
            pause, limit = backoff, min(failure.retry_for, timeout)
            if failure.reset is not None:
                pause, limit = failure.reset + backoff, timeout * _TIMEOUTS_PER_RESET
            if time.monotonic() - started + pause > limit:
                raise
        time.sleep(pause)
        backoff = min(backoff * 2, 4)
