"""Real MLflow stores of each kind, and short ways to fill them."""

import json
import os
import shutil
import sqlite3
import tempfile
import uuid
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path
from queue import Queue

import pytest

PINNED = ["scikit-learn==1.5.0", "numpy==2.0.0"]
every_store = pytest.mark.parametrize("lab", ["sqlite", "postgres", "server", "folder"], indirect=True)


@cache
def classifier():
    from sklearn.linear_model import LogisticRegression

    return LogisticRegression(random_state=0).fit([[0.0], [1.0]], [0, 1])


class Lab:
    def __init__(self, kind, uri, files):
        import mlflow

        self.kind, self.uri, self.files, self.mlflow = kind, uri, files, mlflow
        mlflow.set_tracking_uri(uri)
        self.client = mlflow.MlflowClient()
        location = str(files) if kind == "postgres" else None
        self.experiment = self.client.create_experiment(self.name("experiment"), location)
        mlflow.set_experiment(experiment_id=self.experiment)

    @staticmethod
    def name(stem):
        return f"{stem}-{uuid.uuid4().hex[:8]}"

    @contextmanager
    def run(self, params=None, **options):
        with self.mlflow.start_run(**options) as run:
            if params:
                self.mlflow.log_params(params)
            yield run.info.run_id
            self.mlflow.flush_trace_async_logging()

    def run_with(self, params=None, **options):
        with self.run(params, **options) as run_id:
            return run_id

    def log_model(self, requirements=PINNED, **options):
        return self.mlflow.sklearn.log_model(
            classifier(), name="model", pip_requirements=requirements, **options
        )

    def log_v2_model(self):
        """The layout that MLflow 2 wrote: run artifacts, and a history tag."""
        with tempfile.TemporaryDirectory() as folder:
            self.mlflow.sklearn.save_model(classifier(), f"{folder}/model", pip_requirements=PINNED)
            self.mlflow.log_artifacts(f"{folder}/model", "model")
        self.mlflow.set_tag("mlflow.log-model.history", json.dumps([{"artifact_path": "model"}]))

    def register(self, versions=1, name=None):
        """A registered model whose alias `champion` is its last version."""
        name = name or self.name("credit")
        with self.run():
            logged = self.log_model()
        for _ in range(versions):
            self.mlflow.register_model(logged.model_uri, name)
        self.client.set_registered_model_alias(name, "champion", versions)
        return name, logged

    def trace(self, request="question", output="answer", spans=()):
        with self.mlflow.start_span("root") as root:
            root.set_inputs(request)
            for kind, attributes in spans:
                with self.mlflow.start_span(kind.lower(), span_type=kind, attributes=attributes):
                    pass
            if output is not None:
                root.set_outputs(output)
        return root.trace_id

    def folder_of(self, identifier):
        """Where a run's, model's or trace's files are on disk."""
        return (
            next(each for each in self.files.rglob(identifier) if each.parent.name != "outputs") / "artifacts"
        )

    def sql(self, statement, *values):
        with closing(sqlite3.connect(self.uri.removeprefix("sqlite:///"))) as database, database:
            return database.execute(statement, values).fetchall()


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    import mlflow
    from mlflow.store.db import utils

    # Each new store asks for this, and the answer takes running every migration's file.
    utils._get_latest_schema_revision = cache(utils._get_latest_schema_revision)
    file = tmp_path_factory.mktemp("template") / "mlflow.db"
    mlflow.MlflowClient(f"sqlite:///{file}").search_registered_models()
    return file


class _BriefQueue(Queue):
    """MLflow's trace exporter polls its queue once a second, and every flush waits for the next poll."""

    def get(self, block=True, timeout=None):
        return super().get(block, timeout and 0.03)


@pytest.fixture
def lab(request, tmp_path, monkeypatch):
    import mlflow

    monkeypatch.setattr("mlflow.tracing.export.async_export_queue.Queue", _BriefQueue)
    kind = getattr(request, "param", "sqlite")
    files = Path.cwd() / "mlruns"
    if kind == "sqlite":
        uri = f"sqlite:///{shutil.copy(request.getfixturevalue('empty_database'), Path.cwd() / 'mlflow.db')}"
    elif kind == "postgres":
        uri = request.getfixturevalue("postgres")
    elif kind == "server":
        uri, files = request.getfixturevalue("mlflow_server")
    else:
        os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
        uri = str(files)
    yield Lab(kind, uri, files)
    while mlflow.active_run():
        mlflow.end_run()
    mlflow.flush_trace_async_logging()
    mlflow.clear_active_model()
    mlflow.set_tracking_uri(None)
