"""Records the traces that a job makes. A trace outside any run is recorded as it ends, and a run's when the run ends."""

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
from tracebench.capture.pins import Pin, Pins
from tracebench.evidence.findings import Findings
from tracebench.evidence.record import Component, Decision, Evidence, RunIdentity
from tracebench.process.activity import note_call
from tracebench.steps.context import is_inside_call, unrecorded
from tracebench.store.scratch import ScratchMap


class EndedTrace(ABC):
    """A trace that has just ended, and that its tracker has not stored yet."""

    id: str
    run_key: Hashable
    """The key of the run that the trace was made in, or None."""

    @abstractmethod
    def assign_to(self, run: RunIdentity) -> None:
        """Have the tracker list the trace under the run that holds its decision, so that it is counted once."""

    @staticmethod
    @abstractmethod
    def make_reader(in_job: Findings, pins: Sequence[Pin]) -> Any:
        """Return the argument for `to_decision`. It is reused for every trace until the job loads something else."""

    @abstractmethod
    def to_decision(self, reader: Any) -> Decision: ...


class JobFacts(NamedTuple):
    """The evidence that only the job itself can see: its runtime, its seeds, and the models and prompts that it loaded."""

    runtime: Part
    seeds: Part | None
    periods: Mapping[Pin, range]
    """Each model and prompt, with the period in which it can have been in use."""

    def findings(self) -> Findings:
        findings = Findings()
        findings.need(Component.RUNTIME, self.runtime.as_evidence())
        if self.seeds:
            findings.hint(Component.SEED, self.seeds.as_evidence())
        for pin, period in self.periods.items():
            if pin.component is Component.MODEL:
                findings.absorb(pin.findings(), partial(replace, period=period))
            else:
                findings.hint(pin.component, replace(pin.part.as_evidence(), period=period))
        return findings

    def stored_parts(self) -> dict[Evidence, Part]:
        doubted = [pin.doubted for pin in self.periods if pin.component is Component.PROMPT]
        parts = (
            self.runtime,
            self.seeds,
            *(part for pin in (*self.periods, *doubted) for part in pin.parts()),
        )
        return {part.as_evidence(): part for part in parts if part}


class RunTraces:
    """The ids of the traces that this process made in one run, to be checked against those that the tracker lists."""

    def __init__(self) -> None:
        self.every, self.unrecorded = ScratchMap(), ScratchMap()
        self.has_foreign = False
        """Whether the tracker has listed a trace that is not among the `unrecorded`."""
        self._is_listing_whole = True

    def check_off(self, decision: Decision) -> bool:
        """Note that the tracker lists this decision. Return whether it is for this process to record."""
        self._is_listing_whole &= decision.origin is not None
        is_own = bool(self.unrecorded.pop(decision.origin or "")) or not decision.spans
        self.has_foreign |= not is_own
        return is_own

    def count_lost(self) -> int:
        """Count the traces that the tracker never listed."""
        return len(self.unrecorded) if self._is_listing_whole else 0


class JobTraces:
    """The traces of this process."""

    def __init__(
        self,
        pins: Pins,
        seeds: Mapping[str, str],
        writer: Callable[[], RunWriter],
        drop: Callable[[int], None],
        is_own_run: Callable[[Hashable], bool],
    ) -> None:
        """`is_own_run` tells whether this process will finish a run when it ends. `drop` counts traces with no writer."""
        self._pins, self._seeds, self._writer, self._is_own_run = pins, seeds, writer, is_own_run
        self._drop = drop
        self.in_decisions: set[str] = set()
        """The ids of the open traces that are being recorded as part of a decision."""
        self._lock = threading.RLock()
        self._by_run: dict[Hashable, RunTraces] = defaultdict(RunTraces)
        self._cached_reader: tuple[Hashable, Any, Backfill] | None = None

    def job_facts(self, writer: RunWriter, periods: Mapping[Pin, range]) -> JobFacts:
        writer.note_imports()
        seeds, part = dict(self._seeds), None
        if seeds:
            source = f"set by the job: {', '.join(f'{name}({value})' for name, value in seeds.items())}"
            part = self._pins.store(Component.SEED, source, {"seeds.json": json.dumps(seeds).encode()})
        return JobFacts(writer.context.components[Component.RUNTIME][0], part, periods)

    def on_end(self, trace: EndedTrace) -> None:
        note_call()
        is_recorded = trace.id in self.in_decisions
        self.in_decisions.discard(trace.id)
        if trace.run_key is not None and self._is_own_run(trace.run_key):
            self._remember(trace.run_key, trace.id, is_recorded)
        elif is_recorded or not is_inside_call():
            with unrecorded():
                recorder = open_writer()
                if recorder and recorder.redact and not is_recorded:
                    return  # The trace's spans may hold values that the recorder would redact.
                try:
                    writer = (is_recorded and recorder) or self._writer()
                    trace.assign_to(writer.run.identity)
                    if self._is_own_run(writer.run.identity.id):
                        self._remember(writer.run.identity.id, trace.id, is_recorded=True)
                except Exception:
                    if not is_recorded:
                        self._drop(1)
                    raise
                if not is_recorded:
                    self._record(trace, writer)

    def _remember(self, run_key: Hashable, trace_id: str, is_recorded: bool) -> None:
        with self._lock:
            self._by_run[run_key].every.add(trace_id, trace_id)
            if not is_recorded:
                self._by_run[run_key].unrecorded.add(trace_id)

    def _record(self, trace: EndedTrace, writer: RunWriter) -> None:
        try:
            with self._lock:
                periods = self._pins.periods(trace.run_key)
                key = writer, len(sys.modules), type(trace), *periods.items(), *self._seeds.items()
                if not self._cached_reader or self._cached_reader[0] != key:
                    facts = self.job_facts(writer, periods)
                    digests_only = writer.settings.payloads == "digests"
                    backfill = Backfill(writer.recording(), facts.stored_parts(), digests_only, writer.bind)
                    self._cached_reader = key, trace.make_reader(facts.findings(), list(periods)), backfill
                _, reader, backfill = self._cached_reader
                draft = backfill.draft(trace.to_decision(reader), ())
            writer.append([draft])
        except Exception as error:
            writer.drop(1, error)

    def forget(self, trace_ids: Iterable[str]) -> None:
        """Stop expecting traces that the job has deleted."""
        with self._lock:
            for trace_id in trace_ids:
                for traces in self._by_run.values():
                    traces.unrecorded.pop(trace_id)

    def take(self, run_key: Hashable) -> RunTraces:
        with self._lock:
            return self._by_run.pop(run_key, None) or RunTraces()
