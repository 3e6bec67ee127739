import csv
import json
import os
import re
import shutil
import time
from pathlib import Path

import jsonschema
import pyarrow.parquet
import pytest
from markdown_it import MarkdownIt

import tracebench
from tests.support.cli import ROOT, snapshot
from tests.support.lab import every_store
from tests.support.recordings import flip, recorded
from tests.support.sites import folder_of
from tracebench.report.fleet_model import Fleet
from tracebench.store import instants


def audit(cli, *arguments, code=0):
    time.sleep(0.03)  # A file changed within the last clock tick is always read again.
    return cli.json("audit", *arguments, "--workers", "0", code=code)


def names(fleet):
    return sorted(row["label"]["run"]["name"] for row in fleet["runs"])


def audits(fleet):
    return [{**row["audit"], "as_of": 0} for row in fleet["runs"]]


def assert_equals_audit_run(cli, fleet, *options):
    alone = [cli.audit(row["label"]["locator"], *options) for row in fleet["runs"]]
    for training in filter(None, (each["training"] for each in alone)):  # A fleet does not search for uses.
        training.update(used_by=None, users=None, unseen_uses=None)
    # The commands in a fleet's report have RUN in place of each run's name and store.
    unnamed = re.sub(
        r"(tracebench (?:seal|replay|verify)) [^ `\"]+(?: --tracking-uri [^ `\"]+)?",
        r"\1 RUN",
        json.dumps(alone),
    )
    assert audits(fleet) == [{**each, "as_of": 0} for each in json.loads(unnamed)]
    for at, horizon in enumerate(fleet["horizons"]):
        for share, level in (
            ("replay_sufficient_pct", "replayable"),
            ("reconstructable_pct", "reconstructable"),
        ):
            shares = [(each["decisions"], each["horizons"][at][share]) for each in alone]
            assert horizon[f"{level}_decisions"] == sum(round(count * pct / 100) for count, pct in shares)
            assert horizon[f"{level}_runs"] == sum(pct == 100 for _, pct in shares)


def fill(lab):
    """One run of each kind, by name."""
    mlflow, (model, logged), runs = lab.mlflow, lab.register(), {}
    for name in ("alias-1", "alias-2", "version"):
        uri = f"models:/{model}" + ("/1" if name == "version" else "@champion")
        with lab.run({"model_uri": uri, "seed": 1, "batch_ids": "[1, 2]", "depth": 3}, run_name=name) as runs[
            name
        ]:
            mlflow.log_table({"request": ["a", "b"], "output": ["c", "d"]}, "t.json")
    with lab.run(run_name="input", tags={"stage": "prod"}) as runs["input"]:
        lab.client.log_inputs(runs["input"], models=[mlflow.entities.LoggedModelInput(logged.model_id)])
    with lab.run(run_name="traced") as runs["traced"]:
        runs["trace"] = lab.trace()
    with lab.run(run_name="capsule") as runs["capsule"]:
        recorded()
    runs["deleted"] = lab.run_with({"seed": 1}, run_name="deleted")
    lab.client.delete_run(runs["deleted"])
    return model, runs


@every_store
@pytest.mark.slow
def test_a_fleets_figures_are_audit_runs_on_the_first_pass_and_the_second(lab, cli):
    model, runs = fill(lab)
    if lab.kind != "folder":
        lab.client.link_traces_to_run([runs["trace"]], lab.run_with(run_name="linked"))
    assert_equals_audit_run(cli, before := audit(cli, lab.experiment))
    fleet = audit(cli, lab.experiment)
    assert (audits(fleet), fleet["horizons"]) == (audits(before), before["horizons"])
    assert fleet["unchanged_runs"] == fleet["run_count"] >= 8
    assert any("would not show" in note for note in fleet["notes"]) == (lab.kind == "server")
    [first, *_] = fleet["causes"]
    assert [first[key] for key in ("target", "runs", "decisions", "saves")] == [
        f"models:/{model}@champion",
        2,
        4,
        4,
    ]
    soonest = [(each["target"], each["basis"], each["runs"]) for each in fleet["calendar"]]
    assert soonest[0][1] == "fact" and (f"models:/{model}@champion", "scenario", 2) in soonest
    if lab.kind in ("sqlite", "folder"):
        assert {"alias-1", "alias-2", "input", "version"} < set(
            behind := names(audit(cli, f"models:/{model}"))
        )
        assert len(behind) == 5  # With the run that made it.


