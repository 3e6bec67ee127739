"""Reports each trace as it ends, before MLflow's export queue can drop it."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from tracebench.adapter.hooks import EndedTrace, Pin
from tracebench.evidence.findings import Findings
from tracebench.evidence.record import Component, Decision, Evidence, RunIdentity
from tracebench_mlflow.backends.interface import SOURCE_RUN, Trace, from_millis
from tracebench_mlflow.evidence.traces import LINKED_PROMPTS, TraceReader


class _PinResolver:
    """Resolves URIs from the pins that the job has loaded, so that no request waits for the tracker."""

    def __init__(self, pins: Sequence[Pin]) -> None:
        self._pins = {uri: pin for pin in pins for uri in pin.uris}

    def resolve(
        self, component: Component, value: str, source: str, siblings: Mapping[str, str]
    ) -> Findings | None:
        return pin.findings() if (pin := self._pins.get(value)) else None

    def linked_prompts(self, tags: Mapping[str, str], holder: str) -> list[Evidence]:
        return [
            (pin.doubted if link.get("is_doubted") else pin).part.as_evidence()
            for link in json.loads(tags[LINKED_PROMPTS])
            if (pin := self._pins.get(f"prompts:/{link['name']}/{link['version']}"))
        ]


class MlflowTrace(EndedTrace):
    """A trace that MLflow still has in memory."""

    def __init__(self, trace: Any) -> None:
        self._info, self._spans = trace.info, list(trace.span_dict.values())
        self.id, self.run_key = trace.info.trace_id, trace.info.trace_metadata.get(SOURCE_RUN)

    def assign_to(self, run: RunIdentity) -> None:
        if run.tracker == "mlflow":
            self._info.trace_metadata.setdefault(SOURCE_RUN, run.id)

    @staticmethod
    def make_reader(in_job: Findings, pins: Sequence[Pin]) -> TraceReader:
        return TraceReader(in_job, _PinResolver(pins))

    def to_decision(self, reader: TraceReader) -> Decision:
        info = self._info
        trace = Trace(self.id, "", from_millis(info.request_time), True, info.trace_metadata, info.tags)
        return reader.decision(trace, [span.to_dict() for span in self._spans])
