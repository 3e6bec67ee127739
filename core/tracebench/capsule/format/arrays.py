"""Encodes NumPy arrays, pandas objects and tensors as payload nodes. A library is imported only to decode its values."""

import importlib
import sys
from collections.abc import Callable
from datetime import timedelta, timezone
from typing import Any

from tracebench.capsule.format import cells
from tracebench.errors import BadInput
from tracebench.process.plugins import tensor_libraries

Child = Callable[[Any], Any]
"""Encodes or decodes a value that is nested in a node."""
AddBuffer = Callable[[bytes], list[int]]
"""Adds bytes to the payload, and returns their offset and size."""
Node = dict[str, Any]


class MissingLibrary(BadInput):
    """The error for a payload that needs a library which is not installed."""


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise MissingLibrary(f"this payload needs {name}: pip install {name}") from None


def to_node(value: Any, child: Child, buffer: AddBuffer) -> Node | None:
    """Encode a NumPy, pandas or tensor value. Return None for any other value."""
    numpy, pandas = sys.modules.get("numpy"), sys.modules.get("pandas")
    if numpy and isinstance(value, numpy.ndarray | numpy.generic):
        return _array_node(numpy, value, child, buffer)
    for name, tensors in tensor_libraries().items():
        if name in sys.modules and (node := tensors.to_node(sys.modules[name], value, buffer)):
            return node
    return _pandas_node(pandas, value, child, buffer) if pandas else None


def _array_node(numpy: Any, value: Any, child: Child, buffer: AddBuffer) -> Node:
    if type(value).__name__ == "MaskedArray":
        return {"$": "masked", "v": child(value.data), "mask": child(numpy.ma.getmaskarray(value))}
    array = numpy.asarray(value)
    node = {"$": "array" if isinstance(value, numpy.ndarray) else "scalar", "shape": list(array.shape)}
    if array.dtype.kind in "OT":
        return {**node, "dtype": array.dtype.kind, "items": child(array.ravel().tolist())}
    if array.dtype.hasobject:
        raise BadInput("a structured array with objects in it cannot be stored without pickle")
    dtype = child(numpy.lib.format.dtype_to_descr(array.dtype))
    return {**node, "dtype": dtype, "v": buffer(array.tobytes())}


def _pandas_node(pandas: Any, value: Any, child: Child, buffer: AddBuffer) -> Node | None:
    def column(values: Any) -> Any:
        if isinstance(values.dtype, sys.modules["numpy"].dtype):
            return child(values.to_numpy())
        if isinstance(values.dtype, pandas.CategoricalDtype):
            parts = values.array.codes, values.dtype.categories, bool(values.dtype.ordered)
            return {"$": "categorical", "v": child(parts)}
        if isinstance(values.dtype, pandas.SparseDtype | pandas.StringDtype | pandas.ArrowDtype):
            # These do not come back from Arrow as they were.
            described = cells.from_pandas(values.array)
            return {"$": "cells", "v": child([described.dtype, cells.listed(described.cells)])}
        arrow = _library("pyarrow")
        # Arrow pads a slice with the bytes that follow it, which are other rows' data. `take` copies it.
        copied = values.array.take(sys.modules["numpy"].arange(len(values)))
        table = arrow.Table.from_pandas(pandas.DataFrame({"v": copied}), preserve_index=False)
        sink = arrow.BufferOutputStream()
        with arrow.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        return {"$": "arrow", "v": buffer(sink.getvalue().to_pybytes())}

    if value is pandas.NA or value is pandas.NaT:
        return {"$": "NA" if value is pandas.NA else "NaT"}
    if isinstance(value, pandas.Timestamp | pandas.Timedelta):
        ticks, zone = value.asm8, getattr(value, "tzinfo", None)
        name = getattr(zone, "key", getattr(zone, "zone", None))
        if type(zone) is timezone:
            name = zone.utcoffset(None).total_seconds()
        if zone is None or name is not None:
            return {"$": "ticks", "v": child([int(ticks.view("i8")), ticks.dtype.str, name])}
        return {"$": "element", "v": child(pandas.Series([value]))}
    if isinstance(value, pandas.Interval):
        ends = [each.item() if hasattr(each, "item") else each for each in (value.left, value.right)]
        return {"$": "interval", "v": child([*ends, value.closed])}
    if isinstance(value, pandas.Period):
        return {"$": "period", "v": child([value.ordinal, value.freqstr])}
    if isinstance(value, pandas.DataFrame):
        columns = [column(value.iloc[:, at]) for at in range(value.shape[1])]
        return {"$": "frame", "v": columns, "columns": child(value.columns), "index": child(value.index)}
    if isinstance(value, pandas.Series):
        return {"$": "series", "v": column(value), "name": child(value.name), "index": child(value.index)}
    if isinstance(value, pandas.RangeIndex):
        return {"$": "range", "v": [value.start, value.stop, value.step], "name": child(value.name)}
    if isinstance(value, pandas.MultiIndex):
        return {"$": "levels", "v": [child(value.get_level_values(at)) for at in range(value.nlevels)]}
    if isinstance(value, pandas.Index):
        frequency = value.freqstr if isinstance(value, pandas.DatetimeIndex | pandas.TimedeltaIndex) else None
        return {"$": "index", "v": column(value), "name": child(value.name), "freq": frequency}
    return None