@pytest.mark.slow
def test_a_second_pass_misses_nothing_that_was_deleted_or_changed(lab, cli):
    model, runs = fill(lab)
    table, total = lab.folder_of(runs["alias-1"]) / "t.json", audit(cli, "all")["run_count"]
    blob = next(file for file in lab.files.rglob("blobs/sha256/*/*") if file.read_bytes() == b"weights")
    changes = [
        (1, lambda: flip(table)),
        (1, (lab.folder_of(runs["alias-2"]) / "t.json").unlink),
        (1, lambda: flip(blob)),
        (1, lambda: lab.client.delete_traces(lab.experiment, trace_ids=[runs["trace"]])),
        (1, lambda: lab.client.log_text(runs["input"], "Say {it}", "prompt.txt")),
        (1, lambda: lab.client.restore_run(runs["deleted"])),
        (5, next(lab.files.rglob("model.skops")).unlink),
        (3, lambda: lab.client.delete_model_version(model, 1)),
    ]
    for affected, change in changes:
        change()
        fleet = audit(cli, "all")
        assert fleet["unchanged_runs"] == total - affected, changes.index((affected, change))
        fresh = audit(cli, "all", "--fresh")
        assert (audits(fresh), fresh["unchanged_runs"]) == (audits(fleet), 0)
    assert_equals_audit_run(cli, fleet)
    assert audit(cli, "all", "--strict")["unchanged_runs"] == 0
    lab.sql("DELETE FROM runs WHERE run_uuid = ?", runs["deleted"])
    assert runs["deleted"] in audit(cli, "all")["notes"][0]


@pytest.mark.parametrize("lab", ["postgres"], indirect=True)
def test_an_experiment_with_no_run_or_no_trace_is_not_unknown(lab, cli):
    lab.run_with()
    fleet = audit(cli, lab.experiment, lab.client.create_experiment(lab.name("empty")))
    assert (fleet["run_count"], fleet["unknown_runs"]) == (1, 0)


def test_children_and_users_of_a_makers_files_are_behind_a_model(lab, cli):
    maker = lab.run_with(run_name="maker")
    lab.client.create_registered_model("credit")
    lab.client.create_model_version("credit", str(lab.files / "model"), maker)
    parent = lab.run_with({"model_uri": "models:/credit/1"}, run_name="parent")
    lab.run_with(run_name="child", tags={"mlflow.parentRunId": parent})
    lab.run_with({"model_uri": f"runs:/{maker}/model"}, run_name="by-run")
    lab.run_with(run_name="other")
    assert names(audit(cli, "models:/credit")) == ["by-run", "child", "maker", "parent"]


def test_runs_that_fail_the_gate_come_first_and_say_why(lab, cli):
    for name, params, count in (("passes", {"temperature": 0}, 3), ("fails", {}, 1)):
        with lab.run({"model": "gpt-4o", **params}, run_name=name):
            lab.mlflow.log_table({"request": ["a"] * count, "output": ["b"] * count}, "t.json")
    result = cli("audit", "all", "--require", "1", "--level", "reconstructable", "--profile", "tabular")
    first, second = result.out.partition("look at first\n")[2].splitlines()
    assert "fails the gate: config" in first and "gate" not in second


def test_an_audit_is_not_reused_once_a_horizon_has_come(lab, cli, monkeypatch):
    lab.run_with({"model": "gpt-4o"})
    audit(cli, "all")
    now = instants.now()
    for days, unchanged, basis in ((29, 1, "forecast"), (31, 0, "observed"), (0, 0, "forecast")):
        monkeypatch.setattr(instants, "now", lambda days=days: now + days * instants.DAY)
        fleet = audit(cli, "all")
        assert (fleet["unchanged_runs"], fleet["runs"][0]["audit"]["horizons"][0]["basis"]) == (
            unchanged,
            basis,
        )


