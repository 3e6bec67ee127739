"""The base of every live call's tape. It collects the call's gaps, each with the user's line and a fix."""

import inspect
from collections.abc import Callable, Collection
from types import CodeType
from typing import Any, NamedTuple

from tracebench.evidence.capture_gap import IN_A_STEP, CaptureGap
from tracebench.source.ownership import is_user_file
from tracebench.steps.callers import SourceLine, frames_in_call, line_of, source_line, user_frames
from tracebench.steps.tape import Tape

_MAX_GAPS = 32


class VariableRead(NamedTuple):
    """A read of an environment variable by the user's code."""

    at: SourceLine
    is_named_in_code: bool
    """If not, a request may have chosen the name, which then stays out of the gap."""


class GapTape(Tape):
    """Collects the things that a live call used, and that were not recorded."""

    function: Callable[..., Any] | None = None
    """The function that was called."""
    stores_model_files = False
    """Whether a model's file that the call opens is stored with the application."""

    def __init__(self) -> None:
        super().__init__()
        self.gaps: dict[CaptureGap, None] = {}
        self.variables: dict[str, VariableRead | None] = {}
        """The environment variables that the user's code read. None for a variable that the call set first."""
        self.filled_queues: set[int] = set()
        """The ids of the queues into which the call has put an item."""
        self.unpickled: set[tuple[str, str]] = set()
        """The module and name of each of the user's classes and functions that the call's pickles asked for."""
        self.imported_by_name: set[str] = set()
        """The user's modules that the call imported without an `import` statement."""

    def gap(
        self, what: str, fix: str = IN_A_STEP, *, blocks: bool = True, at: SourceLine | None = None
    ) -> None:
        if len(self.gaps) >= _MAX_GAPS and (not blocks or any(each.blocks for each in self.gaps)):
            return
        if at is None and (frames := frames_in_call()):
            at = line_of(frames[0])
            if fix == IN_A_STEP:
                fix = self._step_advice([frame.f_code for frame in frames])
        file, line = at or (None, None)
        self.gaps[CaptureGap(what=what, fix=fix, file=file, line=line or None, blocks=blocks)] = None

    def has_read(self, real_path: str) -> bool:
        """Whether opening this file was one of the call's steps. A replay then has the file."""
        return False

    def _step_advice(self, codes: list[CodeType]) -> str:
        """Name the helper that can become a step. The watched function cannot: its logic would never be replayed."""
        own = getattr(self._inner_function(), "__code__", None)
        helper = next((code for code in codes[:-1] if not code.co_name.startswith("<")), own)
        if helper is None or helper is own or helper.co_name.startswith("__"):
            return IN_A_STEP
        return f"@tracebench.step  # paste directly above: def {helper.co_name}"

    def _inner_function(self) -> Any:
        return self.function and inspect.unwrap(self.function)

    def _own_line(self) -> SourceLine | None:
        """Return the line that defines the watched function or, for a library's model, the line that calls it."""
        code = getattr(function := self._inner_function(), "__code__", None)
        if code and is_user_file(code.co_filename):
            return source_line(function.__module__, code.co_filename, code.co_firstlineno)
        return next(map(line_of, user_frames()), None)

    def all_gaps(self, recorded_variables: Collection[str] = ()) -> list[CaptureGap]:
        """Return the gaps of a call that has ended. Only by then is it known which variables were recorded."""
        for name, read in list(self.variables.items()):
            if read and name not in recorded_variables:
                what, argument = f"the environment variable {name}", f'"{name}"'
                if not read.is_named_in_code:
                    what, argument = "an environment variable whose name the code computes", "name"
                fix = f"replace that read with: tracebench.step(os.getenv)({argument})"
                self.gap(what, fix, blocks=False, at=read.at)
        if not self.gaps:
            return []
        place = line._asdict() if (line := self._own_line()) else {}
        return [gap if gap.file else gap.model_copy(update=place) for gap in list(self.gaps)]
