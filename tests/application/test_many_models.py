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
        return MODELS[KEY].predict([[0]])[0]
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("decorator", "key"),
    [("", "customer"), ("@tracebench.decision", "customer"), ("@tracebench.decision", "customer[:]")],
    ids=["bare", "whole", "whole, with a key that only start-up can look up"],
)
def test_bytes_grow_no_faster_than_the_customers(ran, decorator, key, tmp_path, monkeypatch):
    sizes = []
    for customers in (17, 34):
        monkeypatch.setenv("TRACEBENCH_HOME", str(tmp_path / str(customers)))
        main, scoring = (each.replace("CUSTOMERS", str(customers)) for each in (MAIN, SCORING))
        job = ran(main, scoring=scoring.replace("DECORATOR", decorator).replace("KEY", key))
        sizes.append(sum(each.stat().st_size for each in home().rglob("*") if each.is_file()))
    assert sizes[1] <= 2 * sizes[0]
    assert job.replayed("--sample", "3")["counts"] == {"exact": 3}
