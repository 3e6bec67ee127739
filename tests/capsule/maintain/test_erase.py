import os
import shutil

import pytest

import tracebench
from tests.support.cli import snapshot, states
from tests.support.recordings import die, files_holding, fork, home, recorded, wait


def test_a_subject_is_erased_from_every_run_and_the_rest_verifies(cli):
    (first, ids), (second, _), (without, _) = recorded(), recorded(), recorded(1)
    cli("export", first, "--output", "march.tar")
    before = snapshot(home())
    assert len(cli.json("erase", "--subject", "person-1", "--dry-run")["runs"]) == 2
    assert snapshot(home()) == before

    result = cli.json("erase", "--subject", "person-1")

    [report] = [each for each in result["runs"] if each["run"]["id"] == first.run_id]
    assert (report["decisions"], report["batch_partners"]) == ([ids[1]], [ids[0], ids[2]])
    assert "march.tar" in result["other_copies"][0]
    assert not files_holding(home(), b"question-1") and not files_holding(home(), b"answer-1")
    assert [cli.json("verify", each)["erased"] for each in (first, second, without)] == [1, 1, 0]
    assert [each.request for each in tracebench.read_decisions(first)] == ["question-0", None, "question-2"]
    found = states(audit := cli.audit(first))
    assert (audit["decisions"], audit["erased"], found["batch_fingerprint"]) == (2, 1, "erased")
    assert found["request_input"] == found["model"] == "preserved"
    cli("show", first, "--subject", "person-1").refused(2, "erased")
    assert cli.json("erase", "--subject", "person-1")["runs"] == []
    cli.json("export", first, "--output", "april.tar")
    assert cli.json("verify", "april.tar")["erased"] == 1


def test_payloads_that_were_restored_over_an_erasure_are_counted_and_erased_again(cli):
    capsule, _ = recorded()
    shutil.copytree(capsule.path, "../backup")
    cli.json("erase", "--subject", "person-1")
    assert cli.json("erase", "--subject", "person-1")["left_over"] == 0
    shutil.copytree("../backup", capsule.path, dirs_exist_ok=True)
    looked = cli("erase", "--subject", "person-1", "--dry-run")
    assert "Would erase leftover copies of 1 decision that an earlier erasure named" in looked.out
    assert "nothing matched" not in looked.err and files_holding(home(), b"question-1")
    assert cli.json("erase", "--subject", "person-1")["left_over"] == 1
    assert not files_holding(home(), b"question-1")


def test_a_killed_jobs_journal_is_erased_too(cli):
    wait(fork(lambda: tracebench.record().decision("secret", "b", subject="x") and die()))
    assert files_holding(home(), b"secret")
    cli.json("erase", "--subject", "x")
    assert not files_holding(home() / "store/runs", b"secret") and not list(home().rglob("*.journal"))


@pytest.mark.parametrize("whole_store", [False, True])
def test_a_legal_hold_blocks_all_of_an_erasure(cli, whole_store):
    _, (held, _) = recorded(), recorded()
    scope = [] if whole_store else [held]
    cli.json("store", "hold", *scope, "--reason", "case 114")
    before = snapshot(home())
    cli("erase", "--subject", "person-1").refused(1, "legal hold", "case 114")
    assert snapshot(home()) == before
    cli.json("store", "release", *scope)
    assert len(cli.json("erase", "--subject", "person-1")["runs"]) == 2


def test_a_blank_with_no_tombstone_is_a_loss(cli):
    capsule, ids = recorded()
    cli.json("erase", "--decision", ids[0])
    shutil.rmtree(capsule.path / "tombstones")
    assert "no trusted tombstone" in cli("verify", capsule).out
    assert states(cli.audit(capsule))["request_input"] == "lost"


def test_a_bucket_is_erased(cli, bucket):
    from tracebench.store.locations import shared_store

    os.environ["TRACEBENCH_STORE"] = bucket
    capsule, _ = recorded()
    cli.json("erase", "--subject", "person-1")
    store = shared_store(bucket)
    everything = b"".join(store.read(key, 1 << 20) for key, _ in store.walk())
    assert b"question-0" in everything and b"question-1" not in everything
    assert cli("store", "check").code == cli("verify", capsule).code == 0
