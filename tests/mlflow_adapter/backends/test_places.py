"""Stores that have moved, and stores that MLflow would have changed."""

import os
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.cli import in_new_process, snapshot, states
from tracebench.adapter.trackers import AccessOptions
from tracebench.errors import BadInput
from tracebench_mlflow import locators
from tracebench_mlflow.backends.artifact_paths import local_path
from tracebench_mlflow.replayer import _download

in_folder = pytest.mark.parametrize("lab", ["folder"], indirect=True)


@in_folder
@pytest.mark.parametrize(
    "origin", ["/home/someone/mlruns", "file:///C:/Users/some%20one/mlruns", r"D:\ml\mlruns"]
)
@pytest.mark.slow
def test_a_moved_folder_is_read_from_inside(lab, cli, tmp_path, origin):
    name, _ = lab.register()
    with lab.run({"model_uri": f"models:/{name}/1"}) as run:
        lab.log_v2_model()
        lab.trace()
    moved = Path(shutil.move(lab.files, tmp_path / "copied here"))
    for file in [*moved.rglob("meta.yaml"), *moved.rglob("mlflow.artifactLocation")]:
        file.write_text(file.read_text().replace(str(lab.files), origin))
    shutil.rmtree(moved / ".trash")
    del os.environ["MLFLOW_ALLOW_FILE_STORE"]
    before = snapshot(tmp_path)

    found = states(cli.audit(run, "--tracking-uri", moved.as_uri()))

    assert (found["model"], found["request_input"]) == ("stored", "stored")
    assert snapshot(tmp_path) == before


@in_folder
def test_strays_and_broken_runs_do_not_spoil_the_rest(lab, cli):
    good, no_meta, garbled = (lab.run_with({"seed": 1}) for _ in range(3))
    (lab.files / "stray_model").mkdir()
    (lab.files / "stray_model/MLmodel").write_text("flavors: {}")
    (lab.folder_of(no_meta).parent / "meta.yaml").unlink()
    (lab.folder_of(garbled).parent / "meta.yaml").write_text("{[")
    assert states(cli.audit(lab.folder_of(good).parent))["random_seed"] == "preserved"
    cli("audit-run", no_meta).refused(2, no_meta, "no meta.yaml")
    cli("audit-run", garbled).refused(2, garbled, "malformed")


@in_folder
@pytest.mark.slow
def test_a_folder_is_read_without_mlflow_installed(lab, tmp_path):
    run = lab.run_with()
    (tmp_path / "mlflow.py").write_text("raise ImportError('not installed')")
    without = {**os.environ, "PYTHONPATH": str(tmp_path)}
    assert in_new_process("audit-run", run, env=without).code == 0
    refusal = in_new_process("audit-run", run, "--tracking-uri", "http://127.0.0.1:1", env=without)
    refusal.refused(2, "pip install '.[mlflow]'")


def test_a_database_moved_with_its_artifacts_is_read_whole(lab, cli, tmp_path):
    with lab.run() as run:
        lab.log_model()
    moved = tmp_path / "50% there?"
    moved.mkdir()
    shutil.copy("mlflow.db", moved / "old.db")
    shutil.move(lab.files, moved)
    assert states(cli.audit(run, "--tracking-uri", moved / "old.db"))["model"] == "stored"


def test_files_on_another_machine_are_unknown_not_lost(lab, cli):
    with lab.run() as run:
        lab.log_model()
    lab.sql(
        "UPDATE logged_models SET artifact_location = replace(artifact_location, ?, '/far/away')",
        str(lab.files),
    )
    lab.sql("UPDATE runs SET artifact_uri = replace(artifact_uri, ?, '/far/away')", str(lab.files))
    found = states(cli.audit(run))
    assert [found[part] for part in ("model", "prompt", "runtime_digest")] == ["unknown"] * 3


@pytest.mark.parametrize("lab", ["server"], indirect=True)
def test_proxied_files_without_their_server_are_unknown(lab, cli):
    with lab.run() as run:
        lab.log_model()
    model = cli.audit(run, "--tracking-uri", f"sqlite:///{lab.files}/mlflow.db")["components"]["model"]
    assert model["state"] == "unknown" and "server's URL" in model["source"]


OLDER = "UPDATE alembic_version SET version_num = '4465047574b1'"
NEWER = "UPDATE alembic_version SET version_num = 'ffffffffffff'"


