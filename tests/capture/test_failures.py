"""Whatever fails inside the recorder, each decision is kept or counted, and the job gets its answer."""

import errno
import os
from contextlib import contextmanager
from types import MappingProxyType

import pytest

import tracebench
from tests.support.cli import shares
from tests.support.lab import classifier
from tests.support.recordings import bind_all, home
from tracebench.errors import BadInput
from tracebench.process.session import SESSION

RULES = "import tracebench\n@tracebench.decision\ndef decide(n):\n    return n + 1\n"
ROWS = [[0.0], [1.0], [0.5]]


@contextmanager
def failing(*targets, error=None):
    def fail(*_, **__):
        raise error or OSError(errno.ENOSPC, "No space left on device")

    with pytest.MonkeyPatch.context() as patch:
        for target in targets:
            patch.setattr(target, fail)
        yield


def full_disk():
    return failing("os.write", "os.fsync", "os.mkdir")


def counts(cli, run=None):
    run = run or next(home().glob("store/runs/*"))
    verified, audit = cli.json("verify", run), cli.audit(run)
    assert audit["decisions"] == verified["decisions"] + verified["dropped"] and not audit["uncounted"]
    return verified["decisions"], verified["dropped"], audit["known"][0]["replayable"]


@pytest.mark.parametrize("kind", ["decision", "model", "both"])
def test_a_disk_that_is_full_at_the_first_decision_only_loses_that_one(cli, checkout, kind):
    tracebench.autolog()
    model = classifier()
    rules = checkout(
        rules=RULES + "@tracebench.decision\ndef scored(n):\n    return MODEL.predict([[n]])[0] + 1"
    )
    rules.MODEL = model
    decide = {"decision": rules.decide, "both": rules.scored}.get(kind, lambda n: model.predict([[n]])[0] + 1)
    with full_disk():
        assert decide(0) == 1
    for n in range(500):
        decide(n)
    SESSION.stop()
    assert counts(cli) == (500, 1, 500) and not list(home().glob("store/spool/*/recording.json"))


def test_a_recorder_that_could_not_start_starts_at_a_later_decision(cli):
    with full_disk():
        rec = tracebench.record()
        assert rec.decision(0, 0) is None
    bind_all(rec)
    rec.decisions([1, 2], [1, 2], seed=1)
    rec.close()
    assert counts(cli) == (2, 1, 2)


def test_a_recorder_that_could_only_start_as_it_closed_counts_every_decision(cli):
    with full_disk():
        rec = tracebench.record()
        rec.decisions([1, 2], [1, 2])
    rec.close()
    assert counts(cli) == (0, 2, 0)


def test_a_late_decision_on_a_full_disk_is_counted_at_exit(cli):
    with tracebench.record() as rec:
        rec.decision(0, 0)
    with full_disk():
        assert rec.decision(1, 1) is None
    SESSION.stop()
    assert counts(cli)[:2] == (1, 1)


@pytest.mark.parametrize(
    ("target", "dropped"),
    [
        ("capture.job_runs.JobRuns._find_writer", 4),
        ("capture.job_runs.JobRuns._active_run", 4),
        ("capture.watched_call.WatchedCall.stop_watching", 4),
        ("capture.call_writer.CallWriter.context_id", 4),
        ("application.decisions.DecisionFunction._subjects", 1),
        ("application.decision_call.RecordingTape", 1),
        ("capture.models._Prediction.prepare", 3),
    ],
)
@pytest.mark.parametrize("is_last", [False, True])
def test_a_failure_at_each_stage_is_a_dropped_decision(cli, checkout, target, dropped, is_last):
    tracebench.autolog()
    decide, model = checkout(rules=RULES).decide, classifier()
    with failing(f"tracebench.{target}"):
        assert (decide(1), len(model.predict(ROWS))) == (2, 3)
    if not is_last:
        decide(2)
    SESSION.stop()
    assert counts(cli)[:2] == (4 - dropped + (not is_last), dropped)


def test_a_failure_before_a_stream_begins_is_a_dropped_decision(cli, checkout):
    rules = checkout(rules=RULES.replace("return", "yield"))
    with tracebench.record(), failing("tracebench.application.decisions.DecisionFunction._subjects"):
        assert list(rules.decide(1)) == [2]
    assert counts(cli)[:2] == (0, 1)


def test_an_interrupt_while_a_decision_is_written_reaches_the_job_and_is_counted(cli, checkout):
    decide, target = checkout(rules=RULES).decide, "tracebench.capture.call_writer.CallWriter.context_id"
    with tracebench.record(), failing(target, error=KeyboardInterrupt()), pytest.raises(KeyboardInterrupt):
        decide(1)
    assert counts(cli)[:2] == (0, 1)


def test_rows_that_cannot_be_counted_are_an_unknown_number(cli):
    tracebench.autolog()
    model = classifier()
    with failing("tracebench.capsule.format.rows.split", "tracebench.capsule.format.rows.count"):
        model.predict(ROWS)
    model.predict(ROWS)
    SESSION.stop()
    audit = cli.audit(next(home().glob("store/runs/*")))
    assert (audit["decisions"], len(audit["uncounted"]), shares(audit)) == (3, 1, [0] * 3)


def test_a_worker_whose_disk_is_full_at_first_tells_its_parent(cli):
    tracebench.autolog()
    model = classifier()
    if (child := os.fork()) == 0:
        try:
            with full_disk():
                model.predict(ROWS)
            model.predict(ROWS[:2])
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    SESSION.stop()
    assert counts(cli) == (2, 3, 2)


def test_a_trace_that_finds_no_writer_is_counted(lab, cli):
    tracebench.autolog()
    with failing("tracebench.capture.job_runs.JobRuns._find_writer"):
        lab.trace()
    lab.mlflow.flush_trace_async_logging()
    SESSION.stop()
    assert counts(cli, next(home().glob("store/runs/*")).name.removeprefix("mlflow-"))[:2] == (0, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "target", ["tracebench.capture.job_runs.JobRuns._find_writer", "tracebench_torch.calls.forward_call"]
)
def test_a_network_whose_recording_fails_drops_each_row(cli, target):
    import torch

    from tests.support import models

    tracebench.autolog()
    module, head, batch = torch.nn.Linear(2, 1).eval(), models.classifier(), models.padded(["w5", "w6 w7"])
    with failing(target), torch.no_grad():
        module(torch.ones(5, 2))
        head(**batch)
    SESSION.stop()
    assert counts(cli)[:2] == (0, 7)


def test_a_batch_that_is_any_mapping_is_refused():
    with tracebench.record() as rec, pytest.raises(BadInput, match="not a mappingproxy"):
        rec.decisions(MappingProxyType({"a": 1, "b": 2}), [1, 2])
