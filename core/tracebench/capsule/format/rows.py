"""The one splitter of a model's input or output into rows, and the way back.

`split` gives plain cells, and a form from which `from_rows` rebuilds the container. `split_as_given` needs no form.
"""

import importlib
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

from tracebench.capsule.format import arrays, cells, frames, sharing
from tracebench.capsule.format.cells import Column, listed
from tracebench.capsule.format.table import WHOLE, ContainerForm, Table

_TIME_INDEXES = ("DatetimeIndex", "TimedeltaIndex")


def _is(value: Any, library: str, *names: str) -> bool:
    """Return whether the value is of one of a library's classes, without importing the library."""
    module = sys.modules.get(library)
    for name in names:  # noqa: SIM110 - A generator would double the cost.
        if isinstance(value, getattr(module, name, ())):
            return True
    return False


def split(value: Any) -> Table:
    """Split a value into rows. A value without rows, such as a number, is a single row with the form `WHOLE`."""
    if type(value) is list:
        return Table.of(list(value))
    if table := split_container(value):
        return table
    if isinstance(value, Mapping):
        table = _split_parts("dict", value)
    elif type(value) is tuple:
        is_parts = value and all(_is_separate_input(each) for each in value)
        parts = _split_parts("parts", dict(enumerate(value))) if is_parts else None
        table = parts or Table(len(value), [list(value)], {"kind": "tuple"})
    return table or Table(1, [[value]], WHOLE)


def split_container(value: Any) -> Table | None:
    """Split a library's frame, column or array. Return None for any other value."""
    if _is(value, "pandas", "DataFrame"):
        return _split_frame(value)
    if _is(value, "numpy", "ndarray"):
        return _split_array(value) if value.ndim else None
    if _is(value, "pandas", "Series"):
        column = cells.from_pandas(value.array)
        return _add_index(_table("series", len(value), [column], name=value.name), value.index)
    if _is(value, "pandas", "Index", "Categorical") or _is(value, "pandas.api.extensions", "ExtensionArray"):
        is_index = _is(value, "pandas", "Index")
        column = cells.from_pandas(value.to_flat_index().array if is_index else value)
        return _table("index" if is_index else "values", len(value), [column])
    if _is(value, "polars", "DataFrame"):
        return _table("polars", len(value), list(map(cells.from_polars, value.get_columns())), value.columns)
    if _is(value, "polars", "Series"):
        return _table("polars series", len(value), [cells.from_polars(value)], name=value.name)
    if _is(value, "pyarrow", "Table", "RecordBatch"):
        columns, metadata = list(map(cells.from_arrow, value.columns)), value.schema.metadata or {}
        about = {"class": type(value).__name__, "pandas": _without_attributes(metadata.get(b"pandas"))}
        return _table("arrow", len(value), columns, value.schema.names, **about)
    if _is(value, "pyarrow", "Array", "ChunkedArray"):
        return _table("arrow array", len(value), [cells.from_arrow(value)])
    if _is(value, "scipy.sparse", "spmatrix", "sparray") and value.ndim == 2:
        return _split_sparse(value)
    return None


def split_as_given(batch: Any, encode_layout: Callable[[frames.Layout], bytes]) -> list[Any]:
    """Split a batch into rows that keep their own types, since no form is stored to rebuild them.

    A pandas frame gives frames of one row, and a dict of tensors gives dicts of tensors of one row.
    """
    if isinstance(batch, dict):
        return [dict(zip(batch, row, strict=True)) for row in zip(*map(slices, batch.values()), strict=True)]
    if is_frame(batch):
        try:
            return frames.split(batch, encode_layout)
        except Exception:  # A dtype cannot be stored. Encoding each row then reports why.
            return slices(batch)
    for method in ("to_pylist", "to_dicts"):  # Arrow and Polars tables iterate by column.
        if hasattr(batch, method):
            return list(getattr(batch, method)())
    return list(batch)


def is_frame(value: Any) -> bool:
    return hasattr(value, "iloc") and bool(value.ndim == 2)


def slices(value: Any) -> list[Any]:
    """Cut an array, a tensor or a frame into slices of one row."""
    by_position = getattr(value, "iloc", value)
    return [by_position[at : at + 1] for at in range(len(value))]


