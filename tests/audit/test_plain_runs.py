"""What a run that only logs to its tracker is worth, under each tracker."""

import gzip
import os
import pickle
import time
from datetime import timedelta
from pathlib import Path

import pytest

import tracebench
from tests.support.cli import states
from tests.support.lab import classifier
from tests.support.sites import folder_of
from tracebench.capsule.crypto import keys
from tracebench.capsule.read.contents import read_contents
from tracebench.capsule.read.entries import scan
from tracebench.capsule.read.targets import open_target
from tracebench.store import blobs
from tracebench.trackers.interface import AccessOptions

pytestmark = pytest.mark.slow

GOOD = b"request,output\n(text),(EUR)\na,1\nb,2\nTotal,3\n"
HOUR = 3600


class Mlflow:
    def __init__(self, lab):
        self.lab = lab

    def run(self, params, files, rows=0):
        with self.lab.run(params) as run:
            for name, data in files.items():
                Path(name).write_bytes(data)
                self.lab.mlflow.log_artifact(name, "out")
            if rows:
                self.lab.mlflow.log_table({"request": list(range(rows)), "output": [1] * rows}, "t.json")
        return run


class Wandb:
    def __init__(self, wandb):
        self.wandb = wandb

    def run(self, params, files, rows=0):
        with self.wandb.init(config=params, settings={"x_save_requirements": False}) as run:
            artifact = self.wandb.Artifact("out", "results")
            for name, data in files.items():
                Path(name).write_bytes(data)
                artifact.add_file(name)
            run.log_artifact(artifact)
            if rows:
                run.log({"t": self.wandb.Table(["request", "output"], [[n, 1] for n in range(rows)])})
        return folder_of(run)


@pytest.fixture(params=["mlflow", pytest.param("wandb", marks=pytest.mark.slow)])
def tracker(request):
    if request.param == "mlflow":
        return Mlflow(request.getfixturevalue("lab"))
    return Wandb(request.getfixturevalue("wandb"))


def test_each_named_table_that_gives_no_decision_is_unknown(tracker, cli):
    Path("tracebench.toml").write_text('tables = ["out/*"]')
    unread = {
        "empty.csv": b"",
        "empty.parquet": b"",
        "header.csv": b"request,output\n",
        "packed.csv.gz": gzip.compress(GOOD),
        "other.csv": b"Frage,Antwort\na,b\n",
    }
    audit = cli.audit(
        tracker.run({}, {**unread, "good.csv": GOOD, "README.md": b"Scores"}), "--require", "1", code=1
    )
    assert (audit["decisions"], states(audit)["request_input"]) == (2, "unknown")
    assert [each["cause"] for each in audit["uncounted"]] == ["unreadable"] * len(unread)
    assert any("good.csv: 2 rows" in note and note.endswith("row 2, 5") for note in audit["notes"])


@pytest.mark.parametrize(
    ("ids", "rows", "counts"),
    [("TODO", 1, False), ([1, 2], 3, False), ([1, 2, 3, 4], 3, False), ([7, 8, 9], 3, True)],
)
def test_batch_ids_must_match_the_runs_decisions(tracker, cli, ids, rows, counts):
    found = states(cli.audit(tracker.run({"batch_ids": ids}, {"notes.txt": b"x"}, rows)))
    assert (found["batch_fingerprint"] != "missing") == counts


@pytest.mark.parametrize(
    ("model", "requirements", "state"),
    [
        ("model.pkl", "a==0", "missing"),
        ("model.pkl", "scikit_learn==1.5.0", "stored"),
        ("model.pt", "torchvision==0.20.0", "missing"),
        ("model.onnx", "a==0", "stored"),
    ],
)
def test_requirements_must_name_the_models_library(tracker, cli, model, requirements, state):
    files = {model: pickle.dumps(classifier()), "requirements.txt": requirements.encode()}
    assert states(cli.audit(tracker.run({}, files, 1)))["runtime_digest"] == state


def test_a_logged_models_requirements_must_name_its_flavor(lab, cli):
    with lab.run() as run:
        lab.log_model(["a==0"])
    assert states(cli.audit(run))["runtime_digest"] == "missing"


