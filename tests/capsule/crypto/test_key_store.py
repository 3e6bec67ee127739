import io
import os
import shutil
from pathlib import Path

import boto3
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tracebench
from tests.support.cli import shares, states
from tests.support.lab import classifier
from tests.support.recordings import files_holding, flip, home, recorded
from tracebench.capsule.format import key_file


@pytest.fixture(autouse=True)
def key_store(tmp_path):
    os.environ["TRACEBENCH_KEY_STORE"] = str(tmp_path / "keys")
    return tmp_path / "keys"


def test_nothing_readable_is_stored_and_verify_needs_no_key(cli, key_store):
    capsule, _ = recorded()
    assert not any(files_holding(home().parent, each) for each in (b"question-1", b"answer-1", b"person-1"))
    assert [each.request for each in tracebench.read_decisions(capsule, subject="person-1")] == ["question-1"]
    assert shares(cli.audit(capsule)) == [100] * 3
    del os.environ["TRACEBENCH_KEY_STORE"]
    assert cli.json("verify", capsule)["decisions"] == 3
    assert states(cli.audit(capsule, "--require", "1", code=1))["request_input"] == "unknown"
    for command in (["show", capsule], ["export", capsule, "--output", "a.tar"], ["replay", capsule]):
        cli(*command).refused(3, "set `key_store`")
    assert cli("erase", "--subject", "person-1").code == 3
    Path("elsewhere.toml").write_text(f'key_store = "{key_store}"')
    assert (
        cli.json("show", capsule, "--config", "elsewhere.toml")["matches"] == 3
        and cli("show", capsule).code == 3
    )
    flip(next(capsule.path.rglob("payloads.bin")), 30)
    assert cli("verify", capsule).code == 1


def test_a_damaged_or_missing_key_is_never_taken_for_an_erasure(cli, key_store):
    capsule, ids = recorded()
    [file] = key_store.rglob("*.keys")
    flip(file, key_file.Header.parse(file.read_bytes(), file.stat().st_size, "").keys_start)
    assert "is damaged" in cli("show", capsule, "--decision", ids[0]).out
    assert states(cli.audit(capsule))["request_input"] == "lost"
    file.unlink()
    assert states(cli.audit(capsule))["request_input"] == "unknown"
    assert cli("erase", "--subject", "person-1").code == cli("show", "--subject", "person-1").code == 3


def test_a_key_store_that_is_down_loses_nothing_and_lets_nothing_out(cli, lab, key_store, caplog):
    recorded()
    key_store.rename("unmounted")
    with lab.run() as run, tracebench.record() as rec:
        assert rec.decision("question-9", "answer-9", subject="ann")
    assert "no key store" in caplog.text and not key_store.exists()
    assert cli.audit(run, "--require", "1", code=1)["fixes"][0]["fix"].startswith("tracebench seal")
    del os.environ["TRACEBENCH_KEY_STORE"]  # The recording remembers it.
    assert cli("seal", run).code == 3 and not files_holding(lab.files, b"question-9")
    Path("unmounted").rename(key_store)
    cli.json("seal", run)
    assert not files_holding(home().parent, b"question-9")
    os.environ["TRACEBENCH_KEY_STORE"] = str(key_store)
    assert [each.request for each in tracebench.read_decisions(run, subject="ann")] == ["question-9"]


def test_erasure_reaches_a_restored_backup_and_a_run_that_is_only_in_it(cli, lab, watched):
    runs = []
    for _ in range(2):
        with watched() as run, tracebench.subjects([f"person-{n}" for n in range(10)]):
            classifier().predict(np.arange(10.0)[:, None])
        runs.append(run)
    shutil.copytree(lab.files, "../backup"), shutil.rmtree(home() / "store")
    shutil.rmtree(lab.folder_of(runs[1])), lab.sql("DELETE FROM tags WHERE run_uuid = ?", runs[1])
    cli("store", "hold", runs[1], "--reason", "a case")
    cli("erase", "--subject", "person-3").refused(1, "legal hold")
    cli("store", "release", runs[1])
    erased = cli.json("erase", "--subject", "person-3")
    assert (len(erased["runs"]), erased["keys_without_capsule"]) == (1, 1)
    shutil.rmtree(lab.files), shutil.copytree("../backup", lab.files)
    cli("show", "--subject", "person-3").refused(2, "no sealed decision matches")
    assert [each.request_form for each in tracebench.read_decisions(runs[0])].count("erased") == 1
    assert cli.json("replay", runs[0])["counts"] == {"exact": 9} and cli("verify", runs[0]).code == 0
    cli.json("export", runs[0], "--output", "run.tar")
    assert cli.json("verify", "run.tar")["erased"] == 1


