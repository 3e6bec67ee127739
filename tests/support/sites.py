"""One job, logged to each place that a run can be: MLflow, a W&B folder, a W&B server, a folder synced to one."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.recordings import files_holding, flip

KINDS = ["mlflow", "wandb-folder", "wandb-server", "wandb-synced"]


def folder_of(run):
    return Path(run.dir).parent


def sync(*folders):
    environment = {name: value for name, value in os.environ.items() if name != "WANDB_MODE"}
    command = [sys.executable, "-m", "wandb", "sync", *map(str, folders)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def wandb(tmp_path):
    """The SDK, offline."""
    for name in ("DATA", "CACHE", "CONFIG"):
        os.environ[f"WANDB_{name}_DIR"] = str(tmp_path / name.lower())
    os.environ.update(WANDB_MODE="offline", WANDB_SILENT="true", WANDB_CONSOLE="off")
    import wandb

    Path("weights.bin").write_text("weights")
    yield wandb
    wandb.teardown()


class MlflowSite:
    def __init__(self, lab):
        self.lab = lab

    @contextmanager
    def job(self, config=None):
        mlflow = self.lab.mlflow

        def log_table(columns, rows):
            mlflow.log_table(dict(zip(columns, map(list, zip(*rows, strict=True)), strict=True)), "t.json")

        with self.lab.run(config) as run_id:
            mlflow.log_text("numpy==2.0.0", "requirements.txt")  # W&B does this unasked.
            yield SimpleNamespace(run=run_id, log_table=log_table, log_model=mlflow.log_artifact)

    def holds(self, needle):
        return bool(files_holding(self.lab.files, needle))

    def damage(self, name):
        flip(next(self.lab.files.rglob(name)), 20)


class WandbSite:
    def __init__(self, kind, server):
        self.kind, self.server = kind, server

    @contextmanager
    def job(self, config=None):
        import wandb

        mode = "online" if self.kind == "wandb-server" else "offline"
        with wandb.init(project="lab", config=config, mode=mode) as run:
            job = SimpleNamespace(
                run=f"team/lab/{run.id}",
                log_table=lambda columns, rows: run.log({"t": wandb.Table(columns, rows)}),
                log_model=lambda path: run.log_artifact(path, "net", type="model"),
            )
            yield job
        wandb.teardown()
        if self.kind == "wandb-folder":
            job.run = str(folder_of(run))
        elif self.kind == "wandb-synced":
            sync(folder_of(run))
            shutil.rmtree(folder_of(run))

    def holds(self, needle):
        holders = [*self.server.runs.values(), *self.server.artifacts]
        stored = [data for each in holders for data in each.files.values()]
        return bool(files_holding("wandb", needle)) or any(needle in data for data in stored)

    def damage(self, name):
        if self.kind == "wandb-folder":
            return flip(next(Path("wandb").glob(f"offline*/**/{name}")), 20)
        for run in self.server.runs.values():
            for key in (key for key in run.files if key.endswith(name)):
                run.files[key] = run.files[key][:20] + bytes([run.files[key][20] ^ 1]) + run.files[key][21:]
        return None


@pytest.fixture(params=KINDS)
def site(request):
    if request.param == "mlflow":
        return MlflowSite(request.getfixturevalue("lab"))
    return WandbSite(request.param, request.getfixturevalue("wandb_server"))
