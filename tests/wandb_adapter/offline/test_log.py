"""Killed runs, logs that cannot be read, and what a run in a folder did."""

import subprocess
from pathlib import Path

import pytest

from tests.support import warm
from tests.support.cli import states
from tests.support.sites import folder_of
from tracebench.evidence.names import Names
from tracebench.evidence.record import Component, Gap, State, User
from tracebench.trackers.interface import AccessOptions, open_run
from tracebench_wandb.offline.chunks import BLOCK, HEADER

KILLED_JOB = """
import os, signal, time, wandb
run = wandb.init(id="job", config={"seed": 1})
run.log({"early": wandb.Table(["request", "output"], [["a", 1]])})
run.log({"filler": "x" * 70_000})
while os.path.getsize(run.settings.sync_file) < 65_536:
    time.sleep(0.05)
for rows in ([["b", 2]], [["b", 2], ["c", 3]]):
    run.log({"eval/late": wandb.Table(["request", "output"], rows, log_mode="MUTABLE")})
os.kill(wandb.setup()._connection._proc._process.pid, signal.SIGKILL)
os.kill(os.getpid(), signal.SIGKILL)
"""


def evidence_of(folder):
    return open_run(str(folder), AccessOptions()).evidence(Names())


def causes(folder):
    return {each.gap for each in evidence_of(folder).blind_spots.values()}


def test_a_killed_run_says_so_and_keeps_what_it_logged(wandb, cli):
    assert subprocess.run([*warm.python(KILLED_JOB), "-c", KILLED_JOB], timeout=100).returncode == -9
    [folder] = Path("wandb").glob("offline-run-*")
    assert b"eval/late" not in (folder / "run-job.wandb").read_bytes()
    evidence = evidence_of(folder)
    *read, rest = evidence.decisions
    assert [each.request for each in read] == ["a", "b", "c"]
    assert [each.state for each in evidence.needs[Component.SEED]] == [State.STORED]
    assert [(each.state, each.gap) for each in rest.needs[Component.OUTPUT]] == [(State.UNKNOWN, Gap.KILLED)]
    assert causes(folder) == {Gap.KILLED}
    assert not [each for each in cli.audit(folder)["fixes"] if "restore access" in each["fix"]]
    assert cli("seal", folder).code == 0 and cli.json("verify", folder)["decisions"] == 3


def test_a_live_run_is_not_called_killed(wandb):
    with wandb.init() as run:
        assert causes(folder_of(run)) == {None}


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"something else", Gap.UNREAD_LOG),
        (lambda data: HEADER[:-1] + b"\1" + data[len(HEADER) :], Gap.UNREAD_LOG),
        (lambda data: data[: BLOCK + 50] + b"?" * (len(data) - BLOCK), Gap.UNREAD_LOG),
        (lambda data: data[: BLOCK + 50], Gap.KILLED),
        (lambda data: b"", Gap.KILLED),
    ],
    ids=["not a log", "newer format", "noise", "cut", "empty"],
)
def test_a_bad_log_affects_only_its_own_run(wandb, cli, damage, cause):
    for id in ("bad", "good"):
        with wandb.init(id=id, config={"seed": 1}) as run:
            run.config["long"] = "x" * 2 * BLOCK
    wandb.teardown()
    [log] = Path("wandb").glob("offline-*/run-bad.wandb")
    log.write_bytes(damage(log.read_bytes()))
    assert (causes(log.parent), causes(folder_of(run))) == ({cause}, set())
    found = {row["label"]["run"]["id"]: states(row["audit"]) for row in cli.json("audit", "wandb")["runs"]}
    assert (found["bad"]["model"], found["good"]["model"]) == ("unknown", "missing")
    assert "unknown" not in found["good"].values()


def test_a_run_reports_its_activity_and_the_later_runs_that_name_its_model(wandb):
    with wandb.init(name="earlier", config={"model": "net:latest"}):
        pass
    with wandb.init(name="first", job_type="train", settings=wandb.Settings(program="jobs/fit.py")) as maker:
        maker.log({"loss": 1, "_hidden": 1})
        maker.log({"loss": 2, "eval": {"auc": 0.5}, "t": wandb.Table(["a"], [[1]])})
        maker.log_artifact("weights.bin", "net", type="model")
    with wandb.init(name="elsewhere", project="other", config={"model": "net:v0"}):
        pass
    with wandb.init(name="scoring", config={"job": {"model": "net:v0"}}) as user:
        pass
    wandb.teardown()
    did = evidence_of(folder_of(maker)).activity
    assert (did.logged_model, did.used_model, did.metrics) == (True, False, ["eval.auc", "loss"])
    assert did.labels == ["first", "train", "fit.py"] and "net/weights.bin" in did.files
    users = open_run(str(folder_of(maker)), AccessOptions()).users()
    assert users.found == [User(str(folder_of(user)), "scoring")] and users.unseen
    did = evidence_of(folder_of(user)).activity
    assert (did.logged_model, did.used_model) == (False, True)