@pytest.mark.slow
def test_filters_the_gate_attaching_and_sealing(lab, cli):
    _, runs = fill(lab)
    before = snapshot(".")
    overlapping = ("experiment-*", lab.experiment, "mlflow.db")
    assert names(audit(cli, *overlapping, "--name", "alias-*")) == ["alias-1", "alias-2"]
    assert (
        names(audit(cli, "mlflow.db", "--tag", "stage=prod"))
        == names(audit(cli, "all", "--tag", "stage"))
        == ["input"]
    )
    assert names(audit(cli, "all", "--filter", "params.seed = '1'", "--skip-deleted")) == [
        "alias-1",
        "alias-2",
        "version",
    ]
    assert audit(cli, "all", "--name", "capsule", "--since", "2020-01-01", "--require", "365")["gate"][
        "passed"
    ]
    assert audit(cli, "all", "--require", "365", code=1)["gate"]["reasons"] == [
        "6 runs did not pass (1 made no decisions)"
    ]
    cli("audit", "all", "--until", "2020-01-01", "--require", "1").refused(2, "no run to audit")
    cli("audit", "all", "--filter", "nonsense").refused(2, "--filter")
    cli("audit", "nothing").refused(2, "no experiment nothing")
    cli("audit", "models:/x@").refused(2, "models:/NAME@ALIAS")
    cli("audit", runs["input"]).refused(2, "use audit-run")
    cli("audit", "all", "mlruns").refused(2, "holds no W&B run")
    cli("audit", "mlruns/typo").refused(2, "no folder")
    cli("audit", "all", "--queue", "mlflow.db").refused(2, "another program's")
    cli("audit", "all", "--cluster", "127.0.0.1").refused(2, "tcp://HOST:8786")
    cli("audit", "all", "--output", "mlflow.db/x.html").refused(2, "not a folder")
    cli("audit", "models:/nothing").refused(2, "not in the registry")
    assert snapshot(".") == before

    fleet = audit(cli, "all", "--seal", "--attach", code=3)  # The deleted run takes nothing.
    assert (fleet["sealed_decisions"], fleet["failed_steps"]) == (7, 2)
    assert lab.client.get_run(runs["version"]).data.tags["tracebench.audit.replayable_365d"] == "all"
    assert_equals_audit_run(cli, fleet)


@pytest.mark.parametrize("lab", ["folder"], indirect=True)
def test_an_unreadable_run_is_one_unknown_row_in_every_format(lab, cli):
    hostile = "=1+1 | <img src=x> [a](b) \x1b[2J"
    lab.run_with({"model": hostile, "index_uri": "https://ml:hunter2@host/x"}, run_name=hostile)
    (lab.folder_of(lab.run_with()).parent / "meta.yaml").write_text("{")
    outputs = [
        part
        for suffix in ("json", "csv", "parquet", "md", "html", "txt")
        for part in ("--output", f"out.{suffix}")
    ]
    result = cli("audit", "mlruns", *outputs)
    assert result.code == 0 and "1 run could not be read" in result.err
    fleet = json.loads(Path("out.json").read_text())
    jsonschema.validate(fleet, schema := json.loads((ROOT / "docs/fleet.schema.json").read_text()))
    assert schema == Fleet.model_json_schema(mode="serialization") and (
        fleet["decisions"],
        fleet["unknown_runs"],
    ) == (0, 1)
    sheet, table = (
        list(csv.DictReader(Path("out.csv").read_text().splitlines())),
        pyarrow.parquet.read_table("out.parquet"),
    )
    assert list(sheet[0]) == table.column_names and len(sheet) == len(table) == 6
    assert sorted(
        (row["model"], row["replay_sufficient_pct"], row["run_name"][:2]) for row in sheet[::3]
    ) == [
        ("reference", "0.0", "'="),
        ("unknown", "", ""),
    ]
    page = MarkdownIt().enable("table").render(Path("out.md").read_text())
    assert "<img" not in page + Path("out.html").read_text() and "<a " not in page
    stored = [*Path().glob("out.*"), *Path(os.environ["TRACEBENCH_HOME"]).glob("fleet/*")]
    assert (
        not any(b"hunter2" in file.read_bytes() for file in stored)
        and "\x1b" not in Path("out.txt").read_text()
    )
    assert cli("audit", "mlruns", "--profile", "llm", "--require", "1").code == 1
    assert audit(cli, "mlruns", "--tag", "prod", "--require", "1", code=1)["unknown_runs"] == 1


