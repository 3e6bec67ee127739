"""The four states of proof, and what follows from each."""

import os
import shutil
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import tracebench
from tests.support.cli import ROOT, shares
from tests.support.recordings import home, recorded
from tracebench.capsule.format.verdicts import Reason
from tracebench.capture.job import JobCapture
from tracebench.environment import differences
from tracebench.environment.runtime import describe_runtime
from tracebench.replay.interface import NotReplayable
from tracebench.replay.predictions import PredictionReplayer

ROWS = np.linspace(0, 1, 8).reshape(4, 2)


@pytest.fixture
def run(watched):
    """Two models, with four decisions each."""
    with watched() as run:
        for labels in ([0, 0, 1, 1], [1, 0, 1, 0]):
            LogisticRegression().fit(ROWS, labels).predict_proba(ROWS)
    return run


@pytest.fixture
def replay_with(cli, monkeypatch):
    def replay(run, load, *flags):
        with monkeypatch.context() as patch:
            patch.setattr(PredictionReplayer, "load", load)
            return cli("replay", run, "--attach", *flags)

    return replay


def other_model(*_):
    return LogisticRegression().fit(ROWS, [1, 1, 0, 1])


def stopped_by(code):
    def load(*_):
        raise NotReplayable(code, "why")

    return load


def standing(lab, cli, run):
    """The state, the exit codes of the gate without and with `--proved`, and the tag of the score."""
    state, tags = cli.audit(run)["proof"]["state"], lab.client.get_run(run).data.tags
    assert (
        tags["tracebench.audit.proof"] == state
        and f"Proof: {state}" in cli("audit-run", run).out.splitlines()[0]
    )
    codes = [cli("audit-run", run, "--require", "365", *flags).code for flags in ([], ["--proved"])]
    return state, *codes, tags["tracebench.audit.replayable_365d"]


def test_decisions_that_the_user_chose_do_not_prove_a_run_or_pass_its_gate(lab, cli, run):
    assert (
        standing(lab, cli, run) == ("untried", 1, 1, "all")
        and f"tracebench replay {run} --tracking-uri " in cli.audit(run)["proof"]["next"]
    )
    ids = [each.id for each in tracebench.read_decisions(run)]
    cli.json("replay", run, "--attach", "--decision", ids[0])
    assert standing(lab, cli, run) == ("untried", 1, 1, "all")
    cli.json("replay", run, "--attach", "--decision", ids[7])
    assert "2 of 8 decisions replayed" in cli.audit(run)["summary"]
    assert standing(lab, cli, run) == ("untried", 1, 1, "all")
    assert cli.audit(run, "--require", "365", "--level", "reconstructable")["gate"]["passed"]
    assert not cli.json("audit", "all", "--require", "365", "--workers", "0", code=1)["gate"]["passed"]
    cli.json("replay", run, "--attach")
    assert standing(lab, cli, run) == ("proved", 0, 0, "all") and cli.audit(run)["proof"]["replayed"] == 8
    fleet = cli.json("audit", "all", "--require", "365", "--proved", "--workers", "0")
    assert fleet["proofs"] == {"proved": 1} and "Proof: 1 proved" in fleet["summary"]


@pytest.mark.parametrize(
    ("load", "expected"),
    [
        (other_model, ("failed", 1, 1, "none")),
        (stopped_by(Reason.UNSEALED_CODE), ("failed", 1, 1, "none")),
        (stopped_by(Reason.NEEDS_TRUST), ("untried", 1, 1, "all")),
        (stopped_by(Reason.OUT_OF_MEMORY), ("untried", 1, 1, "all")),
    ],
)
def test_only_a_failure_that_lies_in_the_capsule_fails_the_gate_until_it_is_cleared(
    lab, cli, run, replay_with, load, expected
):
    assert replay_with(run, load).code == 1
    assert standing(lab, cli, run) == expected
    cli.json("replay", run, "--attach")
    assert standing(lab, cli, run) == ("proved", 0, 0, "all")


def test_only_the_recorded_runtime_clears_a_divergence(lab, cli, run, replay_with, monkeypatch):
    replay_with(run, other_model)
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(differences, "processor", lambda: "another")
        assert cli.json("replay", run, "--attach")["verdict"] == "exact"
    assert cli.audit(run)["proof"]["state"] == "failed"


def test_show_verify_and_an_export_state_a_divergence(cli, run, replay_with):
    first = next(tracebench.read_decisions(run)).id
    replay_with(run, other_model, "--decision", first)
    assert "Proof: failed" in cli("export", run, "--decision", first, "--output", "one.tar").out
    for target in (run, "one.tar"):
        for command in ("show", "verify"):
            assert "its replay FAILED: 1 decision diverged" in cli(command, target).out
    assert [each["replay"] for each in cli.json("show", run, "--limit", "2")["decisions"]] == [
        "diverged",
        None,
    ]


def test_a_failed_proof_opens_the_headline_of_a_run_and_of_a_fleet(cli, run, replay_with):
    replay_with(run, other_model)
    assert cli("audit-run", run).out.startswith("Proof: failed (8 decisions diverged). At 365 days")
    assert cli.json("audit", "all", "--workers", "0")["summary"].startswith("Proof: 1 failed.")


