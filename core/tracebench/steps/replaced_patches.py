"""Finds our patches that another library has replaced with a function of its own, which does not call ours."""

import operator
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import wrapt

from tracebench.source.modules import is_patch

_MAX_WRAPPERS = 200


class PatchCheck:
    """Checks some patched attributes. While none has changed, a check is one comparison by identity for each."""

    def __init__(self, places: Iterable[tuple[Any, str]]) -> None:
        self._places = list(places)
        self._namespaces = [vars(owner) for owner, _ in self._places]
        self._names = [name for _, name in self._places]
        self._last: tuple[list[object], list[str]] = [None] * len(self._names), []

    def replaced(self) -> list[str]:
        """Name each attribute through which a call no longer reaches us."""
        seen, replaced = self._last
        with suppress(KeyError):
            if all(map(operator.is_, map(operator.getitem, self._namespaces, self._names), seen)):
                return replaced
        values = [namespace.get(name) for namespace, name in zip(self._namespaces, self._names, strict=True)]
        replaced = [
            f"{getattr(owner, '__name__', type(owner).__name__)}.{name}"
            for (owner, name), value in zip(self._places, values, strict=True)
            if not _leads_to_patch(value)
        ]
        self._last = values, replaced
        return replaced


def _leads_to_patch(function: object) -> bool:
    """Whether a function is our patch, or a wrapper that holds it, as the wrappers of tracing libraries do."""
    waiting = [function]
    for count, each in enumerate(waiting):
        if is_patch(each):
            return True
        if count < _MAX_WRAPPERS:
            waiting += _held_by(each)
    return False


def _held_by(wrapper: Any) -> Iterator[object]:
    """Yield the places in which a wrapper may keep the function that it wraps."""
    kind = type(wrapper)
    if issubclass(kind, wrapt.FunctionWrapper):
        yield wrapper.__wrapped__
    elif kind in (MethodType, staticmethod, classmethod):
        yield wrapper.__func__
    elif kind is partial:
        yield from (wrapper.func, *wrapper.args)
    elif kind is FunctionType:
        yield from (*(wrapper.__defaults__ or ()), *vars(wrapper).values())
        for cell in wrapper.__closure__ or ():
            with suppress(ValueError):  # The cell is empty.
                yield cell.cell_contents
    elif callable(wrapper) and not issubclass(kind, type):
        yield from getattr(wrapper, "__dict__", {}).values()
