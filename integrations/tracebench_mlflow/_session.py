"""One run's recording under the hooks, from its first decision to its attached audit."""

import json
import sys
from collections.abc import Mapping, Sequence

from tracebench.capsule import artifacts, keys
from tracebench.capsule.capturing import CallWriter, held
from tracebench.capsule.faults import Faults
from tracebench.capsule.freezing import Freezer
from tracebench.capsule.manifest import Piece
from tracebench.capsule.reading import read_shelf
from tracebench.capsule.recorder import Recorder
from tracebench.capsule.recovery import unsealed
from tracebench.capsule.shelf import tracker_shelf
from tracebench.config import Settings
from tracebench.evidence.findings import Findings
from tracebench.evidence.interface import ActiveRun
from tracebench.evidence.record import Component, RunEvidence
from tracebench_mlflow._loaded import Loaded, as_evidence
from tracebench_mlflow._run import MlflowRun


class Session:
    def __init__(self, run: ActiveRun | None, settings: Settings, faults: Faults) -> None:
        """With no run, as when the tracker is down, decisions are sealed into the local store."""
        self._run, self._settings = run, settings
        self.recorder = Recorder(settings, None, settings.segment_seconds, run, faults)
        self.writer = CallWriter(self.recorder, "mlflow")

    def finish(self, loaded: Sequence[Loaded], seeds: Mapping[str, str]) -> None:
        """Seal the run's traces, tables and logged models beside its recorded calls, and attach it all."""
        try:
            with self.writer.guard("seal what the run logged"):
                if self._run and isinstance(run := self._run.open(), MlflowRun):
                    sys.modules["mlflow"].flush_trace_async_logging()
                    self._freeze(run, loaded, seeds)
        finally:
            self.recorder.close()

    def _freeze(self, run: MlflowRun, loaded: Sequence[Loaded], seeds: Mapping[str, str]) -> None:
        recording = self.writer.recording()
        self.recorder.seal()  # So that traces which repeat recorded calls can be told.
        with recording.storing() as ingest:
            own: dict[Component, Piece] = {Component.RUNTIME: artifacts.runtime_piece(ingest)}
            if seeds:
                source = f"set by the job: {', '.join(f'{name}({value})' for name, value in seeds.items())}"
                own[Component.SEED] = held(ingest, source, {"seeds.json": json.dumps(seeds).encode()})
            known = {as_evidence(piece): piece for piece in own.values()}
            known |= {evidence: piece for each in loaded for evidence, piece in each.evidence()}

            def evidence() -> RunEvidence:
                seen = Findings()
                for component, piece in own.items():
                    (seen.need if component is Component.RUNTIME else seen.hint)(
                        component, as_evidence(piece)
                    )
                for each in loaded:
                    if each.component is Component.MODEL:
                        seen.absorb(each.findings())
                    else:
                        seen.hint(each.component, as_evidence(each.piece))
                pins = {uri: each.findings() for each in loaded for uri in each.uris}
                return run.evidence_with(self._settings.known_names(), seen, pins)

            freezer, found = Freezer(recording, known, self._settings.payloads == "digests"), evidence()
            contents = read_shelf(tracker_shelf(self._run.open() if self._run else run), keys.load_trust())
            pending = unsealed(contents, iter(found.decisions), lambda: evidence().decisions, freezer.notes)
            for draft in freezer.drafts(pending, found.signals, ingest):
                recording.append([draft])
            if not any(segment.manifest.decisions for segment in contents.segments):
                recording.bind(freezer.context(found.needs, found.signals, ingest))
