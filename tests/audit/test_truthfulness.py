"""Ordinary jobs on which an audit, a dossier or an erasure could say more than is true."""

import numpy as np
import pandas as pd
import pytest

from tests.support.jobs import estimator
from tests.support.lab import classifier
from tests.support.recordings import files_holding, home

PEOPLE = pd.DataFrame({"id": ["c-1", "c-2", "c-3"], "name": ["Ann Smith", "Bo Jones", "Cy Young"]})


@pytest.fixture(autouse=True)
def by_id(monkeypatch):
    monkeypatch.setenv("TRACEBENCH_SUBJECT_COLUMN", "id")


def is_erased(cli, subject, text):
    cli.json("erase", "--subject", subject)
    return not files_holding(home(), text) and not files_holding("mlruns", text)


def test_a_name_among_a_columns_categories_is_erased_whichever_rows_were_scored(cli, watched, checkout):
    model, people = estimator(checkout, "return [1] * len(rows)"), PEOPLE.astype({"name": "category"})
    with watched():
        for rows in (people[:1], people[1:], people.iloc[[0, 0, 1]]):
            model.predict(rows)
    assert is_erased(cli, "c-1", b"Ann Smith")


def test_an_argument_with_a_name_for_each_row_is_erased(cli, watched, checkout):
    model = checkout(
        rules="from sklearn.base import BaseEstimator\nclass M(BaseEstimator):\n def predict(self, rows, payees): return [1] * 3"
    ).M()
    with watched():
        model.predict(PEOPLE[["id"]], payees=list(PEOPLE.name))
    assert is_erased(cli, "c-2", b"Bo Jones")


def test_a_models_own_cache_of_requests_is_not_sealed(cli, watched, checkout):
    model = estimator(
        checkout, "self.seen = [*getattr(self, 'seen', []), *rows.name]\nreturn [1] * len(rows)"
    )
    with watched():
        model.predict(PEOPLE[:1])
        model.predict(PEOPLE[1:])
    assert is_erased(cli, "c-1", b"Ann Smith")


def test_rows_that_a_model_shares_out_to_threads_are_counted_once(cli, watched, checkout):
    body = """
    import concurrent.futures, joblib
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(self.inner.predict, [[[0.0]], [[1.0]]]))
    joblib.Parallel(2, "threading")(joblib.delayed(self.inner.predict)([[0.0]]) for _ in range(3))
    return [1] * len(rows)
    """
    model = estimator(checkout, body)
    model.inner = classifier()
    with watched() as run:
        model.predict(PEOPLE)
    assert cli.json("verify", run)["decisions"] == 3


@pytest.mark.slow
def test_a_sum_made_in_threads_is_within_tolerance_where_the_replay_has_none(cli, watched, checkout):
    body = """
    import os, threading
    if "TRACEBENCH_REPLAYING" in os.environ:
        return [0.3 + 0.2 + 0.1] * len(rows)
    threading.Thread(target=int).start()
    return [0.1 + 0.2 + 0.3] * len(rows)
    """
    with watched() as run:
        estimator(checkout, body).predict(PEOPLE)
    assert cli.json("replay", run, "--trust-code")["counts"] == {"within_tolerance": 3}


def test_a_table_that_is_edited_in_place_is_another_model(cli, watched, checkout):
    model = estimator(checkout, "return [float(self.rates.rate[0])] * len(rows)")
    model.rates = pd.DataFrame({"rate": [1.0]})
    with watched() as run:
        model.predict(PEOPLE[:1])
        model.rates.loc[0, "rate"] = 2.0
        model.predict(PEOPLE[:1])
    assert len({each["components"]["model"][-1]["tree"] for each in cli.json("show", run)["decisions"]}) == 2


RULES = """
import numpy as np
from sklearn.base import BaseEstimator
CUTOFF, LIMITS, NEEDS = 1, {"debt": 1}, {"prior_authorization": "required"}
BANDS = {"a": 1}
BANDS["b"] = 2
class Model(BaseEstimator):
    def predict(self, rows):
        return [[float(CUTOFF), LIMITS["debt"], NEEDS["prior_authorization"], np.random.rand()] for _ in range(len(rows))]
"""


@pytest.mark.slow
def test_a_changed_number_replays_even_without_its_first_row_and_a_changed_table_is_a_gap(
    cli, watched, checkout
):
    rules = checkout(rules=RULES)
    with watched() as run:
        model, rules.CUTOFF = rules.Model(), np.quantile([1, 4], 0.5)
        model.predict(PEOPLE)
        rules.LIMITS["debt"] = 5
        model.predict(PEOPLE[2:])
    assert "top-level value" in str(cli.audit(run)["gaps"])
    cli.json("erase", "--subject", "c-1")
    assert cli.json("replay", run, "--trust-code", code=1)["counts"] == {"exact": 2, "not_replayable": 1}


def test_calls_of_an_unwrapped_pyfunc_model_are_a_gap(lab, cli, watched, checkout):
    rules = checkout(
        rules="import mlflow\nclass M(mlflow.pyfunc.PythonModel):\n def predict(self, context, model_input): return [1] * 3"
    )
    lab.mlflow.pyfunc.save_model("saved", python_model=rules.M(), pip_requirements=[])
    with watched() as run:
        inner = (model := lab.mlflow.pyfunc.load_model("saved")).unwrap_python_model()
        model.predict(PEOPLE)
        inner.predict(None, PEOPLE)
    assert (cli.json("verify", run)["decisions"], cli.audit(run)["components"]["request_input"]["gap"]) == (
        3,
        "uncounted",
    )
