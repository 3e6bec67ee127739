import io
from pathlib import Path

import catboost
import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

import tracebench
from tests.support.cli import assert_exact, assert_uncounted
from tracebench.capture.pins import Part, Pins
from tracebench.evidence.record import State

pytestmark = pytest.mark.slow

X = np.random.default_rng(0).normal(size=(100, 3))
Y = (X[:, 0] + X[:, 1] > 0).astype(int)
FRAME = pd.DataFrame(X, columns=list("abc")).assign(town=pd.Categorical(np.array(["Ayr", "Bath"])[Y]))
WORDS = np.array(["no", "yes", "maybe"], object)[Y + (X[:, 2] > 1)]
LIGHT = {"verbose": -1, "n_jobs": 1, "min_child_samples": 5}
CAT = {"iterations": 3, "verbose": 0, "allow_writing_files": False, "thread_count": 1}
UNSTORED = Part(state=State.MISSING, source="not stored")
ESTIMATORS = {
    "xgboost": lambda: xgboost.XGBClassifier(n_estimators=3, n_jobs=1),
    "lightgbm": lambda: lightgbm.LGBMClassifier(n_estimators=3, **LIGHT),
    "catboost": lambda: catboost.CatBoostClassifier(**CAT),
}


def squared_error(truth, scores):
    return scores - truth, np.ones_like(scores)


def test_xgboost_replays_with_no_trust(watched, cli):
    with watched() as run:
        train = xgboost.DMatrix(FRAME, Y, enable_categorical=True)
        booster = xgboost.train({"nthread": 1}, train, 3, evals=[(train, "train")], verbose_eval=False)
        booster.predict(xgboost.DMatrix(FRAME[:5], enable_categorical=True))
        booster.predict(data=xgboost.DMatrix(FRAME[:5], base_margin=X[:5, 0], enable_categorical=True))
        booster.inplace_predict(FRAME[:5], iteration_range=(0, 1))
        plain = xgboost.train({"nthread": 1}, matrix := xgboost.DMatrix(X, Y, missing=X[0, 0]), 3)
        plain.predict(matrix.slice([0, 1, 2, 3, 4]))
        matrix = xgboost.DMatrix(buffer := X[:5].copy(), missing=X[1, 0])
        buffer[:] = 0
        plain.predict(matrix)
        stopped = xgboost.XGBClassifier(n_estimators=30, early_stopping_rounds=1, missing=X[2, 0], n_jobs=1)
        stopped.fit(X, Y, eval_set=[(X, 1 - Y)], verbose=False).predict_proba(X[:5], base_margin=X[:5, 1])
        xgboost.XGBClassifier(n_estimators=2, objective="multi:softmax").fit(X, Y + (X[:, 2] > 1)).predict(
            X[:5]
        )
        xgboost.XGBRegressor(n_estimators=2, objective=squared_error).fit(X, Y).predict(X=X[:5])
        xgboost.XGBRegressor(n_estimators=2, booster="gblinear").fit(X, Y).predict(X[:5])
    assert_exact(cli, run, 45)


def test_lightgbm_replays_with_no_trust(watched, cli):
    with watched() as run:
        booster = lightgbm.train(LIGHT, lightgbm.Dataset(FRAME, X[:, 0]), 4)
        booster.predict(FRAME[:5])
        booster.best_iteration = 2
        booster.predict(data=FRAME[:5])
        classifier = lightgbm.LGBMClassifier(n_estimators=3, random_state=np.random.RandomState(0), **LIGHT)
        classifier.fit(FRAME, WORDS).predict(FRAME[:5])
        classifier.predict_proba(FRAME[:5], num_iteration=1)
        lightgbm.LGBMClassifier(n_estimators=3, objective=squared_error, **LIGHT).fit(X, Y).predict(X[:5])
    assert_exact(cli, run, 25)