def from_node(node: Node, child: Child, buffer: Callable[[list[int]], bytes]) -> Any:
    match node["$"]:
        case "array":
            return _array_value(node, child, buffer)
        case "scalar":
            return _array_value(node, child, buffer)[()]
        case "masked":
            return _library("numpy").ma.MaskedArray(child(node["v"]), child(node["mask"]))
        case "arrow":
            return _library("pyarrow").ipc.open_stream(buffer(node["v"])).read_pandas()["v"].array
    for name, tensors in tensor_libraries().items():
        if node["$"] == tensors.TAG:
            return tensors.from_node(_library(name), node, buffer(node["v"]))
    return _pandas_value(_library("pandas"), node, child(node.get("v")), child)


def _array_value(node: Node, child: Child, buffer: Callable[[list[int]], bytes]) -> Any:
    numpy = _library("numpy")
    if "items" in node:
        items = child(node["items"])
        array = numpy.empty(len(items), dtype={"O": object, "T": "T"}[node["dtype"]])
        for at, item in enumerate(items):
            array[at] = item
        return array.reshape(node["shape"])
    dtype, data = numpy.lib.format.descr_to_dtype(child(node["dtype"])), buffer(node["v"])
    return numpy.frombuffer(data, dtype).reshape(node["shape"]).copy()


def _pandas_value(pandas: Any, node: Node, inner: Any, child: Child) -> Any:
    match node["$"]:
        case "NA" | "NaT":
            return getattr(pandas, node["$"])
        case "element":
            return inner.iloc[0]
        case "ticks":
            return _timestamp_or_timedelta(pandas, *inner)
        case "interval":
            return pandas.Interval(*inner)
        case "period":
            return pandas.Period(ordinal=inner[0], freq=inner[1])
        case "cells":
            return cells.to_pandas(*inner)
        case "categorical":
            return pandas.Categorical.from_codes(*inner)
        case "range":
            return pandas.RangeIndex(*inner, name=child(node["name"]))
        case "levels":
            return pandas.MultiIndex.from_arrays(inner)
        case "index":
            index = pandas.Index(inner, dtype=inner.dtype, name=child(node["name"]), tupleize_cols=False)
            return type(index)(index, freq=node["freq"]) if node["freq"] else index
        case "series":
            return pandas.Series(inner, child(node["index"]), inner.dtype, child(node["name"]))
        case "frame":
            return frame_of(inner, child(node["index"]), child(node["columns"]))
    raise ValueError(f"unknown tag {node['$']}")


def _timestamp_or_timedelta(pandas: Any, count: int, dtype: str, zone: str | float | None) -> Any:
    ticks = sys.modules["numpy"].int64(count).view(dtype)
    if ticks.dtype.kind == "m":
        return pandas.Timedelta(ticks)
    if zone is None:
        return pandas.Timestamp(ticks)
    tzinfo = zone if isinstance(zone, str) else timezone(timedelta(seconds=zone))
    return pandas.Timestamp(ticks, tz="UTC").tz_convert(tzinfo)


def frame_of(columns: list[Any], index: Any, names: Any) -> Any:
    """Build a data frame from arrays, with no dtype inferred and no index aligned."""
    pandas = _library("pandas")
    series = {at: pandas.Series(values, dtype=values.dtype) for at, values in enumerate(columns)}
    frame = pandas.DataFrame(series, index=pandas.RangeIndex(len(index)))
    frame.index, frame.columns = index, names
    return frame
