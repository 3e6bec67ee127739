"""Splits a model's input or output into rows, with a `ContainerForm` that says how to put them together again."""

import importlib
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

from tracebench.capsule.format import arrays, cells, frames
from tracebench.capsule.format.cells import Column, listed
from tracebench.capsule.format.table import WHOLE, ContainerForm, Table

_TIMED = ("DatetimeIndex", "TimedeltaIndex")


def _is(value: Any, library: str, *names: str) -> bool:
    """Whether it is of one of these classes. It cannot be, if the job has not imported their library."""
    module = sys.modules.get(library)
    for name in names:  # noqa: SIM110 - A generator would double the cost.
        if isinstance(value, getattr(module, name, ())):
            return True
    return False


def split(value: Any) -> Table:
    """The rows of a value. One that has none, such as a number, is a single row in the form `WHOLE`."""
    if type(value) is list:
        return Table.of(list(value))
    if table := split_container(value):
        return table
    if isinstance(value, Mapping):
        table = _split_parts("dict", value)
    elif type(value) is tuple:
        is_parts = value and all(_is_part(each) for each in value)
        parts = _split_parts("parts", dict(enumerate(value))) if is_parts else None
        table = parts or Table(len(value), [list(value)], {"kind": "tuple"})
    return table or Table(1, [[value]], WHOLE)


def split_container(value: Any) -> Table | None:
    """The rows of a library's frame, column or array. None for any other value."""
    if _is(value, "pandas", "DataFrame"):
        return _split_frame(value)
    if _is(value, "numpy", "ndarray"):
        return _split_array(value) if value.ndim else None
    if _is(value, "pandas", "Series"):
        column = cells.from_pandas(value.array)
        return _indexed(_table("series", len(value), [column], name=value.name), value.index)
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
    """pandas's description of an Arrow table's columns. The frame's `attrs` could hold anything, so they are left out."""
    return json.dumps({**json.loads(metadata), "attributes": {}}) if metadata else None


def count(value: Any) -> int:
    """How many rows a value has, for when it could not be split. Whatever cannot tell has one."""
    try:
        if isinstance(value, Mapping):
            [size] = set(map(count, value.values()))
            return size
        return (
            1 if isinstance(value, str | bytes) else int((getattr(value, "shape", None) or [len(value)])[0])
        )
    except Exception:
        return 1


def _table(
    kind: str, size: int, columns: list[Column], names: list[Any] | None = None, /, **form: object
) -> Table:
    """A row is a dict by the columns' `names`, or a list if a name comes twice. With no names it is one cell."""
    table = Table(
        size,
        [each.cells for each in columns],
        {"kind": kind, "dtypes": [each.dtype for each in columns], **form},
    )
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
    table = _table(
        "frame", len(frame), columns, frame.columns.tolist(), order=order, columns=_axis(frame.columns)
    )
    return _indexed(table, frame.index)


def _axis(index: Any) -> dict[str, Any]:
    """Describe an index, without its labels. A categorical level is described as plain values."""
    levels = index.levels if _is(index, "pandas", "MultiIndex") else None
    dtypes = [cells.plain_dtype(each.dtype) for each in ([index] if levels is None else levels)]
    frequency = index.freqstr if type(index).__name__ in _TIMED else None
    return {"names": list(index.names), "dtypes": dtypes, "levels": levels is not None, "freq": frequency}


def _indexed(table: Table, index: Any) -> Table:
    pandas = sys.modules["pandas"]
    if type(index) is pandas.RangeIndex:
        is_default = range(index.start, index.stop, index.step) == range(table.size)
    else:
        is_default = index.equals(pandas.RangeIndex(table.size))
    if not is_default or index.name is not None:
        table.labels = cells.from_pandas(index.to_flat_index().array).cells
        table.form["index"] = _axis(index)
    return table


def _split_array(array: Any) -> Table:
    numpy = sys.modules["numpy"]
    if type(array).__name__ == "MaskedArray":
        return Table(len(array), [slices(array)], {"kind": "masked"})
    plain, name = numpy.asarray(array), type(array).__name__
    # The memory order selects the BLAS routine, and so affects the result's last bits.
    order = "F" if plain.flags.f_contiguous and not plain.flags.c_contiguous else "C"
    form = {
        "order": order,
        "shape": list(plain.shape[1:]),
        "class": name if name in ("matrix", "recarray") else None,
    }
    if fields := plain.dtype.names:
        columns = [cells.from_numpy(plain[each]) for each in fields]
        return _table(
            "records",
            len(plain),
            columns,
            list(fields),
            descr=numpy.lib.format.dtype_to_descr(plain.dtype),
            **form,
        )
    return _table("array", len(plain), [cells.from_numpy(plain)], **form)


def _split_sparse(matrix: Any) -> Table:
    """Each row has its values in their stored order, which is the order in which a model adds them up."""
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
    form = {
        "width": matrix.shape[1],
        "format": matrix.format,
        "is_matrix": _is(matrix, "scipy.sparse", "spmatrix"),
    }
    return _table("sparse", matrix.shape[0], columns, ["columns", "values"], **form)


