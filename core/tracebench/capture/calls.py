"""How a capture of model calls writes to a recorder: with a context of its own for each state of the model."""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager

from tracebench.capsule.format.manifest import Context, Part
from tracebench.capsule.write.recorder import Recorder
from tracebench.capsule.write.recording import Recording
from tracebench.evidence.record import Component, Signal, State
from tracebench.store.ingest import Ingest

Parts = Mapping[Component, tuple[Part, ...]]
_CONTEXTS_REMEMBERED = 1024
_thread = threading.local()


def is_inside_call() -> bool:
    return bool(getattr(_thread, "is_inside", False))


@contextmanager
def outermost_call() -> Iterator[bool]:
    """A model that calls another makes one decision, not two."""
    was_inside, _thread.is_inside = is_inside_call(), True
    try:
        yield not was_inside
    finally:
        _thread.is_inside = was_inside


class CallWriter:
    def __init__(self, recorder: Recorder, replayer: str) -> None:
        self.recorder, self._replayer = recorder, replayer
        self._contexts: dict[Hashable, str] = {}

    def recording(self) -> Recording:
        return self.recorder._started()

    def context(
        self,
        state: Hashable,
        store: Callable[[Ingest], Parts],
        blockers: Sequence[str] = (),
        signals: Iterable[Signal] = (),
    ) -> str:
        """`store` runs only for a state not seen before. Replay blockers are what could not be captured."""
        key = (self.recorder._context_id, state, tuple(blockers))
        if (known := self._contexts.get(key)) is None:
            base, reason = self.recorder._context, "; ".join(blockers) or None
            with self.recording().storing() as ingest:
                own = {
                    component: _joined(component, base, parts) for component, parts in store(ingest).items()
                }
                if reason:
                    gap = Part(state=State.MISSING, source=f"not captured: {reason}")
                    own[Component.CONFIG] = (gap, *own.get(Component.CONFIG, ()))
                context = base.but(
                    own, replayer=self._replayer, not_replayable=reason, signals=sorted(signals)
                )
                known = self.recording().bind(context)
            if len(self._contexts) >= _CONTEXTS_REMEMBERED:
                self._contexts.clear()
            self._contexts[key] = known
        return known

    def declare(self, component: Component, source: str, files: Mapping[str, bytes]) -> None:
        """Calls from now on bind these files, beside what is captured of them."""
        self.recorder._change(component, lambda ingest: held(ingest, source, files))

    def add(
        self,
        context: str,
        rows: Sequence[tuple[object, object, str | None]],
        seed: str,
        details: Sequence[object],
    ) -> list[str]:
        """Rows are (request, output, subject)."""
        return self.recorder._add_batch(context, rows, seed, details)

    def drop(self, count: int, error: Exception) -> None:
        self.recorder._dropped(count, error)

    def warn(self, doing: str, why: str) -> None:
        self.recorder._faults.report(doing, why, always=True)

    def guard(self, doing: str) -> AbstractContextManager[None]:
        return self.recorder._faults.guard(doing)


def _joined(component: Component, declared: Context, captured: tuple[Part, ...]) -> tuple[Part, ...]:
    """What the job declared stays, but for its model: the one in memory is the one that ran."""
    parts = (*(() if component is Component.MODEL else declared.components.get(component, ())), *captured)
    return tuple(each for each in parts if each.state is not State.NOT_APPLICABLE) or parts[:1]


def held(ingest: Ingest, source: str, files: Mapping[str, bytes]) -> Part:
    tree = ingest.tree({name: ingest.data(data) for name, data in files.items()})
    return Part(state=State.PRESERVED, source=source, tree=tree)
