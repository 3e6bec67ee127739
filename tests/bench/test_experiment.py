import csv
import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest

from tests.support.cli import ROOT
from tests.support.shared import PUBLISHED, needs_shared
from tracebench.bench.plan import hash_of, load_plan

SHIPPED = ROOT / "results/distilgpt2"


def rewritten(source, change, rehash):
    folder = Path(shutil.copytree(source, "bundle", copy_function=shutil.copyfile))
    folder.chmod(0o755)
    records = [json.loads(line) for line in (folder / "executions.jsonl").read_text().splitlines()]
    change(records)
    (folder / "executions.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    if rehash:
        digest = lambda name: hashlib.sha256((folder / name).read_bytes()).hexdigest()  # noqa: E731
        manifest = json.loads((folder / "manifest.json").read_text())
        (folder / "manifest.json").write_text(
            json.dumps({**manifest, "executions_sha256": digest("executions.jsonl")})
        )
        names = [line.split()[1] for line in (folder / "checksums.sha256").read_text().splitlines()]
        (folder / "checksums.sha256").write_text("".join(f"{digest(name)}  {name}\n" for name in names))
    return folder


def one_token(records):
    records[40]["output_token_ids"][0] += 1


@needs_shared
def test_the_published_bundle_gives_the_published_table(cli):
    assert cli("gpu-analyze", "--evidence", PUBLISHED / "gpu-evidence", "--output", "out").code == 0
    assert Path("out/gpu-results.csv").read_bytes() == (PUBLISHED / "gpu-results.csv").read_bytes()


@needs_shared
@pytest.mark.parametrize(("rehash", "phrase"), [(False, "its SHA-256"), (True, "line 41: output_sha256")])
def test_the_published_bundle_with_one_token_changed_is_refused(cli, rehash, phrase):
    cli(
        "gpu-analyze",
        "--evidence",
        rewritten(PUBLISHED / "gpu-evidence", one_token, rehash),
        "--output",
        "out",
    ).refused(1, phrase)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (lambda records: records.pop(), "missing"),
        (lambda records: records.append(records[0]), "repeated"),
        (lambda records: records[0].update(repetition=9), "not in the plan"),
        (lambda records: records[20]["batch_members"].reverse(), "batch_members"),
    ],
)
def test_a_bundle_must_follow_its_plan(cli, change, phrase):
    cli(
        "gpu-analyze", "--evidence", rewritten(SHIPPED / "evidence", change, True), "--output", "out"
    ).refused(1, phrase)


def test_the_shipped_result_is_that_of_the_shipped_plan_and_bundle(cli):
    cli("gpu-analyze", "--evidence", SHIPPED / "evidence", "--output", "out")
    assert Path("out/gpu-results.csv").read_text() == (SHIPPED / "gpu-results.csv").read_text()
    manifest = json.loads((SHIPPED / "evidence/manifest.json").read_text())
    assert manifest["plan_sha256"] == hash_of(load_plan(ROOT / "gpu/plans/distilgpt2.json")[1])


def small_plan():
    from tests.support import models

    models.gpt2().save_pretrained("model")
    models.tokenizer().save_pretrained("model")
    plan = json.loads((ROOT / "gpu/plans/distilgpt2.json").read_text())
    plan["model"]["files_sha256"] = {
        file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in Path("model").iterdir()
    }
    for number, request in enumerate(plan["requests"]):
        request["prompt"] = " ".join(["w7"] * number + ["w9"])
    Path("plan.json").write_text(json.dumps(plan), encoding="utf-8-sig")
    return ["gpu-run", "--plan", "plan.json", "--model-path", "model", "--smoke", "--output"]


@pytest.mark.slow
def test_a_run_resumes_keeps_its_failures_and_compares(cli, monkeypatch):
    from tracebench_torch.experiment.engine import TorchEngine

    command, real, calls = small_plan(), TorchEngine._unpadded, []

    def stripped(*arguments):
        calls.append(1)
        if len(calls) in (1, 6):
            raise (RuntimeError("injected") if len(calls) == 1 else KeyboardInterrupt)
        return real(*arguments)

    monkeypatch.setattr(TorchEngine, "_unpadded", stripped)
    assert cli(*command, "first").code == 130 and not Path("first").exists()
    assert "resuming" in cli(*command, "first").err
    cli(*command, "first").refused(2, "never overwritten")
    assert cli(*command, "second").code == 0

    cli("gpu-analyze", "--evidence", "first", "--output", "out")
    rows = list(csv.DictReader(Path("out/gpu-results.csv").read_text().splitlines()))
    assert [row["invalid_comparisons"] for row in rows] == ["1", "0", "0", "0"]
    assert [row["divergences"] != "0" for row in rows] == [False, False, True, False]
    cli("gpu-compare", "--evidence", "first", "second", "--output", "out")
    compared = json.loads(Path("out/gpu-replication.json").read_text())
    assert (compared["execution_records_compared"], compared["outcome_mismatches"]) == (24, 1)
    cli("gpu-compare", "--evidence", "first", "first", "--output", "out").refused(2, "copies of one run")

    Path("model/config.json").write_text("{}")
    cli(*command, "third").refused(2, "config.json", "the plan says")


@pytest.mark.slow
def test_the_shipped_plan_runs_on_the_real_model(cli):
    result = cli("gpu-run", "--plan", ROOT / "gpu/plans/distilgpt2.json", "--smoke", "--output", "evidence")
    if result.code == 3 and not os.environ.get("CI"):
        pytest.skip(result.err)
    cli("gpu-analyze", "--evidence", "evidence", "--output", "out")
    rows = json.loads(Path("out/gpu-results.json").read_text())["results"]
    assert [row["valid_comparisons"] for row in rows] == [4] * 4
    assert rows[2]["divergences"] > 0 == rows[1]["divergences"] == rows[3]["divergences"]
