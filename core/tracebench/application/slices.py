"""Chooses the top-level statements that a decision depends on: a backward program slice of the application's start-up.

A replay runs only these, so it trains no model, fills no database, and does not run a script's batch again.

The slice starts from the globals that the decision reads. If a global's value can be recorded whole, it needs no statement.
Otherwise the slice takes the statement that binds it and those that later change it, then the globals that they read, and
so on. It also takes statements that act from a distance, such as a plugin's registration or a library's `set_` call.
"""

import ast
import re
from collections.abc import Callable, Collection, Iterator
from types import FunctionType, ModuleType
from typing import Any

from tracebench.application.modules import Module
from tracebench.source.bytecode import DYNAMIC_IMPORTS
from tracebench.source.loaded_files import user_modules
from tracebench.source.ownership import SCRIPT, canonical_name, user_module_file, user_module_spec
from tracebench.source.statements import FUNCTIONS, NameChain, Statement
from tracebench.steps.callers import CallerIndex

_SETTER = re.compile(r"(?:set|register|use|enable|disable)_\w+|=")
_PROCESS_MODULES = ("os", "sys", "signal", "multiprocessing")
_IMMUTABLE = (ModuleType, FunctionType, str, int, type(None))
_REPLACES_VALUE = (*FUNCTIONS, ast.ClassDef, ast.Assign, ast.AnnAssign, ast.ImportFrom)
"""After one of these, earlier bindings of the name do not matter. Not so `import a.c`, which adds to `import a.b`."""


