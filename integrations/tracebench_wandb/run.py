"""`WandbRun`, the base of the three kinds of W&B run.

- `ServerRun` (server/run.py) is read and written through a W&B server.
- `FolderRun` (offline/run.py) is read from its folders on disk, outside its job.
- `LiveRun` (autolog/live_run.py) is still open in this process, and is written through the SDK.

The last two share `LocalRun`, which keeps attachments and labels in the run's folder.
"""

import json
import re
from abc import abstractmethod
from collections.abc import Collection, Mapping
from typing import Any

from tracebench.adapter.trackers import TrackedRun
from tracebench.evidence.findings import Findings
from tracebench.evidence.names import Names
from tracebench.evidence.record import Component, RunEvidence, Users
from tracebench.store import strict_json
from tracebench.store.blobs import digest_of
from tracebench.store.objects import Objects
from tracebench_wandb.evidence.reader import RunReader
from tracebench_wandb.evidence.source import CAPSULE_TYPE, NAMESPACE, RunSource

_LOG_TABLE = 'run.log({"decisions": wandb.Table(["request", "output"], rows)})'
FIXES = {
    Component.MODEL: 'run.log_artifact(model_path, "model", type="model")',
    Component.PROMPT: 'run.config["prompt"] = template',
    Component.CONFIG: "run.config.update(settings)",
    Component.INDEX: 'run.log_artifact(index_dir, "index", type="index")',
    Component.SEED: 'run.config["seed"] = seed',
    Component.BATCH: 'run.config["batch_ids"] = ids',
    Component.RUNTIME: "wandb.init(settings=wandb.Settings(x_save_requirements=True))",
    Component.REQUEST: _LOG_TABLE,
    Component.OUTPUT: _LOG_TABLE,
}
KEY_PREFIX = f"{NAMESPACE}/"
RUN_FILES_HOLDER = "run-files"
"""The id of the blob holder that is the folder `BLOBS_FOLDER` among the run's attachments."""
BLOBS_FOLDER = "store"
LABELS_FOLDER = "labels"
CAPSULE_NOTE = "Signed manifests and ledgers of a TraceBench capsule. Its payloads are among the run's files."
BLOBS_NOTE = "Holds the models that TraceBench capsules share. Do not delete it."
_SCORE_PREFIX = f"{KEY_PREFIX}score."
_SCORE_COLUMNS = {"replayable": "replay_sufficient_pct", "reconstructable": "reconstructable_pct"}
_NO_ARTIFACT = "uses of a model that is not in an artifact"
_LABEL_LIMIT = 1 << 16
_TABLE = "audit.table.json"


def capsule_artifact_name(run_id: str) -> str:
    return f"{CAPSULE_TYPE}-{re.sub(r'[^A-Za-z0-9_.-]', '_', run_id)}"[:128]


def read_label(labels: Objects, name: str) -> str:
    return labels.read(name, _LABEL_LIMIT).decode(errors="replace")


class WandbRun(TrackedRun):
    """A W&B run. A subclass says where its data is read from, and how attachments and labels are written."""

    has_unique_id = False
    fixes = FIXES
    _models: Collection[str] | None = None

    @abstractmethod
    def source(self) -> RunSource:
        """Return the run's data, for `RunReader` to turn into evidence."""

    def evidence(self, names: Names, findings: Findings | None = None) -> RunEvidence:
        reader = RunReader(self.source(), names, findings)
        evidence = reader.read()
        self._models = reader.models
        return evidence

    def users(self) -> Users | None:
        if self._models is None:
            self.evidence(Names())
        return self.users_of(self._models) if self._models else Users((), _NO_ARTIFACT)

    def users_of(self, models: Collection[str]) -> Users | None:
        """Find the runs that used these model artifacts, which this run logged."""
        return None

    def summary_changes(self, labels: Mapping[str, str | None], summary: Mapping[str, Any]) -> dict[str, Any]:
        """Turn labels into summary keys. An audit's labels also bring its scores, table and report."""
        changes: dict[str, Any] = {KEY_PREFIX + name: value for name, value in labels.items()}
        if labels.get("audit.as_of"):
            changes |= dict.fromkeys(key for key in summary if key.startswith(_SCORE_PREFIX))
            changes |= _audit_summary(self.attachments(), has_losses=bool(labels.get("audit.decisions")))
        return changes


def _audit_summary(files: Objects, has_losses: bool) -> dict[str, Any]:
    """Turn the attached audit into summary values: each score, a table of them all, and the HTML report."""
    horizons = json.loads(files.read("audit.json", strict_json.SIZE_LIMIT))["horizons"]
    columns = list(horizons[0])
    if has_losses:  # There is no share of an unknown number.
        horizons = [
            each | dict.fromkeys(name for name in columns if name.endswith("_pct")) for each in horizons
        ]
    table = json.dumps({"columns": columns, "data": [list(each.values()) for each in horizons]}).encode()
    if files.size(_TABLE) is None or files.read(_TABLE, strict_json.SIZE_LIMIT) != table:
        files.put(_TABLE, table)
    summary = {
        f"{_SCORE_PREFIX}{level}_{horizon['days']}d": horizon[column]
        for horizon in horizons
        for level, column in _SCORE_COLUMNS.items()
    }
    shape = {"ncols": len(columns), "nrows": len(horizons)}
    report = files.read("audit.html", strict_json.SIZE_LIMIT)
    summary[f"{KEY_PREFIX}scores"] = _media_value("table", _TABLE, table) | shape
    summary[f"{KEY_PREFIX}report"] = _media_value("html", "audit.html", report)
    return summary


def _media_value(kind: str, name: str, data: bytes) -> dict[str, Any]:
    path = f"{NAMESPACE}/{name}"
    return {"_type": f"{kind}-file", "path": path, "sha256": digest_of(data), "size": len(data)}
