"""The tape of a model's call outside any decision. A replay answers no step there, so it records none, and reports gaps."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from tracebench.capsule.format.steps import Kind
from tracebench.evidence.capture_gap import IN_A_STEP
from tracebench.steps.blame import Blame, notice
from tracebench.steps.callers import SourceLine
from tracebench.steps.context import at_position, position, position_inside_step
from tracebench.steps.gap_tape import GapTape
from tracebench.steps.tape import PLAIN_RESULT, LazyRequest, ResultCodec

_IN_A_DECISION = "@tracebench.decision  # paste above the function that calls the model"
_SERVERS = {"http": "an HTTP request", "sql": "a database query"}
_HAVE_AUDIT_EVENTS = ("read", "write", "listdir", "scandir")
_HARMLESS_DRAWS = ("random.", "time.monotonic", "time.perf_counter", "time.process_time", "time.thread_time")
"""The state of Python's generator is recorded with a model's call, and these clocks only time the model."""


class ModelTape(GapTape):
    """Runs each step live. One that reaches outside is a gap, and any other is only more of the model's code."""

    def gap(
        self, what: str, fix: str = IN_A_STEP, *, blocks: bool = True, at: SourceLine | None = None
    ) -> None:
        """Every other fix works only inside a decision, so the first thing to do is to declare one."""
        super().gap(what, _IN_A_DECISION, blocks=False, at=at)

    def _notice_step(self, kind: Kind, request: LazyRequest) -> at_position:
        """Report a step if it is a gap, and return the position at which to run it."""
        if kind in _SERVERS:
            notice(_SERVERS[kind])
            return at_position(position_inside_step(kind))
        with suppress(Exception):
            if kind == "file" and request().request not in _HAVE_AUDIT_EVENTS:
                notice("the state of a file or a folder", Blame.USER)
        return at_position(position.get())

    def call(
        self, kind: Kind, request: LazyRequest, run: Callable[[], Any], codec: ResultCodec = PLAIN_RESULT
    ) -> Any:
        with self._notice_step(kind, request):
            return run()

    async def acall(
        self,
        kind: Kind,
        request: LazyRequest,
        run: Callable[[], Awaitable[Any]],
        codec: ResultCodec = PLAIN_RESULT,
    ) -> Any:
        with self._notice_step(kind, request):
            return await run()

    def draw(self, kind: Kind, name: str, library: str, run: Callable[[], Any]) -> Any:
        if not (library or name.startswith(_HARMLESS_DRAWS)):
            notice(f"the result of {name}")
        return run()
