"""A kill, an I/O error or a full disk at each write, sync, rename, link and unlink in turn."""

import itertools
import os
import shutil
import stat
from pathlib import Path

import pytest

import tracebench
from tests.support.cli import shares
from tests.support.recordings import fail_at, files_holding, fork, home, recorded, wait
from tracebench.capsule.runtime import describe_runtime
from tracebench.cli.main import run as command

FAULTS = ["kill", "EIO", "ENOSPC"]


def sweep(fault, work, reset):
    """Yields the exit code of `work` after each injected fault."""
    marker = Path("injected")
    for step in itertools.count():
        reset()
        marker.unlink(missing_ok=True)
        code = wait(fork(lambda step=step: fail_at(step, fault, marker) or work()))
        if not marker.exists():
            assert step > 10 and code == 0
            print(f"{step} faults")
            return
        yield code


def job():
    with tracebench.record() as rec, open("acknowledged", "a", buffering=1) as acknowledged:
        for version in "ab":
            rec.artifact("prompt", text=f"prompt {version}")
            print(version, rec.decision(version, "answer"), file=acknowledged)
            rec.seal()


@pytest.mark.parametrize("fault", FAULTS)
def test_no_acknowledged_decision_is_lost_and_nothing_false_is_said(cli, fault):
    def reset():
        shutil.rmtree(home(), ignore_errors=True)
        Path("acknowledged").write_text("")

    describe_runtime()
    for code in sweep(fault, job, reset):
        assert code == (-9 if fault == "kill" else 0)
        acknowledged = dict(line.split() for line in Path("acknowledged").read_text().splitlines())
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


@pytest.mark.parametrize("fault", FAULTS)
def test_an_interrupted_erasure_finishes_on_the_next_try(cli, tmp_path, fault):
    os.environ["TRACEBENCH_STORE"] = str(home() / "shared")
    capsule, _ = recorded()
    shutil.copytree(home(), tmp_path / "before")

    def reset():
        shutil.rmtree(home())
        shutil.copytree(tmp_path / "before", home())

    for code in sweep(fault, lambda: command(["erase", "--subject", "person-1"]), reset):
        assert code != 0
        assert cli("erase", "--subject", "person-1").code == 0
        assert not files_holding(home(), b"question-1")
        assert cli.json("verify", capsule)["erased"] == 1
    assert shares(cli.audit(capsule), "reconstructable_pct") == [66.667] * 3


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
