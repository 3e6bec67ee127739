import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

import tracebench
from tests.support.cli import ROOT, shares, snapshot, states
from tests.support.lab import every_store
from tests.support.recordings import bind_all, die, files_holding, flip, fork, home, recorded, wait
from tracebench.store.blobs import digest_of

pytestmark = pytest.mark.slow

on_server = pytest.mark.parametrize("lab", ["server"], indirect=True)


@contextmanager
def as_colleague(cli):
    """Someone with the tracker's address and the public key, and nothing else."""
    before = dict(os.environ)
    os.environ["TRACEBENCH_TRUSTED_KEYS"] = cli("keys", "export").out
    os.environ["TRACEBENCH_HOME"] = f"{home()}-colleague"
    os.environ.pop("TRACEBENCH_STORE", None)
    yield
    os.environ.clear()
    os.environ.update(before)


def recorded_run(lab, **options):
    with lab.run() as run:
        assert recorded(**options)[0].attached
    return run


def holder_of(lab, run):
    import json

    tags = lab.client.get_run(run).data.tags
    return next(
        json.loads(value)["holder"] for name, value in tags.items() if name.startswith("tracebench.capsule.")
    )


@every_store
def test_a_colleague_audits_verifies_exports_and_the_owner_erases(lab, cli):
    run = recorded_run(lab)
    shutil.rmtree("model")
    with as_colleague(cli):
        assert shares(cli.audit(run, "--strict", "--require", "365")) == [100] * 3
        cli.json("export", run, "--output", "out.tar")
        assert [cli.json("verify", each)["decisions"] for each in (run, "out.tar")] == [3, 3]
    cli.json("erase", run, "--subject", "person-1")
    assert not files_holding(lab.folder_of(run), b"question-1") and not files_holding(home(), b"question-1")
    assert cli.json("verify", run)["erased"] == 1
    assert lab.client.get_run(holder_of(lab, run)).info.status == "FINISHED"


def test_a_shared_bucket_holds_the_bytes_and_the_run_names_it(lab, cli, bucket):
    os.environ["TRACEBENCH_STORE"] = bucket
    run = recorded_run(lab)
    assert [path.name for path in lab.files.rglob("*") if path.is_file()] == ["capsule.json"]
    with as_colleague(cli):
        assert shares(cli.audit(run)) == [100] * 3
        os.environ["AWS_SECRET_ACCESS_KEY"] = "dummy-but-wrong"
        assert states(cli.audit(run))["model"] == "unknown"
        assert cli.json("verify", run, code=3)["verdict"] == "unknown"


def test_a_hundred_runs_store_their_model_once(lab, cli):
    runs = [recorded_run(lab, count=1, weights=b"the shared model") for _ in range(100)]
    assert [len(files_holding(place, b"the shared model")) for place in (lab.files, home())] == [1, 1]
    assert cli("verify", runs[-1]).code == 0


def test_the_holders_deletion_enters_the_forecast_and_seal_repairs_it(lab, cli):
    run = recorded_run(lab)
    lab.client.delete_experiment(lab.client.get_run(holder_of(lab, run)).info.experiment_id)
    assert shares(cli.audit(run)) == [0] * 3
    cli.json("seal", run)
    assert shares(cli.audit(run)) == [100] * 3


def test_damage_in_either_copy_is_found_and_the_trackers_is_repaired(lab, cli):
    run = recorded_run(lab)
    blob = next(lab.files.rglob(digest_of(b"weights")))
    flip(blob)
    assert str(blob) in cli("verify", run).out and states(cli.audit(run))["model"] == "lost"
    cli.json("seal", run)
    assert cli("verify", run).code == 0
    flip(next(home().rglob("payloads.bin")))
    assert cli("verify", run).code == 1 and shares(cli.audit(run)) == [100] * 3


def test_a_capsule_moved_to_another_run_counts_for_nothing(lab, cli):
    source, target = recorded_run(lab), lab.run_with()
    for name, value in lab.client.get_run(source).data.tags.items():
        lab.client.set_tag(target, name, value)
    assert shares(cli.audit(target), "artifact_coverage_pct") == [0] * 3
    shutil.copytree(lab.folder_of(source), lab.folder_of(source).parent.with_name(target) / "artifacts")
    assert shares(cli.audit(target), "artifact_coverage_pct") == [0] * 3
    assert f"belongs to mlflow run {source}" in cli("verify", target).out


@pytest.mark.parametrize("lab", ["folder"], indirect=True)
def test_a_killed_job_shows_a_gap_until_seal_recovers_it(lab, cli):
    def job():
        lab.mlflow.start_run(run)
        rec = tracebench.record()
        bind_all(rec)
        rec.decisions(["a", "b"], ["c", "d"], seed=1)
        die()

    run = lab.run_with()
    wait(fork(job))
    assert states(cli.audit(run))["request_input"] == "unknown"
    assert cli("verify", run).code == 1
    assert cli.json("seal", run, "--dry-run")["recovered"] == cli.json("seal", run)["recovered"] != []
    audit = cli.audit(run)
    assert (audit["decisions"], shares(audit)) == (2, [100] * 3)


@on_server
def test_a_tracker_that_fails_does_not_fail_the_job(lab, cli, faulty_proxy, caplog):
    lab.mlflow.set_tracking_uri(faulty_proxy.uri)
    with lab.run() as run, tracebench.record() as rec:
        bind_all(rec)
        rec.decisions(["secret"], ["b"], seed=1, subjects=["x"])
        faulty_proxy.faults["mlflow-artifacts"] = 500
    assert not rec.capsule.attached and "tracebench seal" in caplog.text
    assert cli("seal", run).code == 3
    faulty_proxy.faults.clear()
    assert [len(cli.json("seal", run)["attached"]) for _ in range(2)] == [1, 0]
    assert shares(cli.audit(run)) == [100] * 3

    faulty_proxy.faults["/"] = 503
    assert cli.json("erase", "--subject", "x", code=3)["problems"]
    assert files_holding(lab.folder_of(run), b"secret")
    faulty_proxy.faults.clear()
    cli.json("erase", run, "--subject", "x")
    assert not files_holding(lab.folder_of(run), b"secret") and cli("verify", run).code == 0


