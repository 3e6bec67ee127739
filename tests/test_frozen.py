"""What released versions stored, and what they let programs call. The samples are never regenerated.

The private key in home-v1.tar.gz was made for that sample, and signs nothing else.
"""

import inspect
import json
import os
import shutil
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
import typer.main

import tracebench
from tests.support.cli import ROOT
from tests.support.recordings import home
from tracebench.cli.main import app
from tracebench.fleet.database import Database
from tracebench.fleet.job import RunResult
from tracebench.fleet.queue import Queue
from tracebench.report.fleet_model import RunLabel

FROZEN = ROOT / "tests/frozen"


def test_exported_files_of_version_1_open_whole(cli):
    os.environ["TRACEBENCH_TRUSTED_KEYS"] = str(FROZEN / "key-v1.pem")
    assert [
        cli.json("verify", FROZEN / name)["decisions"] for name in ("export-v1.tar", "excerpt-v1.tar")
    ] == [3, 1]
    first, second, erased = tracebench.read_decisions(FROZEN / "export-v1.tar")
    assert (first.request, first.output.tolist(), first.seed) == ("text", [0, 1, 2], "7")
    assert (second.request, second.output["label"][0]) == ({"age": 30, "tags": ("a", b"\0")}, "yes")
    assert erased.request_form == "erased"


def test_a_home_of_version_1_opens_whole(cli):
    with tarfile.open(FROZEN / "home-v1.tar.gz") as sample:
        sample.extractall(home().parent, filter="data")
    assert sorted(key["standing"] for key in cli.json("keys", "list")["keys"]) == [
        "revoked",
        "trusted",
        "trusted",
    ]
    runs = list(home().glob("store/runs/*"))
    assert [cli("seal", run).code for run in runs] == [0, 0]
    assert sorted(cli.json("verify", run)["decisions"] for run in runs) == [1, 3]
    assert cli("store", "check").code == 0
    cli("erase", "--subject", "a").refused(1, "legal hold")


def _flags(command, path=()):
    for name, inner in getattr(command, "commands", {}).items():
        assert "Example:" in inner.help or hasattr(inner, "commands")
        yield from (
            " ".join([*path, name, flag]) for each in inner.params for flag in each.opts if flag[0] == "-"
        )
        yield from _flags(inner, (*path, name))


def public_surface():
    from tracebench.capsule.read.decisions import RecordedDecision
    from tracebench.capsule.write.recorder import Recorder
    from tracebench.capsule.write.writer import Capsule
    from tracebench_torch import capture
    from tracebench_torch.capturing.watcher import Capture
    from tracebench_wandb import TraceBenchCallback

    methods = [method for name, method in vars(Recorder).items() if name[0] != "_" and callable(method)] + [
        capture,
        Capture.subjects,
        TraceBenchCallback,
    ]
    for function in (
        tracebench.autolog,
        tracebench.decision,
        tracebench.step,
        tracebench.exclude,
        tracebench.flush,
        tracebench.subjects,
        tracebench.record,
        tracebench.read_decisions,
        *methods,
        Capsule,
        RecordedDecision,
    ):
        yield f"{function.__qualname__}()"
        yield from (
            f"{function.__qualname__}({name})"
            for name in inspect.signature(function).parameters
            if name != "self"
        )
    yield from _flags(typer.main.get_command(app))


def test_no_public_name_or_flag_has_gone_or_come_unnoticed():
    assert sorted(public_surface()) == sorted(
        line for each in FROZEN.glob("public*.txt") for line in each.read_text().splitlines()
    )


def test_autologged_predictions_of_version_1_still_replay(cli):
    found = cli.json("replay", FROZEN / "sklearn-v1.tar", "--key", FROZEN / "sklearn-key-v1.pem")
    assert (found["verdict"], found["covered"]) == ("exact", 2)


@pytest.mark.slow
def test_predictions_of_version_2_open_and_replay_with_their_own_code(cli):
    """The sample has a pipeline with a module of its own, an MLflow model, and a verdict on both."""
    os.environ["TRACEBENCH_TRUSTED_KEYS"] = str(FROZEN / "autolog-key-v2.pem")
    sample = FROZEN / "autolog-v2.tar"
    assert [each.output for each in tracebench.read_decisions(sample)] == [0, 1, 1, 1, 0]
    assert cli.json("verify", sample)["proof"]["state"] == "proved"
    assert cli.json("replay", sample, "--trust-code")["counts"] == {"exact": 5}


def test_a_killed_jobs_journal_by_column_is_recovered_whole(cli):
    with tarfile.open(FROZEN / "spool-v2.tar.gz") as sample:
        sample.extractall(home(), filter="data")
    [run] = home().glob("store/runs/*")
    assert cli("seal", run).code == 0
    requests = [each.request for each in tracebench.read_decisions(run)]
    assert requests == [{"income": number, "town": "ab"[number % 2]} for number in range(10)]


