"""Captured model calls: which call is the outermost, and how one is written to a run."""

import os
import sys
from collections.abc import Callable, Container, Generator, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any

from tracebench.capsule.format.entry import Subject
from tracebench.capsule.format.manifest import Context, Part
from tracebench.capsule.format.packed import Columns
from tracebench.capsule.write.writer import RunWriter
from tracebench.evidence.record import Component, Signal, State
from tracebench.store.ingest import Ingest

Parts = Mapping[Component, tuple[Part, ...]]
Request = tuple[str, str | None]
"""The tracker's name for a traced request, and its user if that is known yet."""
SHARED_GENERATOR = "the random state, which another thread's call drew from at the same time"
_CONTEXTS_REMEMBERED = 1024
_call: ContextVar[list[bool]] = ContextVar("tracebench_call")
"""Has an item while the outermost call runs, and one more for each piece of work that it gives to a thread.

It is a list so that a task that outlives the call sees its end.
"""


_running: dict[int, set[int]] = {}
os.register_at_fork(after_in_child=_running.clear)


def is_inside_call() -> bool:
    return bool(_call.get(None))


def work_shared_out() -> int:
    """How many pieces of work the outermost call has given to threads so far."""
    return len(_call.get()) - 1


def is_called_from(names: Container[str]) -> bool:
    """Whether any of these packages or modules is on this thread's stack."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if (module := str(frame.f_globals.get("__name__"))) in names or module.partition(".")[0] in names:
            return True
        frame = frame.f_back
    return False


@contextmanager
def outermost_call() -> Iterator[bool]:
    """Yield whether no captured call encloses this one. A model that calls another makes one decision, not two."""
    if is_inside_call():
        yield False
        return
    token = _call.set(running := [True])
    try:
        yield True
    finally:
        running.clear()
        _call.reset(token)


def inside_call(stream: Iterable[Any]) -> Generator[Any, Any, None]:
    """Pass on a model's stream. Its call is running only while it makes an item, since its reader may call other models."""
    source, ended = iter(stream), object()
    try:
        while True:
            with outermost_call():
                item = next(source, ended)
            if item is ended:
                return
            yield item
    finally:
        with outermost_call():
            getattr(source, "close", list)()


def submitting(submit: Callable[..., Any], pool: object, args: Any, kwargs: Any) -> Any:
    """Wraps a thread pool's `submit`, so that work which a model shares out is still inside its call."""
    return submit(*((_inside(args[0]), *args[1:]) if args and is_inside_call() else args), **kwargs)


def starting(start: Callable[..., Any], thread: Any, args: Any, kwargs: Any) -> Any:
    """Wraps `Thread.start` likewise. A pool's own threads serve other callers too."""
    if is_inside_call() and not is_called_from({"concurrent.futures.thread"}):
        thread.run = _inside(thread.run)
    return start(*args, **kwargs)


def _inside(work: Callable[..., Any]) -> Callable[..., Any]:
    (running := _call.get()).append(True)

    def run(*args: Any, **kwargs: Any) -> Any:
        token = _call.set(running)
        try:
            return work(*args, **kwargs)
        finally:
            _call.reset(token)

    return run


@contextmanager
def noting_overlap() -> Iterator[set[int]]:
    """Yield a set that is not empty if another thread's captured call ran at the same time. They share the global generators."""
    others: set[int] = set()
    _running[id(others)] = others
    for key, theirs in list(_running.items()):
        if theirs is not others:
            theirs.add(id(others))
            others.add(key)
    try:
        yield others
    finally:
        _running.pop(id(others), None)


class CallWriter:
    """Writes captured model calls to a run, with a context for each state of the model."""

    def __init__(self, run: RunWriter, enclosing: Callable[[], Request | None] = lambda: None) -> None:
        """`enclosing` gives the traced request that the caller is in the middle of, if any."""
        self.run, self._enclosing = run, enclosing
        self.keeps_payloads = run.settings.payloads == "full"
        self._contexts: dict[Hashable, str] = {}

    def context(
        self,
        replayer: str,
        state: Hashable,
        store: Callable[[Ingest], Parts],
        blockers: Sequence[str] = (),
        signals: Iterable[Signal] = (),
    ) -> str:
        """Return the id of the context for this model state.

        `store` is called only for a new state. `blockers` are the replay blockers: what could not be
        captured.
        """
        self.run.note_imports()
        key = (self.run.context_id, state, tuple(blockers))
        if (known := self._contexts.get(key)) is None:
            base, reason = self.run.context, "; ".join(blockers) or None
            with self.run.recording().ingesting() as ingest:
                own = {
                    component: _joined(component, base, parts) for component, parts in store(ingest).items()
                }
                if reason:
                    gap = Part(state=State.MISSING, source=f"not captured: {reason}")
                    own[Component.CONFIG] = (gap, *own.get(Component.CONFIG, ()))
                context = base.with_components(
                    own, replayer=replayer, not_replayable=reason, signals=sorted(signals)
                )
                known = self.run.bind(context)
            if len(self._contexts) >= _CONTEXTS_REMEMBERED:
                self._contexts.clear()
            self._contexts[key] = known
        return known

    def declare(self, component: Component, source: str, files: Mapping[str, bytes]) -> None:
        """Add these files to the context of later calls, beside what is captured from each call."""
        self.run.change(component, lambda ingest: held(ingest, source, files))

    def add(
        self,
        context: str,
        rows: Sequence[tuple[object, object, Subject]],
        seed: str,
        details: Sequence[object],
    ) -> list[str]:
        """Record rows of (request, output, subject) as one batch."""
        origin, user = self._enclosing() or (None, None)
        if user:
            rows = [(request, output, subject or user) for request, output, subject in rows]
        return self.run.add_batch(context, rows, seed, details, origin)

    def add_columns(self, context: str, batch: Columns, seed: str, traces: Sequence[str] = ()) -> None:
        """As `add`, for a batch that is held by column. `traces` are the tracker's records of this same call."""
        origin, user = self._enclosing() or (None, None)
        if user:
            batch = batch._replace(subjects=[each or user for each in batch.subjects])
        self.run.add_columns(context, batch, seed, origin, [each for each in traces if each != origin])


def _joined(component: Component, declared: Context, captured: tuple[Part, ...]) -> tuple[Part, ...]:
    """Combine declared and captured parts.

    A declared model is dropped, since the one in memory is what ran. A server's runtime comes first, since a replay
    looks for the job's own in the last part.
    """
    own = () if component is Component.MODEL else declared.components.get(component, ())
    parts = tuple(
        sorted((*own, *captured), key=lambda each: not (each.served and component is Component.RUNTIME))
    )
    return tuple(each for each in parts if each.state is not State.NOT_APPLICABLE) or parts[:1]


def held(ingest: Ingest, source: str, files: Mapping[str, bytes]) -> Part:
    tree = ingest.tree({name: ingest.data(data) for name, data in files.items()})
    return Part(state=State.PRESERVED, source=source, tree=tree)
