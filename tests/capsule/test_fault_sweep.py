"""A kill, an I/O error or a full disk at each call that changes a file or a folder.

The three faults take turns from call to call. The longer sweeps skip calls.
With EVERY_FAULT=1, each call meets all three.
"""

import io
import itertools
import json
import os
import shutil
import stat
from pathlib import Path

import pytest

import tracebench
from tests.support.batches import add_packed, killed_after
from tests.support.cli import shares
from tests.support.recordings import die, fail_at, files_holding, fork, home, offline_folder, recorded, wait
from tracebench.capsule.crypto import envelope, keys
from tracebench.capsule.read.contents import read_contents
from tracebench.capsule.read.targets import open_target
from tracebench.cli.main import run as command
from tracebench.store.blobs import blob_key, digest_of
from tracebench.store.locations import local_store
from tracebench.trackers.interface import AccessOptions

pytestmark = pytest.mark.slow

FAULTS = ["kill", "EIO", "ENOSPC"]


def sweep(work, succeeds=0, stride=1):
    """Yields each fault, and the exit code of `work` after it. Each starts from the files as they are now."""
    marker, before, injected = home().parent / "injected", home().parent / "before", 0
    places, is_full = [home(), Path.cwd() / "site"], os.environ.get("EVERY_FAULT")
    for place in places:
        place.mkdir(exist_ok=True)
        shutil.copytree(place, before / place.name)
    assert (work() or 0) == succeeds  # This also spares each child the imports.
    for step in itertools.count(0, 1 if is_full else stride):
        for fault in FAULTS if is_full else [FAULTS[step % 3]]:
            for place in places:
                shutil.rmtree(place)
                shutil.copytree(before / place.name, place)
            marker.unlink(missing_ok=True)
            code = wait(fork(lambda step=step, fault=fault: fail_at(step, fault, marker) or work()))
            if not marker.exists():
                assert step > 2 and code == succeeds
                os.write(1, b"%d faults\n" % injected)  # Where `cli` does not swallow it.
                return
            injected += 1
            assert code == -9 if fault == "kill" else code in (0, 1, 2, 3), (step, fault)
            yield fault, code


def sweep_command(*arguments, **options):
    return (code for _, code in sweep(lambda: command(list(map(str, arguments))), **options))


def job():
    with tracebench.record() as rec, io.FileIO("site/acknowledged", "a") as acknowledged:
        for version in "ab":
            rec.artifact("prompt", text=f"prompt {version}")
            acknowledged.write(f"{version} {rec.decision(version, 'answer')}\n".encode())
            rec.seal()


@pytest.fixture(params=["plain", "encrypted"])
def is_encrypted(request):
    if request.param == "encrypted":
        os.environ["TRACEBENCH_KEY_STORE"] = str(home() / "payload-keys")
    return request.param == "encrypted"


def test_no_acknowledged_decision_is_lost_and_nothing_false_is_said(cli, is_encrypted):
    Path("site").mkdir()
    Path("site/acknowledged").touch()
    for fault, code in sweep(job, stride=5 if is_encrypted else 2):
        assert fault == "kill" or code == 0
        acknowledged = dict(line.split() for line in Path("site/acknowledged").read_text().splitlines())
        kept = {version: name for version, name in acknowledged.items() if name != "None"}
        run = next(home().glob("store/runs/*/run.json"), Path("none")).parent
        if not list(home().glob("store/spool/*/recording.json")) and not list(run.rglob("capsule.json")):
            assert not kept
            continue
        assert cli("seal", run).code == 0
        assert cli.json("verify", run)["dropped"] == len(acknowledged) - len(kept)
        assert {each.request: each.id for each in tracebench.read_decisions(run)} == kept
        for dossier in cli.json("show", run)["decisions"] if kept else ():
            [prompt] = dossier["components"].get("prompt", [{"text": None}])
            assert prompt["text"] in (None, f"prompt {dossier['request']['value']}")
        assert not list(home().rglob("*.journal"))
        assert not (is_encrypted and files_holding(run, b"answer"))


def test_an_interrupted_erasure_finishes_on_the_next_try(cli):
    os.environ["TRACEBENCH_STORE"] = str(home() / "shared")
    capsule, _ = recorded()
    for code in sweep_command("erase", "--subject", "person-1"):
        assert code != 0 or not files_holding(home(), b"question-1")
        assert cli("erase", "--subject", "person-1").code == 0
        assert not files_holding(home(), b"question-1")
        assert cli.json("verify", capsule)["erased"] == 1
    audit = cli.audit(capsule)
    assert (audit["decisions"], audit["erased"], shares(audit, "reconstructable_pct")) == (2, 1, [100] * 3)


def test_an_interrupted_erasure_of_keys_finishes_on_the_next_try(cli):
    os.environ["TRACEBENCH_KEY_STORE"] = str(home() / "payload-keys")
    capsule, _ = recorded()
    [segment] = read_contents(open_target(str(capsule), AccessOptions()).location, keys.load_trust()).segments
    key = segment.keys()[32:64]
    for code in sweep_command("erase", "--subject", "person-1"):
        assert code != 0 or not files_holding(home(), key)
        assert cli("erase", "--subject", "person-1").code == 0
        assert not files_holding(home(), key[16:]) and not segment.key_file().positions_of("person-1")
        assert [each.request for each in tracebench.read_decisions(capsule)] == [
            "question-0",
            None,
            "question-2",
        ]