def _without_attributes(metadata: bytes | None) -> str | None:
    """Return an Arrow table's pandas metadata without the frame's `attrs`, which could hold anything."""
    return json.dumps({**json.loads(metadata), "attributes": {}}) if metadata else None


def count(value: Any) -> int:
    """Count the rows of a value that could not be split. If that fails too, return 1."""
    try:
        if isinstance(value, Mapping) and sharing.repeats_too_many_items(value):
            return 1
        if isinstance(value, Mapping):
            [size] = set(map(count, value.values()))
            return size
        if isinstance(value, str | bytes):
            return 1
        return int((getattr(value, "shape", None) or [len(value)])[0])
    except Exception:
        return 1


def _table(
    kind: str, size: int, columns: list[Column], names: list[Any] | None = None, /, **form: object
) -> Table:
    """Build a table whose rows are dicts by `names`, lists if a name is repeated, or single cells if there are no names."""
    dtypes = [each.dtype for each in columns]
    table = Table(size, [each.cells for each in columns], {"kind": kind, "dtypes": dtypes, **form})
    table.codes = {at: each.codes for at, each in enumerate(columns) if each.codes is not None}
    if names is not None:
        table.names = table.form["names"] = list(names)
        table.shape = "dict" if len(set(names)) == len(names) else "list"
    return table


def _split_frame(frame: Any) -> Table:
    # Making a series of each column would take longer than the rest of recording a small call.
    values = list(frame._iter_column_arrays())
    columns = list(map(cells.from_pandas, values))
    order = None
    if columns and type(dtype := columns[0].dtype) is str and all(each.dtype == dtype for each in columns):
        order = "F" if values[0].strides[0] == values[0].itemsize else "C"
    names = frame.columns
    table = _table("frame", len(frame), columns, names.tolist(), order=order, columns=_describe_index(names))
    return _add_index(table, frame.index)


def _describe_index(index: Any) -> dict[str, Any]:
    """Describe an index, without its labels. A categorical level is described as plain values."""
    levels = index.levels if _is(index, "pandas", "MultiIndex") else None
    dtypes = [cells.plain_dtype(each.dtype) for each in ([index] if levels is None else levels)]
    frequency = index.freqstr if type(index).__name__ in _TIME_INDEXES else None
    return {"names": list(index.names), "dtypes": dtypes, "levels": levels is not None, "freq": frequency}


def _add_index(table: Table, index: Any) -> Table:
    pandas = sys.modules["pandas"]
    if type(index) is pandas.RangeIndex:
        is_default = range(index.start, index.stop, index.step) == range(table.size)
    else:
        is_default = index.equals(pandas.RangeIndex(table.size))
    if not is_default or index.name is not None:
        table.labels = cells.from_pandas(index.to_flat_index().array).cells
        table.form["index"] = _describe_index(index)
    return table


def _split_array(array: Any) -> Table:
    numpy = sys.modules["numpy"]
    if type(array).__name__ == "MaskedArray":
        return Table(len(array), [slices(array)], {"kind": "masked"})
    plain, name = numpy.asarray(array), type(array).__name__
    # The memory order selects the BLAS routine, and so affects the result's last bits.
    order = "F" if plain.flags.f_contiguous and not plain.flags.c_contiguous else "C"
    subclass = name if name in ("matrix", "recarray") else None
    form = {"order": order, "shape": list(plain.shape[1:]), "class": subclass}
    if fields := plain.dtype.names:
        columns = [cells.from_numpy(plain[each]) for each in fields]
        descr = numpy.lib.format.dtype_to_descr(plain.dtype)
        return _table("records", len(plain), columns, list(fields), descr=descr, **form)
    return _table("array", len(plain), [cells.from_numpy(plain)], **form)


