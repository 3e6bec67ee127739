"""Notices a change to the parts of an application's memory that are not recorded, and that start-up is trusted to build."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, NamedTuple

from tracebench.capsule.format.state import Key
from tracebench.source.modules import is_patch
from tracebench.source.ownership import is_user_object

CONTAINERS = (dict, list, set, deque)
MAX_ITEMS, _MAX_CONTAINERS, _MAX_ARRAY_BYTES = 500, 32, 1 << 16


class HiddenPart(NamedTuple):
    """A part of a value that its record leaves out."""

    label: str
    value: Any
    is_exposed: bool = False
    """Whether the code reads the value that holds this part as a whole, and so need not name the part."""
    is_changed: bool = False  # Whether it is inside a value that may have changed.
    is_partial: bool = False
    """Whether the record has the container without these items, so that a replay would not notice their absence."""


class Watch:
    """Compares a value's first few hundred items with copies. Of a larger container it compares only the length."""

    def __init__(self, value: object) -> None:
        self._copies: list[tuple[Any, Any]] = []
        self._lengths: list[tuple[Any, int]] = []
        waiting, budget = deque([value]), MAX_ITEMS
        while waiting and len(self._copies) + len(self._lengths) < _MAX_CONTAINERS:
            each: Any = waiting.popleft()
            if not issubclass(type(each), (*CONTAINERS, tuple)):
                is_own = type(each) is SimpleNamespace or (not callable(each) and is_user_object(each))
                if not (is_own and hasattr(each, "__dict__")):
                    continue
                each = vars(each)
            if len(each) > budget:
                self._lengths.append((each, len(each)))
                continue
            budget -= len(each)
            if not isinstance(each, tuple):
                self._copies.append((each, copy_of(each)))
            items = list(each.values() if isinstance(each, dict) else each)
            waiting += (item for item in items if not isinstance(item, str | int | float | None))

    def __bool__(self) -> bool:
        return bool(self._copies or self._lengths)

    def has_changed(self) -> bool:
        return any_differs(self._copies) or any(len(each) != length for each, length in self._lengths)


def is_large(value: Any) -> bool:
    """Whether a value is too large to copy or to compare for each decision."""
    if isinstance(value, (*CONTAINERS, tuple, frozenset)):
        return len(value) > MAX_ITEMS
    return hasattr(type(value), "shape") and math.prod(value.shape) * 8 > _MAX_ARRAY_BYTES


def copy_of(container: Any) -> Any:
    return next(cls for cls in CONTAINERS if isinstance(container, cls))(container)


def any_differs(copies: Iterable[tuple[Any, Any]]) -> bool:
    try:
        for container, copy in copies:
            if container != copy:
                return True
    except Exception:  # Comparing raises if an array has replaced an item.
        return True
    return False


class StartUpBaseline:
    """The hidden parts of each global, as they were when a decision first needed that global."""

    def __init__(self) -> None:
        self._parts: dict[Key, dict[str, list[Any]]] = {}
        self._watches: list[tuple[str, Watch]] = []

    def changed_in_place(self) -> set[str]:
        """Return the labels of the parts that have changed since the last call."""
        if labels := {label for label, watch in self._watches if watch.has_changed()}:
            self._watches = [each for each in self._watches if each[0] not in labels]
        return labels

    def has_changed(self) -> bool:
        for _, watch in self._watches:  # noqa: SIM110  (Each decision runs this, and `any` is slower.)
            if watch.has_changed():
                return True
        return False

    def new_parts(self, key: Key, parts: Iterable[HiddenPart]) -> Iterator[HiddenPart]:
        """Yield the parts that start-up did not leave there."""
        if (known := self._parts.get(key)) is None:
            known = self._parts[key] = {}
            for part in parts:
                known.setdefault(part.label, []).append(part.value)
                if watch := Watch(part.value):
                    self._watches.append((part.label, watch))
            return
        for part in parts:
            if not _find(part.value, known.get(part.label, [])):
                yield part


def _find(value: Any, known: list[Any]) -> bool:
    """Look for a value among others. An equal one is replaced by it, so that a large table is compared only once."""
    if any(value is each or (is_patch(value) and value.__wrapped__ is each) for each in known):
        return True
    for index, each in enumerate(known if isinstance(value, (*CONTAINERS, tuple, str, bytes)) else ()):
        with suppress(Exception):
            if type(each) is type(value) and each == value:
                known[index] = value
                return True
    return False
