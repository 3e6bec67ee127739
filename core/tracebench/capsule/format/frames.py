"""The payload node `row`: one row of a pandas frame, which decodes as a frame of one row.

Slicing a frame costs more than all the rest of recording a decision, so `split` converts whole columns.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from typing import Any

import msgspec

from tracebench.capsule.format import arrays

Layout = dict[str, Any]
"""The column names, dtypes and kind of index that a frame's rows share."""


class Row(msgspec.Struct, gc=False):
    """One row of a frame. Its index's levels come first, and count as columns."""

    layout: bytes
    fixed: bytes
    """The bytes of the cells that have a NumPy dtype of fixed size."""
    cells: Sequence[Any]
    """The other cells."""


def split(frame: Any, encode: Callable[[Layout], bytes]) -> list[Row]:
    pandas, numpy, index = sys.modules["pandas"], sys.modules["numpy"], frame.index
    levels = (index.get_level_values(at) for at in range(index.nlevels))
    columns = [pandas.Series(each, dtype=each.dtype) for each in levels] + [each for _, each in frame.items()]
    empties: dict[object, tuple[int, Any]] = {}
    kinds, fixed, cells = [], [numpy.empty((len(frame), 0), "u1")], []
    for column in columns:
        if _has_fixed_size(numpy, dtype := column.dtype):
            fixed.append(numpy.ascontiguousarray(column.to_numpy()).view("u1").reshape(-1, dtype.itemsize))
        else:
            cells.append(_cells(pandas, column))
        is_categorical = _is_unordered_categorical(pandas, dtype)
        key = ("labels", dtype.categories.dtype) if is_categorical else ("values", dtype)
        if key not in empties:
            empty = column.array[:0].remove_unused_categories() if is_categorical else column.array[:0]
            empties[key] = len(empties), pandas.Series(empty, dtype=empty.dtype if is_categorical else dtype)
        kinds.append(empties[key][0])
    is_time_index = isinstance(index, pandas.DatetimeIndex | pandas.TimedeltaIndex)
    layout = {
        "dtypes": [empty for _, empty in empties.values()],
        "kinds": kinds,
        "columns": frame.columns,
        "names": list(index.names),
        "levels": isinstance(index, pandas.MultiIndex),  # A flag, despite its name.
        "step": index.step if isinstance(index, pandas.RangeIndex) else None,
        "freq": index.freqstr if is_time_index else None,
    }
    block = numpy.hstack(fixed)
    data, size = block.tobytes(), block.shape[1]
    packed = (data[at * size : (at + 1) * size] for at in range(len(frame)))
    return list(map(Row, repeat(encode(layout)), packed, zip(*cells, strict=True) if cells else repeat(())))


def _has_fixed_size(numpy: Any, dtype: Any) -> bool:
    return isinstance(dtype, numpy.dtype) and not dtype.hasobject


def _is_unordered_categorical(pandas: Any, dtype: Any) -> bool:
    """Such a dtype's categories are other rows' values, so a row keeps only its own category."""
    return isinstance(dtype, pandas.CategoricalDtype) and not dtype.ordered


def _is_plain(dtype: Any) -> bool:
    return dtype.kind in "biufU" or dtype.type is str


def _cells(pandas: Any, column: Any) -> list[Any]:
    dtype = column.dtype
    if _is_unordered_categorical(pandas, dtype):
        used = column.array.remove_unused_categories()
        labels = _cells(pandas, pandas.Series(used.categories.to_flat_index(), dtype=used.categories.dtype))
        cells = [*labels, None]  # The code of a missing value is -1.
        return [cells[code] for code in used.codes.tolist()]
    if isinstance(dtype, pandas.CategoricalDtype):
        return list(column.array.codes.tolist())
    if isinstance(dtype, pandas.DatetimeTZDtype):
        return list(column.array.asi8.tolist())
    if dtype == "object":
        return list(column.tolist())
    if _is_plain(dtype):
        return list(column.to_numpy(object, na_value=None).tolist())
    return [pandas.Series(column.array[at : at + 1]) for at in range(len(column))]


def _array(pandas: Any, cells: list[Any], dtype: Any) -> Any:
    """Reverse `_cells`, for one cell or none."""
    numpy = sys.modules["numpy"]
    if _is_unordered_categorical(pandas, dtype):
        kind = dtype.categories.dtype
        values = _array(pandas, [] if cells[0] is None else cells, kind)
        labels = pandas.Index(values, dtype=kind, tupleize_cols=False)
        return pandas.Categorical.from_codes([len(labels) - 1], labels)
    if isinstance(dtype, pandas.CategoricalDtype):
        return pandas.Categorical.from_codes(cells, dtype=dtype)
    if isinstance(dtype, pandas.DatetimeTZDtype):
        instants = numpy.array(cells, "i8").view(f"M8[{dtype.unit}]")
        return pandas.DatetimeIndex(instants, tz="UTC").tz_convert(dtype.tz).array
    if dtype == "object":
        return numpy.fromiter(cells, object, len(cells))
    return pandas.array(cells, dtype) if _is_plain(dtype) or not cells else cells[0].array


def _columns(pandas: Any, layout: Layout, fixed: bytes, cells: Iterator[Any]) -> Iterator[Any]:
    numpy, at = sys.modules["numpy"], 0
    for dtype in (layout["dtypes"][kind].dtype for kind in layout["kinds"]):
        if _has_fixed_size(numpy, dtype):
            yield numpy.frombuffer(fixed, dtype, 1, at).copy()
            at += dtype.itemsize
        else:
            yield _array(pandas, [next(cells)], dtype)


def to_frame(layout: Layout, fixed: bytes, cells: Sequence[Any]) -> Any:
    """Rebuild a frame of one row."""
    pandas, names = sys.modules["pandas"], layout["names"]  # Decoding the layout has imported pandas.
    columns = list(_columns(pandas, layout, fixed, iter(cells)))
    levels = [
        pandas.Index(values, dtype=values.dtype, name=name, tupleize_cols=False)
        for name, values in zip(names, columns, strict=False)
    ]
    index = pandas.MultiIndex.from_arrays(levels) if layout["levels"] else levels[0]
    if step := layout["step"]:
        index = pandas.RangeIndex(index[0], index[0] + step, step, name=names[0])
    elif layout["freq"]:
        index = type(index)(index, freq=layout["freq"])
    return arrays.frame_of(columns[len(names) :], index, layout["columns"])


def concatenate(values: list[Any]) -> Any:
    """Concatenate frames of one row into one frame. Any other values stay a list."""
    pandas = sys.modules.get("pandas")
    if not pandas or not all(
        isinstance(each, pandas.DataFrame) and len(each) == 1 and each.columns.equals(values[0].columns)
        for each in values
    ):
        return values
    columns = []
    for at, dtype in enumerate(values[0].dtypes):
        column = pandas.concat([each.iloc[:, at] for each in values], ignore_index=True)
        columns.append(column.astype("category") if _is_unordered_categorical(pandas, dtype) else column)
    index = values[0].index.append([each.index for each in values[1:]])
    return arrays.frame_of(columns, index, values[0].columns)
