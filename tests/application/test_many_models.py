"""One model for each customer."""

import pytest

from tracebench.store.locations import home

MAIN = """
    import os, pathlib, pickle
    from sklearn.dummy import DummyRegressor

    os.mkdir("models")
    for number in range(CUSTOMERS):
        pathlib.Path(f"models/c{number}.pkl").write_bytes(pickle.dumps(DummyRegressor().fit([[0]], [number])))
    import scoring

    for number in range(CUSTOMERS):
        scoring.decide(f"c{number}")
"""
SCORING = """
    import pathlib, pickle, tracebench

    MODELS = {f"c{n}": pickle.loads(pathlib.Path(f"models/c{n}.pkl").read_bytes()) for n in range(CUSTOMERS)}

    DECORATOR
    def decide(customer):
        return MODELS[customer].predict([[0]])[0]
"""


@pytest.mark.slow
@pytest.mark.parametrize("decorator", ["", "@tracebench.decision"], ids=["bare", "whole"])
def test_bytes_grow_no_faster_than_the_customers(ran, decorator, tmp_path, monkeypatch):
    sizes = []
    for customers in (18, 54):
        monkeypatch.setenv("TRACEBENCH_HOME", str(tmp_path / str(customers)))
        main, scoring = (each.replace("CUSTOMERS", str(customers)) for each in (MAIN, SCORING))
        job = ran(main, scoring=scoring.replace("DECORATOR", decorator))
        sizes.append(sum(each.stat().st_size for each in home().rglob("*") if each.is_file()))
    assert sizes[1] <= 3 * sizes[0]
    job.assert_exact(54)
