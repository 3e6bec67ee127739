"""A second pass through a real `mlflow server`, which lists a file with its size alone."""

import pytest

from tests.fleet.test_audit import audit, audits
from tests.support.recordings import files_holding, flip, recorded
from tracebench.store import instants

pytestmark = pytest.mark.parametrize("lab", ["server"], indirect=True)


def test_what_was_deleted_moved_or_added_is_seen(lab, cli):
    model, logged = lab.register(versions=2)
    with lab.run({"model_uri": f"models:/{model}@champion"}) as user:
        lab.mlflow.log_text("Say {it}", "prompts/main.txt")
    with lab.run() as traced:
        trace = lab.trace()
    with lab.run() as sealed:
        recorded(weights=(weights := lab.name("weights").encode()))

    def trace_again():
        with lab.run(run_id=traced):
            lab.trace()

    def trace_with_no_run():
        lab.trace()
        lab.mlflow.flush_trace_async_logging()

    changes = [
        (1, lambda: lab.client.set_registered_model_alias(model, "champion", 1)),
        (1, (lab.folder_of(user) / "prompts/main.txt").unlink),
        (1, lambda: lab.client.link_traces_to_run([trace], user)),
        (1, trace_again),
        (1, lambda: lab.client.set_tag(sealed, f"tracebench.verdict.{'0' * 32}", "diverged")),
        (1, files_holding(lab.files, weights)[0].unlink),
        (2, (lab.folder_of(logged.model_id) / "MLmodel").unlink),
        (1, trace_with_no_run),
        (1, trace_with_no_run),
        (0, lambda: None),
    ]
    assert audit(cli, lab.experiment)["run_count"] == 4
    for at, (affected, change) in enumerate(changes):
        change()
        fleet = audit(cli, lab.experiment)
        assert fleet["run_count"] - fleet["unchanged_runs"] == affected, at
    assert audits(fleet) == audits(audit(cli, lab.experiment, "--fresh"))


@pytest.mark.parametrize("flags", [["--fresh"], ["--require", "1"], []])
def test_an_overwrite_of_the_same_size_is_disclosed_and_then_found(lab, cli, monkeypatch, flags):
    with lab.run():
        recorded(weights=(weights := lab.name("weights").encode()))
    audit(cli, lab.experiment, *flags)
    flip(files_holding(lab.files, weights)[0])
    if not flags:
        [note] = audit(cli, lab.experiment)["notes"]
        assert "as many bytes" in note and "--fresh" in note
        later = instants.now() + 7 * instants.DAY
        monkeypatch.setattr(instants, "now", lambda: later)
    fleet = audit(cli, lab.experiment, *flags, code=int("--require" in flags))
    assert fleet["runs"][0]["audit"]["components"]["model"]["state"] == "lost" and not fleet["notes"]


@pytest.mark.parametrize("failing", ["requirements.txt", "batchGet"])
def test_an_audit_made_during_an_outage_is_not_reused(lab, cli, faulty_proxy, failing):
    with lab.run():
        lab.mlflow.log_text("numpy==2.0.0", "requirements.txt")
        lab.trace()
    scope = (lab.experiment, "--tracking-uri", faulty_proxy.uri)
    faulty_proxy.faults[failing] = 403
    during = audit(cli, *scope)
    faulty_proxy.faults.clear()
    after = audit(cli, *scope)
    assert after["unchanged_runs"] == 0 and audits(after) != audits(during)


def test_sealing_again_adds_nothing(lab, cli):
    with lab.run({"seed": 1}) as run:
        lab.mlflow.log_table({"request": ["a", "b"], "output": ["c", "d"]}, "t.json")
    lab.trace()
    lab.mlflow.flush_trace_async_logging()
    passes = [audit(cli, lab.experiment, "--seal") for _ in range(2)]
    assert [(each["run_count"], each["sealed_decisions"]) for each in passes] == [(2, 3), (2, 0)]
    assert len(list((lab.folder_of(run) / "tracebench/capsules").iterdir())) == 1
