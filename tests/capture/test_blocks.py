import pandas as pd
import pytest

import tracebench
from tests.support.lab import classifier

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
