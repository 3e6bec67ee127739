"""How a capture of model calls writes to a recorder: with a context of its own for each state of the model."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager

from tracebench.capsule.manifest import Piece
from tracebench.capsule.recorder import Recorder
from tracebench.evidence.record import Component, State
from tracebench.store.ingest import Ingest

Pieces = Mapping[Component, Piece]
_CONTEXTS_REMEMBERED = 1024
_IN_THE_REQUEST = (Piece(state=State.NOT_APPLICABLE, source="all that the model saw is in the request"),)


class CallWriter:
    def __init__(self, recorder: Recorder, replayer: str) -> None:
        self.recorder, self._replayer = recorder, replayer
        self._contexts: dict[Hashable, str] = {}

    def context(
        self, state: Hashable, store: Callable[[Ingest], Pieces], obstacles: Sequence[str] = ()
    ) -> str:
        """`store` runs only for a state not seen before. Obstacles are what could not be captured."""
        recorder = self.recorder
        key = (recorder._context_id, state, tuple(obstacles))
        if (known := self._contexts.get(key)) is None:
            recording, base = recorder._recording or recorder._not_started(), recorder._context
            with recording.storing() as ingest:
                own = {
                    part: base.components.get(part, _IN_THE_REQUEST)
                    for part in (Component.PROMPT, Component.INDEX)
                }
                for part, piece in store(ingest).items():
                    declared = [
                        each
                        for each in base.components.get(part, ())
                        if each.state is not State.NOT_APPLICABLE
                    ]
                    own[part] = (piece,) if part is Component.MODEL else (*declared, piece)
                reason = "; ".join(obstacles) or None
                if reason:
                    gap = Piece(state=State.MISSING, source=f"not captured: {reason}")
                    own[Component.CONFIG] = (gap, *own.get(Component.CONFIG, ()))
                known = recording.bind(base.but(own, replayer=self._replayer, not_replayable=reason))
            if len(self._contexts) >= _CONTEXTS_REMEMBERED:
                self._contexts.clear()
            self._contexts[key] = known
        return known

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

    def guard(self, doing: str) -> AbstractContextManager[None]:
        return self.recorder._guard(doing)


def held(ingest: Ingest, source: str, files: Mapping[str, bytes]) -> Piece:
    tree = ingest.tree({name: ingest.data(data) for name, data in files.items()})
    return Piece(state=State.PRESERVED, source=source, tree=tree)
