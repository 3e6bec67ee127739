import contextvars
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

import tracebench
from tests.support.lab import classifier
from tests.support.recordings import fork, home, wait
from tracebench.process.session import SESSION

ROWS = [[0.0], [1.0]]


def outputs_about(run, *people):
    return [[each.output for each in tracebench.read_decisions(run, subject=who)] for who in people]


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (["007", 7], [[0], [1]]),
        (pd.Series([None, 7.0]), [[], [1]]),
        (pd.array([None, 7], "Int64"), [[], [1]]),
        (7, [[], [0, 1]]),
        ("007", [[0, 1], []]),
    ],
)
def test_a_block_names_the_subject_of_each_row(watched, ids, expected):
    with watched() as run:
        with tracebench.subjects(ids):
            classifier().predict(ROWS)
        classifier().predict(ROWS)
    assert outputs_about(run, "007", "7") == expected


def test_too_many_ids_are_a_warning_and_no_guess(watched, caplog):
    with watched() as run, tracebench.subjects([1, 2, 3]):
        classifier().predict(ROWS)
    assert "3 ids, and the call has 2 rows" in caplog.text and outputs_about(run, 1) == [[]]


def test_the_subject_can_be_the_frames_index(watched, monkeypatch):
    monkeypatch.setenv("TRACEBENCH_SUBJECT_COLUMN", "customer")
    with watched() as run:
        classifier().predict(pd.DataFrame(ROWS, pd.Index([80, 81], name="customer")))
    assert outputs_about(run, "80", "81") == [[0], [1]]


def test_an_excluded_block_makes_no_decision(watched, cli):
    with watched() as run:
        with tracebench.exclude():
            classifier().predict(ROWS)
        classifier().predict(ROWS[:1])
    assert cli.json("verify", run)["decisions"] == 1


def uncounted(cli):
    SESSION.stop()
    return cli.audit(next(home().glob("store/runs/*")))["uncounted"]


def test_a_block_that_recorded_nothing_is_a_gap_that_its_fix_closes(cli, checkout):
    job = checkout(
        job="""\
        import tracebench
        def unwatched(rows):
            return [1] * len(rows)
        @tracebench.decision
        def watched(rows):
            return unwatched(rows)
        def score(model):
            with tracebench.subjects(["ann", "bob"]):
                model([0, 1])
        """
    )
    tracebench.autolog()
    job.score(job.watched)
    tracebench.flush()
    assert all(
        each["cause"] == "unfinished" for each in cli.audit(next(home().glob("store/runs/*")))["uncounted"]
    )
    job.score(job.unwatched)
    [gap] = uncounted(cli)
    assert (gap["file"], gap["line"]) == ("job.py", 8) and "@tracebench.decision" in gap["fix"]


def test_another_blocks_call_does_not_cover_an_empty_block(cli):
    def other_request():
        with tracebench.subjects("bob"):
            model.predict(ROWS)

    tracebench.autolog()
    model = classifier()
    with tracebench.subjects("ann"):
        contextvars.Context().run(other_request)
    assert len(uncounted(cli)) == 1


def test_a_block_is_no_gap_if_nothing_was_expected_of_it_or_its_work_was_recorded_elsewhere(cli):
    tracebench.autolog()
    model = classifier()
    with pytest.raises(KeyError), tracebench.subjects("ann"):
        raise KeyError
    with tracebench.subjects([]), tracebench.subjects([None]), tracebench.subjects(None):
        pass
    with tracebench.exclude(), tracebench.subjects("ann"):
        model.predict(ROWS)
    with tracebench.subjects("ann"), tracebench.exclude():
        model.predict(ROWS)
    with tracebench.subjects("ann"), tracebench.subjects("bob"):
        model.predict(ROWS)
    with ThreadPoolExecutor(1) as pool, tracebench.subjects("ann"):
        pool.submit(model.predict, ROWS).result()
    with tracebench.subjects("ann"):
        wait(fork(lambda: model.predict(ROWS) is None))
    assert uncounted(cli) == []