@pytest.mark.parametrize("lab", ["server"], indirect=True)
def test_a_shared_model_is_looked_up_once_and_a_rate_limit_is_waited_out(lab, cli, faulty_proxy):
    model, logged = lab.register()
    for number in range(4):
        lab.run_with({"model_uri": f"models:/{model}@champion"}, run_name=f"user-{number}")
    refusals = [429]
    faulty_proxy.faults["runs/search"] = lambda: refusals.pop() if refusals else None
    start = time.monotonic()
    fleet = audit(
        cli, f"{faulty_proxy.uri}/#/experiments/{lab.experiment}", "--name", "user-*", "--max-rate", "4"
    )
    assert (
        time.monotonic() - start > 1.4
        and not refusals
        and [row["audit"]["components"]["model"]["state"] for row in fleet["runs"]] == ["reference"] * 4
    )
    shared = [path for path in faulty_proxy.paths if model in path or logged.model_id in path]
    assert shared and len(shared) == len(set(shared))
    faulty_proxy.faults["runs/search"] = 403
    cli("audit", lab.experiment, "--tracking-uri", faulty_proxy.uri).refused(3, "403")


def test_wandb_folders_and_projects(wandb_server, wandb, cli):
    with wandb.init(id="job", name="resumed", config={"seed": 1}, tags=["prod"]) as first:
        first.log_artifact("weights.bin", "net", type="model", aliases=["champion"])
    wandb.teardown()
    folder_of(first).rename(folder_of(first).with_name("offline-run-20200101_000000-job"))
    with wandb.init(id="job"):
        pass
    with wandb.init(dir="deep/er", name="capsule"), tracebench.record() as rec:
        rec.decision("q", "a")
    wandb.teardown()
    for unchanged in (0, 2):
        assert_equals_audit_run(cli, fleet := audit(cli, "."))
        assert (names(fleet), fleet["unchanged_runs"]) == (["capsule", "resumed"], unchanged)
    assert names(audit(cli, "wandb", "--tag", "prod")) == ["resumed"]
    [only] = Path("deep/er/wandb").glob("offline-run-*")
    shutil.copytree(only, only.with_name("backup"), symlinks=True)
    only.with_name("offline-run-best").symlink_to(only.name)
    for name, target in (("away", Path("wandb").resolve()), ("up", ".."), ("loop", "loop")):
        Path("deep", name).symlink_to(target)
    assert audits(audit(cli, "deep")) in (audits(fleet), audits(fleet)[::-1])
    shutil.rmtree(os.environ["WANDB_DATA_DIR"])
    assert_equals_audit_run(cli, audit(cli, "."))

    with wandb.init(project="lab", mode="online") as run:
        run.log_artifact("weights.bin", "net", type="model", aliases=["champion"])
    wandb_server.page_size = 2
    for number in range(4):
        wandb_server.add_run("lab", f"user-{number}", config={"model": {"value": "net:champion"}})
    wandb_server.requests.clear()
    fleet = audit(cli, "team/lab")
    assert wandb_server.requests["download"] <= 3  # The shared manifest, and the first run's own files.
    assert (
        fleet["run_count"],
        [each["runs"] for each in fleet["causes"] if each["target"] == "net:champion"],
    ) == (5, [4])
    assert_equals_audit_run(cli, fleet)
    cli("audit", "team/nothing").refused(2, "no project team/nothing")