def _split_sparse(matrix: Any) -> Table:
    """Split a sparse matrix. Each row keeps its values in their stored order, in which a model adds them up."""
    if matrix.format == "coo":  # Converting it would sort each row, and add up its duplicates.
        by_row = matrix.row.argsort(kind="stable")
        ends = matrix.row[by_row].searchsorted(range(matrix.shape[0] + 1))
        places, values = matrix.col[by_row], matrix.data[by_row]
    else:
        compressed = matrix.tocsr()
        ends, places, values = compressed.indptr, compressed.indices, compressed.data
    spans = list(pairwise(ends.tolist()))
    columns = [
        Column(each.dtype.str, [flat[start:end] for start, end in spans])
        for each, flat in ((places, places.tolist()), (values, values.tolist()))
    ]
    is_matrix = _is(matrix, "scipy.sparse", "spmatrix")
    form = {"width": matrix.shape[1], "format": matrix.format, "is_matrix": is_matrix}
    return _table("sparse", matrix.shape[0], columns, ["columns", "values"], **form)


def _is_separate_input(value: Any) -> bool:
    """Return whether an item of a tuple is one of a model's several inputs, and not a row."""
    return len(getattr(value, "shape", ())) > 1 or hasattr(value, "to_frame")


def _may_be_column(value: Any) -> bool:
    """Return False for a dict or a list of dicts, such as a chat's messages, which is part of one request."""
    first = value[0] if type(value) in (list, tuple) and value else value
    return not isinstance(first, Mapping)


def _split_parts(kind: str, value: Mapping[Any, Any]) -> Table | None:
    """Split a dict or a tuple whose items all have the same rows, such as a dict of columns."""
    parts = [split(each) if _may_be_column(each) else None for each in value.values()]
    with_rows = [each for each in parts if each and each.form != WHOLE]
    tables = [each for each in with_rows if each.shape == "cell" or not each.codes]
    if len(tables) < len(parts) or len({each.size for each in tables}) != 1:
        return None
    indexed = [each for each in tables if each.form["kind"] in ("frame", "series")]
    labels = [None if each.labels is None else listed(each.labels) for each in indexed]
    if any(each != labels[0] for each in labels):
        return None
    columns = [
        Column(each.form.pop("dtypes")[0], each.columns[0], each.codes[0])
        if each.codes
        else Column(None, each.as_column())
        for each in tables
    ]
    table = _table(kind, tables[0].size, columns, list(value), parts=[each.form for each in tables])
    table.shape, table.labels = "dict" if kind == "dict" else "list", labels[0] if labels else None
    return table


def by_column(rows: Sequence[Any], form: ContainerForm) -> list[list[Any]]:
    if "names" not in form:
        return [list(rows)]
    values = (row.values() if isinstance(row, Mapping) else row for row in rows)
    return list(map(list, zip(*values, strict=True))) or [[] for _ in form["names"]]


def from_rows(rows: Sequence[Any], form: ContainerForm, labels: Sequence[Any] | None = None) -> Any:
    """Rebuild the value that `split` took apart."""
    if "empty" in form or "ndim" in form:
        form = _from_version_1(form, rows)
    kind, dtypes, columns = form["kind"], form.get("dtypes", ()), by_column(rows, form)
    match kind:
        case "whole":
            return rows[0]
        case "list":
            return list(rows)
        case "tuple":
            return tuple(rows)
        case "dict" | "parts":
            parts = [
                from_rows(column, {**part, "dtypes": [dtype]} if dtype else part, labels)
                for column, part, dtype in zip(columns, form["parts"], dtypes, strict=True)
            ]
            return dict(zip(form["names"], parts, strict=True)) if kind == "dict" else tuple(parts)
        case "frame" | "series" | "index" | "values":
            return _build_pandas(form, len(rows), list(map(cells.to_pandas, dtypes, columns)), labels)
        case "array" | "records" | "masked":
            return _build_array(form, columns)
        case "polars":
            series = list(map(cells.to_polars, dtypes, columns, form["names"]))
            return importlib.import_module("polars").DataFrame(series)
        case "polars series":
            return cells.to_polars(dtypes[0], rows, form["name"])
        case "arrow":
            arrow = importlib.import_module("pyarrow")
            container = arrow.RecordBatch if form["class"] == "RecordBatch" else arrow.Table
            metadata = {b"pandas": form["pandas"]} if form["pandas"] else None
            arrow_columns = list(map(cells.to_arrow, dtypes, columns))
            return container.from_arrays(arrow_columns, form["names"], metadata=metadata)
        case "arrow array":
            return cells.to_arrow(dtypes[0], rows)
        case "sparse":
            return _build_sparse(form, *columns)
    raise ValueError(f"unknown kind of container: {kind}")


