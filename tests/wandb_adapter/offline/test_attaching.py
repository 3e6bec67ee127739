"""Writing to offline runs, and what a real `wandb sync` then uploads."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tracebench
from tests.support import warm
from tests.support.cli import shares, states
from tests.support.recordings import bind_all, files_holding, recorded
from tests.support.sites import folder_of, sync


@pytest.fixture
def server(wandb_server, wandb):
    return wandb_server


def failed_run(wandb):
    run = wandb.init(project="lab", name="march", tags=["prod"], config={"seed": 1})
    run.define_metric("loss", summary="min")
    run.log({"loss": 1, "t": wandb.Table(["request", "output", "subject"], [["who?", "you", 81.0]])})
    run.log({"loss": 2, "accuracy": 0.5})
    run.log_artifact("weights.bin", "net", type="model")
    run.finish(exit_code=3)
    wandb.teardown()
    return run


@pytest.mark.parametrize("synced_before", [False, True])
def test_attaching_leaves_the_log_and_the_runs_history_summary_and_state(server, wandb, cli, synced_before):
    folder = folder_of(run := failed_run(wandb))
    log = (folder / f"run-{run.id}.wandb").read_bytes()
    if synced_before:
        sync(folder)
    for command in (["seal"], ["audit-run", "--attach", "--horizons", "7"], ["audit-run", "--attach"]):
        assert cli(*command, folder).code == 0
    assert (folder / f"run-{run.id}.wandb").read_bytes() == log and len(list(folder.glob("*.wandb"))) == 2
    sync(folder)
    there = server.runs["lab", run.id]
    assert (there.state, there.name, there.tags, len(there.history)) == ("failed", "march", ["prod"], 2)
    assert (there.summary["loss"], there.summary["accuracy"], there.config["seed"]) == (
        {"min": 1},
        0.5,
        {"value": 1},
    )
    assert there.summary["tracebench/score.replayable_365d"] == 0
    assert "tracebench/score.replayable_7d" not in there.summary
    assert all(there.summary[f"tracebench/{key}"]["path"] in there.files for key in ("scores", "report"))
    capsule = server.artifact("lab", f"tracebench-capsule-{run.id}")
    assert capsule.ttl == -2 and sorted(Path(key).name for key in capsule.files) == [
        "capsule.json",
        "ledger.log",
    ]
    assert cli.json("show", f"team/lab/{run.id}", "--subject", "81")["verdict"] == "verified"


def test_a_capsule_survives_a_move_and_a_sync_and_erasure_follows_it(server, wandb, cli, tmp_path):
    with wandb.init(project="lab") as run:
        recorded()
    wandb.teardown()
    cli("audit-run", folder_of(run), "--attach")
    moved = shutil.copytree(folder_of(run), tmp_path / "elsewhere" / folder_of(run).name)
    shutil.rmtree("wandb")
    assert shares(cli.audit(moved, "--strict")) == [100] * 3
    sync(moved)
    assert shares(cli.audit(f"team/lab/{run.id}", "--strict")) == [100] * 3
    assert "is not on this machine" in cli("erase", "--subject", "person-0").out
    result = cli("erase", moved, "--subject", "person-0")
    assert result.code == 3 and "wandb sync" in result.out and not files_holding(moved, b"question-0")
    sync(moved)
    assert not any(b"question-0" in data for data in server.runs["lab", run.id].files.values())
    assert cli("erase", moved, "--subject", "person-0").code == 0
    assert cli.json("verify", f"team/lab/{run.id}")["erased"] == 1


def test_erasing_on_the_server_reaches_the_folder_that_was_synced(server, wandb, cli):
    with wandb.init(project="lab") as run:
        recorded()
    wandb.teardown()
    sync(folder_of(run))
    assert cli("erase", f"team/lab/{run.id}", "--subject", "person-0").code == 0
    assert not files_holding("wandb", b"question-0") and cli.json("verify", folder_of(run))["erased"] == 1


def test_folders_on_one_disk_share_one_copy_of_a_model(wandb):
    for _ in range(2):
        with wandb.init():
            recorded(weights=b"the same weights")
    copies = files_holding("wandb", b"the same weights")
    assert len(copies) == 2 and copies[0].samefile(copies[1])


def test_a_recording_may_outlive_its_run(wandb, cli):
    run = wandb.init()
    with tracebench.record(raise_errors=True) as rec:
        bind_all(rec)
        run.finish()
        rec.decisions(["late"], ["answer"], seed=1)
    assert shares(cli.audit(folder_of(run))) == [100] * 3


def test_a_resumed_run_has_the_capsules_of_every_attempt(wandb, cli):
    with wandb.init(id="job") as first:
        recorded(2)
    wandb.teardown()
    folder_of(first).rename(folder_of(first).with_name("offline-run-20200101_000000-job"))
    with wandb.init(id="job") as second:
        recorded(3, b"newer")
    assert cli.json("verify", folder_of(second))["decisions"] == 5
    assert len(cli.json("erase", "--subject", "person-1")["runs"][0]["decisions"]) == 2
    assert not files_holding("wandb", b"question-1")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_live_offline_run_is_audited_as_unknown_and_nothing_is_attached(wandb, cli):
    with wandb.init(project="lab") as run:
        assert "missing" not in states(cli.audit(folder_of(run))).values()
        cli("seal", folder_of(run)).refused(2, "is running")
    assert len(list(folder_of(run).glob("*.wandb"))) == 1


def job(code):
    return subprocess.run([*warm.python(code), "-c", code], capture_output=True, text=True, timeout=200)


def test_a_killed_job_shows_a_gap_until_seal_recovers_it(wandb, cli):
    job(
        """
import os, wandb, tracebench
from tests.support.recordings import bind_all
wandb.init(); rec = tracebench.record(); bind_all(rec); rec.decisions(["q"], ["a"], seed=1); os._exit(9)
""".replace("import os,", f"import sys; sys.path.append({str(Path(__file__).parents[3])!r})\nimport os,")
    )
    [folder] = Path("wandb").glob("offline-*")
    assert states(cli.audit(folder))["request_input"] == "unknown"
    assert cli.json("seal", folder)["recovered"] and cli.json("verify", folder)["decisions"] == 1


@pytest.mark.parametrize("ending", ["run.finish()", "pass", "import sys; sys.exit(4)"])
def test_autolog_seals_and_audits_a_plain_run_however_it_ends(server, wandb, cli, ending):
    done = job(f"""
import random, tracebench, wandb
tracebench.autolog()
random.seed(5)
run = wandb.init(project="lab", id="job", config={{"prompt": "Say {{it}}", "top_k": 3}})
run.log_artifact("weights.bin", "net", type="model")
run.log({{"t": wandb.Table(["request", "output"], [["a", "b"]])}})
{ending}
""")
    assert (done.returncode, done.stderr) == (4 if "exit" in ending else 0, "")
    [folder] = Path("wandb").glob("offline-*")
    found = states(cli.audit(folder))
    assert {
        found[part] for part in ("model", "prompt", "random_seed", "runtime_digest", "request_input")
    } == {"preserved"}
    sync(folder)
    there = server.runs["lab", "job"]
    assert there.state == ("failed" if "exit" in ending else "finished")
    assert there.summary["tracebench/audit.gaps"] == "index,batch_fingerprint"
