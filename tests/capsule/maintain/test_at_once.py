"""Erasures and seals that run at the same time."""

import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest

import tracebench
from tests.support.recordings import die, files_holding, fork, home, recorded, wait
from tests.support.servers import program
from tracebench.capsule.crypto import keys
from tracebench.capsule.maintain import recovery, tombstones
from tracebench.capsule.read.contents import read_contents
from tracebench.capsule.read.entries import scan
from tracebench.capsule.read.targets import open_target
from tracebench.capsule.write.sealer import seal_spool
from tracebench.capsule.write.spool import spools
from tracebench.cli.main import run as command
from tracebench.store.locations import local_store, shared_store
from tracebench.trackers.interface import AccessOptions


@contextmanager
def interrupted(monkeypatch, owner, name, when, interruption):
    """Run `interruption` once, just after the first call of `owner.name` whose arguments pass `when`."""
    real, done = getattr(owner, name), []

    def call(*arguments):
        result = real(*arguments)
        if not done and when(*arguments):
            done.append(True)
            interruption()
        return result

    monkeypatch.setattr(owner, name, call)
    yield
    assert done


def erased_by_a_stranger_meanwhile(monkeypatch, *arguments):
    """Another machine, whose key we do not trust, erases between our download and our upload."""

    def erase():
        with monkeypatch.context() as patch:
            patch.setenv("TRACEBENCH_HOME", f"{home()}-other")
            command(["erase", *arguments, "--subject", "person-2"])

    def is_a_copy(stream, _):
        return not str(getattr(stream, "name", "")).endswith("payloads.bin")

    return interrupted(monkeypatch, tombstones, "erase_entries", is_a_copy, erase)


def test_two_erasures_on_a_bucket_both_hold(cli, bucket, monkeypatch):
    os.environ["TRACEBENCH_STORE"] = bucket
    recorded()
    with erased_by_a_stranger_meanwhile(monkeypatch):
        assert cli("erase", "--subject", "person-1").code == 0
    store = shared_store(bucket)
    everything = b"".join(store.read(key, 1 << 20) for key, _ in store.walk())
    assert [b"question-%d" % n in everything for n in range(3)] == [True, False, False]


@pytest.mark.parametrize("lab", ["server"], indirect=True)
def test_two_erasures_on_a_trackers_artifacts_both_hold(lab, cli, monkeypatch):
    with lab.run() as run:
        recorded()
    with erased_by_a_stranger_meanwhile(monkeypatch, run):
        assert cli("erase", run, "--subject", "person-1").code == 0
    assert [bool(files_holding(lab.folder_of(run), b"question-%d" % n)) for n in range(3)] == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize("site", ["wandb-server"], indirect=True)
def test_two_erasures_on_a_wandb_server_both_hold(site, wandb_server, cli, monkeypatch):
    with site.job() as job:
        recorded()
    shutil.rmtree("wandb")
    with erased_by_a_stranger_meanwhile(monkeypatch, job.run):
        assert cli("erase", job.run, "--subject", "person-1").code == 0
    assert [site.holds(b"question-%d" % n) for n in range(3)] == [True, False, False]


def test_a_versioned_buckets_old_versions_are_not_reached(cli, bucket, s3_server):
    name = f"versioned-{os.urandom(4).hex()}"
    put = [
        program("curl"),
        "-fsS",
        "--noproxy",
        "*",
        "-XPUT",
        "--aws-sigv4",
        "aws:amz:us-east-1:s3",
        "-u",
        "dummy:dummy",
    ]
    enabled = "<VersioningConfiguration><Status>Enabled</Status></VersioningConfiguration>"
    for path, body in ((name, ""), (f"{name}?versioning=", enabled)):
        headers = ["-H", "Content-Type: application/xml", "-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
        subprocess.run([*put, *headers, "-d", body, f"{s3_server}/{path}"], check=True)
    os.environ["TRACEBENCH_STORE"] = f"s3://{name}/store"
    capsule, _ = recorded()
    [problem] = cli.json("erase", "--subject", "person-1", code=3)["problems"]
    assert "old versions" in problem["message"] and "payloads.bin" in problem["message"]
    assert cli.json("verify", capsule)["erased"] == 1


def test_a_reader_that_an_erasure_overtakes_sees_no_loss(cli):
    capsule, _ = recorded()
    [segment] = read_contents(
        open_target(str(capsule.path), AccessOptions()).location, keys.load_trust()
    ).segments
    cli.json("erase", "--subject", "person-1")
    assert [(each.erased, each.fault) for each in scan(segment)] == [
        (False, None),
        (True, None),
        (False, None),
    ]


def killed_job():
    wait(
        fork(lambda: tracebench.record().decisions(["q0", "q1"], ["a0", "a1"], subjects=["x", "y"]) and die())
    )
    return max(home().glob("store/runs/*"), key=os.path.getmtime)


def test_a_spool_that_another_process_has_sealed_gives_the_same_segments():
    killed_job()
    [first], [second] = spools(local_store()), spools(local_store())
    assert seal_spool(first) == seal_spool(second) != []


@pytest.mark.slow
def test_seals_and_erasures_at_once_all_succeed(cli):
    os.environ["TRACEBENCH_STORE"] = shared_store(str(home() / "shared"), create=True).location
    for _ in range(8):
        run = str(killed_job())
        commands = [["seal", run], ["seal", run], *(["erase", run, "--subject", each] for each in "xy")]
        children = [fork(lambda each=each: cli.json(*each) and 0) for each in commands]
        assert list(map(wait, children)) == [0] * 4
        result = cli.json("verify", run)
        assert (result["decisions"], result["erased"]) == (2, 2) and cli("store", "check").code == 0


@pytest.mark.slow
def test_two_seals_at_once_backfill_each_trace_once(lab, cli, monkeypatch):
    with lab.run() as run:
        lab.trace()
    with interrupted(monkeypatch, recovery, "unsealed", lambda *_: True, lambda: command(["seal", run])):
        assert cli("seal", run).code == 0
    assert cli.json("verify", run)["decisions"] == 1
