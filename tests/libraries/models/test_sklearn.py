import pytest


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
