"""What holds for a run, whichever tracker has it."""

import os
import shutil
from pathlib import Path

import pytest

import tracebench
from tests.support.cli import shares, states
from tests.support.recordings import files_holding, home, recorded


def as_colleague(cli, tmp_path):
    """Someone who has only the tracker's address and the team's public key."""
    cli("keys", "export", "--output", tmp_path / "team.pem")
    os.environ.update(
        TRACEBENCH_HOME=str(tmp_path / "other"), TRACEBENCH_TRUSTED_KEYS=str(tmp_path / "team.pem")
    )


@pytest.mark.slow
def test_the_same_job_gets_the_same_scores_then_is_sealed_after_the_fact(site, cli, tmp_path):
    Path("model.onnx").write_text("weights")
    config = {"seed": 3, "prompt": "Say {it}", "temperature": 0, "index_name": "docs"}
    with site.job(config) as job:
        job.log_model("model.onnx")
        job.log_table(["request", "output"], [["a", "b"], ["c", None]])
    audit = cli.audit(job.run, "--horizons", "0,30,365", "--attach")
    assert audit["decisions"] == 2
    assert [
        [value for name, value in each.items() if name.endswith("_pct")] for each in audit["horizons"]
    ] == [[75, 0, 66.667, 0, 75, 50, 0, 0]] * 3
    assert (
        cli.audit(job.run, "--horizons", "0,30,365")["horizons"] == audit["horizons"]
    )  # Attaching adds no evidence.
    assert cli.json("seal", job.run)["decisions"] == 2
    assert cli.json("seal", job.run)["decisions"] == 0
    as_colleague(cli, tmp_path)
    sealed = cli.audit(job.run, "--strict")
    assert (sealed["decisions"], states(sealed)["model"], states(sealed)["index"]) == (
        2,
        "preserved",
        "reference",
    )
    assert [each.request for each in tracebench.read_decisions(job.run)] == ["a", "c"]


@pytest.mark.slow
def test_a_colleague_audits_verifies_and_exports_and_the_owner_erases(site, cli, tmp_path):
    with site.job() as job:
        capsule, ids = recorded()
    assert capsule.attached
    shutil.rmtree("model")
    owner = str(home())
    as_colleague(cli, tmp_path)
    assert shares(cli.audit(job.run, "--strict", "--require", "365")) == [100] * 3
    assert cli.json("show", job.run, "--subject", "person-1")["decisions"][0]["id"] == ids[1]
    assert cli("export", job.run, "--output", "all.tar").code == 0
    assert cli.json("verify", "all.tar")["verdict"] == "verified"
    assert cli.json("replay", job.run, "--attach", code=1)["verdict"] == "not_replayable"

    os.environ["TRACEBENCH_HOME"] = owner
    assert cli("store", "hold", job.run, "--reason", "a case").code == 0
    cli("erase", job.run, "--subject", "person-1").refused(1, "legal hold")
    assert cli("store", "release", job.run).code == 0 and site.holds(b"question-1")
    assert cli.json("erase", job.run, "--subject", "person-1")["runs"][0]["decisions"] == [ids[1]]
    assert (
        not site.holds(b"question-1")
        and not files_holding(home(), b"question-1")
        and site.holds(b"question-2")
    )
    assert (cli.json("verify", job.run)["erased"], cli.audit(job.run)["erased"]) == (1, 1)


@pytest.mark.slow
def test_damage_is_found_and_repaired_and_a_strangers_key_is_not_trusted(site, cli, tmp_path):
    with site.job() as job:
        recorded()
    site.damage("ledger.log")
    assert cli.json("verify", job.run, code=1)["verdict"] == "failed"
    assert shares(cli.audit(job.run)) == [0] * 3
    assert cli.json("seal", job.run)["attached"]
    assert cli.json("verify", job.run)["verdict"] == "verified"
    os.environ["TRACEBENCH_HOME"] = str(tmp_path / "stranger")
    assert cli.json("verify", job.run, code=1)["verdict"] == "untrusted"
    assert not cli.audit(job.run, "--require", "30", code=1)["gate"]["passed"]
