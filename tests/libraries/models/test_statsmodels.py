import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from statsmodels.miscmodels.ordinal_model import OrderedModel

import tracebench
from tests.support.cli import assert_exact, shares
from tracebench.errors import BadInput
from tracebench_libraries.models.statsmodels import StatsmodelsInstrumentor

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(120, 17))
Y = (X[:, 0] + RANDOM.normal(size=120) > 0).astype(int)
COUNTS, YEARS = RANDOM.poisson(2, 120), RANDOM.uniform(1, 3, 120)
PEOPLE = pd.Index([f"person-{number}" for number in range(120)], name="who")
WIDE = pd.DataFrame(X, PEOPLE).add_prefix("x")
FRAME = WIDE[["x0", "x1"]].assign(
    y=Y,
    claims=COUNTS,
    years=YEARS,
    town=pd.Categorical(["Ayr", "Bath", "Cork"] * 40),
    group=np.arange(120) // 6,
)
FORMULA = "y ~ center(x0) + bs(x1, df=4) + np.log(years) + C(town, Sum)"
FITS = {
    "OLS": lambda: (sm.OLS(X[:, 0] * YEARS, X).fit(cov_type="HC3"), X),
    "WLS": lambda: (sm.WLS(FRAME.y, WIDE, weights=YEARS).fit(), WIDE),
    "lasso": lambda: (sm.OLS(Y, X).fit_regularized(alpha=0.01, maxiter=2), X),
    "Logit": lambda: (sm.Logit(Y, X).fit(disp=0), X),
    "MNLogit": lambda: (sm.MNLogit(COUNTS % 3, WIDE).fit(disp=0), WIDE),
    "RLM": lambda: (sm.RLM(YEARS, X).fit(), X),
    "ordered": lambda: (OrderedModel(COUNTS % 3, X[:, :2]).fit(disp=0, maxiter=5), X[:, :2]),
    "zero-inflated": lambda: (sm.ZeroInflatedPoisson(COUNTS, X[:, :2]).fit(disp=0, maxiter=5), X[:, :2]),
    "formula": lambda: (smf.glm(FORMULA, FRAME, family=sm.families.Binomial()).fit(), FRAME),
    "GEE": lambda: (smf.gee("y ~ x0", "group", FRAME).fit(), FRAME),
    "mixed": lambda: (smf.mixedlm("years ~ x0", FRAME, groups=FRAME.index.str[:-1]).fit(maxiter=5), FRAME),
}


def test_each_kind_of_model_and_of_rows_replays(watched, cli):
    with watched() as run:
        for fit in FITS.values():
            results, rows = fit()
            results.predict(rows[:5])
        logit, formula = FITS["Logit"]()[0], FITS["formula"]()[0]
        logit.summary(), logit.pred_table(), logit.get_margeff()
        logit.predict(X[0])
        logit.predict(exog=X[:2].tolist(), which="linear")
        logit.predict()
        logit.params[0] = 9
        logit.predict(X[:1])
        formula.predict(FRAME[:2].to_dict("list"))
        formula.predict(FRAME[:2].assign(x0=[np.nan, 1]))
        smf.ols("y ~ x0 + x1", FRAME).fit().predict(WIDE.iloc[0])
    assert_exact(cli, run, 5 * len(FITS) + 129, "--trust-code")


def test_an_exposure_is_stored_in_its_own_row(watched, cli, monkeypatch):
    monkeypatch.setenv("TRACEBENCH_SUBJECT_COLUMN", "who")
    with watched() as run:
        by_formula = smf.poisson("claims ~ x0 + town", FRAME, exposure=YEARS).fit(disp=0)
        by_formula.predict(FRAME[:3], exposure=FRAME.years[:3])
        by_columns = sm.GLM(COUNTS, WIDE, sm.families.Poisson()).fit()
        by_columns.predict(WIDE[3:40], exposure=YEARS[3:40], offset=X[3:40, 0])
        with tracebench.subjects(["ann", "bob"]):
            by_columns.predict(X[:2], offset=[0.25, 0.5])
    [first], [bob] = (tracebench.read_decisions(run, subject=each) for each in ("person-1", "bob"))
    assert (first.request["exposure_argument_0"], bob.request["offset"]) == (YEARS[1], 0.5)
    assert_exact(cli, run, 42, "--trust-code")


