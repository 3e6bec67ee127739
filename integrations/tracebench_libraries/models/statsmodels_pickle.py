"""Pickles statsmodels' fitted results without their training rows, which could never be erased from a shared file.

The library's own `remove_data` will not do. It changes the job's object, and it keeps a formula's whole frame, since
loading evaluates the formula again. Here every array is emptied unless it is known to hold parameters, and a formula
is stored as the encoding that patsy learned.
"""

import copy
import io
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any

from tracebench.adapter.models import cloudpickle

_PARAMETERS = frozenset(
    {
        *("params", "fe_params", "normalized_cov_params", "cov_params_default", "cov_re", "vcomp"),
        *("scale", "bse", "tvalues", "pvalues", "labels", "const_idx", "start_params"),
    }
)
"""The attributes whose arrays describe the fitted model. `labels` has an ordered model's classes."""
_LISTS_OF_ROWS = frozenset({"group_labels", "row_labels", "groups"})


def pickle_without_rows(model: Any) -> bytes:
    """`model` is a results object, or the wrapper that `fit` returns around one."""
    results = copy.copy(vars(model).get("_results", model))
    results._cache = dict(getattr(results, "_cache", {}))
    with suppress(Exception):  # Intervals and p-values need the scale, which is computed from the rows.
        _ = results.scale
    stored = type(model)(results) if "_results" in vars(model) else results

    class Pickler(cloudpickle().Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            return _reduce(value) or super().reducer_override(value)

    Pickler(stream := io.BytesIO()).dump(stored)
    return stream.getvalue()


def _reduce(value: Any) -> Any:
    """Reduce an object of statsmodels or patsy to its class and attributes. patsy refuses to pickle its own."""
    if isinstance(value, type) or not hasattr(value, "__dict__"):
        return None
    packages = {each.__module__.partition(".")[0] for each in type(value).__mro__}
    if "statsmodels" in packages:
        state = _without_rows(vars(value))
    elif "patsy" in packages:
        state = dict(vars(value))
        if "_namespaces" in state:  # The job's variables that the formula names. One may be a column.
            state["_namespaces"] = list(map(_formula_variables, state["_namespaces"]))
    else:
        return None
    return object.__new__, (type(value),), state


def _formula_variables(namespace: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _emptied(each) if _is_table(each) else each for name, each in namespace.items()}


def _without_rows(attributes: Mapping[str, Any]) -> dict[str, Any]:
    def kept(name: str, value: Any) -> Any:
        if name in _PARAMETERS:
            return value
        if name == "_cache":
            return _without_rows(value)
        if _is_table(value):
            return _emptied(value)
        is_container = isinstance(value, dict | list | tuple | set) and name != "model_spec"
        return None if name in _LISTS_OF_ROWS or (is_container and not _is_setting(value)) else value

    return {name: kept(name, value) for name, value in attributes.items()}


def _is_table(value: Any) -> bool:
    return isinstance(shape := getattr(value, "shape", None), tuple) and len(shape) > 0


def _is_setting(container: Any) -> bool:
    """Names and options are kept. Any other container may have an item for each row or group."""
    if isinstance(container, dict):
        return all(isinstance(each, str | int | float | None) for each in container.values())
    return all(isinstance(each, str) for each in container)


def _emptied(table: Any) -> Any:
    """Keep the width and the columns' names, which `predict` reads. A slice would keep its categories and levels."""
    pandas = import_module("pandas")
    if isinstance(table, pandas.DataFrame):
        return pandas.DataFrame(columns=table.columns, dtype=float)
    if isinstance(table, pandas.Series):
        return pandas.Series(name=table.name, dtype=float)
    return sys.modules["numpy"].empty((0, *table.shape[1:]))
