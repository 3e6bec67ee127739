import pytest
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tests.support.cli import assert_exact


@pytest.mark.cold
def test_sealing_a_model_imports_no_array_library_and_leaves_them_importable(ran):
    job = ran(
        """
        import sys
        from sklearn.dummy import DummyRegressor

        DummyRegressor().fit([[0]], [1]).predict([[0]])
        print([name for name in ("skops", "dask", "torch") if name in sys.modules])
        import sklearn.externals.array_api_compat.dask
        """
    )
    assert job.out == "['skops']\n"


def test_an_old_pickle_that_lacks_a_parameter_is_kept(watched, cli):
    rows = [[0.0], [1.0], [2.0]]
    model = make_pipeline(StandardScaler(), LinearRegression()).fit(rows, [1, 2, 4])
    del model[-1].copy_X  # As in a pickle from before that parameter was added.
    with pytest.raises(AttributeError):
        model.get_params()
    with watched() as run:
        model.predict(rows)
        model[-1].predict(rows)
    assert_exact(cli, run, 6)