def test_catboost_replays_with_no_trust(watched, cli):
    with watched() as run:
        classifier = catboost.CatBoostClassifier(**CAT).fit(FRAME, WORDS, cat_features=["town"])
        classifier.predict(FRAME[:5])
        classifier.predict_proba(catboost.Pool(FRAME[:5], cat_features=["town"]))
        counts = catboost.CatBoostRegressor(loss_function="Poisson", **CAT).fit(X, Y)
        counts.predict(catboost.Pool(X[:5], baseline=X[:5, 0]))
        counts.predict(catboost.Pool(X).slice([0, 1, 2, 3, 4]))
        binary = catboost.CatBoostClassifier(**CAT).fit(X[:, :2], Y)
        binary.predict_proba(X[0, :2])  # One row of two features, and not two rows.
        binary.get_metadata()["binclass_probability_threshold"] = "0.99"
        binary.predict(X[:9, :2])
        catboost.CatBoost(CAT).fit(X, Y).predict(X[:5], "Probability")
    assert_exact(cli, run, 35)


def test_a_model_loaded_from_bytes_replays_with_the_settings_that_it_had(watched, cli):
    counts = catboost.CatBoostRegressor(loss_function="Poisson", **CAT).fit(X, Y)
    counts.save_model("counts.cbm")
    blob = Path("counts.cbm").read_bytes()
    stopped = xgboost.XGBClassifier(n_estimators=9, early_stopping_rounds=1, base_score=0.2, n_jobs=1)
    raw = stopped.fit(X, Y, eval_set=[(X, 1 - Y)], verbose=False).get_booster().save_raw()
    text = lightgbm.train(LIGHT | {"objective": "poisson"}, lightgbm.Dataset(FRAME, Y), 3).model_to_string()
    with watched() as run:
        raw_scores = catboost.CatBoostRegressor().load_model(blob=blob).predict(X[:2])
        assert not np.allclose(raw_scores, counts.predict(X[:2]))
        catboost.CatBoostRegressor().load_model(stream=io.BytesIO(blob)).predict(X[:2])
        catboost.CatBoostRegressor(objective="RMSE").load_model(blob=blob).predict(X[:2])
        for estimator in (xgboost.XGBClassifier(missing=X[0, 0]), xgboost.XGBRegressor()):
            estimator.load_model(raw)
            estimator.predict(X[:2])
        booster = xgboost.Booster({"nthread": 1}, model_file=raw)
        for setting in ({"objective": "binary:logitraw"}, {"base_score": 0.7}, {"device": "cpu"}):
            booster.set_param(setting)
            booster.inplace_predict(X[:2])
        lightgbm.Booster(model_str=text).predict(FRAME[:2])
    assert_exact(cli, run, 20)


def test_a_column_with_many_categories_replays_from_a_few_rows(watched, cli):
    """The categories that these rows do not use are not recorded, since they may name other people."""
    rows = FRAME.assign(town=pd.Categorical([f"town {number}" for number in range(100)]))
    with watched() as run:
        for model in (
            xgboost.XGBRegressor(n_estimators=3, enable_categorical=True, n_jobs=1).fit(
                rows[["town"]], X[:, 0]
            ),
            lightgbm.LGBMRegressor(n_estimators=3, **LIGHT).fit(rows[["town"]], X[:, 0]),
            catboost.CatBoostRegressor(cat_features=["town"], **CAT).fit(rows[["town"]], X[:, 0]),
        ):
            model.predict(rows[["town"]][50:55])
    assert_exact(cli, run, 15)


def test_training_and_explaining_make_no_decision(watched, cli):
    def callback(state):
        state.model.predict(X)

    with watched() as run:
        xgboost.cv({"nthread": 1}, xgboost.DMatrix(X, Y), 2, nfold=2)
        lightgbm.train(LIGHT, lightgbm.Dataset(X, Y), 2, callbacks=[callback]).predict(X, pred_contrib=True)
        for make in ESTIMATORS.values():
            cross_val_score(make(), X, Y, cv=2)
            (model := make().fit(X, Y)).score(X, Y)
        ESTIMATORS["xgboost"]().fit(X, Y).get_booster().predict(xgboost.DMatrix(X), pred_contribs=True)
        model.predict(X[:1])
    assert_exact(cli, run, 1)


CHANGES = {
    "xgboost": lambda model: model.get_booster().update(xgboost.DMatrix(X, 1 - Y), 3),
    "lightgbm": lambda model: model.booster_.set_leaf_output(0, 0, 9.0),
    "catboost": lambda model: model.set_scale_and_bias(2, [1.0]),
}


