"""Undoes the changes that one replayed decision makes to the application's memory, before the next is replayed.

Otherwise a decision could pass by using a cache that an earlier replay filled, and that its own record does not hold.
"""

from collections import deque
from collections.abc import Collection, Iterable
from contextlib import suppress
from enum import Enum
from operator import is_
from types import CellType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

from tracebench.source.modules import is_patch

_MAX_OBJECTS = 200_000
_MAX_ARRAY_BYTES = 1 << 20


class StartUpCheckpoint:
    """Shallow copies of the mutable objects that can be reached from the sealed modules, as start-up left them."""

    def __init__(self, modules: Collection[ModuleType]) -> None:
        self._containers: list[tuple[Any, Any]] = []
        self._cells: list[tuple[CellType, Any]] = []
        self._classes: list[tuple[type, dict[str, Any]]] = []
        self._caches: list[Any] = []
        self._arrays: list[tuple[Any, Any]] = []
        self.is_restorable = True
        """False if some state, such as an iterator, cannot be restored. Each decision then needs a new worker."""
        self._module_names = {module.__name__ for module in modules}
        waiting: list[Any] = [vars(module) for module in modules]
        visited: dict[int, Any] = {}
        while waiting:
            value = waiting.pop()
            if id(value) not in visited and not isinstance(value, str | int | float | bytes | None):
                visited[id(value)] = value
                if len(visited) < _MAX_OBJECTS:
                    waiting += self._save(value)
                else:
                    self.is_restorable = False

    def _save_container(self, value: Any) -> None:
        self._containers.append((value, dict(value) if isinstance(value, dict) else list(value)))

    def _save(self, value: Any) -> Iterable[Any]:
        """Save a value's contents, and return the objects that it refers to."""
        kind = type(value)
        if issubclass(kind, dict | list | set | deque):
            self._save_container(value)
        if issubclass(kind, dict):  # A module's `__spec__` and the like belong to the import system.
            return [each for key, each in value.items() if not (type(key) is str and key.startswith("__"))]
        if issubclass(kind, list | set | deque | tuple):
            return list(value)
        if kind is GeneratorType or kind.__module__ == "itertools" or kind.__name__.endswith("_iterator"):
            self.is_restorable = False
        if hasattr(kind, "cache_clear") and not kind.__module__.startswith("cachetools"):
            self._caches.append(value)
            return [value.__wrapped__]
        if is_patch(value):
            return [value.__wrapped__]
        if kind is MethodType:
            return [value.__self__]
        if kind is FunctionType:
            return self._save_function(value)
        is_array = kind.__module__ == "numpy" and getattr(value, "shape", None)
        if is_array and value.flags.writeable and value.nbytes < _MAX_ARRAY_BYTES:
            self._arrays.append((value, value.copy()))
        if issubclass(kind, ModuleType):
            return []
        if issubclass(kind, type):
            if value.__module__ not in self._module_names or issubclass(value, Enum):
                return []
            attributes = {name: each for name, each in vars(value).items() if not name.startswith("_")}
            self._classes.append((value, attributes))
            return [getattr(each, "__func__", each) for each in attributes.values()]
        with suppress(TypeError):
            if kind.__module__ in self._module_names or kind.__module__ == "types":
                return [vars(value)]
            # A library's object may be a cache or a chat history. Its connections and the like are left alone.
            for each in vars(value).values():
                if type(each) in (dict, list, set, deque) or type(each).__name__ == "OrderedDict":
                    self._save_container(each)
        return []

    def _save_function(self, function: FunctionType) -> Iterable[Any]:
        if function.__globals__.get("__name__", "").startswith("tracebench"):
            return [vars(function).get("__wrapped__")]
        # A library's decorator takes the `__module__` of the function that it wraps, so its closure is saved too.
        if function.__module__ not in self._module_names:
            return []
        cells = [(cell, cell.cell_contents) for cell in function.__closure__ or () if cell != CellType()]
        self._cells += cells
        return [*(each for _, each in cells), function.__defaults__, vars(function)]

    def restore(self) -> None:
        for container, saved in self._containers:
            if not _is_unchanged(container, saved):
                container.clear()
                refill = container.extend if isinstance(container, list | deque) else container.update
                refill(saved)
        for cell, saved in self._cells:
            cell.cell_contents = saved
        for cls, attributes in self._classes:
            for name, saved in attributes.items():
                if vars(cls).get(name) is not saved:
                    setattr(cls, name, saved)
        for array, saved in self._arrays:
            array[...] = saved
        for cache in self._caches:
            cache.cache_clear()


def _is_unchanged(container: Any, saved: Any) -> bool:
    if isinstance(container, dict):
        container, saved = container.values(), saved.values()
    return len(container) == len(saved) and all(map(is_, container, saved))
