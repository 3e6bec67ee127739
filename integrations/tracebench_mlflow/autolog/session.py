"""One run's recording under the hooks, from its first decision to its attached audit."""

import sys
from collections.abc import Sequence
from functools import partial

from tracebench.capsule.write.faults import Faults
from tracebench.capsule.write.recorder import Recorder
from tracebench.capture.calls import CallWriter
from tracebench.capture.finishing import backfill_logged
from tracebench.config import Settings
from tracebench.evidence.findings import Findings
from tracebench.evidence.interface import ActiveRun
from tracebench.evidence.record import Component, RunEvidence
from tracebench_mlflow.autolog.pinning import Loaded
from tracebench_mlflow.run import MlflowRun


class Session:
    def __init__(self, run: ActiveRun | None, settings: Settings, faults: Faults) -> None:
        """With no run, as when the tracker is down, decisions are sealed into the local store."""
        self._run, self._settings = run, settings
        self.recorder = Recorder(settings, None, settings.segment_seconds, run, faults)
        self.writer = CallWriter(self.recorder, "mlflow")

    def finish(self, loaded: Sequence[Loaded], has_unseen_calls: bool) -> None:
        """Seal the run's traces, tables and logged models beside its recorded calls, and attach it all."""
        try:
            if has_unseen_calls:  # Calls that we cannot count stay in the denominator, as one.
                with self.writer.guard("count a call that is not recorded"):
                    self.writer.recording().drop(1)
            with self.writer.guard("seal what the run logged"):
                if self._run and isinstance(run := self._run.open(), MlflowRun):
                    sys.modules["mlflow"].flush_trace_async_logging()
                    stored = {evidence: part for each in loaded for evidence, part in each.evidence()}
                    read = partial(self._evidence, run, loaded)
                    backfill_logged(self.writer, self._run.open, read, stored, self._settings)
        finally:
            self.recorder.close()

    def _evidence(self, run: MlflowRun, loaded: Sequence[Loaded], seen: Findings) -> RunEvidence:
        for each in loaded:
            if each.component is Component.MODEL:
                seen.absorb(each.findings())
            else:
                seen.hint(each.component, each.part.as_evidence())
        pins = {uri: each.findings() for each in loaded for uri in each.uris}
        return run.evidence_with(self._settings.known_names(), seen, pins)
