import dataclasses
import enum
from datetime import UTC
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tracebench.capsule.format.payloads import Unsupported, decode, encode
from tracebench.errors import TraceBenchError

atoms = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(), st.text(st.characters()), st.binary(), st.just("$"),
    st.dates(), st.datetimes(timezones=st.none() | st.sampled_from([UTC, ZoneInfo("Europe/Paris")])),
    st.timedeltas(), st.uuids(), st.decimals(allow_nan=False),
)  # fmt: skip
values = st.recursive(
    atoms,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(atoms, inner),
    max_leaves=8,
)


@given(values)
def test_python_values_come_back_exactly(value):
    assert repr(decode(encode(value))) == repr(value)


@given(
    arrays.arrays(arrays.nested_dtypes(max_leaves=3), arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
)
def test_arrays_come_back_bit_for_bit(array):
    back = decode(encode(array.T))
    assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, array.T.shape, array.T.tobytes())


def test_other_numpy_values_keep_their_kind():
    for value in (
        np.float32(0.1),
        np.str_("a"),
        np.array(["a", None], object),
        np.ma.array([1, 2], mask=[0, 1]),
    ):
        assert repr(decode(encode(value))) == repr(value)


def test_data_frames_come_back_exactly():
    frame = pd.DataFrame(
        {
            "f": np.array([1.5, np.nan], "f4"),
            "s": ["a", None],
            "o": pd.Series([1, "x"], dtype=object),
            "n": pd.array([1, None], "Int64"),
            "c": pd.Categorical(["b", "a"], ["b", "a", "z"], ordered=True),
            "t": pd.to_datetime(["2026-03-01", None]).tz_localize("Europe/Paris"),
            0: [True, False],
        }
    )
    dated = frame.set_axis(pd.date_range("2026-01-01", periods=2, name="day"))
    for each in (frame, dated, frame.set_index(["s", "n"]), frame[["f", "f"]], frame.iloc[:0], frame[[]]):
        pd.testing.assert_frame_equal(decode(encode(each)), each, check_exact=True)
    pd.testing.assert_series_equal(decode(encode(frame.iloc[0])), frame.iloc[0])
    pd.testing.assert_series_equal(decode(encode(dated["c"])), dated["c"])


def test_tensors_come_back_bit_for_bit():
    import torch

    base = torch.arange(6).reshape(2, 3) / 7
    for tensor in (
        base.T,
        base[:, 1][:1],
        base.bfloat16(),
        base > 0.5,
        base[0, 0],
        base[:0],
        base.clone().requires_grad_(),
    ):
        back = decode(encode({"x": tensor}))["x"]
        assert back.dtype == tensor.dtype and torch.equal(back, tensor)


def test_classes_come_back_as_their_data_and_the_rest_is_refused():
    point = dataclasses.make_dataclass("Point", ["x"])
    assert decode(encode([point(1), enum.StrEnum("Label", "yes").yes])) == [{"x": 1}, "yes"]
    loop = []
    loop.append(loop)
    for value, phrase in ((object(), "without pickle"), (loop, "nested past the limit")):
        with pytest.raises(Unsupported, match=phrase):
            encode(value)


@given(st.data())
def test_damaged_bytes_give_a_value_or_our_error(data):
    encoded = bytearray(encode({"a": np.arange(3), "b": (1, b"x")}))
    encoded[data.draw(st.integers(0, len(encoded) - 1))] = data.draw(st.integers(0, 255))
    try:
        assert encode(decode(bytes(encoded)))
    except TraceBenchError as error:
        assert "payload" in str(error)