def _from_version_1(form: ContainerForm, rows: Sequence[Any]) -> ContainerForm:
    """Upgrade the form of a version 1 MLflow call, which has an empty frame or series in place of the dtypes."""
    if "ndim" in form:
        shape = importlib.import_module("numpy").array(rows, object).shape[1 : form["ndim"]]
        return {**form, "dtypes": [form["dtype"]], "shape": shape, "class": None}
    return {**split(form["empty"]).form, "order": form.get("order")}


def _build_index(axis: Mapping[str, Any] | None, labels: Sequence[Any]) -> Any:
    pandas = importlib.import_module("pandas")
    if axis is None:
        return pandas.Index(labels)
    by_level = [labels]
    if axis["levels"]:
        by_level = [[each[at] for each in labels] for at in range(len(axis["names"]))]
    levels = []
    for name, dtype, level in zip(axis["names"], axis["dtypes"], by_level, strict=True):
        has_missing = type(dtype) is str and any(each is None or each != each for each in level)
        values = cells.to_pandas("|O" if has_missing and dtype[1] != "f" else dtype, level)
        levels.append(pandas.Index(values, dtype=values.dtype, name=name, tupleize_cols=False))
    if axis["levels"]:
        return pandas.MultiIndex.from_arrays(levels)
    if axis["freq"]:
        with suppress(ValueError):  # With some rows missing, the labels no longer have that frequency.
            return type(levels[0])(levels[0], freq=axis["freq"])
    return levels[0]


def _build_pandas(form: ContainerForm, size: int, columns: list[Any], labels: Sequence[Any] | None) -> Any:
    pandas = importlib.import_module("pandas")
    index = pandas.RangeIndex(size) if labels is None else _build_index(form.get("index"), labels)
    match form["kind"]:
        case "values":
            return columns[0]
        case "index":
            return pandas.Index(columns[0], dtype=columns[0].dtype, tupleize_cols=False)
        case "series":
            return pandas.Series(columns[0], index, columns[0].dtype, form["name"])
    names = _build_index(form["columns"], form["names"])
    if not form["order"]:
        return arrays.frame_of(columns, index, names)
    numpy = sys.modules["numpy"]
    block = numpy.asarray(numpy.column_stack(columns), order=form["order"])
    return pandas.DataFrame(block, index, names, block.dtype, copy=False)


def _build_array(form: ContainerForm, columns: list[list[Any]]) -> Any:
    numpy = importlib.import_module("numpy")
    if form["kind"] == "masked":
        return numpy.ma.concatenate(columns[0])
    shape = (len(columns[0]), *form["shape"])
    if form["kind"] == "array":
        array = cells.to_numpy(form["dtypes"][0], columns[0], form["shape"]).reshape(shape)
    else:
        array = numpy.zeros(shape, numpy.lib.format.descr_to_dtype(form["descr"]))
        for name, dtype, column in zip(form["names"], form["dtypes"], columns, strict=True):
            field = array[name]
            field[...] = cells.to_numpy(dtype if dtype == "|O" else field.dtype, column, field.shape[1:])
    array = numpy.asarray(array, order=form["order"])
    return array.view({"matrix": numpy.matrix, "recarray": numpy.recarray}.get(form["class"], numpy.ndarray))


def _build_sparse(form: ContainerForm, places: list[list[int]], values: list[list[Any]]) -> Any:
    numpy, sparse = importlib.import_module("numpy"), importlib.import_module("scipy.sparse")
    indices, data = (
        numpy.array([each for row in column for each in row], dtype)
        for column, dtype in zip((places, values), form["dtypes"], strict=True)
    )
    ends = numpy.cumsum([0, *map(len, places)], dtype=indices.dtype)
    container = sparse.csr_matrix if form["is_matrix"] else sparse.csr_array
    return container((data, indices, ends), (len(places), form["width"])).asformat(form["format"])
