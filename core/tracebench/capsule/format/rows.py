"""Splits a model's input or output into rows, with a `Form` that says how to put them together again."""

import importlib
import sys
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

Form = dict[str, Any]
WHOLE: Form = {"kind": "whole"}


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
