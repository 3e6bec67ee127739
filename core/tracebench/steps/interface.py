"""What a library provides so that its calls become steps. Its entry point is in the group `tracebench.steps`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from tracebench.capsule.format.steps import Kind
from tracebench.process.patches import Patches, Wrapper
from tracebench.steps.callers import Caller, caller
from tracebench.steps.functions import result_codec_for
from tracebench.steps.tape import StepRequest, Tape, current_tape

loaded: dict[str, Path] = {}
"""In a replay, the folders that hold what the job loaded from its tracker, by URI."""


class StepInstrumentor(ABC):
    """Gives one library's calls to the current tape. The same patches serve a recording and a replay.

    Its entry point has the name of the module whose import installs it.
    """

    versions: str | tuple[str, ...] = ()
    """The requirements that it supports. With another version it patches nothing in a job."""
    is_early = False
    """Whether it is installed as soon as autologging begins. The rest wait until the job defines a decision."""
    traffic: tuple[str, ...] = ()
    """The modules of a tracker whose own calls are no steps."""

    def __init__(self, name: str, is_replay: bool = False) -> None:
        self.name, self.is_replay, self.patches = name, is_replay, Patches()

    @abstractmethod
    def patch(self, library: Any) -> None:
        """Wrap the library's functions, through `self.patches`."""

    def describe(self, value: Any) -> dict[str, Any] | None:
        """What it takes to make a stand-in for one of the library's objects, such as a connection, or None.

        The values are recorded as the application's state is, so they may be models.
        """
        return None

    def stand_in(self, description: dict[str, Any]) -> Any:
        """In a replay, make an object that takes the described one's place, and reaches nothing."""
        raise NotImplementedError

    def step_functions(self, value: Any) -> Iterable[Any]:
        """The user's functions that one of the library's objects or subclasses runs as steps, such as a tool's."""
        return ()

    def ending(self, tape: Tape) -> None:  # noqa: B027
        """A decision is about to be recorded."""


def library_tape() -> Tape | None:
    """The tape for a library's call, unless it is a tracker's traffic, or ours."""
    tape = current_tape()
    return tape if tape and (tape.is_start_up or caller() is not Caller.IGNORED) else None


def step_wrapper(
    kind: Kind, ask: Callable[[Any, tuple[Any, ...], dict[str, Any]], StepRequest], is_async: bool = False
) -> Wrapper:
    """A wrapper that makes a step of a method. `ask` gets the instance and the call's arguments."""
    form = result_codec_for(kind)

    def take(run: Callable[..., Any], instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (tape := current_tape()) is None:
            return run(*args, **kwargs)
        call = tape.acall if is_async else tape.call
        return call(kind, partial(ask, instance, args, kwargs), partial(run, *args, **kwargs), form)

    return take
