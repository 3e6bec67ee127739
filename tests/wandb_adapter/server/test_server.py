"""Runs on a server: the real SDK against the loopback stand-in."""

import os
import subprocess
from datetime import timedelta
from pathlib import Path

import pytest

from tests.support import warm
from tests.support.cli import shares, states
from tests.support.recordings import files_holding, recorded
from tests.support.sites import folder_of


@pytest.fixture
def online(wandb_server):
    import wandb

    Path("weights.bin").write_text("weights")
    return wandb


def model_of(cli, run):
    return cli.audit(f"team/lab/{getattr(run, 'id', run)}")["components"]["model"]


def test_artifacts_count_by_what_the_server_still_holds(wandb_server, online, cli):
    wandb_server.page_size, wandb_server.default_ttl = 2, 60 * 86400
    with online.init(project="lab", config={"optimizer": {"lr": 1}}) as maker:
        maker.log_artifact("weights.bin", "net", type="model", aliases=["champion"]).wait()
        for name in "abc":
            maker.log_artifact("weights.bin", name, type="dataset")
    with online.init(project="lab", config={"model": "net:champion"}) as user:
        user.use_artifact("net:champion")
    for name, value in (("alias", "net:champion"), ("version", "team/lab/net:v0"), ("other", "llama3:8b")):
        wandb_server.add_run("lab", name, config={"model": {"value": value}})
    assert states(cli.audit(folder_of(maker)))["model"] == "unknown"
    model = model_of(cli, maker)
    assert (model["state"], model["expiry_basis"][:4]) == ("preserved", "fact") and "default" in model[
        "warning"
    ]
    audit = cli.audit(f"{wandb_server.url}/team/lab/runs/{maker.id}/overview?nw=1")
    assert shares(audit, "artifact_coverage_pct") == [50, 25, 25]
    runs = [user, "version", "alias", "other"]
    assert [model_of(cli, run)["state"] for run in runs] == [
        "preserved",
        "preserved",
        "reference",
        "reference",
    ]
    wandb_server.delete_artifact(wandb_server.artifact("lab", "net:v0"))
    assert [model_of(cli, run)["state"] for run in (maker, user, "version")] == ["lost"] * 3


def test_an_alias_that_moved_to_a_later_version_no_longer_counts(wandb_server, online, cli):
    for weights in ("one", "two", "three"):
        Path("weights.bin").write_text(weights)
        with online.init(project="lab") as run:
            run.log_artifact("weights.bin", "net", type="model", aliases=["champion"])
    versions = wandb_server.versions("lab", "net")
    for days, version in zip((50, 40, 10), versions, strict=True):
        version.created -= timedelta(days=days)
    fields = {"config": {"model": {"value": "net:champion"}}, "summary": {"_runtime": 5}}
    wandb_server.add_run("lab", "early", created=versions[0].created + timedelta(days=1), **fields)
    wandb_server.add_run("lab", "late", created=versions[1].created + timedelta(days=1), **fields)
    assert "then v0" in model_of(cli, "early")["source"]
    assert model_of(cli, "late")["expiry_basis"] == "fact: the reference has already moved"


def test_every_logged_table_counts_and_a_long_one_is_read_from_its_artifact(online, cli):
    with online.init(project="lab") as run:
        run.log({"t": online.Table(["request", "output"], [[n, n] for n in range(10_500)])})
        run.log({"t": online.Table(["request", "output"], [["a", "b"]])})
    audit = cli.audit(f"team/lab/{run.id}")
    assert (audit["decisions"], shares(audit, "payload_complete_pct")[0]) == (10_501, 100)


def test_runs_share_one_version_of_their_blobs_whose_fate_enters_each_forecast(wandb_server, online, cli):
    wandb_server.default_ttl, paths = 86400, []
    for _ in range(2):
        with online.init(project="lab") as run:
            recorded()
        paths.append(f"team/lab/{run.id}")
    [blobs] = wandb_server.versions("lab", "tracebench-blobs")
    assert "team/lab/tracebench-blobs:v0" in str(wandb_server.runs["lab", run.id].summary)
    assert [shares(cli.audit(path)) for path in paths] == [[100] * 3] * 2
    cli("seal", folder_of(run)).refused(2, f"/lab/{run.id}")
    blobs.ttl = wandb_server.artifact("lab", f"tracebench-capsule-{run.id}").ttl = 60 * 86400
    audit = cli.audit(paths[1])
    assert shares(audit) == [100, 0, 0] and any("remove its TTL" in note for note in audit["notes"])
    wandb_server.delete_artifact(blobs)
    assert states(cli.audit(paths[0]))["model"] == "lost"
    assert cli("seal", paths[0]).code == 0 and shares(cli.audit(paths[0])) == [100] * 3
    assert len(cli.json("erase", "--subject", "person-0")["runs"]) == 2 and not files_holding(
        "wandb", b"question-0"
    )


def test_attaching_keeps_a_failed_runs_history_summary_and_state(wandb_server, online, cli):
    run = online.init(project="lab", config={"seed": 1})
    run.log({"loss": 0.5})
    cli("seal", f"team/lab/{run.id}").refused(2, "is running")
    run.finish(exit_code=1)
    there = wandb_server.runs["lab", run.id]
    summary, history = dict(there.summary), list(there.history)
    for command in (["seal"], ["audit-run", "--attach", "--horizons", "7"], ["audit-run", "--attach"]):
        assert cli(*command, f"team/lab/{run.id}").code == 0
    assert (there.state, there.history) == ("failed", history) and summary.items() <= there.summary.items()
    assert [key[-4:] for key in there.summary if "score.replayable" in key] == ["_30d", "_90d", "365d"]
    assert {each.ttl for each in there.logged} == {-2} and "tracebench/audit.html" in there.files


@pytest.mark.parametrize("fault", [401, 403, 429, 500, "empty"])
def test_what_could_not_be_read_is_unknown_never_missing(wandb_server, cli, fault):
    os.environ["WANDB_HTTP_TIMEOUT"] = "1"
    wandb_server.add_run("lab", "run")
    wandb_server.faults["RunLineage"] = fault
    assert model_of(cli, "run")["state"] == "unknown"
    wandb_server.faults["graphql"] = fault
    assert cli("audit-run", "team/lab/run").code == 3


def test_a_wrong_name_is_bad_input(wandb_server, cli):
    wandb_server.add_run("lab", "run")
    cli("audit-run", "team/lab/nothing").refused(2, "there is no run team/lab/nothing")
    cli("verify", "exports/2026/march.tar").refused(2, "neither a capsule file nor a run")
    cli("audit-run", "http://127.0.0.1:1/team/lab/runs/run").refused(2, "WANDB_BASE_URL")


def test_autolog_seals_an_online_run_that_just_ends(wandb_server, online, cli):
    code = """
import tracebench, wandb
tracebench.autolog()
run = wandb.init(project="lab", id="job")
run.log_artifact("weights.bin", "net", type="model")
run.log({"t": wandb.Table(["request", "output"], [["a", "b"]])})
"""
    done = subprocess.run([*warm.python(code), "-c", code], capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stderr, wandb_server.runs["lab", "job"].state) == (0, "", "finished")
    assert model_of(cli, "job")["source"].startswith("sealed: model artifact net:v0")
    assert wandb_server.runs["lab", "job"].summary["tracebench/score.replayable_30d"] == 0
