"""Offline runs, written by the real SDK."""

import io
import shutil
import tarfile
from datetime import timedelta
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.cli import shares, snapshot, states
from tests.support.recordings import recorded
from tests.support.sites import folder_of
from tracebench_wandb.offline.chunks import BLOCK, HEADER, Frames, framed


def log_of(run):
    return next(folder_of(run).glob("*.wandb"))


def test_each_fix_closes_its_gap_and_the_audit_changes_nothing(wandb, cli, tmp_path):
    with wandb.init() as bare:
        pass
    Path("vectors").mkdir()
    Path("vectors/0").write_text("vectors")
    names = {
        "model_path": "weights.bin",
        "template": "Hi {name}",
        "settings": {"a": {"b": float("inf")}},
        "ids": [1],
    }
    with wandb.init() as run:
        for fix in cli.audit(folder_of(bare))["fixes"]:
            if fix["fix"].startswith("tracebench.autolog()"):
                continue  # It needs a model to be called.
            exec(
                fix["fix"],
                {
                    **names,
                    "index_dir": "vectors",
                    "seed": 1,
                    "rows": [["q", "a"]],
                    "run": run,
                    "wandb": wandb,
                },
            )
    wandb.teardown()
    before = snapshot(tmp_path)
    audit = cli.audit(log_of(run), "--require", "365")
    assert (audit["run"]["id"], states(audit)["model"], shares(audit)) == (run.id, "preserved", [100] * 3)
    assert "config seed" in audit["components"]["random_seed"]["source"]
    assert snapshot(tmp_path) == before


def test_bytes_are_checked_and_a_ttl_is_a_fact(wandb, cli, tmp_path):
    with wandb.init() as run:
        artifact = wandb.Artifact("net", "model")
        artifact.add_file("weights.bin")
        artifact.ttl = timedelta(days=60)
        run.log_artifact(artifact)
    audit = cli.audit(folder_of(run))
    assert shares(audit, "artifact_coverage_pct") == [25, 0, 0]
    assert audit["components"]["model"]["expiry_basis"].startswith("fact")
    [staged] = (tmp_path / "data/artifacts/staging").iterdir()
    staged.chmod(0o600)
    staged.write_text("changed")
    assert states(cli.audit(folder_of(run)))["model"] == "lost"
    staged.unlink()
    model = cli.audit(folder_of(run))["components"]["model"]
    assert model["state"] == "unknown" and str(staged) in model["source"]


@pytest.mark.parametrize("checksum", [True, False])
def test_a_reference_or_a_link_holds_no_bytes(wandb, cli, checksum):
    Path("prompt.txt").write_text("Hi")
    with wandb.init() as run:
        artifact = wandb.Artifact("net", "model")
        artifact.add_reference(Path("weights.bin").resolve().as_uri(), checksum=checksum)
        run.log_artifact(artifact)
        run.save("prompt.txt")
    assert [states(cli.audit(folder_of(run)))[part] for part in ("model", "prompt")] == [
        "reference",
        "missing",
    ]


def test_rows_cut_from_a_table_stay_in_the_denominator(wandb, cli, tmp_path):
    with wandb.init() as run:
        run.log({"t": wandb.Table(["request", "output"], [[n, n] for n in range(12_500)])})
    assert shares(cli.audit(folder_of(run)), "payload_complete_pct")[0] == 100
    shutil.rmtree(tmp_path / "data")
    audit = cli.audit(folder_of(run))
    assert (audit["decisions"], shares(audit, "payload_complete_pct")[0]) == (12_500, 80)


def test_the_folders_of_a_requeued_job_are_one_run(wandb, cli):
    with wandb.init(id="job", config={"seed": "unset"}) as first:
        first.log_artifact("weights.bin", "net", type="model")
    earlier = folder_of(first).rename(folder_of(first).with_name("offline-run-20200101_000000-job"))
    with wandb.init(id="job", config={"seed": 5}) as second:
        pass
    for folder in (earlier, folder_of(second)):
        assert [states(cli.audit(folder))[part] for part in ("model", "random_seed")] == [
            "preserved",
            "stored",
        ]