@pytest.mark.parametrize(
    ("changes", "phrases"),
    [
        ([OLDER, "DROP TABLE trace_tags"], ["older schema 4465047574b1", "table trace_tags differs"]),
        ([NEWER, "ALTER TABLE runs RENAME end_time TO ended"], ["newer or unknown", "table runs differs"]),
        (["DROP TABLE spans"], ["lacks its table spans"]),
        (["DROP TABLE alembic_version"], ["not an MLflow database"]),
    ],
)
@pytest.mark.parametrize("flags", [(), ("--attach",)])
def test_a_distant_schema_is_refused_and_unchanged(lab, cli, tmp_path, changes, phrases, flags):
    run = lab.run_with()
    [(current,)] = lab.sql("SELECT version_num FROM alembic_version")
    for change in changes:
        lab.sql(change)
    before = snapshot(tmp_path)
    cli("audit-run", run, *flags).refused(2, *phrases, *([current] if len(changes) > 1 else []))
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    "changes",
    [
        [OLDER, "DROP TABLE assessments", "DROP TABLE webhooks", "ALTER TABLE runs DROP deleted_time"],
        [NEWER, "CREATE TABLE novelties (id TEXT)", "ALTER TABLE runs ADD novelty TEXT"],
    ],
)
def test_a_neighbouring_schema_is_read_and_never_migrated_or_written(lab, cli, tmp_path, changes):
    name, _ = lab.register()
    with lab.run({"model_uri": f"models:/{name}/1"}) as run:
        lab.trace()
    expected = cli.audit(run)["components"]
    for change in changes:
        lab.sql(change)
    before = snapshot(tmp_path)

    assert cli.audit(run)["components"] == expected
    cli("seal", run).refused(2, "can be read, but not written")
    with pytest.raises(BadInput, match="would migrate"):
        _download(f"models:/{name}/1", tmp_path / "model", AccessOptions(lab.uri))
    assert snapshot(tmp_path) == before


def test_a_database_in_wal_mode_gains_no_files(lab, cli, tmp_path):
    run = lab.run_with()
    copy = shutil.copy("mlflow.db", tmp_path / "wal.db")
    with closing(sqlite3.connect(copy)) as database:
        database.execute("PRAGMA journal_mode=WAL")
    before = snapshot(tmp_path)
    cli.audit(run, "--tracking-uri", f"sqlite:///{copy}")
    assert snapshot(tmp_path) == before


def test_a_mistyped_registry_is_unknown_and_not_created(lab, cli, tmp_path):
    run = lab.run_with({"model_uri": "models:/credit/1"})
    os.environ["MLFLOW_REGISTRY_URI"] = "sqlite:///typo/registry.db"
    assert states(cli.audit(run))["model"] == "unknown"
    assert not Path("typo").exists()


@pytest.mark.parametrize(
    ("uri", "phrase"),
    [
        ("sqlite:///typo/mlflow.db", "does not exist"),
        ("sqlite://mlflow.db", "mistyped"),
        ("sqlit:///mlflow.db", "not a tracking URI"),
        ("localhost:5000", "not a tracking URI"),
        ("http://", "not a server's address"),
        ("http://127.0.0.1:port", "not a server's address"),
        ("postgresql+nodriver://127.0.0.1/db", "not a database URI"),
        ("mlrnus", "does not exist"),
        (".", "not an mlruns folder"),
    ],
)
def test_a_mistyped_uri_creates_nothing(cli, uri, phrase):
    cli("audit-run", "abcd", "--tracking-uri", uri).refused(2, phrase)
    assert not os.listdir()


@pytest.mark.slow
def test_with_no_store_at_all_none_is_made():
    in_new_process("audit-run", "abcd").refused(2, "--tracking-uri")
    assert not os.listdir()


@pytest.mark.parametrize(
    ("uri", "path"),
    [
        ("file:///a%20b/c", "/a b/c"),
        ("file:///C:/x", "C:/x"),
        ("file:./mlruns", "./mlruns"),
        (r"C:\x\y", "C:/x/y"),
        ("s3://bucket/x", None),
        ("mlflow-artifacts:/1", None),
    ],
)
def test_local_paths_are_told_from_remote_ones(uri, path):
    assert local_path(uri) == path


@given(st.text("0123456789abcdef", min_size=32, max_size=32), st.sampled_from(["", "/artifacts", "?x=1"]))
def test_a_run_is_found_in_every_spelling(run, tail):
    spellings = [run.upper(), f"runs:/{run}/a/b", f"https://host/prefix/?o=1#/experiments/1/runs/{run}{tail}"]
    assert {locators.parse(each).run for each in spellings} == {run}
    assert locators.parse(spellings[2]).tracking_uri == "https://host/prefix"


@given(st.text())
def test_any_text_is_parsed_or_declined(text):
    target = locators.parse(text)
    assert target is None or re.fullmatch("[0-9a-f]+", target.run or "0")


def test_an_artifact_root_that_is_not_made_yet_is_empty_and_takes_a_report(lab, cli, tmp_path):
    experiment = lab.client.create_experiment("elsewhere", str(tmp_path / "artifacts"))
    run = lab.client.create_run(experiment).info.run_id
    assert states(cli.audit(run, "--attach"))["model"] == "missing"
    assert (tmp_path / "artifacts" / run / "artifacts/tracebench/audit.json").exists()