@pytest.mark.parametrize("library", ESTIMATORS)
def test_a_change_in_place_and_a_refit_are_noticed(watched, cli, library):
    model = ESTIMATORS[library]().fit(X, Y)
    with watched() as run:
        answers = [model.predict_proba(X)]
        CHANGES[library](model)
        answers.append(model.predict_proba(X))
        answers.append(model.fit(X, 1 - Y).predict_proba(X))
    assert len({each.tobytes() for each in answers}) == 3
    assert_exact(cli, run, 300)


@pytest.mark.parametrize("library", ESTIMATORS)
def test_a_model_is_serialised_only_when_it_has_changed(watched, monkeypatch, library):
    snapshots = []
    monkeypatch.setattr(Pins, "store_snapshot", lambda _, model, __: snapshots.append(model) or UNSTORED)
    pipeline = make_pipeline(model := ESTIMATORS[library]().fit(X, Y))
    with watched():
        model.predict(X)
        for each in (model, pipeline, pipeline):
            each.predict(X[:1])
        CHANGES[library](model)
        pipeline.predict(X[:1])
    assert list(map(id, snapshots)) == [id(model), id(pipeline), id(pipeline)]


@pytest.mark.parametrize(
    ("library", "flavor"), [(name, flavor) for name in ESTIMATORS for flavor in (name, "sklearn")]
)
def test_a_loaded_model_names_its_registered_version(watched, lab, cli, library, flavor):
    options = {"serialization_format": "cloudpickle"} if flavor == "sklearn" or library == "lightgbm" else {}
    with lab.run():
        getattr(lab.mlflow, flavor).log_model(
            ESTIMATORS[library]().fit(X, Y),
            name="model",
            pip_requirements=[],
            registered_model_name="credit",
            **options,
        )
    with watched() as run:
        if not options:
            lab.mlflow.pyfunc.load_model("models:/credit/latest").predict(X[:2])
        model = getattr(lab.mlflow, flavor).load_model("models:/credit/latest")
        model.predict_proba(X[:50])
        model.predict_proba(X[50:])
    assert_exact(cli, run, 100 if options else 102)
    assert "models:/credit/1" in str(
        cli.json("show", run, "--decision", list(tracebench.read_decisions(run))[-1].id)
    )


def test_a_matrix_keeps_its_subjects_and_a_margin_is_erased_with_its_row(watched, cli, monkeypatch):
    monkeypatch.setenv("TRACEBENCH_SUBJECT_COLUMN", "customer")
    rows = pd.DataFrame(X[:2], pd.Index([80, 81], name="customer"), list("abc"))
    with watched() as run:
        booster = xgboost.train({"nthread": 1}, xgboost.DMatrix(rows, [0, 1]), 1)
        booster.predict(xgboost.DMatrix(rows, base_margin=[0.25, 0.5]))
    [decision] = tracebench.read_decisions(run, subject=81)
    assert decision.request == {**rows.loc[81], "starting_score_0": 0.5}


@pytest.mark.parametrize(
    "call",
    [
        lambda: xgboost.train({}, matrix := xgboost.QuantileDMatrix(X, Y), 1).predict(matrix),
        lambda: (
            np.savetxt("rows.csv", X, delimiter=",")
            or lightgbm.train(LIGHT, lightgbm.Dataset(X, Y), 1).predict("rows.csv")
        ),
        lambda: (
            catboost.CatBoostRegressor(**CAT)
            .fit(X, Y)
            .virtual_ensembles_predict(X, virtual_ensembles_count=1)
        ),
        lambda: next(catboost.CatBoostRegressor(**CAT).fit(X, Y).staged_predict(X)),
        lambda: next(GradientBoostingRegressor(n_estimators=2).fit(X, Y).staged_predict(X)),
    ],
    ids=["bins", "file", "ensembles", "stages", "sklearn's stages"],
)
def test_rows_that_cannot_be_known_are_a_gap(watched, cli, call):
    with watched() as run:
        ESTIMATORS["xgboost"]().fit(X, Y).predict(X[:1])
        assert len(call()) == 100
    assert_uncounted(cli, run, 1)
