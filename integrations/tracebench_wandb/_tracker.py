"""The entry point: W&B run folders on disk, read with no account and no network."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from tracebench.errors import BadInput
from tracebench.evidence.interface import Access, TrackedRun, Tracker
from tracebench.evidence.names import Names
from tracebench.evidence.record import Component, RunEvidence, RunIdentity
from tracebench.store.folder import FolderObjects
from tracebench.store.objects import Objects
from tracebench_wandb._log import Log, log_in, read_log
from tracebench_wandb._reader import FolderReader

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


class FolderRun(TrackedRun):
    def __init__(self, log: Log) -> None:
        self._log = log
        self.identity = RunIdentity("wandb", log.id, log.name or log.id, str(log.folders[-1]))
        self.fixes = FIXES
        self.can_seal = False

    def evidence(self, names: Names) -> RunEvidence:
        return FolderReader(self._log, names).read()

    def attachments(self) -> Objects:
        return FolderObjects(self._log.folders[-1] / "files" / "tracebench")

    def labels(self) -> Mapping[str, str]:
        return {}

    def require_writable(self) -> NoReturn:
        raise BadInput("W&B runs can be audited, but nothing can be attached to them or sealed: use --output")

    def set_labels(self, labels: Mapping[str, str | None]) -> None:
        self.require_writable()

    def holder(self, holder_id: str) -> None:
        return None

    def current_holder(self) -> NoReturn:
        self.require_writable()


class WandbTracker(Tracker):
    def claims(self, locator: str) -> bool:
        return log_in(Path(locator)) is not None

    def open(self, locator: str, access: Access) -> TrackedRun:
        if (file := log_in(Path(locator))) is None:
            raise BadInput(f"'{locator}' is not a W&B run's folder, or its .wandb file")
        if access.own_process:
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        return FolderRun(read_log(file))
