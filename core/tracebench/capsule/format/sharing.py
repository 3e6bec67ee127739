"""Finds the values that explode when they are written as a tree, in a time that is linear in their size in memory.

A payload writes a part once for each reference to it. So 31 lists that each hold the previous one twice are a billion lists.
"""

import dataclasses
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

DEPTH_LIMIT = 100
TOO_DEEP = f"the value is nested past the limit of {DEPTH_LIMIT}"
_FREE_REPEATS, _REPEATS_FOR_EACH_ITEM, _REPEATED_BYTES = 100_000, 256, 256 << 20
_TOO_MANY_ITEMS = f"the value's shared parts would make it over {_REPEATS_FOR_EACH_ITEM} times as large"
_TOO_MANY_BYTES = f"the value's shared parts would repeat over {_REPEATED_BYTES:,} bytes"
_SCALARS = frozenset({float, bool, type(None)})
_SHORT_TEXT, _SHORT_INT = 64, 1 << 512

FieldsOf = Callable[[Any], Mapping[str, Any] | None]
"""Returns the attributes that a writer stores of an object, or None if it stores none."""


def declared_fields(value: Any) -> Mapping[str, Any] | None:
    """Return the fields of a dataclass or a pydantic model."""
    if dataclasses.is_dataclass(cls := type(value)):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(cls)}
    if isinstance(declared := getattr(cls, "model_fields", None), dict):
        fields = {name: vars(value).get(name) for name, field in declared.items() if not field.exclude}
        return {**fields, **(value.model_extra or {})}
    return None


def broadcast_size(value: Any) -> int:
    """Return the bytes of a NumPy view that repeats its elements, and 0 for any other value."""
    return (
        int(value.nbytes)
        if type(value).__name__ == "ndarray" and 0 in value.strides and value.size > 1
        else 0
    )


class _TooDeep(Exception):
    """The value is nested past the limit, or contains itself."""


class _TreeSize:
    """The items and bytes of a value as a tree, and how many of those are repeats. Each part is visited once."""

    def __init__(self, fields_of: FieldsOf) -> None:
        self.items = self.bytes = self.repeated_items = self.repeated_bytes = 0
        self._fields_of = fields_of
        self._parts: dict[int, tuple[object, int, int] | None] = {}
        """By id: a part, which keeps its id from reuse, and its items and bytes. None while it is being visited."""

    def add(self, value: Any, depth: int = 0) -> None:
        if (key := id(value)) in self._parts:
            if (known := self._parts[key]) is None:
                raise _TooDeep
            self.items, self.repeated_items = self.items + known[1], self.repeated_items + known[1]
            self.bytes, self.repeated_bytes = self.bytes + known[2], self.repeated_bytes + known[2]
            return
        if depth > DEPTH_LIMIT:
            raise _TooDeep
        self._parts[key], items, size = None, self.items, self.bytes
        children = self._open(value)
        self.items += len(children)
        for child in children:
            kind = type(child)
            is_short = len(child) < _SHORT_TEXT if kind is str else kind is int and abs(child) < _SHORT_INT
            if not (is_short or kind in _SCALARS):
                self.add(child, depth + 1)
        self._parts[key] = value, self.items - items, self.bytes - size

    def _open(self, value: Any) -> Collection[Any]:
        """Count a value's own bytes, and return the values inside it."""
        if isinstance(value, list | tuple | set | frozenset):
            return value
        if isinstance(value, Mapping):
            return [*value, *value.values()]
        if isinstance(value, str | bytes | bytearray | int):
            self.bytes += sys.getsizeof(value)
        elif hasattr(type(value), "iloc") and value.ndim == 2:
            self.bytes += 8 * value.size
            return [value.iloc[:, at] for at, dtype in enumerate(value.dtypes) if str(dtype) == "object"]
        elif hasattr(type(value), "nbytes") and hasattr(value, "dtype"):
            self.bytes += value.nbytes
            self.repeated_bytes += broadcast_size(value)
            if str(value.dtype) == "object" and self.repeated_bytes <= _REPEATED_BYTES:
                return list(sys.modules["numpy"].asarray(value).flat)
        elif fields := self._fields_of(value):
            return list(fields.values())
        return ()

    def has_too_many_items(self) -> bool:
        own_items = self.items - self.repeated_items
        return self.repeated_items > max(_FREE_REPEATS, _REPEATS_FOR_EACH_ITEM * own_items)


def why_too_large(value: object, fields_of: FieldsOf) -> str | None:
    """Say why a value must not be written as a tree, or return None if it may be."""
    try:
        (size := _TreeSize(fields_of)).add(value)
    except _TooDeep:
        return TOO_DEEP
    if size.has_too_many_items():
        return _TOO_MANY_ITEMS
    return _TOO_MANY_BYTES if size.repeated_bytes > _REPEATED_BYTES else None


def repeats_too_many_items(value: object) -> bool:
    """Return whether walking through a value, as `repr` does, would take far longer than its data warrants."""
    try:
        (size := _TreeSize(declared_fields)).add(value)
    except _TooDeep:
        return True
    return size.has_too_many_items()
