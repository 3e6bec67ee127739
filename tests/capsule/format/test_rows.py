from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from tracebench.capture.calls import CallWriter

import tracebench
from tracebench.capsule.format.manifest import Part
from tracebench.capsule.format.payloads import decode, encode
from tracebench.capsule.format.rows import from_rows, split
from tracebench.capsule.write.recorder import open_writer
from tracebench.capture.pins import Pin
from tracebench.capture.predictions import Prediction
from tracebench.evidence.record import Component
from tracebench.replay.predictions import compare_outputs

PIN = Pin(Component.MODEL, Part(state="missing", source="models:/credit/1"))


def call_about(column):
    return {"method": "predict", "keeps_order": True, "subject_column": column}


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


def wide():
    return np.ones((2, 300))


def labelled():
    return pd.DataFrame({"tokens": [[1], [2]]}, index=["x", "y"])


@pytest.mark.parametrize(
    ("make", "change", "result"),
    [
        (wide, lambda data: data.fill(0), [0, 1]),
        (labelled, lambda data: data["tokens"].iloc[0].clear(), [0, 1]),
        (labelled, lambda data: data.insert(0, "score", 1), 0.5),
    ],
)
def test_a_model_that_changes_its_input_does_not_alter_the_recorded_request(make, change, result):
    data, params, writer = make(), {"stop": ["."]}, Mock(keeps_payloads=False)
    prediction = Prediction(PIN, call_about(None), [data], {"params": params})
    change(data)
    params.clear()
    prediction.record(writer, result, [])
    batch = writer.add_columns.call_args.args[1]
    requests = batch.requests.rows()
    recorded = requests[0] if np.isscalar(result) else from_rows(requests, split(make()).form)
    assert np.asarray(recorded).tolist() == np.asarray(make()).tolist()
    assert batch.first_detail["kwargs"] == {"params": {"stop": ["."]}}


def test_a_subject_column_that_the_input_lacks_is_warned_of(caplog):
    with tracebench.record():
        for column in ("customer", "costumer"):
            assert "will miss them" not in caplog.text
            Prediction(PIN, call_about(column), [[{"customer": 81}]], {}).record(
                CallWriter(open_writer()), [1], []
            )
    assert "no column costumer" in caplog.text
