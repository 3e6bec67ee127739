"""The tape of the decision that is running. An instrumentor gives it each step, and need not know whether it records or replays."""

import inspect
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Generator, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol
from zlib import crc32

from tracebench.capsule.format.steps import Kind, Use
from tracebench.evidence.record import Component
from tracebench.steps.servers import ServerSnapshot


class StepRequest(NamedTuple):
    """What a step asks. A replay finds the step by its kind, name and request."""

    name: str
    request: object = None
    where: str = ""
    use: Use = "answered"
    details: object = None
    """It is shown, and never matched."""


class OpenStep(Protocol):
    """A step that has been recorded as far as its answer, and may go on giving data."""

    def add(self, item: object) -> None:
        """Record one more item, such as a row."""

    def grow(self, size: int) -> bool:
        """Count bytes that the caller buffers for `finally_output`. False once the step is over its limit."""

    def end(self, error: BaseException | None) -> None:
        """Note how its data ended."""

    def finally_output(self, output: Callable[[], object]) -> None:
        """Have its output worked out when the decision ends."""


class ResultCodec(NamedTuple):
    """How a step's result is recorded and given back.

    `keep` returns the result that the job gets and the output to record. `restore` gets that output and the items.
    """

    keep: Callable[[Any, OpenStep], tuple[Any, object]] = lambda result, _: (result, result)
    restore: Callable[[Any, Iterator[Any]], Any] = lambda output, _: output


PLAIN_RESULT = ResultCodec()


class Tape(ABC):
    """Records the steps of one decision, or answers them."""

    is_open = True
    is_replay = False
    is_start_up = False
    """In a replay, whether no decision is running, so that nothing was recorded."""
    words: Collection[str] = ()
    """The attribute names and texts in the application's code."""
    held: Collection[int] = ()
    """The ids of the application's own objects and tables. They may hold anyone's data, so no step's request has them."""

    def __init__(self) -> None:
        self.scratch: list[str] = []
        """The temporary files and folders that the decision has made. Their use is no step."""
        self._branches: Counter[str] | None = None

    @abstractmethod
    def call(
        self,
        kind: Kind,
        ask: Callable[[], StepRequest],
        run: Callable[[], Any],
        form: ResultCodec = PLAIN_RESULT,
    ) -> Any:
        """Take a step. Only `run` can raise into the job."""

    @abstractmethod
    async def acall(
        self,
        kind: Kind,
        ask: Callable[[], StepRequest],
        run: Callable[[], Awaitable[Any]],
        form: ResultCodec = PLAIN_RESULT,
    ) -> Any: ...

    @abstractmethod
    def draw(self, kind: Kind, name: str, library: str, run: Callable[[], Any]) -> Any:
        """Read the clock, or draw a number or an id. `library` is the module that asks, or empty for the user's own."""

    def gap(self, why: str, blocks: bool = True) -> None:  # noqa: B027
        """Note something that is not recorded. `why` is signed and never erased, so it quotes no payload."""

    def note(self, kind: Kind, ask: Callable[[], StepRequest], output: object) -> None:  # noqa: B027
        """Show something that has happened, and that a replay need not answer."""

    def answered_by(  # noqa: B027
        self, model: str, server: ServerSnapshot | None, lacking: Mapping[Component, str]
    ) -> None:
        """Note that a model in another process answered. With no `server`, it is a hosted one.

        `lacking` says what its answer depends on, and cannot be recorded.
        """

    def traced(self, trace: str, user: str | None, session: str | None) -> None:  # noqa: B027
        """Note a tracker's trace of this decision, so that it is not counted as another."""

    def branch(self, work: object) -> str:
        """Name new work. Each function is counted apart, so that a library's own helpers do not shift the others."""
        name = f"{current_branch()}.{crc32(str(getattr(work, '__qualname__', '')).encode()) % 4096:x}"
        counts = self._branches = self._branches or Counter()
        counts[name] += 1
        return f"{name}-{counts[name]}"


class TapePosition(NamedTuple):
    """Where running code is: on which tape, in which of its tasks, and inside which kind of step."""

    tape: Tape
    branch: str = ""
    within: str = ""


position: ContextVar[TapePosition | None] = ContextVar("tracebench_place", default=None)
idle: list[Tape] = []
"""In the clean room's worker, the tape that answers when no decision is running. Nothing there may run live."""
UNRECORDED = "unrecorded"
_thread = threading.local()


