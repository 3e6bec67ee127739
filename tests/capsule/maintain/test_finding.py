"""An erasure searches the trackers as well as the stores, and names what it could not search."""

import os
import shutil
from contextlib import contextmanager

import pytest

import tracebench
from tests.support.cli import snapshot
from tests.support.lab import every_store
from tests.support.recordings import die, files_holding, fork, home, recorded, wait
from tests.support.sites import folder_of


@contextmanager
def on_another_machine():
    own = os.environ["TRACEBENCH_HOME"]
    os.environ["TRACEBENCH_HOME"] = f"{own}-other"
    yield
    os.environ["TRACEBENCH_HOME"] = own


def messages(result):
    return " ".join(problem["message"] for problem in result["problems"])


@pytest.mark.slow
@every_store
def test_a_deleted_run_of_another_machine_is_found_in_the_tracker(lab, cli):
    subject = lab.name("ann")
    with on_another_machine(), lab.run() as run, tracebench.record() as rec:
        rec.decision("secret", "b", subject=subject)
    lab.client.delete_run(run)

    result = cli.json("erase", "--subject", subject, code=3)

    assert [each["run"]["id"] for each in result["runs"]] == [run] and result["trackers_searched"]
    assert "local store of the machine that recorded" in messages(result)
    assert not files_holding(lab.folder_of(run), b"secret")
    with on_another_machine():
        cli("erase", run, "--subject", subject)
        assert not files_holding(home(), b"secret")


@pytest.mark.slow
def test_another_machines_part_of_a_run_is_found_through_the_stores_note(lab, cli, tmp_path, monkeypatch):
    with lab.run():
        recorded(1)
        with on_another_machine():
            recorded(2)
    lab.mlflow.set_tracking_uri(None)
    monkeypatch.chdir(tmp_path)
    assert len(cli.json("erase", "--subject", "person-1", code=3)["runs"]) == 1
    assert not files_holding(lab.files, b"question-1") and files_holding(lab.files, b"question-0")
    assert "earlier erasure may not have reached" in cli.json("erase", "--subject", "person-1")["notes"][0]


@pytest.mark.parametrize("mode", ["offline", "online"])
def test_another_machines_run_is_found_beside_ours_in_wandb(wandb_server, wandb, cli, mode):
    with wandb.init(project="lab", mode=mode, dir="logs"):
        recorded(1)
    with on_another_machine(), wandb.init(project="lab", mode=mode, dir="logs") as run:
        recorded(2)
    wandb.teardown()
    assert [each["run"]["id"] for each in cli.json("erase", "--subject", "person-1", code=3)["runs"]] == [
        run.id
    ]
    if mode == "offline":
        assert not files_holding(folder_of(run), b"question-1")
    else:
        assert not any(b"question-1" in data for data in wandb_server.runs["lab", run.id].files.values())


@pytest.mark.slow
def test_a_recording_still_open_on_another_machine_is_not_reached(lab, cli):
    with lab.run():
        with on_another_machine():
            rec = tracebench.record()
            rec.decision("secret", "b", subject="ann")
        assert "still open on another machine" in messages(cli.json("erase", "--subject", "ann", code=3))
        with on_another_machine():
            rec.close()


@pytest.mark.parametrize(
    ("variable", "address"), [("MLFLOW_TRACKING_URI", "sqlite:///gone.db"), ("TRACEBENCH_STORE", "unmounted")]
)
def test_a_configured_place_that_cannot_be_reached_does_not_stop_the_rest(cli, variable, address):
    recorded()
    os.environ[variable] = address
    assert address.removeprefix("sqlite:///") in messages(cli.json("erase", "--subject", "person-1", code=3))
    assert not files_holding(home(), b"question-1")


@pytest.mark.parametrize("damage", [lambda note: note.write_text(""), lambda note: note.unlink()])
def test_a_run_with_no_readable_note_is_named_and_still_erased(cli, damage):
    _, (other, _) = recorded(), recorded()
    damage(other.path / "run.json")
    result = cli.json("erase", "--subject", "person-1", code=3)
    assert len(result["runs"]) == 2 and str(other.path / "run.json") in messages(result)
    assert not files_holding(home(), b"question-1")


@pytest.mark.parametrize("file", ["recording.json", "counters"])
@pytest.mark.parametrize("damage", [lambda path: path.write_text(""), lambda path: path.unlink()])
def test_a_damaged_spool_is_named_and_stops_no_other_run(cli, file, damage):
    capsule, _ = recorded()
    wait(fork(lambda: tracebench.record().decision("a", "b", subject="x") and die()))
    [spool] = home().glob("store/spool/*")
    damage(spool / file)
    assert spool.name in messages(cli.json("erase", "--subject", "person-1", code=3))
    assert not files_holding(home(), b"question-1") and cli("seal", capsule.path).code == 0


@pytest.mark.slow
def test_a_blocked_tracker_folder_is_named_and_a_retry_finishes(lab, cli):
    with lab.run() as run:
        recorded()
    with lab.run():
        recorded()
    (blocker := lab.folder_of(run) / "tracebench/tombstones").touch()
    assert str(blocker) in messages(cli.json("erase", "--subject", "person-1", code=3))
    assert not files_holding(home(), b"question-1") and len(files_holding(lab.files, b"question-1")) == 1
    blocker.unlink()
    cli.json("erase", "--subject", "person-1")
    assert not files_holding(lab.files, b"question-1") and cli("verify", run).code == 0


@pytest.mark.slow
def test_a_hold_on_a_run_that_only_the_tracker_knows_refuses_everything(lab, cli):
    recorded()
    with on_another_machine(), lab.run() as run:
        recorded()
        cli.json("store", "hold", run, "--reason", "case 114")
    before = snapshot(home()), snapshot(lab.files)
    cli("erase", "--subject", "person-1").refused(1, "legal hold")
    assert (snapshot(home()), snapshot(lab.files)) == before


def test_what_a_cut_off_attach_left_is_erased(cli):
    shared = home() / "shared"
    os.environ["TRACEBENCH_STORE"] = str(shared)
    recorded()
    [payloads] = shared.rglob("payloads.bin")
    shutil.copy(payloads, payloads.with_name(".tracebench-tmp-0"))
    payloads.with_name("capsule.json").unlink()
    assert "capsule.json" in messages(cli.json("erase", "--subject", "person-1", code=1))
    assert not files_holding(home(), b"question-1")