def test_interrupted_stamping_leaves_a_whole_stamp_or_none(cli, authority):
    authority.is_up = False
    capsule, _ = recorded()
    authority.is_up = True
    for code in sweep_command("seal", capsule, stride=2):
        assert cli("verify", capsule).code == 0 and (code == 0 or cli("seal", capsule).code == 0)
        assert cli.json("verify", capsule, "--timestamp-root", authority.root)["timestamped"]


def test_an_interrupted_recovery_seals_each_decision_once(cli):
    wait(fork(lambda: tracebench.record().decisions(["q0", "q1"], ["a0", "a1"]) and die()))
    [run] = home().glob("store/runs/*")
    for code in sweep_command("seal", run, stride=5):
        assert code == 0 or cli("seal", run).code == 0
        assert cli.json("verify", run)["complete"]
        assert [each.request for each in tracebench.read_decisions(run)] == ["q0", "q1"]


def test_an_interrupted_recovery_seals_each_row_of_a_packed_batch_once(cli):
    run, _ = killed_after(add_packed)
    for code in sweep_command("seal", run, stride=5):
        assert code == 0 or cli("seal", run).code == 0
        assert cli.json("verify", run)["complete"]
        assert [each.output for each in tracebench.read_decisions(run)] == list(range(20))


def test_an_interrupted_seal_after_the_fact_holds_each_row_once(cli):
    folder = offline_folder(Path("site"))
    for code in sweep_command("seal", folder, stride=17):
        assert code == 0 or cli("seal", folder).code == 0
        assert cli.json("verify", folder)["complete"]
        assert sorted(each.request for each in tracebench.read_decisions(folder)) == ["q0", "q1"]
        claims = list(folder.glob("files/tracebench/labels/capsule.*"))
        assert claims
        for claim in claims:
            assert claim.name.encode() in (folder / "tracebench-job.wandb").read_bytes()


def test_an_interrupted_report_leaves_an_offline_folder_whole(cli):
    folder = offline_folder(Path("site"))
    log, scores = (folder / "run-job.wandb").read_bytes(), shares(cli.audit(folder), "payload_coverage_pct")
    for code in sweep_command("audit-run", folder, "--attach", stride=13):
        assert shares(cli.audit(folder, *["--attach"] * (code != 0)), "payload_coverage_pct") == scores
        assert (folder / "run-job.wandb").read_bytes() == log
        assert json.loads((folder / "files/tracebench/audit.json").read_text())["decisions"] == 2
        assert b"tracebench/audit.json" in (folder / "tracebench-job.wandb").read_bytes()


def test_an_interrupted_export_leaves_the_old_file_or_the_new(cli):
    capsule, ids = recorded()
    cli("export", capsule, "--decision", ids[0], "--output", "site/out.tar")
    for code in sweep_command("export", capsule, "--output", "site/out.tar"):
        assert cli.json("verify", "site/out.tar")["decisions"] in ((1, 3) if code else (3,))


def test_an_interrupted_collection_takes_nothing_that_is_referred_to(cli):
    capsule, _ = recorded()
    for orphan in (b"orphan-1", b"orphan-2"):
        local_store().put(blob_key(digest_of(orphan)), orphan)
    for _ in sweep_command("store", "gc"):
        assert cli("verify", capsule).code == cli("store", "gc").code == 0
        assert not files_holding(home(), b"orphan-")


def test_an_interrupted_rotation_leaves_a_key_to_sign_with_and_the_old_one_trusted(cli):
    capsule, _ = recorded()
    old = envelope.signer_of(keys.signing_key())
    for code in sweep_command("keys", "rotate"):
        assert code or envelope.signer_of(keys.existing_signing_key()) != old
        assert keys.existing_signing_key() and cli("verify", capsule).code == 0


def test_an_interrupted_verdict_is_attached_whole_or_not_at_all(cli):
    capsule, _ = recorded()
    for _ in sweep_command("replay", capsule, "--attach", succeeds=1, stride=4):
        assert cli("verify", capsule).code == 0
        assert cli.json("replay", capsule, "--attach", code=1)["counts"] == {"not_replayable": 3}
        assert (capsule.path / "labels/replay").read_text() == "not_replayable"


def test_each_renamed_file_and_its_folder_are_synced(monkeypatch):
    events, real_sync, real_replace = [], os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda fd: events.append(os.fstat(fd).st_ino) or real_sync(fd))

    def replace(source, target):
        status = os.stat(source)
        if not str(target).endswith(".journal"):
            assert status.st_ino in events, f"{target} ({stat.filemode(status.st_mode)}) was not synced"
            events.append(("renamed into", os.stat(Path(target).parent).st_ino))
        real_replace(source, target)

    monkeypatch.setattr(os, "replace", replace)
    recorded()
    renames = [at for at, event in enumerate(events) if isinstance(event, tuple)]
    assert renames and all(events[at + 1] == events[at][1] for at in renames)