def open_position() -> TapePosition | None:
    return here if (here := position.get()) and here.tape.is_open else None


def current_tape() -> Tape | None:
    """The tape that takes a step made here. What a step does inside is part of that step."""
    if (here := position.get()) and here.tape.is_open:
        return None if here.within else here.tape
    return idle[0] if idle else None


@contextmanager
def unrecorded() -> Iterator[None]:
    """What happens inside is no step."""
    token = position.set((here := position.get()) and here._replace(within=UNRECORDED))
    try:
        yield
    finally:
        position.reset(token)


def current_branch() -> str:
    """Names the thread's work and the task that code runs in, by the order in which the decision started them.

    The thread's part is kept apart, since libraries run pooled work in a copy of the context that submitted it.
    """
    return getattr(_thread, "branch", "") + (here.branch if (here := position.get()) else "")


def _at(here: TapePosition, work: Callable[..., Any]) -> Callable[..., Any]:
    branch = "" if here.within else here.tape.branch(work)

    def run(*args: Any, **kwargs: Any) -> Any:
        token, _thread.branch = position.set(here), branch
        try:
            return work(*args, **kwargs)
        finally:
            position.reset(token)
            _thread.branch = ""

    return run


def spawning(create: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    """Wraps the functions that make an asyncio task, which starts with a copy of the context."""
    if not (here := open_position()) or here.within or not (args and inspect.iscoroutine(args[0])):
        return create(*args, **kwargs)
    token = position.set(here._replace(branch=here.tape.branch(args[0])))
    try:
        return create(*args, **kwargs)
    finally:
        position.reset(token)


def submitting(submit: Callable[..., Any], pool: object, args: Any, kwargs: Any) -> Any:
    """Wraps a thread pool's `submit`, since a context does not follow work into a pool."""
    if not (args and (here := open_position())):
        return submit(*args, **kwargs)
    work, token = _at(here, args[0]), position.set(None)  # A thread that it starts will serve others too.
    try:
        return submit(work, *args[1:], **kwargs)
    finally:
        position.reset(token)


def starting(start: Callable[..., Any], thread: threading.Thread, args: Any, kwargs: Any) -> Any:
    """Wraps `Thread.start` likewise."""
    if here := open_position():
        thread.run = _at(here, thread.run)  # type: ignore[method-assign]
    return start(*args, **kwargs)


Ended = Callable[[BaseException | None], None]


def relay(
    source: Generator[Any, Any, Any], here: TapePosition | None, gave: Callable[[Any], object], ended: Ended
) -> Generator[Any, Any, Any]:
    """Pass a generator's items on as they come. It is at `here` only while it runs, since its reader may be anywhere."""
    resume: Callable[[Any], Any] = source.send
    given = None
    while True:
        token = position.set(here)
        try:
            try:
                item = resume(given)
            finally:
                position.reset(token)
        except BaseException as error:
            is_done = isinstance(error, StopIteration)
            ended(None if is_done else error)
            if is_done:
                return error.value  # type: ignore[attr-defined]
            raise
        gave(item)
        try:
            resume, given = source.send, (yield item)
        except BaseException as error:
            resume, given = source.throw, error


async def arelay(
    source: AsyncGenerator[Any, Any], here: TapePosition | None, gave: Callable[[Any], object], ended: Ended
) -> AsyncGenerator[Any, Any]:
    resume: Callable[[Any], Awaitable[Any]] = source.asend
    given = None
    while True:
        before = position.get()
        position.set(here)
        try:
            try:
                item = await resume(given)
            finally:
                position.set(
                    before
                )  # A token would not do: the loop may close a generator from another task.
        except BaseException as error:
            is_done = isinstance(error, StopAsyncIteration)
            ended(None if is_done else error)
            if is_done:
                return
            raise
        gave(item)
        try:
            resume, given = source.asend, (yield item)
        except BaseException as error:
            resume, given = source.athrow, error


def position_inside_step(kind: str) -> TapePosition | None:
    """The place of code that runs as part of a step of this kind."""
    return (here := position.get()) and TapePosition(here.tape, here.branch, kind)


async def as_async(items: Iterator[Any]) -> AsyncGenerator[Any, Any]:
    for item in items:
        yield item


def is_in_decision() -> bool:
    return open_position() is not None
