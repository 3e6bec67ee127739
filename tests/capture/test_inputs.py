"""Inputs as people have them: one decision a row, given back as they were, and replayed exactly."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression

import tracebench
from tests.support.cli import shares
from tests.support.jobs import estimator
from tests.support.lab import classifier
from tests.support.recordings import files_holding, home
from tracebench.capsule.format import categories, pairing, payloads, rows

SIZE = 12
COUNT = np.arange(SIZE)
DAYS = pd.date_range("2026-03-25 01:00:00.000000001", periods=SIZE)
WORDS = [None, "é", *"aabbccdde", "once"]
GAPS = [None, *range(1, SIZE)]
COLUMNS = {
    "float32": np.where(COUNT % 3, COUNT / 7, np.nan).astype("f4"),
    "large": COUNT.astype("u8") + 2**63,
    "cut": pd.cut(COUNT * 1.5, [0, 5, 10, 20]),
    "intervals": pd.interval_range(0, SIZE),
    "period": pd.period_range("2026-01", periods=SIZE, freq="M"),
    "naive": DAYS.where(COUNT > 0),
    "zoned": DAYS.tz_localize("UTC").tz_convert("Europe/Paris"),
    "offset": DAYS.tz_localize(dt.timezone(dt.timedelta(hours=2))),
    "span": DAYS - DAYS[0],
    "nullable": pd.array(GAPS, "Int16"),
    "flag": pd.array([None, *[True] * (SIZE - 1)], "boolean"),
    "text": WORDS,
    "string": pd.array(WORDS, "string[python]"),
    "category": pd.Categorical(WORDS, ordered=True),
    "arrow": pd.array(GAPS, "int32[pyarrow]"),
    "arrow list": pd.array([[each] for each in GAPS], pd.ArrowDtype(pa.list_(pa.int8()))),
    "sparse": pd.arrays.SparseArray(COUNT % 2 * 0.5, fill_value=0.0),
    "objects": [Decimal("1.10"), dt.date(2026, 1, 1), [1], {"a": (1,)}] * 3,
}
FRAME = pd.DataFrame(COLUMNS)
NUMBERS = np.random.default_rng(0).random((SIZE, 3))
ARROW = pa.table(
    {
        "n": COUNT,
        "gaps": GAPS,
        "words": pa.array(WORDS).dictionary_encode(),
        "when": DAYS.tz_localize("UTC"),
        "time": pa.array(COUNT, pa.time64("ns")),
        "nested": [{"a": [each]} for each in GAPS],
        "money": [Decimal("1.10")] * SIZE,
    }
)
POLARS = pl.DataFrame(ARROW).with_columns(
    grade=pl.Series(WORDS, dtype=pl.Enum(sorted(set(WORDS[1:])))),
    pair=pl.Series(NUMBERS),
    day=pl.Series(DAYS.date.tolist()),
)
RECORDS = np.array(
    [(each, [each, 0.5], "ab", DAYS[each].to_datetime64(), [each]) for each in range(SIZE)],
    [("n", "i2"), ("pair", "f4", 2), ("word", "U3"), ("day", "M8[D]"), ("any", "O")],
)
SPARSE = sparse.random(SIZE, 5, 0.3, "csr", random_state=0)
INPUTS = {
    "every dtype": FRAME,
    "names twice": pd.DataFrame(NUMBERS, columns=["a", "a", "b"]),
    "levels": pd.DataFrame(
        NUMBERS,
        pd.MultiIndex.from_arrays(
            [DAYS[COUNT ^ 1], COLUMNS["period"], list("ab" * 6)], names=["day", None, "who"]
        ),
        pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)]),
    ),
    "dated": pd.DataFrame(NUMBERS, DAYS),
    "series": FRAME["category"][::-1],
    "polars": POLARS,
    "polars series": POLARS["grade"],
    "arrow": ARROW,
    "arrow batch": ARROW.to_batches()[0],
    "records": RECORDS,
    "recarray": RECORDS.view(np.recarray),
    "datetimes": DAYS.to_numpy().reshape(SIZE, 1),
    "matrix": NUMBERS.view(np.matrix),
    "objects": FRAME[["text", "objects"]].to_numpy(),
    "masked": np.ma.masked_less(NUMBERS, 0.3),
    "half": NUMBERS.astype(">f2").reshape(SIZE, 1, 3),
    "csr": SPARSE,
    "coo": sparse.coo_array(SPARSE),
    "list": NUMBERS.tolist(),
    "tuple": tuple(map(tuple, NUMBERS.tolist())),
    "dict": {"n": COUNT, "words": WORDS, "category": FRAME["category"], "block": NUMBERS},
    "two inputs": (NUMBERS, FRAME["cut"]),
}


def assert_same(back, given):
    assert type(back) is type(given)
    if isinstance(given, pd.DataFrame):
        pd.testing.assert_frame_equal(back, given, check_exact=True)
    elif isinstance(given, pd.Series):
        pd.testing.assert_series_equal(back, given, check_exact=True)
    elif isinstance(given, dict | tuple):
        assert len(back) == len(given)
        for key in given if isinstance(given, dict) else range(len(given)):
            assert_same(back[key], given[key])
    elif sparse.issparse(given):
        assert (back.dtype, back.toarray().tolist()) == (given.dtype, given.toarray().tolist())
    elif isinstance(given, np.ndarray):
        assert (back.dtype, repr(back.tolist())) == (given.dtype, repr(given.tolist()))
    elif hasattr(given, "equals"):
        assert back.equals(given) and getattr(back, "schema", None) == getattr(given, "schema", None)
    else:
        assert back == given


@pytest.mark.parametrize("name", INPUTS)
def test_an_input_is_split_into_rows_and_can_be_stored_whole(name):
    assert rows.split(INPUTS[name]).size == SIZE
    if name not in ("records", "recarray", "matrix"):  # Whole, these are plain arrays.
        assert_same(payloads.decode(payloads.encode(INPUTS[name])), INPUTS[name])


@pytest.mark.slow
def test_every_input_is_one_decision_a_row_comes_back_as_given_and_replays_exactly(watched, checkout, cli):
    model = estimator(checkout, f"return [type(rows).__name__ + str(at) for at in range({SIZE})]")
    with watched() as run:
        for each in INPUTS.values():
            model.predict(each)
    batches = list(tracebench.read_decisions(run, batches=True))
    for batch, given in zip(batches, INPUTS.values(), strict=True):
        assert_same(batch.request, given)
        assert (batch.request_form, batch.output) == ("full", model.predict(given))
    assert cli.json("replay", run, "--trust-code")["counts"] == {"exact": SIZE * len(INPUTS)}


@pytest.mark.parametrize(
    "request_", [{"messages": [{"role": "user"}] * 2}, {"a": [1, 2], "b": [1]}, {"a": [1], "b": 1}, {}]
)
def test_a_dict_that_is_not_columns_is_one_request(request_):
    assert rows.split(request_).rows() == [request_]


def test_a_frames_attributes_are_not_in_the_form_of_its_arrow_table():
    frame = pd.DataFrame({"n": COUNT})
    frame.attrs["owner"] = "person-7"
    assert b"person-7" not in payloads.encode(rows.split(pa.table(frame)).form)


def test_polars_and_sparse_rows_replay_exactly_through_a_real_model(watched, cli):
    features = np.random.default_rng(0).random((100, 3))
    model = LogisticRegression().fit(features, features[:, 0] > 0.5)
    with watched() as run, pytest.warns(UserWarning, match="feature names"):
        model.predict_proba(pl.DataFrame(features))
        model.predict_proba(sparse.csr_matrix(features[:25]))
    assert cli.json("replay", run)["counts"] == {"exact": 125}


@pytest.mark.parametrize("name", ["every dtype", "polars", "arrow", "dict", "series"])
def test_a_category_that_one_row_has_is_not_in_the_shared_form(name):
    form, codes = categories.hide_categories(rows.split(INPUTS[name]), None, lambda _: False)
    assert codes and b"once" not in payloads.encode(form)


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ((np.array([1, 2, 3]), np.array([4, 5, 6])), [[1, 4], [2, 5], [3, 6]]),
        ([np.eye(3)[:, :1], np.ones((3, 1))], [[[1], [1]], [[0], [1]], [[0], [1]]]),
        ([np.ones(2)] * 3, [[1, 1]] * 3),
        (pl.DataFrame({"score": [1, 2, 3]}), [{"score": 1}, {"score": 2}, {"score": 3}]),
        ([np.ones((3, 2))] * 3, None),
        (("label", 0.5, "why"), None),
    ],
)
def test_an_answer_is_split_only_where_its_rows_are_certain(result, expected):
    split = pairing.split_answers(result, 3, True)
    assert (split and payloads.plain(split[0].rows())) == expected


@pytest.mark.slow
def test_a_value_that_cannot_be_stored_costs_only_itself(watched, checkout, cli):
    model, frame = (
        estimator(checkout, "return list(rows['n'])"),
        pd.DataFrame({"n": COUNT, "note": [None] * SIZE}),
    )
    frame.loc[3, "note"] = object()
    with watched() as run:
        model.predict(frame)
    decisions = list(tracebench.read_decisions(run))
    assert [each.request_form for each in decisions] == [*["full"] * 3, "partial", *["full"] * 8]
    assert decisions[3].request == {"n": 3, "note": payloads.Unkept("builtins.object")}
    assert shares(cli.audit(run), "reconstructable_pct") == [91.667] * 3
    replayed = cli("replay", run, "--trust-code", "--format", "json")
    assert '"exact":11,"not_replayable":1' in "".join(replayed.out.split())


@pytest.mark.slow
def test_an_argument_that_cannot_be_stored_keeps_the_rows_and_blocks_their_replay(watched, checkout, cli):
    source = "from sklearn.base import BaseEstimator\nclass Model(BaseEstimator):\n  def predict(self, rows, hook): return rows"
    with watched() as run:
        checkout(rules=source).Model().predict([1, 2], hook=len)
    assert [each.request for each in tracebench.read_decisions(run)] == [1, 2]
    assert cli.json("replay", run, "--trust-code", code=1)["counts"] == {"not_replayable": 2}


def test_an_empty_batch_is_no_decision(watched, checkout, cli):
    model = estimator(checkout, "return [1] * len(rows) if hasattr(rows, 'shape') else ['a greeting']")
    with watched() as run:
        for empty in (FRAME[:0], NUMBERS[:0], POLARS[:0], []):
            model.predict(empty)
    assert [(each.request, each.output) for each in tracebench.read_decisions(run)] == [([], ["a greeting"])]
    assert cli.json("verify", run)["dropped"] == 0


def test_a_fault_while_preparing_a_call_counts_all_its_rows(watched, cli, monkeypatch):
    monkeypatch.setattr(rows, "split", None)
    with watched() as run:
        assert len(classifier().predict(NUMBERS[:, :1])) == SIZE
    assert cli.json("verify", run)["dropped"] == SIZE


def test_a_batch_comes_back_without_its_erased_row_and_says_so(watched, checkout, cli, monkeypatch):
    monkeypatch.setenv("TRACEBENCH_SUBJECT_COLUMN", "who")
    frame = pd.DataFrame(
        {"who": pd.Categorical([f"person-{each:02}" for each in COUNT]), "cut": COLUMNS["cut"]}
    )
    with watched() as run:
        estimator(checkout, "return [0] * len(rows)").predict(frame)
    assert cli("erase", "--subject", "person-03").code == 0
    [batch] = tracebench.read_decisions(run, batches=True)
    assert (batch.request_form, list(batch.request["who"])) == ("partial", list(frame["who"].drop(3)))
    assert batch.request["cut"].dtype == frame["cut"].dtype and not files_holding(home(), b"person-03")


def test_a_frame_given_to_the_recorder_comes_back_as_a_frame():
    frame = FRAME.set_axis(COUNT * 2)
    with tracebench.record(raise_errors=True) as rec:
        rec.decisions(frame, COUNT.tolist())
    [batch] = tracebench.read_decisions(rec.capsule, batches=True)
    assert_same(batch.request, frame)
    assert batch.output == COUNT.tolist()