def test_erasing_a_decision_removes_the_index_rows_of_all_its_subjects(cli, key_store, watched):
    with watched() as run, tracebench.subjects(["ann", "bob"]):
        tracebench.decision(subject="who")(greet)("cat")
    [decision] = tracebench.read_decisions(run)
    cli.json("erase", "--decision", decision.id)
    rows = b""
    for file in key_store.rglob("*.keys"):
        header = key_file.Header.parse(data := file.read_bytes(), len(data), "")
        rows += data[key_file.HEADER_SIZE : header.note_start]
    assert set(rows) == {0}


def greet(who):
    return f"Hello {who}"


def test_the_key_store_must_be_apart_from_the_store(cli, key_store):
    os.environ["TRACEBENCH_STORE"] = str(key_store.parent)
    cli("verify", "local:1").refused(2, "TRACEBENCH_KEY_STORE", "inside `store`")


NAMES = st.sampled_from(["ann", "bob", "", "é\udc80"])


@given(
    st.lists(st.none() | NAMES | st.lists(NAMES, unique=True).map(tuple), max_size=9),
    st.sets(st.integers(0, 8)),
)
def test_the_index_finds_exactly_the_decisions_that_are_not_erased(subjects, erased):
    writer = key_file.KeyFileWriter()
    keys = [writer.add(key_file.subject_digests(each)) for each in subjects]
    key_file.erase_keys(erased, "", stream := io.BytesIO(writer.finish(b"note", True)))
    header = key_file.Header.parse(data := stream.getvalue(), len(data), "")
    assert [key in data for key in keys] == [at not in erased for at in range(len(keys))] and data.endswith(
        b"note"
    )
    for name in ("ann", "bob", "", "é\udc80"):
        rests = (header.rest_of(row, row) for row in header.candidates(data, header.token(name)))
        found = key_file.positions_in(
            b"".join(data[at : at + size] for at, size in rests), header.token(name)
        )
        about = [at for at, each in enumerate(subjects) if name in (each if type(each) is tuple else [each])]
        assert found == [at for at in about if at not in erased]


def test_erasure_reaches_a_bucket_under_object_lock_but_not_old_versions_of_the_keys(cli, bucket):
    s3, locked = boto3.client("s3", region_name="us-east-1"), f"locked-{os.urandom(4).hex()}"
    s3.create_bucket(Bucket=locked, ObjectLockEnabledForBucket=True)
    rule = {"ObjectLockEnabled": "Enabled", "Rule": {"DefaultRetention": {"Mode": "COMPLIANCE", "Days": 1}}}
    s3.put_object_lock_configuration(Bucket=locked, ObjectLockConfiguration=rule)
    os.environ.update(TRACEBENCH_STORE=f"s3://{locked}/evidence", TRACEBENCH_KEY_STORE=bucket)
    capsule, _ = recorded()
    assert cli.json("show", "--subject", "person-1")["matches"] == 1
    cli.json("erase", "--subject", "person-1")
    [held] = (
        each for each in s3.list_object_versions(Bucket=locked)["Versions"] if "payloads" in each["Key"]
    )
    with pytest.raises(s3.exceptions.ClientError):
        s3.delete_object(Bucket=locked, Key=held["Key"], VersionId=held["VersionId"])
    assert [each.request for each in tracebench.read_decisions(capsule)] == ["question-0", None, "question-2"]

    os.environ["TRACEBENCH_KEY_STORE"] = f"s3://{locked}/keys"
    capsule, _ = recorded()
    assert "which hold its keys" in str(
        cli.json("erase", capsule, "--subject", "person-0", code=3)["problems"]
    )


@pytest.mark.slow
def test_a_run_is_encrypted_and_stamped_wherever_it_is(site, cli, authority):
    with site.job() as job, tracebench.record(raise_errors=True) as rec:
        rec.decision("question-9", "answer-9", subject="ann")
    shutil.rmtree(home() / "store")
    assert cli.json("verify", job.run, "--timestamp-root", authority.root)["timestamped"]
    assert cli.json("show", job.run, "--subject", "ann")["matches"] == 1 and not site.holds(b"question-9")
    cli.json("erase", job.run, "--subject", "ann")
    assert [each.request_form for each in tracebench.read_decisions(job.run)] == ["erased"]