def test_a_random_sample_proves_only_if_it_is_large_enough_and_only_the_capsules_it_was_drawn_from(
    lab, cli, watched
):
    model = LogisticRegression().fit(ROWS, [0, 0, 1, 1])
    with watched() as run:
        model.predict(np.tile(ROWS, (10, 1)))
    states = []
    for size in (19, 20):
        cli.json("replay", run, "--attach", "--sample", size)
        states.append(cli.audit(run)["proof"]["state"])
    assert states == ["untried", "proved"]
    tracebench.autolog()
    with lab.run(run_id=run):
        model.predict(np.tile(ROWS, (10, 1)))
    assert "covers the other 40" in cli.audit(run, "--require", "365", code=1)["proof"]["summary"]


def test_erasures_leave_the_score_and_renew_the_attached_audit_until_no_decision_is_left(lab, cli, run):
    cli.json("replay", run, "--attach")
    first, *others = [each.id for each in tracebench.read_decisions(run)]
    cli.json("erase", run, "--decision", first)
    attached = lab.mlflow.artifacts.load_dict(f"runs:/{run}/tracebench/audit.json")
    assert (attached["decisions"], attached["erased"], attached["proof"]["of"]) == (7, 1, 7)
    assert "7 of 7 decisions have" in attached["summary"] and "1 erased decision" in attached["summary"]
    assert standing(lab, cli, run) == ("proved", 0, 0, "all")
    for decision in others:
        cli.json("erase", run, "--decision", decision)
    assert standing(lab, cli, run) == ("no_replayer", 1, 1, "none")
    assert cli("audit-run", run, "--require", "1", "--level", "reconstructable").code == 1


def test_an_erasure_hides_neither_a_failure_nor_a_gap(cli, run, replay_with):
    first = next(tracebench.read_decisions(run)).id
    replay_with(run, other_model, "--decision", first)
    cli.json("erase", run, "--decision", first)
    assert cli.audit(run, "--require", "1", code=1)["proof"]["state"] == "failed"
    with tracebench.record() as rec:
        for name in ("prompt", "config", "index", "random_seed", "batch_fingerprint"):
            rec.absent(name)
        rec.artifact("model", __file__)
        ids = [rec.decision(request, "yes") for request in ("kept", "erased", threading.Lock())]
    for decision in ids[1:]:
        cli.json("erase", rec.capsule, "--decision", decision)
    audit = cli.audit(rec.capsule, "--require", "1", code=1)
    assert (audit["erased"], audit["decisions"], shares(audit)) == (1, 2, [50] * 4)


def test_seal_renews_the_tags_of_a_run_whose_models_are_gone(lab, cli, run):
    cli.json("replay", run, "--attach")
    for folder in (*home().rglob("blobs"), *Path.cwd().parent.rglob("blobs")):
        shutil.rmtree(folder, ignore_errors=True)
    cli("seal", run)
    assert standing(lab, cli, run) == ("untried", 1, 1, "none")


def test_a_bare_recording_scores_whole_and_says_that_nothing_can_replay_it(cli):
    capsule, _ = recorded()
    cli("replay", capsule, "--attach")
    audit = cli.audit(capsule, "--require", "365")
    assert "3 of 3" in audit["summary"] and "nothing can replay" in audit["summary"]
    assert audit["proof"]["state"] == "no_replayer" and "autolog()" in audit["proof"]["next"]
    cli("audit-run", capsule, "--proved").refused(2, "--require")


def test_decisions_that_nothing_can_replay_keep_a_run_from_being_proved_or_strictly_exact(lab, cli, watched):
    with watched() as run:
        LogisticRegression().fit(ROWS, [0, 0, 1, 1]).predict(ROWS)
        JobCapture.current().runs.writer().run_writer.drop(20, OSError())
    assert [cli("replay", run, "--attach", *flags).code for flags in ([], ["--strict"])] == [0, 1]
    assert "nothing can replay 20 more" in cli.audit(run)["proof"]["summary"]


def test_the_headline_counts_only_those_that_diverged(cli, run, monkeypatch):
    real = LogisticRegression.predict_proba
    monkeypatch.setattr(LogisticRegression, "predict_proba", lambda *given: real(*given) + np.eye(4, 1))
    assert cli("replay", run).out.startswith("diverged: 2 of 8 diverged")


def test_a_package_is_compared_whatever_its_build_is_called(monkeypatch):
    monkeypatch.setattr(differences, "installed_packages", lambda: {"xgboost": "3.0.5", "rich": "2"})
    recorded = {**describe_runtime(), "packages": {"xgboost-cpu": "3.2.0", "rich": "1"}}
    assert differences.package_differences(recorded, ["xgboost"]) == ("xgboost 3.2.0 -> 3.0.5",)


def test_a_released_verdict_proves_nothing(cli):
    with tarfile.open(ROOT / "tests/frozen/released-verdict.tar.gz") as sample:
        sample.extractall(filter="data")
    os.environ["TRACEBENCH_TRUSTED_KEYS"] = "key.pem"
    [folder] = Path("store/runs").iterdir()
    audit = cli.audit(folder)
    assert (audit["replay"]["verdict"], audit["proof"]["state"]) == ("exact", "untried")
