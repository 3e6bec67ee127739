"""The tape: the object that records one decision's steps, or answers them from the record in a replay.

An instrumentor hands each step to the current tape, and need not know which of the two it is.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple, Protocol
from zlib import crc32

from tracebench.capsule.format.steps import Kind, Use
from tracebench.evidence.capture_gap import IN_A_STEP
from tracebench.evidence.record import Component
from tracebench.steps.callers import SourceLine
from tracebench.steps.servers import ServerSnapshot


class StepRequest(NamedTuple):
    """A step's name and arguments. A replay finds the recorded step by its kind, `name` and `request`."""

    name: str
    request: object = None
    host: str = ""
    use: Use = "answered"
    details: object = None
    """Extra facts to show to a reader. A replay does not compare them."""
    is_unfinished: bool = False
    """Whether the request is still being read, as an upload is. A recording then asks for it again later."""
    changeable: object = None
    """The caller's own objects that the step gets. A replay would not repeat a change to them, so that is a gap."""


LazyRequest = Callable[[], StepRequest]
"""The tape builds the request itself, so that a failure in doing so becomes a gap and never reaches the job."""


class OpenStep(Protocol):
    """A step that has returned, but may go on producing data, as a cursor or a streamed response does."""

    def add_item(self, item: object) -> None:
        """Record one more item, such as a row."""

    def count_bytes(self, size: int) -> bool:
        """Count bytes that the caller buffers for `defer_output`. Return False once the step is over its limit."""

    def end(self, error: BaseException | None) -> None:
        """Record that the items have ended, perhaps with an error."""

    def defer_output(self, output: Callable[[], object]) -> None:
        """Have `output` called when the decision ends, and record its result as the step's output."""


class ResultCodec(NamedTuple):
    """Converts a step's live result to plain data, and back.

    `record(result, step)` returns the result that the job gets and the output to store.
    `restore(output, items)` rebuilds the result in a replay.
    """

    record: Callable[[Any, OpenStep], tuple[Any, object]] = lambda result, _: (result, result)
    restore: Callable[[Any, Iterator[Any]], Any] = lambda output, _: output


PLAIN_RESULT = ResultCodec()


class Tape(ABC):
    """Records or answers the steps of one decision."""

    is_open = True
    is_replay = False
    is_start_up = False
    """Whether this tape stands in while a replay runs no decision, so that it has nothing to answer with."""
    code_words: Collection[str] = ()
    """The attribute names and string literals in the application's code."""
    application_ids: Collection[int] = ()
    """The ids of the application's own objects and tables. They may hold anyone's data, so requests leave them out."""
    cache_reads: Any = None
    """For a whole decision, the `application.cache_reads.CacheReads` that records or answers its caches' hits."""

    def __init__(self) -> None:
        self.temporary_paths: list[str] = []
        """The temporary files and folders that the decision has made. Using one is not a step."""
        self._branch_counts: Counter[str] | None = None

    @abstractmethod
    def call(
        self, kind: Kind, request: LazyRequest, run: Callable[[], Any], codec: ResultCodec = PLAIN_RESULT
    ) -> Any:
        """Take a step. `run` makes the live call, and only its errors reach the job."""

    @abstractmethod
    async def acall(
        self,
        kind: Kind,
        request: LazyRequest,
        run: Callable[[], Awaitable[Any]],
        codec: ResultCodec = PLAIN_RESULT,
    ) -> Any:
        """Take an async step."""

    def draw(self, kind: Kind, name: str, library: str, run: Callable[[], Any]) -> Any:
        """Read the clock, or draw a number or an id. `library` is the calling module, or empty for the user's code."""
        return run()

    def gap(  # noqa: B027
        self, what: str, fix: str = IN_A_STEP, *, blocks: bool = True, at: SourceLine | None = None
    ) -> None:
        """Report that `what` is not recorded. `blocks` rules out a replay. `at` defaults to the user's running line.

        The words are signed and never erased, so they must quote no payload, and no path or host that a request chose.
        """

    def note(self, kind: Kind, request: LazyRequest, output: object) -> None:  # noqa: B027
        """Record a step that is only shown to readers. A replay does not answer it."""

    def answered_by(  # noqa: B027
        self, model: str, server: ServerSnapshot | None, lacking: Mapping[Component, str]
    ) -> None:
        """Record that a model in another process answered. With no `server`, it is a hosted model.

        `lacking` names the components that its answer depends on and that cannot be recorded.
        """

    def link_trace(self, trace: str, user: str | None, session: str | None) -> None:  # noqa: B027
        """Record the id of a tracker's trace of this decision, so that the trace is not counted as a second one."""

    def next_request(self, kind: Kind, name: str) -> Any:
        """In a replay, return the request of the recorded step that is due next under this name, or None."""
        return None

    def cannot_compare(self, why: str) -> None:  # noqa: B027
        """Stop a replay, since its record lacks a part of a request. The decision is then not replayable."""

    @property
    def has_branches(self) -> bool:
        """Whether the decision has started a thread or a task, or has given work to a thread pool."""
        return self._branch_counts is not None

    def new_branch(self, parent: str, work: object) -> str:
        """Name a new task or thread. Each function is counted apart, so a library's helpers do not shift the others."""
        name = f"{parent}.{crc32(str(getattr(work, '__qualname__', '')).encode()) % 4096:x}"
        counts = self._branch_counts = self._branch_counts or Counter()
        counts[name] += 1
        return f"{name}-{counts[name]}"


class UnrecordedStep(BaseException):
    """Stops replayed code that asks for a step that was not recorded. It is no `Exception`, so no client retries."""


class IncompleteRecord(Exception):
    """Says what a replay would have to compare, and cannot. Its message quotes no payload."""


class StartUpTape(Tape):
    """Refuses every step while a replayed application starts, and from threads that belong to no decision."""

    is_replay = is_start_up = True

    def call(self, kind: Kind, request: LazyRequest, *_: Any, **__: Any) -> Any:
        raise UnrecordedStep(f"the {kind} {request().name} is not part of a decision, so it was not recorded")

    async def acall(self, kind: Kind, request: LazyRequest, *_: Any, **__: Any) -> Any:
        self.call(kind, request)
