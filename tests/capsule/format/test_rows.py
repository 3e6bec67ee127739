import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tracebench.capsule.format.payloads import decode, encode
from tracebench.capsule.format.rows import from_rows, split
from tracebench.replay.predictions import compare_outputs


def stored(value):
    table = split(value)
    return from_rows(*decode(encode([table.rows(), table.form])))


@given(
    arrays.arrays(
        st.sampled_from(["f4", "f8", "i2", "?", "U3"]), arrays.array_shapes(max_dims=3, max_side=3)
    ),
    st.sampled_from("CF"),
)
def test_an_array_comes_back_with_its_dtype_and_order(array, order):
    array = np.array(array, order=order)
    back = stored(array)
    np.testing.assert_array_equal(back, array, strict=True)
    assert back.flags.f_contiguous == array.flags.f_contiguous


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame(np.arange(6.0).reshape(3, 2), copy=False),
        pd.DataFrame({"a": [0.1, 0.2], "b": [0.3, np.nan]}),
        pd.DataFrame(
            {
                "n": pd.array([1, None], "Int64"),
                "s": ["a", None],
                "c": pd.Categorical(["x", "y"]),
                "t": pd.to_datetime(["2026-01-01", None]),
            }
        ),
    ],
)
def test_a_frame_comes_back_with_its_dtypes_and_order(frame):
    pd.testing.assert_frame_equal(stored(frame), frame, check_exact=True)
    assert stored(frame).to_numpy().flags.c_contiguous == frame.to_numpy().flags.c_contiguous


@pytest.mark.parametrize(
    ("replayed", "differences", "outcome"),
    [
        ([0.5, "yes"], (), "exact"),
        ([0.5 + 1e-9, "yes"], (), "diverged"),
        ([0.5 + 1e-9, "yes"], ("numpy 1 -> 2",), "within_tolerance"),
        ([0.5, "no"], ("numpy 1 -> 2",), "diverged"),
    ],
)
def test_rounding_passes_only_on_another_runtime(replayed, differences, outcome):
    assert compare_outputs([0.5, "yes"], replayed, differences).outcome == outcome
