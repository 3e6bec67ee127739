"""The same behaviour on SQLite, PostgreSQL, a server with proxied artifacts, and an mlruns folder."""

import json
import shutil

from tests.support.cli import shares, snapshot, states
from tests.support.lab import every_store

pytestmark = every_store


def test_a_whole_run_is_read_and_left_as_it_was(lab, cli, tmp_path):
    prompt = lab.mlflow.genai.register_prompt(lab.name("prompt"), "Answer: {{question}}")
    with lab.run({"seed": 7, "batch_ids": [1, 2, 3], "threshold": 0.5}) as run:
        lab.log_model()
        lab.mlflow.genai.load_prompt(prompt.uri)
        lab.mlflow.log_text("vectors", "index/part-0")
        lab.trace(spans=[("RETRIEVER", {})])
        lab.mlflow.log_table({"request": ["a", "b"], "output": ["c", None]}, "decisions.json")
    before = snapshot(tmp_path)

    audit = cli.audit(run[:10])

    assert snapshot(tmp_path) == before
    assert (audit["decisions"], audit["profile"]["name"]) == (3, "rag")
    assert states(audit) == {
        "model": "stored",
        "prompt": "stored",
        "config": "preserved",
        "index": "stored",
        "random_seed": "preserved",
        "batch_fingerprint": "preserved",
        "runtime_digest": "stored",
        "request_input": "stored",
        "reference_output": "missing",
    }
    assert shares(audit) == [66.667] * 3
    assert shares(cli.audit(run, "--strict")) == [0] * 3


def test_an_alias_is_a_reference_and_a_deleted_version_is_lost(lab, cli):
    name, _ = lab.register(versions=2)
    by_alias = lab.run_with({"model_uri": f"models:/{name}@champion"})
    by_version = lab.run_with({"model_uri": f"models:/{name}/2"})
    assert states(cli.audit(by_alias))["model"] == "reference"
    assert states(cli.audit(by_version))["model"] == "stored"

    lab.client.delete_model_version(name, 2)

    assert states(cli.audit(by_alias))["model"] == "lost"
    assert states(cli.audit(by_version))["model"] == "lost"


def test_a_model_with_no_files_is_lost(lab, cli):
    with lab.run() as run:
        logged = lab.log_model()
    (weights := next(lab.folder_of(logged.model_id).glob("model.*"))).unlink()
    assert f"{weights.name} is gone" in cli.audit(run)["components"]["model"]["source"]
    shutil.rmtree(lab.folder_of(logged.model_id))
    assert states(cli.audit(run))["model"] == "lost"


def test_an_mlflow_2_model_is_found_and_missed(lab, cli):
    with lab.run() as run:
        lab.log_v2_model()
    audit = cli.audit(f"runs:/{run}/model")
    assert (states(audit)["model"], states(audit)["runtime_digest"]) == ("stored", "stored")
    shutil.rmtree(lab.folder_of(run) / "model")
    assert states(cli.audit(run))["model"] == "lost"


def test_a_deleted_run_counts_in_no_forecast_and_takes_no_report(lab, cli):
    run = lab.run_with({"seed": 1})
    lab.client.delete_run(run)
    audit = cli.audit(run[:12])
    assert "deleted" in audit["components"]["random_seed"]["source"]
    assert shares(audit, "control_coverage_pct") == [0, 0, 0]
    attached = cli("audit-run", run, "--attach")
    assert attached.code == 2 and "restore it first" in attached.err
    assert not list(lab.files.rglob(f"{run}/artifacts/tracebench"))


def test_attaching_twice_leaves_one_searchable_report(lab, cli):
    run = lab.run_with({"seed": 1})
    first = cli.audit(run, "--attach", "--horizons", "7")
    second = cli.audit(run, "--attach")

    assert second["components"] == first["components"]
    assert [each.path for each in lab.client.list_artifacts(run, "tracebench")] == [
        "tracebench/audit.html",
        "tracebench/audit.json",
        "tracebench/audit.md",
    ]
    assert json.loads((lab.folder_of(run) / "tracebench/audit.json").read_text()) == second
    [found] = lab.client.search_runs([lab.experiment], "tags.`tracebench.audit.replayable_365d` = 'none'")
    assert "tracebench.audit.replayable_7d" not in found.data.tags


def test_unknown_and_ambiguous_ids_are_refused(lab, cli):
    cli("audit-run", "0" * 32).refused(2, "there is no run")
    cli("audit-run", "models:/nothing@champion").refused(2, "not in the registry")
    firsts = [lab.client.create_run(lab.experiment).info.run_id[0] for _ in range(17)]
    cli("audit-run", max(firsts, key=firsts.count)).refused(2, "several runs")
