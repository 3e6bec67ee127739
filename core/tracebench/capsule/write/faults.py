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
        self._seen: set[str] = set()

    def report(self, doing: str, error: Exception | str, always: bool = False) -> None:
        """Report a failure. Set `always` to warn even after the first, for a step that the user must redo."""
        if self.raise_errors and isinstance(error, Exception):
            raise error
        if doing not in self._seen:
            # Use logging, not `warnings`, since a job may have turned warnings into errors.
            level = logging.WARNING if always or not self._seen else logging.DEBUG
            self._seen.add(doing)
            _log.log(level, "%s", one_line(f"TraceBench could not {doing} ({error})"))

    @contextmanager
    def guard(self, doing: str, always: bool = False) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.report(doing, error, always)
