import multiprocessing

import tracebench
from tests.support.cli import shares
from tests.support.lab import classifier
from tests.support.recordings import home
from tracebench.capture.job import JobCapture


def sealed(cli, target):
    found = cli.json("verify", target)
    return found["decisions"], found["complete"]


def test_flush_attaches_the_runs_its_workers_and_its_recorders_decisions_and_carries_on(lab, cli, watched):
    model = classifier()
    with watched() as run, tracebench.record() as recorder:
        model.predict([[0.1], [0.2]])
        recorder.decision("question", "answer")
        worker = multiprocessing.get_context("fork").Process(target=model.predict, args=([[0.3]],))
        worker.start()
        worker.join()
        tracebench.flush()
        assert sealed(cli, run) == (4, False)
        model.predict([[0.4]])
    assert sealed(cli, run) == (5, True)


def test_a_worker_can_flush_into_its_parents_run(lab, cli, watched):
    model = classifier()
    with watched() as run:
        worker = multiprocessing.get_context("fork").Process(
            target=lambda: (model.predict([[0.3]]), tracebench.flush())
        )
        worker.start()
        worker.join()
        assert sealed(cli, run) == (1, False)
    assert sealed(cli, run) == (1, True)


def test_flush_needs_no_autologging_and_with_nothing_open_it_writes_nothing(cli):
    tracebench.flush()
    assert not home().exists()
    with tracebench.record() as recorder:
        recorder.decision("question", "answer")
        tracebench.flush()
        assert recorder.capsule.decisions == 1


def test_a_process_that_outlives_sigterm_goes_on_recording(lab, cli, watched):
    model = classifier()
    with watched() as run:
        model.predict([[0.1]])
        JobCapture.current().runs.on_terminate()
        assert (sealed(cli, run), lab.client.get_run(run).info.status) == ((1, True), "RUNNING")
        model.predict([[0.2]])
    assert sealed(cli, run) == (2, True)


def test_calls_that_a_worker_cannot_count_are_a_gap_in_its_parents_run(lab, cli, watched):
    with watched() as run:
        classifier().predict([[0.1]])
        worker = multiprocessing.get_context("fork").Process(
            target=JobCapture.current().report_uncounted, args=("why",)
        )
        worker.start()
        worker.join()
    audit = cli.audit(run)
    assert (audit["decisions"], audit["uncounted"][0]["what"], shares(audit)) == (1, "why", [0] * 3)
