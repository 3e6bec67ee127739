"""Tells running code which decision, step and model call it is inside. `concurrency.py` carries that into threads."""

import sys
import threading
from collections.abc import Container, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import NamedTuple

from tracebench.process.mode import Mode
from tracebench.steps.tape import StartUpTape, Tape


class TapePosition(NamedTuple):
    """The place of running code within a decision."""

    tape: Tape
    branch: str = ""
    """The name of the asyncio task, if the decision started it."""
    inside_step: str = ""
    """The kind of the step that is running, if any."""


class ModelCallScope:
    """The outermost model call that is running. A task may outlive the call, and then sees `is_running` turn False."""

    is_running = True
    uses_threads = False


position: ContextVar[TapePosition | None] = ContextVar("tracebench_position", default=None)
model_call: ContextVar[ModelCallScope | None] = ContextVar("tracebench_model_call", default=None)
thread = threading.local()
"""Has the `branch` of pooled work. A context cannot, since libraries run that work in a copy of the submitter's."""
_START_UP_TAPE = StartUpTape()


def open_position() -> TapePosition | None:
    """Return the position, or None if no decision is running."""
    return here if (here := position.get()) and here.tape.is_open else None


def current_tape() -> Tape | None:
    """Return the tape for a step that is taken now. There is none inside a step, which covers all that it does."""
    if (here := position.get()) and here.tape.is_open:
        return None if here.inside_step else here.tape
    return _START_UP_TAPE if Mode.current().answers_steps else None


def current_branch() -> str:
    """Name the running thread and task, by the order in which the decision started them."""
    return getattr(thread, "branch", "") + (here.branch if (here := position.get()) else "")


def position_inside_step(kind: str) -> TapePosition | None:
    return (here := position.get()) and TapePosition(here.tape, here.branch, kind)


class at_position:
    """Run a block at a position. It is a class because `contextmanager` would set attributes on the job's errors."""

    _variable = position  # Python may close a generator after it has cleared this module's globals.

    def __init__(self, here: TapePosition | None) -> None:
        self._here = here

    def __enter__(self) -> None:
        self._before = self._variable.get()
        self._variable.set(self._here)

    def __exit__(self, *_: object) -> None:
        # Resetting a token would fail, since an event loop may close a generator from another task.
        self._variable.set(self._before)


def unrecorded() -> at_position:
    """Take no steps inside this block."""
    return at_position(position_inside_step("unrecorded"))


def is_inside_call() -> bool:
    """Whether a watched model's call is running."""
    return (scope := model_call.get()) is not None and scope.is_running


@contextmanager
def outermost_call() -> Iterator[ModelCallScope | None]:
    """Mark a model's call, so that the models that it calls make no decisions. Yield None if it is itself nested."""
    if is_inside_call():
        yield None
        return
    token = model_call.set(scope := ModelCallScope())
    try:
        yield scope
    finally:
        scope.is_running = False
        model_call.reset(token)


def is_called_from(names: Container[str]) -> bool:
    """Whether any of these packages or modules is on this thread's stack."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if (module := str(frame.f_globals.get("__name__"))) in names or module.partition(".")[0] in names:
            return True
        frame = frame.f_back
    return False
