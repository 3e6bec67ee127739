"""`audit` over a SQLite store, beside a loop of `get_run` and `list_artifacts`, and then through a server."""

import os
import shutil
import sqlite3
import uuid
from contextlib import closing, redirect_stderr
from functools import partial
from pathlib import Path

import mlflow
from sklearn.linear_model import LogisticRegression

from benchmarks.harness import SCALE, medians, peak_megabytes, row
from tests.support.servers import serving_mlflow
from tracebench.cli.main import run

client = mlflow.MlflowClient()
with mlflow.start_run():
    model = LogisticRegression().fit([[0], [1]], [0, 1])
    mlflow.sklearn.log_model(
        model, name="model", registered_model_name="credit", pip_requirements=["numpy==2.0.0"]
    )
client.set_registered_model_alias("credit", "champion", 1)
experiment = mlflow.set_experiment("fleet").experiment_id
with mlflow.start_run() as first:
    mlflow.log_params(
        {"model_uri": "models:/credit@champion", "seed": 0, **{f"option_{n}": n for n in range(8)}}
    )
    mlflow.log_metrics({"loss": 0.1, "accuracy": 0.9})
    mlflow.log_text("numpy==2.0.0\nscikit-learn==1.5.0\n", "requirements.txt")
    mlflow.log_text("Answer: {question}", "prompt.txt")
ids = [first.info.run_id]


def grow_to(count):
    """Copies the run that MLflow logged, row by row and file by file, with its own id, seed and time."""
    with closing(sqlite3.connect("mlflow.db")) as database, database:
        while len(ids) < count:
            ids.append(new := uuid.uuid4().hex)
            for table in ("runs", "params", "tags", "metrics", "latest_metrics"):
                for cells in database.execute(
                    f"SELECT * FROM {table} WHERE run_uuid = ?", ids[:1]
                ).fetchall():
                    copy = [cell.replace(ids[0], new) if isinstance(cell, str) else cell for cell in cells]
                    database.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(copy))})", copy)
            database.execute(
                "UPDATE params SET value = ? WHERE run_uuid = ? AND key = 'seed'", [len(ids), new]
            )
            database.execute(
                "UPDATE runs SET start_time = start_time + ? WHERE run_uuid = ?", [len(ids), new]
            )
            shutil.copytree(Path("mlruns", experiment, ids[0]), Path("mlruns", experiment, new))


def audit(*options):
    with open(os.devnull, "w") as quiet, redirect_stderr(quiet):
        assert run(["audit", "fleet", "--output", "fleet.txt", *options]) == 0


def loop():
    for run_id in ids[::SCALE]:
        client.get_run(run_id)
        client.list_artifacts(run_id)


def through_a_server(count):
    """Serves the same store. Both passes run in one process, and the server has one worker."""
    with closing(sqlite3.connect("mlflow.db")) as database, database:
        for table, column in (("runs", "artifact_uri"), ("logged_models", "artifact_location")):
            statement = f"UPDATE {table} SET {column} = replace({column}, ?, 'mlflow-artifacts:')"
            database.execute(statement, [str(Path("mlruns").resolve())])
    Path("mlruns").rename("files")
    with serving_mlflow(Path.cwd()) as uri:
        served = partial(audit, "--tracking-uri", uri, "--workers", "0")
        works = [f"Second pass through a server, per run of {count:,}", "… once the store has any trace"]
        for work in works if SCALE == 1 else works[:1]:
            [first_pass] = medians(partial(served, "--fresh"), repeats=1)
            [second_pass] = medians(served, repeats=3 if SCALE == 1 else 1)
            assert f"{count:,} unchanged" in Path("fleet.txt").read_text()
            taken = second_pass._replace(megabytes=None)  # This process holds more than the audit.
            row(work, taken.each_of(count), "The first pass", first_pass.each_of(count), faster=10)
            other = mlflow.MlflowClient(uri)
            other.end_trace(other.start_trace("request", experiment_id="0").trace_id)
            mlflow.flush_trace_async_logging()


if __name__ == "__main__":
    grow_to(count := 1000 * SCALE)
    [first_pass, looping] = medians(lambda: audit("--fresh"), loop, repeats=3 if SCALE == 1 else 1)
    [second_pass] = medians(audit, repeats=3 if SCALE == 1 else 1)
    assert f"{count:,} unchanged" in Path("fleet.txt").read_text()
    for work, taken, options, target in (
        (f"Fleet audit, per run of {count:,}", first_pass, ["--fresh"], 3),
        ("… a second pass", second_pass, [], 5),
    ):
        peak = peak_megabytes("-m", "tracebench", "audit", "fleet", "--output", "fleet.json", *options)
        peer = "A loop of `get_run` and `list_artifacts`"
        row(work, taken._replace(megabytes=peak).each_of(count), peer, looping.each_of(1000), faster=target)
    through_a_server(count)
