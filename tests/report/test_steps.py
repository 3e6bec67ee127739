from types import SimpleNamespace

import pytest

from tracebench.report.steps import gist

COLUMNS = [["income", None], ["debts", None]]


@pytest.mark.parametrize(
    ("kind", "output", "read"),
    [
        ("sql", {"columns": COLUMNS, "rowcount": -1, "rows": [[1, 2]]}, [{"income": 1, "debts": 2}]),
        ("sql", {"columns": COLUMNS[:1] * 2, "rowcount": -1, "rows": [[1, 2]]}, [[1, 2]]),
        ("sql", {"columns": COLUMNS, "rowcount": -1, "rows": []}, "no row was fetched"),
        ("sql", {"columns": None, "rowcount": 3, "rows": []}, {"rows changed": 3}),
        ("http", {"status": 200, "headers": {}, "body": '{"a": 1}'}, {"status": 200, "body": {"a": 1}}),
        ("http", {"body": '{"a": 1, "a": 2}'}, {"body": '{"a": 1, "a": 2}'}),
        ("http", {"body": "[" * 500 + "]" * 500}, {"body": "[" * 500 + "]" * 500}),
        ("tool", {"headers": "kept"}, {"headers": "kept"}),
    ],
    ids=range(8),
)
def test_a_result_is_shown_as_a_person_reads_it_and_no_value_is_lost(kind, output, read):
    assert gist(SimpleNamespace(kind=kind, output=output), output) == read
