"""The base class for code that turns a library's calls, such as queries or HTTP requests, into steps."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from tracebench.capsule.format.steps import Kind
from tracebench.process.mode import Mode
from tracebench.process.patches import Patches, Wrapper
from tracebench.steps.callers import Caller, find_caller
from tracebench.steps.context import current_tape
from tracebench.steps.functions import result_codec_for
from tracebench.steps.tape import StepRequest, Tape


class StepInstrumentor(ABC):
    """Hands one library's calls to the current tape. The same patches serve a recording and a replay.

    Register it in the entry-point group `tracebench.steps`, under the name of the module whose import installs it.
    """

    versions: str | tuple[str, ...] = ()
    """The supported versions, such as `httpx>=0.24,<1`. With another version it patches nothing, and warns once."""
    uses_sockets = False
    """Whether all its traffic passes through Python's sockets. If so, an unsupported version leaves a gap only in the
    decisions that use it. If not, we cannot tell which those are, and every decision has the gap."""
    is_early = False
    """Whether to install it as soon as autologging begins, and not only once the job defines a decision."""
    ignored_modules: tuple[str, ...] = ()
    """A tracker's own modules, whose traffic is never a step."""
    covered_events: tuple[str, ...] = ()
    """Audit events, such as opening a database, that are no gap because all that follows from them is a step."""

    def __init__(self, name: str) -> None:
        self.name, self.patches = name, Patches()
        self.is_replay = Mode.current().answers_steps

    @abstractmethod
    def patch(self, library: Any) -> None:
        """Wrap the library's functions, through `self.patches`."""

    def describe(self, value: Any) -> dict[str, Any] | None:
        """Return the data that `stand_in` needs, if the value is one of the library's objects, such as a connection.

        The data is recorded as part of the application's state, so it may include models.
        """
        return None

    def stand_in(self, description: dict[str, Any]) -> Any:
        """In a replay, make an object that replaces the described one and connects to nothing."""
        raise NotImplementedError

    def step_functions(self, value: Any) -> Iterable[Any]:
        """Return the user's functions that one of the library's objects runs as steps, such as a tool's function."""
        return ()

    def on_decision_end(self, tape: Tape) -> None:  # noqa: B027
        """Called just before a decision's tape is closed."""


def library_tape() -> Tape | None:
    """Return the current tape, unless the call comes from a tracker, from logging or from TraceBench itself."""
    tape = current_tape()
    return tape if tape and (tape.is_start_up or find_caller() is not Caller.IGNORED) else None


def step_wrapper(
    kind: Kind, request: Callable[[Any, tuple[Any, ...], dict[str, Any]], StepRequest], is_async: bool = False
) -> Wrapper:
    """Return a wrapper that makes each call of a method a step. `request` gets the instance and the arguments."""
    codec = result_codec_for(kind)

    def take_step(run: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
        if (tape := current_tape()) is None:
            return run(*args, **kwargs)
        call = tape.acall if is_async else tape.call
        return call(kind, partial(request, instance, args, kwargs), partial(run, *args, **kwargs), codec)

    return take_step