def test_an_interrupted_job_in_a_queue_of_version_1_opens_whole():
    with closing(sqlite3.connect("queue.db")) as connection:
        connection.executescript((FROZEN / "queue-v1.sql").read_text())
    (database := Database("queue.db")).now = "2000"
    queue, _ = Queue.open(database, "sample", 0, resume=True)
    [done] = (RunResult.model_validate_json(body) for _, _, body in queue.reports())
    assert done.row.audit.components["model"].state == "reference" and done.row.causes[0].runs == 1
    [(lease, label)] = queue.claim([run for run, _ in queue.claimable(9)], "me", 1)
    assert (lease.generation, RunLabel.model_validate_json(label).run.name) == (2, "replies-1")


def test_a_benchmarks_folder_and_a_calibration_of_version_1_still_serve(cli):
    Path("out").mkdir()
    manifest = json.loads(
        Path(shutil.copy(FROZEN / "bench-manifest-v1.json", "out/manifest.json")).read_text()
    )
    Path("config.json").write_text(json.dumps(manifest["config"]))
    assert cli("benchmark", "--config", "config.json", "--output", "out").code == 0
    assert json.loads(Path("out/manifest.json").read_text())["workloads"] == manifest["workloads"]
    assert cli("demo", "--config", FROZEN / "calibration-v1.json").code == 0


def test_a_wandb_folder_of_version_1_opens_whole(cli):
    with tarfile.open(FROZEN / "wandb-v1.tar.gz") as sample:
        sample.extractall(filter="data")
    os.environ["TRACEBENCH_TRUSTED_KEYS"] = "key.pem"
    [folder] = Path().glob("offline-run-*")
    audit = cli.audit(folder, "--strict")
    assert (audit["decisions"], audit["horizons"][-1]["replay_sufficient_pct"]) == (2, 100)
    verdict = json.loads(cli("replay", folder, "--format", "json").out)
    assert verdict["covered"] == 2
    # Of its logits it has only a digest and the argmax, so on another processor the check cannot tell.
    assert {each["code"] for each in verdict["findings"]} <= (
        {"undetermined"} if verdict["runtime_differences"] else set()
    )


@pytest.mark.slow
def test_an_application_opens_and_replays(cli):
    os.environ["TRACEBENCH_TRUSTED_KEYS"] = str(FROZEN / "application-key-v1.pem")
    [shown] = cli.json("show", FROZEN / "application-v1.tar", "--subject", "ann")["decisions"]
    assert [each["kind"] for each in shown["steps"]] == ["sql", "step", "clock"]
    assert cli.json("replay", FROZEN / "application-v1.tar", "--trust-code")["counts"] == {"exact": 2}


def test_a_call_of_a_server_opens_and_is_asked_again(cli, llama):
    os.environ["TRACEBENCH_TRUSTED_KEYS"] = str(FROZEN / "server-key-v1.pem")
    assert cli.json("verify", FROZEN / "server-v1.tar")["proof"]["state"] == "untried"
    verdict = cli.json("replay", FROZEN / "server-v1.tar", "--server", llama.other_url, code=1)
    assert verdict["verdict"] == "diverged"
    assert "the server's default top_k was 40, and is 30" in verdict["runtime_differences"]


def test_a_persons_file_and_key_store_open_whole(cli):
    """The file has a plain run and an encrypted one, with timestamps. The home is the one that made it."""
    root = ("--timestamp-root", FROZEN / "timestamp-root.pem")
    result = cli.json("verify", FROZEN / "person-v2.tar", "--key", FROZEN / "person-key-v2.pem", *root)
    assert (result["decisions"], result["runs"], result["timestamped"]) == (2, 2, True)
    with tarfile.open(FROZEN / "encrypted-v2.tar.gz") as sample:
        sample.extractall(home(), filter="data")
    os.environ.update(
        TRACEBENCH_KEY_STORE=str(home() / "payload-keys"),
        TRACEBENCH_TRUSTED_KEYS=str(FROZEN / "person-key-v2.pem"),
    )
    assert (
        cli.json("verify", FROZEN / "person-v2.tar", code=1)["verdict"] == "untrusted"
    )  # Its key is revoked.
    shown = cli.json("show", "--subject", "ann", *root)
    assert [each["request"]["value"] for each in shown["decisions"]] == ["plain-ann", "encrypted-ann"]
    cli("show", "--subject", "bob", *root).refused(2, "no sealed decision matches")


@pytest.mark.slow
def test_a_runtime_with_its_packages_is_built_again(cli):
    """The sample holds one package, `rates`, which is on no index."""
    os.environ.update(TRACEBENCH_TRUSTED_KEYS=str(FROZEN / "packages-key-v2.pem"), UV_NO_INDEX="1")
    verdict = cli.json("replay", FROZEN / "packages-v2.tar", "--env", "recorded", "--trust-code")
    assert verdict["counts"] == {"exact": 1}