def sealed_texts(cli, run, component):
    """Backfill the run. Return the text of the component that each decision then binds, oldest decision first."""
    cli("seal", run)
    [segment] = read_contents(open_target(str(run), AccessOptions()).location, keys.load_trust()).segments
    store, texts = segment.storage().blobs, []
    for record in sorted((entry.record for entry in scan(segment)), key=lambda each: each.time):
        parts = segment.manifest.contexts[record.context].components.get(component, ())
        files = [blob for part in parts for blob in blobs.read_tree(store, part.tree).files.values()]
        texts.append(store.read(blobs.blob_key(files[0].sha256), 100).decode() if files else None)
    return texts


@pytest.mark.parametrize("lab", ["sqlite", "folder"], indirect=True)
@pytest.mark.parametrize(("component", "file"), [("index", "index/docs.txt"), ("prompt", "prompt.txt")])
def test_an_overwritten_file_is_lost_for_earlier_decisions(lab, cli, component, file):
    with lab.run() as run:
        for day in ("Monday", "Tuesday"):
            time.sleep(0.02)
            lab.mlflow.log_text(day, file)
            lab.trace(day)
    assert states(cli.audit(run))[component] == "lost"
    assert sealed_texts(cli, run, component) == [None, "Tuesday"]
    assert states(cli.audit(run))[component] == "lost"


def test_a_config_logged_at_the_end_counts_and_so_does_a_copied_store(lab, cli):
    with lab.run() as run:
        lab.mlflow.log_text("vectors", "index/docs.txt")
        lab.trace()
        time.sleep(0.02)
        lab.mlflow.log_dict({"top_k": 5}, "config.json")
    os.utime(lab.folder_of(run) / "index/docs.txt", (time.time() + HOUR,) * 2)
    assert [states(cli.audit(run))[each] for each in ("config", "index")] == ["stored"] * 2


def test_a_recorded_decision_does_not_get_an_index_logged_after_it(lab, cli):
    with lab.run() as run, tracebench.record() as rec:
        rec.decision("Monday", 1)
        time.sleep(0.02)
        lab.mlflow.log_text("Tuesday", "index/docs.txt")
    assert states(cli.audit(run))["index"] == "lost"


def log_days(wandb, steps, mode="offline"):
    with wandb.init(project="lab", mode=mode) as run:
        for kind, day in map(str.split, steps):
            if kind == "index":
                Path("docs.txt").write_text(day)
                logged = run.log_artifact("docs.txt", "docs", type="index")
                if mode == "online":
                    logged.wait()
            else:
                run.log({"t": wandb.Table(["request", "output"], [[day, 1]])})
    wandb.teardown()
    return f"team/lab/{run.id}" if mode == "online" else folder_of(run)


@pytest.mark.parametrize(
    ("steps", "indexes"),
    [
        (["index Mon", "table Mon", "index Tue", "table Tue"], ["Mon", "Tue"]),
        (["index Mon", "table Mon", "index Tue"], ["Mon"]),
        (["table Mon", "index Mon"], ["Mon"]),
        (["index Mon", "index Mon", "table Mon"], ["Mon"]),
        (["index Mon", "index Tue", "table Both"], [None]),
        (["table Mon", "index Mon", "index Tue"], [None]),
    ],
)
def test_a_row_gets_the_version_of_an_artifact_that_was_in_force(wandb, cli, steps, indexes):
    run = log_days(wandb, steps)
    assert states(cli.audit(run))["index"] == ("lost" if None in indexes else "preserved")
    assert sealed_texts(cli, run, "index") == indexes


@pytest.mark.parametrize(("hours", "indexes"), [(0, [None, None]), (1, ["Mon", "Mon"])])
def test_a_server_never_gives_a_row_a_later_version(wandb, wandb_server, cli, hours, indexes):
    """A server dates a version only to within a minute. The versions are moved `hours` before and after the rows."""
    run = log_days(wandb, ["index Mon", "table Mon", "index Tue", "table Tue"], "online")
    monday, tuesday = (each for each in wandb_server.artifacts if each.type == "index")
    monday.created -= timedelta(hours=hours)
    tuesday.created += timedelta(hours=hours)
    assert sealed_texts(cli, run, "index") == indexes


@pytest.mark.parametrize(("table_after", "state"), [(1, "lost"), (2, "preserved")])
def test_a_row_never_gets_a_later_checkpoint(wandb, cli, table_after, state):
    with wandb.init() as run:
        for epoch in range(3):
            Path("weights.bin").write_text(f"epoch {epoch}")
            run.log_artifact("weights.bin", "net", type="model")
            if epoch == table_after:
                run.log({"t": wandb.Table(["request", "output"], [["a", 1]])})
    assert states(cli.audit(folder_of(run)))["model"] == state