def _is_part(value: Any) -> bool:
    """Whether an item of a tuple is one of a model's several inputs, and not a row."""
    return len(getattr(value, "shape", ())) > 1 or hasattr(value, "to_frame")


def _may_be_column(value: Any) -> bool:
    """A list of dicts, such as a chat's messages, is part of one request."""
    first = value[0] if type(value) in (list, tuple) and value else value
    return not isinstance(first, Mapping)


def _split_parts(kind: str, value: Mapping[Any, Any]) -> Table | None:
    """A dict or a tuple whose items all have the same rows, such as a dict of columns."""
    parts = [split(each) if _may_be_column(each) else None for each in value.values()]
    tables = [
        each for each in parts if each and each.form != WHOLE and (each.shape == "cell" or not each.codes)
    ]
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
    """The reverse of `split`."""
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
            return _pandas_value(form, len(rows), list(map(cells.to_pandas, dtypes, columns)), labels)
        case "array" | "records" | "masked":
            return _array(form, columns)
        case "polars":
            series = list(map(cells.to_polars, dtypes, columns, form["names"]))
            return importlib.import_module("polars").DataFrame(series)
        case "polars series":
            return cells.to_polars(dtypes[0], rows, form["name"])
        case "arrow":
            arrow = importlib.import_module("pyarrow")
            container = arrow.RecordBatch if form["class"] == "RecordBatch" else arrow.Table
            metadata = {b"pandas": form["pandas"]} if form["pandas"] else None
            return container.from_arrays(
                list(map(cells.to_arrow, dtypes, columns)), form["names"], metadata=metadata
            )
        case "arrow array":
            return cells.to_arrow(dtypes[0], rows)
        case "sparse":
            return _sparse(form, *columns)
    raise ValueError(f"the kind {kind} is unknown")


def _from_version_1(form: ContainerForm, rows: Sequence[Any]) -> ContainerForm:
    """Version 1 of an MLflow call has an empty frame or series in place of the dtypes."""
    if "ndim" in form:
        shape = importlib.import_module("numpy").array(rows, object).shape[1 : form["ndim"]]
        return {**form, "dtypes": [form["dtype"]], "shape": shape, "class": None}
    return {**split(form["empty"]).form, "order": form.get("order")}


def _index(axis: Mapping[str, Any] | None, labels: Sequence[Any]) -> Any:
    pandas = importlib.import_module("pandas")
    if axis is None:
        return pandas.Index(labels)
    by_level = (
        [[each[at] for each in labels] for at in range(len(axis["names"]))] if axis["levels"] else [labels]
    )
    levels = []
    for name, dtype, level in zip(axis["names"], axis["dtypes"], by_level, strict=True):
        has_gap = type(dtype) is str and any(each is None or each != each for each in level)
        values = cells.to_pandas("|O" if has_gap and dtype[1] != "f" else dtype, level)
        levels.append(pandas.Index(values, dtype=values.dtype, name=name, tupleize_cols=False))
    if axis["levels"]:
        return pandas.MultiIndex.from_arrays(levels)
    if axis["freq"]:
        try:
            return type(levels[0])(levels[0], freq=axis["freq"])
        except ValueError:  # Rows are absent.
            pass
    return levels[0]


def _pandas_value(form: ContainerForm, size: int, columns: list[Any], labels: Sequence[Any] | None) -> Any:
    pandas = importlib.import_module("pandas")
    index = pandas.RangeIndex(size) if labels is None else _index(form.get("index"), labels)
    match form["kind"]:
        case "values":
            return columns[0]
        case "index":
            return pandas.Index(columns[0], dtype=columns[0].dtype, tupleize_cols=False)
        case "series":
            return pandas.Series(columns[0], index, columns[0].dtype, form["name"])
    names = _index(form["columns"], form["names"])
    if not form["order"]:
        return arrays.frame_of(columns, index, names)
    numpy = sys.modules["numpy"]
    block = numpy.asarray(numpy.column_stack(columns), order=form["order"])
    return pandas.DataFrame(block, index, names, block.dtype, copy=False)


def _array(form: ContainerForm, columns: list[list[Any]]) -> Any:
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


def _sparse(form: ContainerForm, places: list[list[int]], values: list[list[Any]]) -> Any:
    numpy, sparse = importlib.import_module("numpy"), importlib.import_module("scipy.sparse")
    indices, data = (
        numpy.array([each for row in column for each in row], dtype)
        for column, dtype in zip((places, values), form["dtypes"], strict=True)
    )
    ends = numpy.cumsum([0, *map(len, places)], dtype=indices.dtype)
    container = sparse.csr_matrix if form["is_matrix"] else sparse.csr_array
    return container((data, indices, ends), (len(places), form["width"])).asformat(form["format"])
