"""Writes watched calls to a run, with one stored context for each state of the model."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from tracebench.capsule.format.entry import Subject
from tracebench.capsule.format.manifest import Context, Part
from tracebench.capsule.format.packed import Columns
from tracebench.capsule.write.writer import RunWriter
from tracebench.evidence.capture_gap import CaptureGap
from tracebench.evidence.record import Component, Signal, State
from tracebench.store.ingest import Ingest
from tracebench.trackers.runs import TracedRequest

Parts = Mapping[Component, tuple[Part, ...]]
_CONTEXTS_REMEMBERED = 1024
_MAX_GAPS = 8
_MAX_GAP_SETS = 64
"""Each set of gaps needs a context of its own, and a few gaps can combine in very many ways."""
_OTHER_GAPS = CaptureGap(
    what=f"other gaps, past the limit of {_MAX_GAP_SETS} different sets in one run",
    fix="close the gaps that are named, and run the job again",
)


class CallWriter:
    """Adds two things to a `RunWriter`: a cache of contexts, and the traced request that a call is made in."""

    def __init__(
        self, run_writer: RunWriter, enclosing_request: Callable[[], TracedRequest | None] = lambda: None
    ) -> None:
        self.run_writer, self.faults, self._enclosing_request = (
            run_writer,
            run_writer.faults,
            enclosing_request,
        )
        self.keeps_payloads = run_writer.settings.payloads == "full"
        self._context_ids: dict[Hashable, str] = {}
        self._gap_sets: set[tuple[CaptureGap, ...]] = set()

    def context_id(
        self,
        replayer: str,
        state: Hashable,
        store_parts: Callable[[Ingest], Parts],
        gaps: Sequence[CaptureGap | str] = (),
        signals: Iterable[Signal] = (),
    ) -> str:
        """Return the id of the context for a model in this state. `store_parts` is called only if the state is new.

        `gaps` has all that could not be recorded. A text stands for a gap that rules out a replay, and has no line.
        """
        writer, kept = self.run_writer, self._bounded(gaps) if gaps else ()
        writer.note_imports()
        key = (writer.context_id, state, kept)
        if (context_id := self._context_ids.get(key)) is None:
            declared, reason = writer.context, "; ".join(each.what for each in kept if each.blocks) or None
            with writer.recording().ingesting() as ingest:
                parts = {
                    component: _with_declared(component, declared, captured)
                    for component, captured in store_parts(ingest).items()
                }
                context = declared.with_components(
                    parts, replayer=replayer, not_replayable=reason, gaps=kept, signals=sorted(signals)
                )
                context_id = writer.bind(context)
            if len(self._context_ids) >= _CONTEXTS_REMEMBERED:
                self._context_ids.clear()
            self._context_ids[key] = context_id
        return context_id

    def _bounded(self, gaps: Sequence[CaptureGap | str]) -> tuple[CaptureGap, ...]:
        """Return the gaps to store, in an order that does not depend on the decision. Those that block come first."""
        typed = {CaptureGap(what=each) if isinstance(each, str) else each for each in gaps}
        ordered = sorted(
            typed, key=lambda gap: (not gap.blocks, gap.file or "", gap.line or 0, gap.what, gap.fix)
        )
        kept = tuple(ordered[:_MAX_GAPS])
        if len(self._gap_sets) < _MAX_GAP_SETS:
            self._gap_sets.add(kept)
        return (
            kept if kept in self._gap_sets else (_OTHER_GAPS.model_copy(update={"blocks": kept[0].blocks}),)
        )

    def declare(self, component: Component, source: str, files: Mapping[str, bytes]) -> None:
        """Add these files to the context of every later call."""
        self.run_writer.change(component, lambda ingest: files_part(ingest, source, files))

    def add_rows(
        self,
        context_id: str,
        rows: Sequence[tuple[object, object, Subject]],
        seed: str,
        details: Sequence[object],
    ) -> None:
        """Record rows of (request, output, subject) as one batch."""
        trace_id, user = self._enclosing_request() or (None, None)
        if user:
            rows = [(request, output, subject or user) for request, output, subject in rows]
        self.run_writer.add_batch(context_id, rows, seed, details, trace_id)

    def add_columns(self, context_id: str, batch: Columns, seed: str, traces: Sequence[str] = ()) -> None:
        """Record a batch that is held by column. `traces` are the ids of the tracker's traces of this same call."""
        trace_id, user = self._enclosing_request() or (None, None)
        if user:
            batch = batch._replace(subjects=[subject or user for subject in batch.subjects])
        own_traces = [each for each in traces if each != trace_id]
        self.run_writer.add_columns(context_id, batch, seed, trace_id, own_traces)


def _with_declared(component: Component, declared: Context, captured: tuple[Part, ...]) -> tuple[Part, ...]:
    """Combine the parts that the job declared with those that were captured.

    A declared model is dropped, since the one in memory is what ran. A server's runtime comes first, since a replay
    looks for the job's own in the last part.
    """
    own = () if component is Component.MODEL else declared.components.get(component, ())
    parts = tuple(
        sorted((*own, *captured), key=lambda part: not (part.served and component is Component.RUNTIME))
    )
    return tuple(part for part in parts if part.state is not State.NOT_APPLICABLE) or parts[:1]


def files_part(ingest: Ingest, source: str, files: Mapping[str, bytes]) -> Part:
    """Store files, and return the part that holds them. `source` tells a reader where they came from."""
    tree = ingest.tree({name: ingest.data(data) for name, data in files.items()})
    return Part(state=State.PRESERVED, source=source, tree=tree)
