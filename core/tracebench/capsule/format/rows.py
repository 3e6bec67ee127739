"""Splits a model's input or output into rows, with a `Form` that says how to put them together again."""

import importlib
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

Form = dict[str, Any]
WHOLE: Form = {"kind": "whole"}
_FEW_CATEGORIES = 64


def _class(library: str, name: str) -> Any:
    """A library's class, if the job has imported that library. Otherwise no value is an instance of the result."""
    return getattr(sys.modules.get(library), name, ())


def _order(array: Any) -> str:
    """Return the array's memory order. It selects the BLAS routine, and so affects the result's last bits."""
    return "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"


def _is_plain(dtype: Any) -> bool:
    return isinstance(dtype, sys.modules["numpy"].dtype) and dtype.kind in "biufU" and dtype.char != "g"


def to_rows(value: Any) -> tuple[list[Any], Form]:
    """Split a value into rows of plain values. A data frame per row would cost more than the prediction."""
    if isinstance(value, _class("pandas", "DataFrame")) and value.columns.is_unique and value.size:
        is_one_block = value.dtypes.nunique() == 1 and _is_plain(value.dtypes.iloc[0])
        order = _order(value.to_numpy()) if is_one_block else None
        names = list(value.columns)
        columns = [value.iloc[:, at].tolist() for at in range(len(names))] if not order else None
        cells = zip(*columns, strict=True) if columns else value.to_numpy().tolist()
        empty = value.iloc[:0].reset_index(drop=True)
        return [dict(zip(names, row, strict=True)) for row in cells], {
            "kind": "frame",
            "empty": empty,
            "order": order,
        }
    if isinstance(value, _class("pandas", "Series")) and len(value):
        return value.tolist(), {"kind": "series", "empty": value.iloc[:0].reset_index(drop=True)}
    if (
        type(value) is _class("numpy", "ndarray")
        and value.ndim
        and value.size
        and (_is_plain(value.dtype) or value.dtype == object)
    ):
        rows = list(value.copy()) if value[0:1].size > 256 else value.tolist()
        return rows, {"kind": "array", "dtype": value.dtype.str, "order": _order(value), "ndim": value.ndim}
    if type(value) is list and value:
        return list(value), {"kind": "list"}
    return [value], WHOLE


def may_share_cells(rows: Sequence[Any], form: Form) -> bool:
    """Whether the rows may hold objects of the caller's, which a model could change."""
    cells: Iterable[Any]
    match form["kind"]:
        case "frame":
            cells = () if form["order"] else chain.from_iterable(map(dict.values, rows))
        case "series":
            cells = rows
        case "array":
            return bool(form["dtype"] == "|O")
        case _:
            return True
    return any(
        issubclass(kind, (list, dict, set, _class("numpy", "ndarray"))) for kind in set(map(type, cells))
    )


def from_rows(rows: Sequence[Any], form: Form) -> Any:
    numpy: Any = sys.modules.get("numpy")  # Decoding the form has imported pandas, if it is needed.
    pandas: Any = sys.modules.get("pandas")
    if form["kind"] == "array":
        numpy = importlib.import_module("numpy")
    match form["kind"]:
        case "frame" if form["order"]:
            empty = form["empty"]
            block = numpy.array(
                [list(row.values()) for row in rows], empty.dtypes.iloc[0], order=form["order"]
            )
            return pandas.DataFrame(block, columns=empty.columns, copy=False)
        case "frame":
            empty = form["empty"]
            columns = {
                name: pandas.Series([row[name] for row in rows], dtype=empty[name].dtype) for name in empty
            }
            return pandas.DataFrame(columns).set_axis(empty.columns, axis=1)
        case "series":
            return pandas.Series(rows, dtype=form["empty"].dtype, name=form["empty"].name)
        case "array" if form["ndim"] == 1:
            return numpy.fromiter(rows, form["dtype"], len(rows))
        case "array":
            return numpy.array(rows, form["dtype"], order=form["order"])
        case "list":
            return list(rows)
    return rows[0]


def index_of(value: Any) -> list[Any] | None:
    """Return a pandas index's labels, or None for 0, 1, 2… Labels may name people, so each is stored with its
    own row.
    """
    index = (
        value.index
        if isinstance(value, (_class("pandas", "DataFrame"), _class("pandas", "Series")))
        else None
    )
    return (
        None
        if index is None or index.equals(sys.modules["pandas"].RangeIndex(len(index)))
        else index.tolist()
    )


def with_index(data: Any, labels: Sequence[Any], like: Any) -> Any:
    """Give a frame or a series its labels again. `like` is an empty index of the recorded kind, if that is known."""
    pandas = sys.modules["pandas"]
    if isinstance(like, pandas.MultiIndex):
        return data.set_axis(pandas.MultiIndex.from_tuples(labels, names=like.names))
    return data.set_axis(
        labels if like is None else pandas.Index(labels, like.dtype, name=like.name, tupleize_cols=False)
    )


def without_people(form: Form, data: Any, subject_column: str | None) -> tuple[Form, dict[Any, list[int]]]:
    """A form that every row can share, and the codes of each column whose categories it leaves out.

    The categories of a column list other rows' values, which must not outlive their erasure. A category that could
    identify someone is replaced by a placeholder, and `with_people` takes it from its own row again.
    """
    if "empty" not in form:
        return form, {}
    is_series, index = form["kind"] == "series", data.index[:0]
    frame, empty, codes = (
        (data.to_frame(0), form["empty"].to_frame(0), {}) if is_series else (data, form["empty"], {})
    )
    for name, dtype in empty.dtypes.items():
        if (
            dtype.name == "category"
            and (dtype.categories.dtype.kind in "OU" or name == subject_column)
            and not hasattr(dtype.categories, "left")
        ):
            codes[name] = frame[name].cat.codes.tolist()
            uses, hides_all = (
                Counter(codes[name]),
                name == subject_column or len(dtype.categories) > _FEW_CATEGORIES,
            )
            shown = [
                f"\0{at}" if hides_all or uses[at] == 1 < len(frame) else each
                for at, each in enumerate(dtype.categories)
            ]
            empty = empty.copy()
            empty[name] = empty[name].cat.rename_categories(shown)
    empty = empty[0].rename(form["empty"].name) if is_series else empty
    return {**form, "empty": empty, "index": None if index.dtype.name == "category" else index}, codes


def with_people(form: Form, rows: Sequence[Any], codes: Sequence[Mapping[Any, int]]) -> Form:
    """Put back the categories that these rows use. `codes` has each row's."""
    if not codes[0]:
        return form
    is_series = form["kind"] == "series"
    empty = form["empty"].to_frame(0) if is_series else form["empty"].copy()
    for name in codes[0]:
        known = {own[name]: row if is_series else row[name] for row, own in zip(rows, codes, strict=True)}
        empty[name] = empty[name].cat.rename_categories(
            [known.get(at, each) for at, each in enumerate(empty[name].cat.categories)]
        )
    return {**form, "empty": empty[0].rename(form["empty"].name) if is_series else empty}
