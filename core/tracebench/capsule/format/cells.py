"""Converts one NumPy, pandas, Arrow or polars column to plain cells and a description of its dtype, and back."""

import importlib
import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

Cells = Any
"""A list of values, or a NumPy array of numbers whose first axis is the rows."""
Dtype = Any
"""A NumPy dtype's name, or a dict. Only a dict with `categories` holds any of the column's values."""
_MAX_LIST_WIDTH = 256


class Column(NamedTuple):
    """A column's dtype and cells. For a categorical, `codes` has each cell's index among the categories."""

    dtype: Dtype
    cells: Cells
    codes: list[int] | None = None


def listed(cells: Cells) -> list[Any]:
    return cells if type(cells) is list else list(cells.tolist())


@lru_cache(256)
def _numpy_dtype(dtype: Any) -> tuple[str, bool]:
    """Return the dtype's name, and whether Python's numbers hold its values exactly."""
    return "T" if dtype.kind == "T" else dtype.str, dtype.kind in "biuf" and dtype.char != "g"


def _categorical(categories: Column, codes: list[int], **dtype: object) -> Column:
    labels = listed(categories.cells)
    cells = list(map([*labels, None].__getitem__, codes))  # The code of a missing value is -1.
    return Column({**dtype, "categories": labels, "of": categories.dtype}, cells, codes)


def _codes(dtype: Dtype, cells: Sequence[Any]) -> list[int]:
    places = {each: at for at, each in enumerate(dtype["categories"])}
    return [-1 if each is None else places[each] for each in cells]


def from_numpy(array: Any) -> Column:
    name, is_numbers = _numpy_dtype(array.dtype)
    if is_numbers:
        is_wide = array.ndim > 1 and array[:1].size > _MAX_LIST_WIDTH
        return Column(name, list(array) if is_wide else array)
    return Column(name, array.tolist() if array.dtype.kind in "OUT" else list(array))


def to_numpy(dtype: Dtype, cells: Sequence[Any], shape: Sequence[int] = ()) -> Any:
    """Build an array. `shape` is that of one cell: an array of objects needs it, since its objects may be lists."""
    numpy = importlib.import_module("numpy")
    if dtype != "|O":
        return numpy.array(cells, dtype)
    flat = cells
    for _ in shape:
        flat = [each for cell in flat for each in cell]
    return numpy.fromiter(flat, object, len(flat)).reshape(len(cells), *shape)


def from_pandas(array: Any) -> Column:
    """Convert a pandas column, given its `.array` or its NumPy array."""
    if isinstance(array, (numpy := sys.modules["numpy"]).ndarray):
        return from_numpy(array)
    pandas, dtype = sys.modules["pandas"], array.dtype
    if type(dtype).__name__ in ("NumpyEADtype", "PandasDtype"):
        return from_numpy(numpy.asarray(array))
    if isinstance(dtype, pandas.CategoricalDtype):
        categories = from_pandas(dtype.categories.to_flat_index().array)
        return _categorical(categories, array.codes.tolist(), ordered=bool(dtype.ordered))
    if isinstance(dtype, pandas.SparseDtype):
        dense = from_numpy(numpy.asarray(array, dtype.subtype))
        return Column({"sparse": dense.dtype, "fill": dtype.fill_value}, dense.cells)
    if type(dtype).__name__ == "ArrowDtype":
        return from_arrow(array.__arrow_array__())
    return Column(_pandas_dtype(dtype), numpy.asarray(array, object).tolist())


@lru_cache(256)
def _pandas_dtype(dtype: Any) -> Dtype:
    pandas = sys.modules["pandas"]
    if isinstance(dtype, pandas.StringDtype):
        return {"string": dtype.storage, "nan": dtype.na_value is not pandas.NA}
    try:
        if pandas.api.types.pandas_dtype(str(dtype)) == dtype:
            return {"pandas": str(dtype)}
    except (TypeError, ValueError):
        pass
    return {"like": pandas.Series([], dtype=dtype)}


def plain_dtype(dtype: Any) -> Dtype:
    """Describe a pandas dtype. A categorical is described as its categories' dtype."""
    return _plain_dtype(dtype.categories.dtype if hasattr(dtype, "categories") else dtype)


@lru_cache(256)
def _plain_dtype(dtype: Any) -> Dtype:
    return from_pandas(sys.modules["pandas"].Series([], dtype=dtype).array).dtype


