import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tracebench.capsule.format import frames
from tracebench.capsule.format.payloads import decode, encode, split_batch

TIMES = pd.to_datetime(["2026-10-25 01:30", None, "2026-03-01 00:00"])
NAMES = ["Ada-Secret", "Bob-Secret", "Cy-Secret"]
COLUMNS = {
    "f4": np.array([1.5, np.nan, -0.0], "f4"),
    "u8": np.array([0, 1, 2**64 - 1], "u8"),
    "bool": [True, False, True],
    "text": ["a", None, "é"],
    "string": pd.array(["a", None, ""], "string"),
    "arrow": pd.array([1, None, 2**60], "int64[pyarrow]"),
    "object": pd.Series([1, [b"x"], None], dtype=object),
    "words": pd.Series(["a", np.nan, "c"], dtype=object),
    "Int64": pd.array([1, None, 2**60 + 1], "Int64"),
    "boolean": pd.array([True, None, False], "boolean"),
    "time": TIMES,
    "zoned": TIMES.tz_localize("UTC").tz_convert("Europe/Paris"),
    "span": TIMES - TIMES[0],
    "period": pd.period_range("2026-01", periods=3, freq="M"),
    "scale": pd.Categorical(["b", None, "a"], ["b", "a", "z"], ordered=True),
    0: pd.cut([1, 5, 99], [0, 2, 10]),
}
INDEXES = [
    pd.RangeIndex(3),
    pd.RangeIndex(10, 4, -2, name="n"),
    pd.Index([7, 7, 3]),
    pd.Index(NAMES, name="who"),
    pd.date_range("2026-01-01", periods=3, tz="Europe/Paris", name="day"),
    pd.MultiIndex.from_arrays([NAMES, [1, 2, 3]], names=["who", None]),
]


@settings(max_examples=40)
@given(st.lists(st.sampled_from(list(COLUMNS)), max_size=8), st.sampled_from(INDEXES))
def test_each_row_comes_back_as_its_slice_of_the_frame(columns, index):
    frame = pd.DataFrame(COLUMNS)[columns].set_axis(index)
    for at, row in zip(range(3), split_batch(frame), strict=True):
        assert type(row) is frames.Row
        back, sliced = decode(encode(row)), frame.iloc[at : at + 1]
        pd.testing.assert_frame_equal(back, sliced, check_exact=True, check_index_type=True)


@pytest.mark.parametrize("dtype", [object, "str", "string[pyarrow]", "category"])
def test_a_row_holds_no_other_rows_data(dtype):
    frame = pd.DataFrame({"name": pd.Series(NAMES, dtype=dtype)})
    for each in (frame, frame.set_index("name"), frame.assign(n=1).set_index(["name", "n"])):
        for name, row in zip(NAMES, split_batch(each), strict=True):
            assert [other for other in NAMES if other.encode() in encode(row)] == [name]


def test_a_slice_of_text_holds_none_of_the_text_after_it():
    assert b"Bob" not in encode(pd.Series(NAMES * 20, dtype="string[pyarrow]").iloc[:1])


@pytest.mark.parametrize("values", [["a", None, "b"], [3, None, 2**40], TIMES])
def test_a_row_of_an_unordered_categorical_has_only_its_own_category(values):
    column = pd.Series(values, dtype="category")
    for at, row in enumerate(split_batch(column.to_frame("c"))):
        own = column.iloc[at : at + 1].cat.remove_unused_categories()
        pd.testing.assert_series_equal(decode(encode(row))["c"], own, check_names=False)
