"""Captured model calls: which call is the outermost, and how one is written to a run."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from tracebench.capsule.format.manifest import Context, Part
from tracebench.capsule.write.writer import RunWriter
from tracebench.evidence.record import Component, Signal, State
from tracebench.store.ingest import Ingest

Parts = Mapping[Component, tuple[Part, ...]]
_CONTEXTS_REMEMBERED = 1024
_call: ContextVar[list[bool]] = ContextVar("tracebench_call")
"""Holds [True] while the outermost call runs. It is a list so that a task that outlives the call sees its end."""


def is_inside_call() -> bool:
    return bool(_call.get(None))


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


class CallWriter:
    """Writes captured model calls to a run, with a context for each state of the model."""

    def __init__(self, run: RunWriter) -> None:
        self.run = run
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
        key = (self.run.context_id, state, tuple(blockers))
        if (known := self._contexts.get(key)) is None:
            base, reason = self.run.context, "; ".join(blockers) or None
            with self.run.recording().storing() as ingest:
                own = {
                    component: _joined(component, base, parts) for component, parts in store(ingest).items()
                }
                if reason:
                    gap = Part(state=State.MISSING, source=f"not captured: {reason}")
                    own[Component.CONFIG] = (gap, *own.get(Component.CONFIG, ()))
                context = base.but(own, replayer=replayer, not_replayable=reason, signals=sorted(signals))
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
        rows: Sequence[tuple[object, object, str | None]],
        seed: str,
        details: Sequence[object],
    ) -> list[str]:
        """Record rows of (request, output, subject) as one batch."""
        return self.run.add_batch(context, rows, seed, details)


def _joined(component: Component, declared: Context, captured: tuple[Part, ...]) -> tuple[Part, ...]:
    """Combine declared and captured parts.

    A declared model is dropped, since the one in memory is what ran.
    """
    parts = (*(() if component is Component.MODEL else declared.components.get(component, ())), *captured)
    return tuple(each for each in parts if each.state is not State.NOT_APPLICABLE) or parts[:1]


def held(ingest: Ingest, source: str, files: Mapping[str, bytes]) -> Part:
    tree = ingest.tree({name: ingest.data(data) for name, data in files.items()})
    return Part(state=State.PRESERVED, source=source, tree=tree)
