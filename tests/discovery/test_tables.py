import json

import numpy as np
import pandas as pd
import pytest

from tracebench.discovery import tables
from tracebench.evidence.findings import Findings
from tracebench.evidence.names import Names
from tracebench.evidence.record import Component


def outputs(name, text):
    rows = tables.read_rows(name, text.encode(), Names())
    decisions = tables.table_decisions(name, rows, 0, Findings(), Names(), lambda *_: None)
    return [each.needs[Component.OUTPUT][0].state for each in decisions]


@pytest.mark.parametrize(
    ("rows", "decisions"),
    [
        ("a,1\nb,2\nTotal,3", 2),
        ("a,1\nSubtotal,1\nb,2\nc,3\nSubtotal,5\nGrand total:,6\nMean,2.00", 3),
        ("a,yes\nb,no\nTOTAL,2", 2),
        ("(text),[EUR]\na,1", 1),
        ("---,---", 0),
        ("a,1\n```", 1),
        ("a,1\ntotal,7\nmean,", 3),
        ("total,0", 1),
        ("a,1\n(text),(none)", 2),
    ],
)
def test_totals_and_units_are_no_decisions_but_rows_that_resemble_them_are(rows, decisions):
    assert len(outputs("t.csv", f"request,output\n{rows}")) == decisions


def test_one_unit_alone_is_a_decision_only_in_a_payloads_column():
    assert outputs("t.csv", "request,output,cost\n,,(EUR)\na,b,1") == ["stored"]
    assert outputs("t.csv", "request,output,cost\n(text),,\na,b,1") == ["missing", "stored"]


def test_a_row_with_more_cells_than_the_header_is_lost():
    assert outputs("t.csv", "request,output\nHello, world,hi\na,b,\n") == ["lost", "stored"]


def test_a_row_with_neither_column_stays_in_the_denominator():
    text = '{"error": "timeout"}\n{"request": "a", "output": "b"}'
    assert outputs("t.jsonl", text) == ["stored", "missing"]
    assert outputs("t.jsonl", '{"loss": 1}') == []


@pytest.mark.parametrize(
    ("cell", "state"),
    [
        (" ", "missing"),
        ([repr(object())], "lost"),
        (str(np.arange(5000)), "lost"),
        (repr(np.ones((100, 100))), "lost"),
        ({"rows": str(pd.DataFrame({"a": range(5000)}))}, "lost"),
        (str(pd.Series(range(5000))), "lost"),
        ({"type": "image", "filepath": "table_images/a.png"}, "unknown"),
        ({"context": repr(object()), "answer": "b"}, "stored"),
        (f"Well ... why do I get {object()}?", "stored"),
        ([], "stored"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_cell_counts_only_if_it_holds_the_value(cell, state):
    assert outputs("t.json", json.dumps([{"request": "a", "output": cell}])) == [state]