class Slice:
    """`record(module, name)` tries to record a global's value, and returns whether all of it was recorded."""

    def __init__(self, read: Callable[[str], Module | None], record: Callable[[Module, str], bool]) -> None:
        self.read, self._record = read, record
        self.modules: dict[str, Module] = {}
        self._included: dict[str, dict[int, Statement]] = {}  # By module, and by index in its `statements`.
        self.needed: dict[tuple[str, str], bool] = {}
        """Each needed global by module and name: True if start-up must build it, and False if it is recorded."""
        self.words: set[Any] = set()  # The attribute names, strings and numbers in the included code.
        self.assigned: set[str] = set()
        """The globals, attributes and keys that the included functions assign."""
        self.initializers: list[tuple[str, str, list[str]]] = []
        """The module, name and required arguments of each function that a replay calls after the imports."""
        self._module_objects: set[str] = set()
        """The modules that are used as in `import rules`, so that any of the `words` may name one of their globals."""
        self._waiting: list[tuple[Module, str, int | None]] = []
        """The arguments of the `_resolve` calls that are still to be made."""

    def add_module(self, name: str) -> Module | None:
        if name not in self.modules and (module := self.read(name)):
            self.modules[name], self._included[name] = module, {}
            self.add_module(name.rpartition(".")[0])
        return self.modules.get(name)

    def need(self, module_name: str, name: str) -> None:
        """Need a global, a package's submodule, or with "*" all of a module's globals."""
        if not (module := self.add_module(module_name)):
            return
        if name == "*":
            self._waiting += [(module, each, None) for each in module.binders]
        elif module.is_package and name not in module.binders and self.add_module(f"{module_name}.{name}"):
            self._module_objects.add(f"{module_name}.{name}")
        else:
            self._waiting.append((module, name, None))

    def need_definitions(self, module_name: str) -> None:
        """Need all of a module's classes and functions, since a pickle may name any of them."""
        if module := self.add_module(module_name):
            for statement in module.statements:
                if isinstance(statement.node, ast.FunctionDef | ast.ClassDef):
                    self.need(module_name, statement.node.name)

    def need_module_object(self, name: str) -> None:
        while name:
            if self.add_module(name):
                self._module_objects.add(name)
            name = name.rpartition(".")[0]

    def follow(self, module: Module, statement: Statement, index: int | None = None) -> None:
        """Need the globals and modules that a statement uses. `index` is its position, if start-up runs it."""
        on_import, on_call = statement.on_import, statement.on_call
        self.words |= statement.attributes | on_import.constants | on_call.constants
        self.assigned |= on_call.binds | on_call.assigned_fields
        self._waiting += [(module, name, index) for name in on_import.reads]
        self._waiting += [(module, name, None) for name in on_call.reads]
        for imported, name in statement.imports:
            if name in (None, "*"):
                self.need_module_object(imported)
            if name:
                self.need(imported, name)
        if "globals" in on_call.reads:
            self.need(module.name, "*")
        if DYNAMIC_IMPORTS & (statement.attributes | on_call.reads | on_import.reads):
            for each in user_modules():
                self.need_module_object(canonical_name(each.__name__))

    def _include(self, module: Module, index: int) -> None:
        if index not in self._included[module.name]:
            self._included[module.name][index] = module.statements[index]
            self.follow(module, module.statements[index], index)

    def complete(self) -> None:
        """Include statements until nothing more is needed."""
        while True:
            while self._waiting:
                self._resolve(*self._waiting.pop())
            for name in list(self._module_objects):
                module = self.modules[name]
                for word in self.words & {*module.binders, *module.globals}:
                    if (name, word) not in self.needed and not word.startswith("__"):
                        self._waiting.append((module, word, None))
            self._include_side_effects()
            if not self._waiting:
                return

    def _resolve(self, module: Module, name: str, before: int | None) -> None:
        """Provide the value that a global has just before the statement at `before`, or with None, after start-up."""
        binders = module.binders.get(name, [])
        if before is None or (binders and binders[-1] < before):  # Only a final value can be recorded.
            if (module.name, name) in self.needed:
                return
            is_alias = bool(binders) and self._is_alias(module, name, module.statements[binders[-1]])
            self.needed[module.name, name] = is_built = is_alias or not self._record(module, name)
            if not is_built:
                return
            before = len(module.statements)
        start = before
        for start in reversed([index for index in binders if index < before]):
            self._include(module, start)
            if isinstance(module.statements[start].node, _REPLACES_VALUE):
                break
        if not isinstance(module.globals.get(name), ModuleType | FunctionType):
            for index in range(start, before):
                if any(chain[0] == name for chain in module.statements[index].on_import.changes if chain[1:]):
                    self._include(module, index)

    def _is_alias(self, module: Module, name: str, binder: Statement) -> bool:
        """Whether a global is an object imported from another of the user's modules. Recording it would make a copy."""
        value = module.globals.get(name)
        if not isinstance(binder.node, ast.ImportFrom) or isinstance(value, str | int | float | None):
            return False
        [(imported, original)] = binder.imports or [("", None)]
        origin = self.read(imported)
        return bool(origin and origin.globals.get(name if original == "*" else str(original)) is value)

    def _mutable_ids(self) -> set[int]:
        """Return the ids of the mutable values that start-up builds, and of the functions that change or rebind them."""
        built = {key for key, is_built in self.needed.items() if is_built}
        values = (self.modules[module].globals.get(name) for module, name in built)
        ids = {id(each) for each in values if not isinstance(each, _IMMUTABLE)}
        for module in list(self.modules.values()):
            for statement in module.statements:
                if not isinstance(statement.node, ast.FunctionDef):
                    continue
                function, uses = module.globals.get(statement.node.name), statement.on_call
                changed = {id(module.globals.get(chain[0])) for chain in uses.changes if chain[1:]}
                rebinds = any((module.name, name) in built for name in uses.binds)
                if function and not _is_decision(function) and (rebinds or ids & changed):
                    ids.add(id(function))
        return ids

    def _include_side_effects(self) -> None:
        """Include the statements, in any module, that change a needed value or configure a library."""
        mutable = self._mutable_ids()
        for imported in user_modules():
            name, values = canonical_name(imported.__name__), list(vars(imported).values())
            is_related = name in self.modules or not mutable.isdisjoint(map(id, values))
            if not (is_related and (module := self.read(name))):
                continue
            for index, statement in enumerate(module.statements):
                chains = () if index in self._included.get(name, ()) else statement.on_import.changes
                if any(_has_effect(imported, chain, mutable, name in self.modules) for chain in chains):
                    self.add_module(name)
                    self._include(module, index)

    def add_initializers(self, unrecorded: Collection[str], called_by_decision: Collection[str]) -> None:
        """Find the functions that assign the `unrecorded` globals and fields, where no included statement does.

        A service often builds such a value in a function that its server calls, such as a lifespan.
        """
        uses = [statement.on_import for _, statement in self.statements()]
        unbuilt = set(unrecorded).difference(*(each.assigned_fields for each in uses))
        called = {chain[-1] for each in uses for chain in each.changes if chain}.union(called_by_decision)
        for imported in user_modules() if unbuilt else ():
            name = canonical_name(imported.__name__)
            functions = (each for each in list(vars(imported).values()) if type(each) is FunctionType)
            is_related = name in self.modules or any(each.__module__ in self.modules for each in functions)
            if not (is_related and (module := self.read(name))):
                continue
            for statement in module.statements:
                if not isinstance(node := statement.node, FUNCTIONS) or node.name in called:
                    continue
                required = [each.arg for each in node.args.args[: -len(node.args.defaults) or None]]
                assigned = statement.on_call.binds | statement.on_call.assigned_fields
                if unbuilt & assigned and len(required) < 2 and not _is_handler(module, node, required):
                    self.initializers.append((name, node.name, required))
                    self.need(name, node.name)
        self.complete()

    def import_plan(self, module: str) -> list[Any]:
        """List a replay's actions as it imports a module: `[number, part]` runs a statement, and a name sets that global."""
        binders, included = self.modules[module].binders, self._included[module].items()
        actions: list[tuple[float, Any]] = [(index, [each.number, each.part]) for index, each in included]
        for (owner, name), is_built in sorted(self.needed.items()):
            if owner == module and not is_built:  # It is set just after the last statement that binds it.
                actions.append((binders[name][-1] + 0.5 if name in binders else float("inf"), name))
        return [action for _, action in sorted(actions, key=lambda each: each[0])]

    def names_used_by_functions(self) -> set[str]:
        functions = (each for _, each in self.statements() if each.on_call.reads)
        return {name for each in functions for name in each.on_call.reads | each.attributes}

    def statements(self) -> Iterator[tuple[Module, Statement]]:
        for name, included in self._included.items():
            yield from ((self.modules[name], statement) for statement in included.values())