def to_pandas(dtype: Dtype, cells: Sequence[Any]) -> Any:
    pandas = importlib.import_module("pandas")
    match dtype:
        case str():
            return to_numpy(dtype, cells)
        case {"arrow": _}:
            return pandas.arrays.ArrowExtensionArray(to_arrow(dtype, cells))
        case {"categories": labels}:
            values = to_pandas(dtype["of"], labels)
            index = pandas.Index(values, dtype=values.dtype, tupleize_cols=False)
            return pandas.Categorical.from_codes(_codes(dtype, cells), index, dtype["ordered"])
        case {"sparse": dense}:
            sparse = pandas.SparseDtype(dense, dtype["fill"])
            return pandas.arrays.SparseArray(to_numpy(dense, cells), dtype=sparse)
        case {"string": storage}:
            na_value = [float("nan")] if dtype["nan"] else []  # Older pandas has no such argument.
            return pandas.array(cells, pandas.StringDtype(storage, *na_value))
    return pandas.array(list(cells), dtype["pandas"] if "pandas" in dtype else dtype["like"].dtype)


def from_arrow(array: Any) -> Column:
    arrow, kind = sys.modules["pyarrow"], array.type
    dtype = {"arrow": arrow.schema([("v", kind)]).serialize().to_pybytes()}
    if arrow.types.is_dictionary(kind):
        whole = array.combine_chunks() if isinstance(array, arrow.ChunkedArray) else array
        codes = [-1 if each is None else each for each in whole.indices.to_pylist()]
        return _categorical(from_arrow(whole.dictionary), codes, **dtype)
    if (arrow.types.is_integer(kind) or arrow.types.is_floating(kind)) and not array.null_count:
        return Column(dtype, array.to_numpy())
    has_nanoseconds = kind == arrow.time64("ns")  # Python's times have only microseconds.
    return Column(dtype, (array.cast(arrow.int64()) if has_nanoseconds else array).to_pylist())


def to_arrow(dtype: Dtype, cells: Sequence[Any]) -> Any:
    arrow = importlib.import_module("pyarrow")
    kind = arrow.ipc.read_schema(arrow.py_buffer(dtype["arrow"])).field(0).type
    if "categories" not in dtype:
        return arrow.array(cells, kind)
    codes = arrow.array([None if each < 0 else each for each in _codes(dtype, cells)], kind.index_type)
    labels = arrow.array(dtype["categories"], None if dtype["of"] == "|O" else kind.value_type)
    return arrow.DictionaryArray.from_arrays(codes, labels, ordered=kind.ordered)


def from_polars(series: Any) -> Column:
    polars, kind = sys.modules["polars"], series.dtype
    if kind == polars.Enum:
        codes = [-1 if each is None else each for each in series.to_physical().to_list()]
        return _categorical(Column("|O", kind.categories.to_list()), codes, polars=["Enum"])
    dtype = {"polars": _polars_dtype(kind)}
    is_number = dtype["polars"][0].rstrip("1234568") in ("Int", "UInt", "Float") and "128" not in str(kind)
    if is_number and "numpy" in sys.modules and not series.null_count():
        return Column(dtype, series.to_numpy())
    cells = series.to_list()
    if (kind.is_temporal() or kind.is_nested()) and not series.equals(to_polars(dtype, cells)):
        physical = series.to_physical()  # Python's times have no nanoseconds.
        return Column({**dtype, "physical": _polars_dtype(physical.dtype)}, physical.to_list())
    return Column(dtype, cells)


def _polars_dtype(kind: Any) -> list[Any]:
    """Describe a polars dtype as its class's name and its constructor's arguments."""
    match name := kind.base_type().__name__:
        case "Datetime":
            return [name, kind.time_unit, kind.time_zone]
        case "Duration":
            return [name, kind.time_unit]
        case "Decimal":
            return [name, kind.precision, kind.scale]
        case "List":
            return [name, _polars_dtype(kind.inner)]
        case "Array":
            return [name, _polars_dtype(kind.inner), kind.size]
        case "Struct":
            return [name, {each.name: _polars_dtype(each.dtype) for each in kind.fields}]
        case "Enum":  # Categories may name people, and cannot be hidden inside a list or a struct.
            return ["Categorical"]
    return [name]


def _build_polars_dtype(described: Any) -> Any:
    if isinstance(described, dict):
        return {name: _build_polars_dtype(each) for name, each in described.items()}
    if not isinstance(described, list):
        return described
    polars = importlib.import_module("polars")
    if not issubclass(kind := getattr(polars, described[0]), polars.DataType):
        raise ValueError(f"{described[0]} is not a dtype")
    return kind(*map(_build_polars_dtype, described[1:]))


def to_polars(dtype: Dtype, cells: Sequence[Any], name: str = "") -> Any:
    polars = importlib.import_module("polars")
    kind = polars.Enum(dtype["categories"]) if "categories" in dtype else _build_polars_dtype(dtype["polars"])
    if "physical" in dtype:
        return polars.Series(name, cells, _build_polars_dtype(dtype["physical"])).cast(kind)
    return polars.Series(name, cells, kind)