def test_a_repair_never_undoes_a_colleagues_erasure(lab, cli):
    run = recorded_run(lab)
    with as_colleague(cli):
        result = cli.json("erase", run, "--subject", "person-1", code=3)
        assert "machine that recorded" in result["other_copies"][0]
        cli("keys", "export", "--output", "colleague.pem")
    cli("seal", run)
    assert not files_holding(lab.files, b"question-1")
    cli("keys", "trust", "colleague.pem")
    cli.json("seal", run)
    assert not files_holding(lab.files, b"question-1") and not files_holding(home(), b"question-1")


def test_a_recorded_trace_counts_once_and_an_unrecorded_one_still_counts(lab, cli):
    with lab.run() as run, tracebench.record() as rec:
        bind_all(rec)
        lab.trace({"question": "a"}, "b")
        rec.decision("a", "b", seed=1, batch=[1])
        lab.trace({"question": "never recorded"}, "b")
    audit = cli.audit(run)
    assert (audit["decisions"], shares(audit)) == (2, [50] * 3)


def test_seal_backfills_an_old_run_so_that_it_outlives_its_sources(lab, cli, tmp_path):
    prompt = lab.mlflow.genai.register_prompt("support", "Answer: {{question}}")
    with lab.run({"temperature": 0, "api_key": "hunter2"}) as run:
        logged = lab.log_model()
        lab.mlflow.genai.load_prompt(prompt.uri)
        traces = [
            lab.trace(f"question-{n}", spans=[("LLM", {"model": logged.model_uri, "seed": n})])
            for n in (1, 2)
        ]
    before, scored = snapshot(tmp_path), cli.audit(run)
    assert cli.json("seal", run, "--dry-run")["decisions"] == 2
    assert snapshot(tmp_path) == before

    assert [cli.json("seal", run)["decisions"] for _ in range(2)] == [2, 0]
    assert cli.audit(run)["horizons"] == scored["horizons"]
    lab.client.delete_logged_model(logged.model_id)
    lab.client.delete_prompt_version("support", "1")
    lab.client.delete_traces(lab.experiment, trace_ids=traces)

    audit = cli.audit(run, "--strict")
    assert (audit["decisions"], shares(audit, "reconstructable_pct")) == (2, [100] * 3), str(
        audit["components"]
    )
    assert (
        states(audit)["batch_fingerprint"] == "missing"
        and "after the fact" in audit["components"]["model"]["source"]
    )
    shown = cli.json("show", run)["decisions"]
    seeds = {each["request"]["value"]: each["steps"][-1]["settings"]["seed"] for each in shown}
    assert seeds == {"question-1": 1, "question-2": 2}
    assert not files_holding(home(), b"hunter2")


@pytest.mark.parametrize(("versions", "state"), [(1, "preserved"), (2, "reference")])
def test_an_alias_is_sealed_as_preserved_only_if_its_target_is_proved(lab, cli, versions, state):
    name, _ = lab.register(versions)
    run = lab.run_with({"model_uri": f"models:/{name}@champion"})
    [model] = [each for each in cli.json("seal", run)["components"] if each["component"] == "model"]
    assert model["bytes"] > 1000 and states(cli.audit(run))["model"] == model["after"] == state
    assert cli.json("seal", run)["capsule"] is None


def test_a_hub_branch_is_sealed_at_its_commit_and_stays_a_reference(lab, cli):
    run = lab.run_with({"model_name": "sentence-transformers/all-MiniLM-L6-v2", "revision": "main"})
    result = cli.json("seal", run)
    if result["notes"] and not os.environ.get("CI"):
        pytest.skip(f"the hub cannot be reached: {result['notes'][0]}")
    [model] = [each for each in result["components"] if each["component"] == "model"]
    assert (result["notes"], model["after"]) == ([], "reference") and model["bytes"] > 80_000_000
    assert states(cli.audit(run))["model"] == "reference"


def test_seal_does_not_take_back_from_a_trace_what_was_erased(lab, cli):
    with lab.run() as run, tracebench.record() as rec:
        lab.trace("secret", "b")
        rec.decision("secret", "b", subject="ann")
    assert "logged itself" in cli.json("erase", "--subject", "ann")["other_copies"][0]
    assert cli.json("seal", run)["decisions"] == 0
    assert not files_holding(home() / "store/runs", b"secret")


def test_an_export_is_no_more_complete_than_its_run(lab, cli):
    run = recorded_run(lab)
    lab.client.set_tag(run, f"tracebench.capsule.{'0' * 16}", '{"schema": "tracebench/claim/v1"}')
    cli.json("export", run, "--output", "out.tar")
    assert [cli.json("verify", each)["complete"] for each in (run, "out.tar")] == [False, False]


def test_the_manuals_example_audits_whole_after_its_files_are_gone(lab, cli):
    example = (ROOT / "docs/record.md").read_text().split("```python")[1].split("```")[0]
    Path("models/credit").mkdir(parents=True)
    Path("models/credit/weights").write_bytes(b"weights")
    with lab.run() as run:
        exec(
            example,
            {"template": "Hi {name}", "settings": {"a": 1}, "x": "asked", "y": "answered", "ids": [1]},
        )
    shutil.rmtree("models")
    assert shares(cli.audit(run, "--strict")) == [100] * 3
