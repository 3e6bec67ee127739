import pickle
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import skops.io
from sklearn.linear_model import LogisticRegression

import tracebench
from tests.support.cli import ROOT, snapshot
from tests.support.jobs import estimator
from tests.support.recordings import recorded

ROWS = pd.DataFrame({"income": np.arange(10.0)})
PAST = pd.concat([ROWS] * 30)


def approving(least, model=None):
    """A model that approves incomes from `least` up."""
    return (model or LogisticRegression(C=100)).fit(PAST, (PAST.income >= least).astype(int))


@pytest.fixture
def scored(watched):
    """A run that approved incomes from 4 up. A model that wants 7 changes three decisions."""
    model = approving(4)
    with watched() as run, tracebench.subjects([f"person-{n}" for n in range(10)]):
        model.predict(ROWS)
    skops.io.dump(approving(7), "strict.skops")
    return run


def counts(found):
    return [found[name] for name in ("decisions", "changed", "unchanged", "not_compared")]


def test_the_decisions_that_would_change_are_listed_and_nothing_is_attached(lab, cli, scored):
    before = snapshot(lab.files), lab.client.get_run(scored).data.tags
    found = cli.json("compare", scored, "--model", "strict.skops")
    changed = [each.id for each in tracebench.read_decisions(scored) if 4 <= each.request["income"] < 7]
    assert counts(found) == [10, 3, 7, 0]
    assert found["changes"] == [{"decision": each, "recorded": 1, "new": 0} for each in changed]
    printed = cli("compare", scored, "--model", "strict.skops").out
    assert "would change 3 of 10 decisions" in printed and f"{changed[0]}  1 -> 0" in printed
    assert (snapshot(lab.files), lab.client.get_run(scored).data.tags) == before


def test_a_registered_model_and_a_folder_are_compared_without_trust(lab, cli, scored):
    with lab.run():
        lab.mlflow.sklearn.log_model(
            approving(7), name="m", registered_model_name="credit", pip_requirements=[]
        )
    lab.mlflow.sklearn.save_model(approving(4), "same", pip_requirements=[])
    assert counts(cli.json("compare", scored, "--model", "models:/credit/1")) == [10, 3, 7, 0]
    assert counts(cli.json("compare", scored, "--model", "same")) == [10, 0, 10, 0]
    cli("compare", scored, "--model", "models:/credit/2").refused(2, "cannot get models:/credit/2")


def test_a_boosters_own_file_is_compared_without_trust(cli, scored):
    import catboost
    import lightgbm
    import xgboost

    approving(7, xgboost.XGBClassifier(n_estimators=5)).save_model("x.json")
    approving(7, xgboost.XGBClassifier(n_estimators=5)).save_model("x.ubj")
    approving(7, catboost.CatBoostClassifier(20, verbose=0, allow_writing_files=False)).save_model("c.cbm")
    for file in ("x.json", "x.ubj", "c.cbm"):
        assert counts(cli.json("compare", scored, "--model", file)) == [10, 3, 7, 0], file
    approving(7, lightgbm.LGBMClassifier(n_estimators=5, verbose=-1)).booster_.save_model("l.txt")
    found = cli.json("compare", scored, "--model", "l.txt")
    assert found["changed"] == 10 and "a score in place of a label" in found["notes"][0]
    text = Path("l.txt").read_text()
    Path("l.txt").write_text(text, "utf-8-sig", newline="\r\n")
    assert cli.json("compare", scored, "--model", "l.txt")["changes"] == found["changes"]
    Path("l.txt").write_text(text[:700])
    cli("compare", scored, "--model", "l.txt").refused(2, "cut short")


def test_a_booster_is_given_the_matrix_that_was_recorded(cli, watched):
    import xgboost

    old, new = (approving(least, xgboost.XGBClassifier(n_estimators=5)).get_booster() for least in (4, 7))
    with watched() as run:
        old.predict(xgboost.DMatrix(ROWS))
    for booster, changed in ((old, 0), (new, 10)):
        booster.save_model("booster.ubj")
        assert cli.json("compare", run, "--model", "booster.ubj")["changed"] == changed