def _is_handler(module: Module, function: ast.AST, required: Collection[str]) -> bool:
    """Whether a function uses an argument that a replay cannot give. A replay gives only a global object, such as `app`."""
    used = {each.id for each in ast.walk(function) if isinstance(each, ast.Name)}.intersection(required)
    return not all(hasattr(module.globals.get(name), "__dict__") for name in used)


def _is_decision(value: object) -> bool:
    return type(value) is FunctionType and "tracebench_decision" in vars(value)


def _has_effect(module: ModuleType, chain: NameChain, mutable: Collection[int], is_in_slice: bool) -> bool:
    """Whether assigning into or calling `chain` changes one of the `mutable` values, or a library's settings."""
    value: Any = module
    for depth, name in enumerate(chain):
        if not isinstance(value, ModuleType) or (depth and not user_module_file(value)):
            break
        value = vars(value).get(name)
        if id(value) in mutable and (chain[depth + 1 :] or type(value) is FunctionType):
            return True
    if not (is_in_slice and chain and _SETTER.fullmatch(chain[-1])):
        return False
    if type(value) is FunctionType:
        return _is_configurable_library(value.__module__)
    return isinstance(value, ModuleType) and _is_configurable_library(value.__name__)


def _is_configurable_library(module: str) -> bool:
    """A replay repeats a library's set-up, but not that of a tracker or of the process itself."""
    if not module or module == SCRIPT or user_module_spec(module):
        return False
    return module.partition(".")[0] not in {*_PROCESS_MODULES, *CallerIndex.current().ignored_packages()}
