"""Reports TraceBench's own failures without stopping the user's job."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from tracebench.text.safe_text import one_line

_log = logging.getLogger("tracebench")


class Faults:
    """Logs failures during recording, or raises them if `raise_errors` is set.

    One failure often causes many more, so only the first is a warning. The rest are logged at debug level.
    """

    def __init__(self, raise_errors: bool) -> None:
        self.raise_errors = raise_errors
        self._reported: set[str] = set()

    def report(self, action: str, error: Exception | str, always: bool = False, advice: str = "") -> None:
        """Report that TraceBench could not do `action`, such as "record a decision". `advice` says what to do about it.

        Set `always` to warn even after the first failure, when the user must act on this one.
        """
        if self.raise_errors and isinstance(error, Exception):
            raise error
        if action not in self._reported:
            # Use logging, not `warnings`, since a job may have turned warnings into errors.
            level = logging.WARNING if always or not self._reported else logging.DEBUG
            self._reported.add(action)
            _log.log(
                level, "%s", one_line(f"TraceBench could not {action} ({error})" + (advice and f". {advice}"))
            )

    @contextmanager
    def guard(self, action: str, always: bool = False, advice: str = "") -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.report(action, error, always, advice)