@pytest.mark.parametrize(
    ("damage", "phrase", "seed", "batch"),
    [
        (lambda data: data[:-9], "cut short", "stored", "stored"),
        (lambda data: data[: BLOCK + 50] + b"?" + data[BLOCK + 51 :], "damaged", "stored", "stored"),
        (lambda data: data[: BLOCK + 50], "cut short", "stored", "unknown"),
        (lambda data: data[:7], "is empty", "unknown", "unknown"),
    ],
)
def test_what_a_damaged_log_lacks_is_unknown_never_missing(wandb, cli, damage, phrase, seed, batch):
    with wandb.init(config={"seed": 1}) as run:
        run.config["long"] = "x" * 3 * BLOCK
        run.config["batch_ids"] = [1]
    wandb.teardown()
    assert not cli.audit(folder_of(run))["notes"][1:]
    log_of(run).write_bytes(damage(log_of(run).read_bytes()))
    audit = cli.audit(folder_of(run))
    assert phrase in audit["notes"][0] and "missing" not in states(audit).values()
    assert (states(audit)["random_seed"], states(audit)["batch_fingerprint"]) == (seed, batch)


def test_another_file_is_not_taken_for_a_log(cli):
    Path("x.wandb").write_text("something else")
    cli("audit-run", "x.wandb").refused(2, "not a W&B log")


@settings(max_examples=60)
@given(
    st.lists(
        st.integers(1, 40) | st.integers(BLOCK - 30, BLOCK) | st.just(2 * BLOCK), min_size=1, max_size=5
    ),
    st.data(),
)
def test_records_come_back_and_damage_never_makes_one_up(sizes, data):
    records = [bytes([number + 1]) * size for number, size in enumerate(sizes)]
    log = bytearray(framed(records))
    frames = Frames(io.BytesIO(log))
    assert (list(frames), frames.gaps) == (records, [])
    log[data.draw(st.integers(len(HEADER), len(log) - 1))] ^= 0x10
    frames = Frames(io.BytesIO(log))
    kept = list(frames)
    assert set(kept) <= set(records) and bool(frames.gaps) == (kept != records)


@pytest.mark.parametrize("version", ["0.13.11", "0.16.6"])
def test_a_folder_of_an_old_sdk_is_read(cli, version):
    with tarfile.open(Path(__file__).with_name("old-sdks.tar.gz")) as sample:
        sample.extractall(filter="data")
    [folder] = Path(version).iterdir()
    audit = cli.audit(folder)
    assert (audit["decisions"], shares(audit, "payload_complete_pct")) == (2, [100] * 3)
    assert "config seed" in audit["components"]["random_seed"]["source"]  # It is only in the log.
    assert "optimizer.lr" in audit["components"]["config"]["source"]
    assert (
        states(audit)["model"] == "unknown"
        and "not on this machine" in audit["components"]["model"]["source"]
    )
    assert cli("seal", folder).code == 0 and cli.json("verify", folder)["decisions"] == 2


def test_a_folder_with_no_log_is_read_from_its_other_files(cli):
    (files := Path("run-20220101_000000-abc/files")).mkdir(parents=True)
    (files / "config.yaml").write_text("wandb_version: 1\nseed:\n  desc: null\n  value: 3\n")
    (files / "wandb-metadata.json").write_text(f'{{"docker": "app@sha256:{"a" * 64}", "state": "running"}}')
    found = states(cli.audit(files.parent))
    assert (found["random_seed"], found["runtime_digest"], found["model"]) == ("stored", "pinned", "unknown")


def test_a_manifest_that_points_at_a_deleted_file_is_not_believed(wandb, cli):
    with wandb.init() as run:
        artifact = wandb.Artifact("net", "model")
        artifact.add_file("weights.bin", policy="immutable")
        run.log_artifact(artifact)
    assert states(cli.audit(folder_of(run)))["model"] == "preserved"
    Path("weights.bin").unlink()
    assert states(cli.audit(folder_of(run)))["model"] == "unknown"


def test_one_id_in_two_projects_is_two_runs(wandb, cli):
    folders = []
    for number, project in enumerate(["a", "b"]):
        with wandb.init(id="job", project=project, dir=project) as run:
            recorded(count=number + 1)
        folders.append(folder_of(run))
    assert [cli("seal", folder).code for folder in folders] == [0, 0]
    assert [cli.json("verify", folder)["decisions"] for folder in folders] == [1, 2]
    assert "another run with the id job" in cli("erase", "--subject", "person-0").out
