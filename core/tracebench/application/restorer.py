"""Puts an application's recorded values back, and undoes what one decision changed before the next is replayed."""

import inspect
import pkgutil
import random
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from enum import Enum
from importlib import import_module
from operator import is_
from types import CellType, CodeType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

from tracebench.application.state import ABSENT, Node
from tracebench.capsule.format import objects
from tracebench.steps.functions import as_step
from tracebench.steps.interface import StepInstrumentor

_SEQUENCES = {each.__name__: each for each in (list, set, tuple, frozenset)}
_MOST_OBJECTS = 200_000


class Restorer:
    """Builds values from the nodes that `state.RecordedValue` made."""

    def __init__(
        self,
        model: Callable[[str, str, dict[str, Any]], Any],
        instrumentor: Callable[[str], StepInstrumentor],
        code: Callable[[str, str, int], CodeType],
    ) -> None:
        self._model, self._instrumentor, self._code = model, instrumentor, code

    def value(self, node: Node, built: Any = ABSENT) -> Any:
        """The recorded value. What start-up `built` is changed in place, and stays wherever nothing was recorded."""
        match node:
            case ["value", value]:
                return value
            case ["dict", items, is_complete]:
                return self._dict(items, is_complete, built)
            case ["object", name, fields]:
                return self._object(name, fields, built)
            case ["class", fields] if isinstance(built, type):
                for name, value in self._values(fields, vars(built)).items():
                    setattr(built, name, value)
            case ["model", tree, replayer, call]:
                return self._model(tree, replayer, call)
            case ["stand_in", name, parts]:
                instrumentor = self._instrumentor(name)
                if (described := instrumentor.describe(built)) is None:
                    return instrumentor.stand_in(self._values(parts, {}))
                self._values(
                    {key: each for key, each in parts.items() if each and each[0] == "dict"}, described
                )
            case ["made", name, *args]:
                return pkgutil.resolve_name(name)(*args) if built is ABSENT else built
            case ["generator", name, state]:
                return _generator(name, state, built)
            case ["global", module, name]:
                found = import_module(module)
                for each in name.split("."):
                    found = inspect.getattr_static(found, each)
                return found.__func__ if isinstance(found, staticmethod | classmethod) else found
            case ["method", owner, name]:
                return getattr(self.value(owner), name)
            case ["step", module, name, line, kind, step]:
                return as_step(self._function(module, name, line, {}, {}), kind, step)
            case ["function", module, name, line, cells, defaults]:
                return self._function(module, name, line, cells, defaults)
            case [kind, nodes] if kind in _SEQUENCES:
                return self._sequence(_SEQUENCES[kind], nodes, built)
        return built

    def _values(self, nodes: Mapping[Any, Node], built: Mapping[Any, Any]) -> dict[Any, Any]:
        found = {key: self.value(node, built.get(key, ABSENT)) for key, node in nodes.items()}
        return {key: value for key, value in found.items() if value is not ABSENT}

    def _dict(self, nodes: Mapping[Any, Node], is_complete: bool, built: Any) -> Any:
        found = built if isinstance(built, dict) else {}
        values = self._values(nodes, found)
        if is_complete:
            found.clear()
        found.update(values)
        return found

    def _sequence(self, kind: Any, nodes: list[Node], built: Any) -> Any:
        before = list(built) if type(built) is kind and len(built) == len(nodes) else [ABSENT] * len(nodes)
        items = [self.value(*pair) for pair in zip(nodes, before, strict=True)]
        if type(built) is list:
            built[:] = items
            return built
        return kind(items)

    def _object(self, name: str, nodes: Mapping[str, Node], built: Any) -> Any:
        is_same = objects.name_of(type(built)) == name
        values = self._values(nodes, (objects.fields_of(built) or {}) if is_same else {})
        if not is_same or isinstance(built, tuple):
            return objects.build(name, values)
        for field, value in values.items():
            object.__setattr__(built, field, value)
        return built

    def _function(
        self, module: str, name: str, line: int, cells: Mapping[str, Node], defaults: Mapping[str, Any]
    ) -> FunctionType:
        """A function that was defined inside another, which a replay cannot run."""
        code = self._code(module, name, line)
        closure = {each: CellType() for each in code.co_freevars}
        positional = code.co_varnames[: code.co_argcount]
        first = next((at for at, each in enumerate(positional) if each in defaults), len(positional))
        given = tuple(defaults.get(each) for each in positional[first:])
        function = FunctionType(code, vars(import_module(module)), None, given, tuple(closure.values()))
        function.__kwdefaults__ = {each: value for each, value in defaults.items() if each not in positional}
        for each, node in cells.items():
            if (value := function if node == ["itself"] else self.value(node)) is not ABSENT:
                closure[each].cell_contents = value
        return function


