"""Rebuilds values in a replay from the nodes that `state.RecordedValue` made.

A record may be partial. So where start-up has already built a value, the recorded parts are written into that object, and
the rest of it stays as it is.
"""

import collections
import inspect
import itertools
import pkgutil
import random
import sys
from collections.abc import Callable, Mapping
from functools import reduce
from importlib import import_module
from itertools import dropwhile
from types import CellType, CodeType, FunctionType
from typing import Any

from tracebench.application.function_state import cells_of, defaults_of, kept_by, user_functions_behind
from tracebench.application.state import ABSENT, Node
from tracebench.capsule.format import objects
from tracebench.steps.functions import as_step
from tracebench.steps.interface import StepInstrumentor

_SEQUENCES = {each.__name__: each for each in (list, set, tuple, frozenset)}


class Restorer:
    """The three arguments load a sealed model, find a step instrumentor, and compile a nested function."""

    def __init__(
        self,
        model: Callable[[str, str, dict[str, Any]], Any],
        instrumentor: Callable[[str], StepInstrumentor],
        code: Callable[[str, str, int], CodeType],
    ) -> None:
        self._model, self._instrumentor, self._code = model, instrumentor, code

    def value(self, node: Node, built: Any = ABSENT) -> Any:
        """Return the recorded value. `built` is the value that start-up built, and is changed in place if possible."""
        match node:
            case ["value", value]:
                return value
            case ["dict", items, has_all_keys]:
                return self._dict(items, has_all_keys, built if isinstance(built, dict) else {})
            case ["members", members]:
                built = built if isinstance(built, set) else set()
                built.difference_update(key for key, _ in members)
                built.update(key for key, is_member in members if is_member)
            case ["collection", name, arguments, contents]:
                return self._collection(getattr(collections, name), arguments, contents, built)
            case ["count", *arguments]:
                return itertools.count(*arguments)
            case ["absent"]:
                return ABSENT
            case ["functions", kept]:
                self._fill_functions(kept, built)
            case ["object", name, fields]:
                return self._object(name, fields, built)
            case ["class", fields] if isinstance(built, type):
                for name, value in self._values(fields, vars(built)).items():
                    setattr(built, name, value)
            case ["model", tree, replayer, call]:
                return self._model(tree, replayer, call)
            case ["stand_in", name, parts]:
                instrumentor = self._instrumentor(name)
                if (description := instrumentor.describe(built)) is None:
                    return instrumentor.stand_in(self._values(parts, {}))
                # Start-up has built the client, so only its dicts are restored, in place.
                dicts = {key: each for key, each in parts.items() if each and each[0] == "dict"}
                self._values(dicts, description)
            case ["made", name, *args]:
                return pkgutil.resolve_name(name)(*args) if built is ABSENT else built
            case ["generator", name, state]:
                return _random_generator(pkgutil.resolve_name(name), state, built)
            case ["global", module, name]:
                member: Any = reduce(inspect.getattr_static, name.split("."), import_module(module))
                return member.__func__ if isinstance(member, staticmethod | classmethod) else member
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
        values = {key: self.value(node, built.get(key, ABSENT)) for key, node in nodes.items()}
        return {key: value for key, value in values.items() if value is not ABSENT}

    def _dict(self, nodes: Mapping[Any, Node], has_all_keys: bool, built: dict[Any, Any]) -> Any:
        values = self._values(nodes, built)
        if has_all_keys:
            built.clear()
        _remove_absent(nodes, built)
        for key, value in values.items():  # A Counter's `update` would add to the counts.
            built[key] = value
        return built

    def _collection(self, cls: Any, arguments: list[Node], contents: Node, built: Any) -> Any:
        if type(built) is not cls:
            built = cls(*map(self.value, arguments))
        if cls is not collections.deque:
            return self.value(contents, built)
        items = self.value(contents, list(built))
        built.clear()
        built.extend(items)
        return built

    def _fill_functions(self, kept: Mapping[str, Mapping[str, Node]], built: Any) -> None:
        for name, function in user_functions_behind(built).items():
            cells, defaults = cells_of(function), defaults_of(function)
            for key, value in self._values(kept.get(name, {}), kept_by(function)).items():
                if key in cells:
                    cells[key].cell_contents = value
                elif key not in defaults:  # A default was changed in place.
                    setattr(function, key, value)

    def _sequence(self, kind: Any, nodes: list[Node], built: Any) -> Any:
        can_reuse = type(built) is kind and len(built) == len(nodes)
        built_items = list(built) if can_reuse else [ABSENT] * len(nodes)
        items = [self.value(*pair) for pair in zip(nodes, built_items, strict=True)]
        if type(built) is list:
            built[:] = items
            return built
        if type(built) is kind is set:
            built.clear()
            built.update(items)
            return built
        return kind(items)

    def _object(self, name: str, nodes: Mapping[str, Node], built: Any) -> Any:
        is_same_class = objects.name_of(type(built)) == name
        values = self._values(nodes, (objects.fields_of(built) or {}) if is_same_class else {})
        if not is_same_class or isinstance(built, tuple):
            return objects.build(name, values)
        _remove_absent(nodes, getattr(built, "__dict__", {}))
        for field, value in values.items():
            object.__setattr__(built, field, value)
        return built

    def _function(
        self, module: str, name: str, line: int, cells: Mapping[str, Node], defaults: Mapping[str, Any]
    ) -> FunctionType:
        """Rebuild a nested function from its code and closure, without running the function that enclosed it."""
        code = self._code(module, name, line)
        closure = {each: CellType() for each in code.co_freevars}
        positional = code.co_varnames[: code.co_argcount]
        defaulted = dropwhile(lambda each: each not in defaults, positional)
        values = tuple(map(defaults.get, defaulted))
        function = FunctionType(code, vars(import_module(module)), None, values, tuple(closure.values()))
        function.__kwdefaults__ = {each: value for each, value in defaults.items() if each not in positional}
        for each, node in cells.items():
            if (value := function if node == ["itself"] else self.value(node)) is not ABSENT:
                closure[each].cell_contents = value
        return function


def _remove_absent(nodes: Mapping[Any, Node], built: dict[Any, Any]) -> None:
    for key, node in nodes.items():
        if node and node[0] == "absent":
            built.pop(key, None)


def _random_generator(cls: Any, state: Any, built: Any) -> Any:
    is_numpy = hasattr(cls, "bit_generator")
    if type(built) is not cls:
        built = cls(getattr(sys.modules["numpy.random"], state["bit_generator"])()) if is_numpy else cls()
    if cls is random.Random:
        built.setstate(state)
    elif is_numpy:
        built.bit_generator.state = state
    else:
        built.__setstate__(state)
    return built
