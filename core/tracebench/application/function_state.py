"""Lists the values that functions keep between calls: in closures, in default arguments and as attributes."""

from collections.abc import Iterator
from contextlib import suppress
from types import CellType, FunctionType
from typing import Any

from tracebench.source.modules import is_patch
from tracebench.source.ownership import is_user_file


def functions_behind(value: Any) -> Iterator[FunctionType]:
    """Yield a function, and those that it wraps or holds in its closure."""
    waiting, seen = [value], set[int]()
    for each in waiting:
        if id(each) in seen:
            continue
        seen.add(id(each))
        if type(each) is FunctionType:
            yield each
            waiting += (vars(each).get("__wrapped__"), *closure_of(each).values())
        elif (
            type(each) in (staticmethod, classmethod) or is_patch(each) or hasattr(type(each), "cache_clear")
        ):
            waiting.append(getattr(each, "__wrapped__", None))


def user_functions_behind(value: Any) -> dict[str, FunctionType]:
    """By qualified name, which a replay's functions share although their outer decorators differ."""
    functions = (each for each in functions_behind(value) if not each.__code__.co_filename.startswith("<"))
    return {each.__code__.co_qualname: each for each in functions if is_user_file(each.__code__.co_filename)}


def cells_of(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def closure_of(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in cells_of(function).items():
        with suppress(ValueError):  # The variable is not assigned yet.
            values[name] = cell.cell_contents
    return values


def defaults_of(function: FunctionType) -> dict[str, Any]:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    positional = zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)
    return {**dict(positional), **(function.__kwdefaults__ or {})}


def kept_by(function: FunctionType) -> dict[str, Any]:
    return {**vars(function), **defaults_of(function), **closure_of(function)}