@pytest.mark.parametrize("name", FITS)
def test_a_snapshot_has_no_training_row_and_leaves_the_model_as_it_was(name, tmp_path):
    results, _ = FITS[name]()
    cached = set(getattr(results, "_cache", ()))
    StatsmodelsInstrumentor("statsmodels").snapshot(results, tmp_path)
    assert len(results.model.endog) == 120 and set(getattr(results, "_cache", ())) == cached
    stored = (tmp_path / "model.statsmodels").read_bytes()
    # A spline's outer knots are two of the rows' values.
    assert not any(each.tobytes() in stored for each in (*X[:, 0], *YEARS)) and b"person-" not in stored
    assert np.array_equal(pickle.loads(stored).params, results.params)


def test_a_model_that_needs_its_rows_is_not_stored(tmp_path):
    class Centred(sm.OLS):
        def predict(self, params, exog=None):
            return exog @ params - self.endog.sum()

    with pytest.raises(BadInput, match="without its training rows"):
        StatsmodelsInstrumentor("statsmodels").snapshot(Centred(Y, X).fit(), tmp_path)


@pytest.mark.parametrize(
    "call",
    [
        lambda ols: ols.get_prediction(X),
        lambda ols: ols.model.predict(ols.params, X),
        lambda _: sm.tsa.AutoReg(YEARS, 1).fit().forecast(2),
        lambda _: sm.tsa.SARIMAX(YEARS).smooth([0.5, 1]).predict(),
        lambda _: sm.tsa.VAR(X[:, :2]).fit(1).forecast(X[-1:, :2], 2),
    ],
    ids=["intervals", "unfitted", "forecast", "state space", "VAR"],
)
def test_a_prediction_that_is_not_recorded_is_a_gap(watched, cli, call):
    with watched() as run:
        (ols := sm.OLS(Y, X).fit()).predict(X[:1])
        call(ols)
    assert shares(cli.audit(run)) != [100] * 3


def test_a_loaded_model_names_its_registered_version(watched, lab, cli):
    with lab.run():
        lab.mlflow.statsmodels.log_model(
            FITS["Logit"]()[0], name="model", pip_requirements=[], registered_model_name="credit"
        )
    with watched() as run:
        lab.mlflow.statsmodels.load_model("models:/credit/latest").predict(X[:2])
    assert_exact(cli, run, 2, "--trust-code")
    assert "models:/credit/1" in str(cli.json("show", run))


def test_a_whole_decision_replays_whether_or_not_it_reads_the_training_rows(ran):
    ran(
        """
        import numpy as np, pandas as pd, statsmodels.formula.api as smf, tracebench

        def doubled(values):
            return 2 * values

        MODEL = smf.ols("y ~ doubled(x)", pd.DataFrame({"x": [1, 2, 3, 4], "y": [1, 3, 2, 5]})).fit()

        PLAIN = smf.ols("y ~ x", pd.DataFrame({"x": [1, 2, 3, 4], "y": [1, 3, 2, 5]})).fit()

        @tracebench.decision
        def upper(x):
            rows = pd.DataFrame({"x": [x]})
            return MODEL.predict(rows)[0], MODEL.get_prediction(rows).conf_int()[0, 1], MODEL.bse["Intercept"]

        @tracebench.decision
        def spread(x):
            return PLAIN.predict({"x": [x]})[0] + PLAIN.resid.max()

        with tracebench.record():
            upper(5), spread(6)
        """
    ).assert_exact(2)


def test_a_whole_decision_that_predicts_for_the_training_rows_has_a_gap(watched, cli, checkout):
    with watched() as run:
        scoring = checkout(
            scoring="""
            import statsmodels.api as sm, tracebench

            MODEL = sm.OLS([1, 3, 2], [1, 2, 3]).fit()

            @tracebench.decision
            def decide(row):
                return MODEL.get_prediction().conf_int()[row, 1]
            """
        )
        scoring.decide(0)
    assert "the training rows of a statsmodels model" in str(cli.audit(run))