def _generator(name: str, state: Any, built: Any) -> Any:
    cls = pkgutil.resolve_name(name)
    if cls is random.Random:
        (made := built if type(built) is cls else cls()).setstate(state)
    elif hasattr(cls, "bit_generator"):
        made = (
            built
            if type(built) is cls
            else cls(getattr(sys.modules["numpy.random"], state["bit_generator"])())
        )
        made.bit_generator.state = state
    else:
        (made := built if type(built) is cls else cls()).__setstate__(state)
    return made


class StartUpCheckpoint:
    """The application as start-up left it. A decision must not get, from one replayed before it, what it was not recorded with."""

    def __init__(self, modules: Collection[ModuleType]) -> None:
        self._containers: list[tuple[Any, Any]] = []
        self._cells: list[tuple[CellType, Any]] = []
        self._classes: list[tuple[type, dict[str, Any]]] = []
        self._caches: list[Any] = []
        self._arrays: list[tuple[Any, Any]] = []
        self.is_lasting = True
        """False if it holds something that cannot be put back, such as an iterator."""
        self._own = {each.__name__ for each in modules}
        waiting: list[Any] = [vars(each) for each in modules]
        seen: dict[int, Any] = {}
        while waiting:
            if id(each := waiting.pop()) not in seen and not isinstance(
                each, str | int | float | bytes | None
            ):
                seen[id(each)] = each
                self.is_lasting &= len(seen) < _MOST_OBJECTS
                waiting += self._keep(each) if len(seen) < _MOST_OBJECTS else ()

    def _keep(self, value: Any) -> Iterable[Any]:
        """Remember a value's contents, and return what it holds."""
        kind = type(value)
        if issubclass(kind, dict | list | set | deque):
            self._containers.append((value, dict(value) if isinstance(value, dict) else list(value)))
            if isinstance(value, dict):  # A module's `__spec__` and the like are the import system's.
                return [
                    each for key, each in value.items() if not (type(key) is str and key.startswith("__"))
                ]
            return list(value)
        if issubclass(kind, tuple):
            return list(value)
        if kind is GeneratorType or kind.__module__ == "itertools" or kind.__name__.endswith("_iterator"):
            self.is_lasting = False
        if hasattr(kind, "cache_clear"):
            self._caches.append(value)
            return [value.__wrapped__]
        if kind is MethodType:
            return [value.__self__]
        if kind is FunctionType:
            cells = [(cell, cell.cell_contents) for cell in value.__closure__ or () if cell != CellType()]
            if value.__globals__.get("__name__", "").startswith("tracebench"):
                return [vars(value).get("__wrapped__")]
            if value.__module__ not in self._own:  # A library's decorator takes the module of what it wraps.
                return []
            self._cells += cells
            return [*(each for _, each in cells), value.__defaults__, vars(value)]
        if (
            kind.__module__ == "numpy"
            and getattr(value, "shape", None)
            and value.flags.writeable
            and value.nbytes < 1 << 20
        ):
            self._arrays.append((value, value.copy()))
        if issubclass(kind, ModuleType):
            return []
        if issubclass(kind, type):
            if value.__module__ not in self._own or issubclass(value, Enum):
                return []
            own = {name: each for name, each in vars(value).items() if not name.startswith("_")}
            self._classes.append((value, own))
            return [getattr(each, "__func__", each) for each in own.values()]
        with suppress(TypeError):
            if kind.__module__ in self._own or kind.__module__ == "types":
                return [vars(value)]
            # A library's object may be a cache or a chat history. Its connections and the like are left alone.
            for each in vars(value).values():
                if type(each) in (dict, list, set, deque) or type(each).__name__ == "OrderedDict":
                    self._containers.append((each, dict(each) if isinstance(each, dict) else list(each)))
        return []

    def restore(self) -> None:
        for container, before in self._containers:
            if not _is_same(container, before):
                container.clear()
                (container.extend if isinstance(container, list | deque) else container.update)(before)
        for cell, before in self._cells:
            cell.cell_contents = before
        for cls, attributes in self._classes:
            for name, before in attributes.items():
                if vars(cls).get(name) is not before:
                    setattr(cls, name, before)
        for array, before in self._arrays:
            array[...] = before
        for each in self._caches:
            each.cache_clear()


def _is_same(container: Any, before: Any) -> bool:
    if len(container) != len(before):
        return False
    if isinstance(container, dict):
        return all(map(is_, container.values(), before.values()))
    return all(map(is_, container, before))
