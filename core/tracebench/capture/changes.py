"""Notices that a model has changed, without serialising it."""

import sys
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any
from zlib import crc32

from tracebench.process.session import SessionState

_PLAIN = {str, bytes, int, bool, type(None)}
_MAX_ITEMS, _MAX_BYTES, _DEPTH = 2000, 4 << 20, 12
_MAX_HASHED = 200_000


class _NativeChanges(SessionState):
    """The changes to objects that keep their state outside Python, such as a booster."""

    def __init__(self) -> None:
        self.revisions: dict[int, object] = {}
        """A new token for each change, by the object's id."""


def note_change(part: object) -> None:
    """Report a change that an object's attributes do not show. Every model that holds the object changes too."""
    if id(part) not in (revisions := _NativeChanges.current().revisions):
        weakref.finalize(part, revisions.pop, id(part), None).atexit = False
    revisions[id(part)] = object()


class _Same:
    """Equal only for the very same object. It holds the object, so that another cannot take its address."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._value is self._value

    def __hash__(self) -> int:
        return id(self._value)


def _hash_of_items(items: Any) -> int | None:
    with suppress(TypeError):
        return (
            hash(tuple(items.values() if isinstance(items, dict) else items))
            if len(items) <= _MAX_HASHED
            else None
        )
    return None


def _state_of_frame(frame: Any) -> Hashable:
    sample = frame.iloc[:: 1 + frame.size // _MAX_HASHED]
    try:
        rows = sys.modules["pandas"].util.hash_pandas_object(sample).to_numpy().tobytes()
    except TypeError:  # A cell holds a list.
        return _Same(frame)
    return frame.shape, tuple(getattr(frame, "columns", ())), crc32(rows)


def state_of(model: object, look_inside: Callable[[Any], bool]) -> Hashable:
    """Return a value that differs after an attribute is set, an array is written to, or a part is replaced.

    `look_inside` says whose attributes to follow. Other objects count as unchanged until they are replaced.
    Of a large array or frame only a sample is read.
    """
    array_type, seen = getattr(sys.modules.get("numpy"), "ndarray", ()), {id(model)}
    revisions = _NativeChanges.current().revisions

    def state(value: Any, depth: int) -> Hashable:
        if (kind := type(value)) in _PLAIN:
            return value  # type: ignore[no-any-return]
        if kind is float:
            return value.hex()  # type: ignore[no-any-return]
        if isinstance(value, array_type) and not value.dtype.hasobject:
            sample = value if value.nbytes <= _MAX_BYTES else value.flat[:: value.nbytes // (_MAX_BYTES >> 4)]
            return value.shape, crc32(sample.tobytes()), None if sample is value else _Same(value)
        if depth and isinstance(value, list | tuple | set | dict | array_type):
            items = (
                [*value, *value.values()]
                if isinstance(value, dict) and len(value) <= _MAX_ITEMS
                else value.flat
                if isinstance(value, array_type)
                else value
            )
            return (
                tuple([state(each, depth - 1) for each in items])
                if len(items) <= 2 * _MAX_ITEMS and len(value) <= _MAX_ITEMS
                else (_Same(value), len(items), _hash_of_items(value))
            )
        if kind.__module__.startswith("pandas") and hasattr(value, "iloc"):
            return _state_of_frame(value)
        if kind.__name__ == "RandomState":
            return state(value.get_state(), depth)
        if id(value) in seen:
            return None
        if (
            depth
            and hasattr(value, "__dict__")
            and not isinstance(value, type | FunctionType | ModuleType)
            and (id(value) in revisions or look_inside(value))
        ):
            seen.add(id(value))
            return id(kind), revisions.get(id(value)), state(vars(value), depth - 1)
        return _Same(value)

    return revisions.get(id(model)), state(getattr(model, "__dict__", None), _DEPTH)