def test_an_onnx_file_is_given_the_recorded_feed(cli, watched):
    import onnxruntime

    from tests.libraries.models.test_onnxruntime import FEED, saved

    with watched() as run:
        onnxruntime.InferenceSession(saved()).run(["score"], FEED)
    assert [cli.json("compare", run, "--model", saved(weight))["changed"] for weight in (1.0, 5.0)] == [0, 3]


def test_erased_decisions_are_counted_apart_and_the_rest_of_their_batch_is_compared(cli, scored):
    cli.json("erase", "--subject", "person-5")
    found = cli.json("compare", scored, "--model", "strict.skops")
    assert counts(found) == [10, 2, 7, 1] and found["reasons"][0]["code"] == "erased"
    assert "1 more could not be compared" in cli("compare", scored, "--model", "strict.skops").out


def test_what_could_not_be_compared_is_never_unchanged(cli, scored):
    skops.io.dump(LogisticRegression().fit([[0, 0], [1, 1]], [0, 1]), "wide.skops")
    for target, model, code, size in (
        (scored, "wide.skops", "raised", 10),
        (recorded()[0].path, "strict.skops", "no_replayer", 3),
    ):
        found = cli.json("compare", target, "--model", model, code=1)
        assert (counts(found), found["reasons"][0]["code"]) == ([size, 0, 0, size], code)


def test_a_capsule_of_the_first_release_is_compared(cli):
    frozen = ROOT / "tests/frozen"
    skops.io.dump(LogisticRegression().fit([[0.0], [1.0]], [8, 9]), "other.skops")
    flags = "--key", frozen / "sklearn-key-v1.pem", "--model", "other.skops"
    assert counts(cli.json("compare", frozen / "sklearn-v1.tar", *flags)) == [2, 2, 0, 0]


def test_a_pickle_needs_trust_and_an_unknown_file_is_refused(cli, scored):
    Path("model.pkl").write_bytes(pickle.dumps(approving(7)))
    Path("notes.md").write_text("notes")
    cli("compare", scored, "--model", "model.pkl").refused(2, "--trust-code")
    for model in ("notes.md", "absent.pkl", "."):
        cli("compare", scored, "--model", model).refused(2, "known format")


@pytest.mark.slow
def test_a_trusted_pickle_runs_in_the_clean_room(lab, cli, scored):
    ledger = str(Path("payments").resolve())

    class Paying(lab.mlflow.pyfunc.PythonModel):
        def predict(self, context, model_input, params=None):
            Path(ledger).write_text("paid")
            return (model_input.income >= 4).astype(int)

    joblib.dump(approving(7), "model.joblib", compress=3)
    lab.mlflow.pyfunc.save_model("paying", python_model=Paying(), pip_requirements=[])
    assert counts(cli.json("compare", scored, "--model", "model.joblib", "--trust-code")) == [10, 3, 7, 0]
    found = cli.json("compare", scored, "--model", "paying", "--trust-code", code=1)
    assert (counts(found), found["reasons"][0]["code"]) == ([10, 0, 0, 10], "reached_out")
    assert not Path(ledger).exists()


@pytest.mark.slow
def test_a_model_gets_the_sealed_modules_and_its_sorted_answers_are_paired(cli, watched, checkout):
    model = estimator(checkout, "return (rows.income >= self.least).sort_index(ascending=self.least < 5)")
    model.least = 4
    with watched() as run:
        model.predict(ROWS)
    model.least = 7
    joblib.dump(model, "model.joblib")
    found = cli.json("compare", run, "--model", "model.joblib", "--trust-code")
    assert counts(found) == [10, 3, 7, 0] and "modules from the capsule" in found["notes"][-1]
