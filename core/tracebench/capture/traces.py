"""The traces that a job makes. One with no run is recorded as it ends. A run's own are sealed when the run ends."""

import json
import sys
import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from tracebench.capsule.format.manifest import Part
from tracebench.capsule.maintain.backfill import Backfill
from tracebench.capsule.write.recorder import open_writer
from tracebench.capsule.write.writer import RunWriter
from tracebench.capture.calls import is_inside_call
from tracebench.capture.pins import Pin, Pins
from tracebench.evidence.findings import Findings
from tracebench.evidence.record import Component, Decision, Evidence, RunIdentity
from tracebench.steps.tape import unrecorded
from tracebench.store.scratch import ScratchMap


class EndedTrace(ABC):
    """A trace that has just ended, and that its tracker has yet to store."""

    id: str
    run: Hashable
    """The key of the run that it was made in, or None."""
    is_recorded: bool
    """Whether it is part of a decision that is recorded already."""

    @abstractmethod
    def join(self, run: RunIdentity) -> None:
        """Have the tracker list it under the run that holds its decision, so that it is counted once."""

    @staticmethod
    @abstractmethod
    def reader(seen: Findings, pins: Sequence[Pin]) -> Any:
        """What `decision` needs. It is used for every trace until the job loads something else."""

    @abstractmethod
    def decision(self, reader: Any) -> Decision: ...


class Seen(NamedTuple):
    """What a job has shown of itself: its runtime, its seeds, and all that it has loaded."""

    runtime: Part
    seeds: Part | None
    pins: Mapping[Pin, range]
    """Each with the period in which it can have been in use."""

    def findings(self) -> Findings:
        found = Findings()
        found.need(Component.RUNTIME, self.runtime.as_evidence())
        if self.seeds:
            found.hint(Component.SEED, self.seeds.as_evidence())
        for pin, period in self.pins.items():
            if pin.component is Component.MODEL:
                found.absorb(pin.findings(), partial(replace, period=period))
            else:
                found.hint(pin.component, replace(pin.part.as_evidence(), period=period))
        return found

    def stored(self) -> dict[Evidence, Part]:
        parts = (self.runtime, self.seeds, *(part for pin in self.pins for part in pin.parts()))
        return {part.as_evidence(): part for part in parts if part}


def seen_by(writer: RunWriter, store: Pins, pins: Mapping[Pin, range], seeds: Mapping[str, str]) -> Seen:
    writer.note_imports()
    source = f"set by the job: {', '.join(f'{name}({value})' for name, value in seeds.items())}"
    held = store.store(Component.SEED, source, {"seeds.json": json.dumps(seeds).encode()}) if seeds else None
    return Seen(writer.context.components[Component.RUNTIME][0], held, pins)


class MadeTraces:
    """The ids of the traces that this process made for one run."""

    def __init__(self) -> None:
        self.every, self.unrecorded = ScratchMap(), ScratchMap()


class JobTraces:
    """The traces of this process."""

    def __init__(
        self,
        pins: Pins,
        seeds: Mapping[str, str],
        writer: Callable[[], RunWriter],
        is_own: Callable[[Hashable], bool],
    ) -> None:
        """`is_own` tells whether this process will seal a run when it ends."""
        self._pins, self._seeds, self._writer, self._is_own = pins, seeds, writer, is_own
        self._lock = threading.RLock()
        self._made: dict[Hashable, MadeTraces] = defaultdict(MadeTraces)
        self._latest: tuple[Hashable, Any, Backfill] | None = None

    def ended(self, trace: EndedTrace) -> None:
        if trace.run is not None and self._is_own(trace.run):
            self._note(trace.run, trace.id, trace.is_recorded)
        elif trace.is_recorded or not is_inside_call():
            with unrecorded():
                recorder = open_writer()
                if recorder and recorder.redact and not trace.is_recorded:
                    return  # Its spans may hold what the recorder redacts.
                writer = (trace.is_recorded and recorder) or self._writer()
                trace.join(writer.run.identity)
                if self._is_own(writer.run.identity.id):
                    self._note(writer.run.identity.id, trace.id, is_recorded=True)
                if not trace.is_recorded:
                    self._record(trace, writer)

    def _note(self, run: Hashable, trace_id: str, is_recorded: bool) -> None:
        with self._lock:
            self._made[run].every.add(trace_id, trace_id)
            if not is_recorded:
                self._made[run].unrecorded.add(trace_id)

    def _record(self, trace: EndedTrace, writer: RunWriter) -> None:
        try:
            with self._lock:
                pins = self._pins.periods(trace.run)
                state = writer, len(sys.modules), type(trace), tuple(pins.items()), tuple(self._seeds.items())
                if not self._latest or self._latest[0] != state:
                    seen = seen_by(writer, self._pins, pins, self._seeds)
                    digests_only = writer.settings.payloads == "digests"
                    backfill = Backfill(writer.recording(), seen.stored(), digests_only, writer.bind)
                    self._latest = state, trace.reader(seen.findings(), list(pins)), backfill
                _, reader, backfill = self._latest
                draft = backfill.draft(trace.decision(reader), ())
            writer.append([draft])
        except Exception as error:
            writer.drop(1, error)

    def forget(self, trace_ids: Iterable[str]) -> None:
        with self._lock:
            for trace_id in trace_ids:
                for made in self._made.values():
                    made.unrecorded.pop(trace_id)

    def take(self, run: Hashable) -> MadeTraces:
        with self._lock:
            return self._made.pop(run, None) or MadeTraces()
