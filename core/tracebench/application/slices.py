"""Finds the part of an application's start-up that a decision depends on.

A replay runs only that part. So it trains no model, fills no database, and does not run a script's batch again.
"""

import ast
import re
from collections.abc import Callable, Collection, Iterator
from types import FunctionType, ModuleType
from typing import Any

from tracebench.application import modules
from tracebench.application.modules import Module
from tracebench.environment import sources, statements
from tracebench.environment.statements import Chain, Statement
from tracebench.steps import callers

_SETTING = re.compile(r"(?:set|register|use|enable|disable)_\w+|=")
_IMPORTS_ANY = {"import_module", "__import__"}


class Slice:
    """The statements that some names depend on. `keep(module, name)` says whether a name's value is recorded whole."""

    def __init__(self, load: Callable[[str], Module | None], keep: Callable[[Module, str], bool]) -> None:
        self._load, self._keep = load, keep
        self.modules: dict[str, Module] = {}
        self.included: dict[str, dict[int, Statement]] = {}
        """By module, and by place in it."""
        self.needed: dict[tuple[str, str], bool] = {}
        """The names that code reads when it is called, and whether start-up has to build each."""
        self.words: set[Any] = set()
        """The attribute names, texts and numbers in the code."""
        self.written: set[str] = set()
        """The names, attributes and keys that its functions assign."""
        self.initializers: list[tuple[str, str, list[str]]] = []
        self._as_objects: set[str] = set()
        """The modules that code holds as objects, so that any attribute that it mentions may be theirs."""
        self._waiting: list[tuple[Module, str, int | None]] = []

    def module(self, name: str) -> Module | None:
        if name not in self.modules and (found := self._load(name)):
            self.modules[name], self.included[name] = found, {}
            if "." in name:
                self.module(name.rpartition(".")[0])
        return self.modules.get(name)

    def need(self, module: str, name: str) -> None:
        if not (found := self.module(module)):
            return
        if name == "*":
            self._waiting += [(found, each, None) for each in found.binders]
        elif self.module(f"{module}.{name}") if found.is_package and name not in found.binders else None:
            self._as_objects.add(f"{module}.{name}")
        else:
            self._waiting.append((found, name, None))

    def need_definitions(self, module: str) -> None:
        """For a pickle, which may name any of a module's classes and functions."""
        for each in found.statements if (found := self.module(module)) else ():
            if isinstance(each.node, ast.FunctionDef | ast.ClassDef):
                self.need(module, each.node.name)

    def hold(self, module: str) -> None:
        while module:
            self._as_objects.update([module] if self.module(module) else [])
            module = module.rpartition(".")[0]

    def follow(self, module: Module, statement: Statement, at: int | None = None) -> None:
        """Need what a statement reads. `at` is its place, if start-up runs it."""
        self.words |= statement.attributes | statement.now.constants | statement.later.constants
        self.written |= statement.later.binds | statement.later.stored
        self._waiting += [(module, name, at) for name in statement.now.reads]
        self._waiting += [(module, name, None) for name in statement.later.reads]
        for imported, name in statement.imports:
            if name == "*":
                self.hold(imported)
            self.need(imported, name) if name else self.hold(imported)
        if "globals" in statement.later.reads:
            self.need(module.name, "*")
        if _IMPORTS_ANY & (statement.attributes | statement.later.reads | statement.now.reads):
            for each in sources.own_modules():
                self.hold(modules.module_name(each.__name__))

    def _include(self, module: Module, at: int) -> None:
        if at not in self.included[module.name]:
            self.included[module.name][at] = module.statements[at]
            self.follow(module, module.statements[at], at)

    def settle(self) -> None:
        """Follow every need to its end."""
        while True:
            while self._waiting:
                self._resolve(*self._waiting.pop())
            for name in list(self._as_objects):
                module = self.modules[name]
                for word in self.words & {*module.binders, *module.values}:
                    if (name, word) not in self.needed and not word.startswith("__"):
                        self._waiting.append((module, word, None))
            self._include_side_effects()
            if not self._waiting:
                return

    def _resolve(self, module: Module, name: str, before: int | None) -> None:
        """Build the value that a name has at a place in start-up, or with None, once start-up is over."""
        binders = module.binders.get(name, [])
        if before is None or (binders and binders[-1] < before):
            if (module.name, name) in self.needed:
                return
            is_imported = bool(binders) and self._is_shared(module, name, module.statements[binders[-1]])
            self.needed[module.name, name] = is_built = is_imported or not self._keep(module, name)
            if not is_built:
                return
            before = len(module.statements)
        start = before
        for start in reversed([at for at in binders if at < before]):
            self._include(module, start)
            if module.statements[start].surely_binds and not _imports_package(module.statements[start]):
                break
        if not isinstance(module.values.get(name), ModuleType | FunctionType):
            for at in range(start, before):
                if any(chain[0] == name for chain in module.statements[at].now.changes if chain[1:]):
                    self._include(module, at)

    def _is_shared(self, module: Module, name: str, binder: Statement) -> bool:
        """Whether a name holds another of the user's modules' own object, which must stay one object."""
        value = module.values.get(name)
        if not isinstance(binder.node, ast.ImportFrom) or isinstance(value, str | int | float | None):
            return False
        [(imported, taken)] = binder.imports or [("", None)]
        source = self._load(imported)
        return bool(source and source.values.get(name if taken == "*" else str(taken)) is value)

    def _include_side_effects(self) -> None:
        """Include what sets a library up, and what changes a needed value from elsewhere, as a plugin that registers does."""
        built = {key for key, is_built in self.needed.items() if is_built}
        values = (self.modules[module].values.get(name) for module, name in built)
        changeable = {
            id(each) for each in values if not isinstance(each, ModuleType | FunctionType | str | int | None)
        }
        for module in list(self.modules.values()):
            for each in module.statements:
                function = (
                    module.values.get(each.node.name) if isinstance(each.node, ast.FunctionDef) else None
                )
                changed = (module.values.get(chain[0]) for chain in each.later.changes if chain[1:])
                rebinds = any((module.name, name) in built for name in each.later.binds)
                if function and not _is_decision(function) and (rebinds or changeable & {*map(id, changed)}):
                    changeable.add(id(function))
        for imported in sources.own_modules():
            name = modules.module_name(imported.__name__)
            is_related = name in self.modules or not changeable.isdisjoint(
                map(id, list(vars(imported).values()))
            )
            for at, each in enumerate(found.statements if is_related and (found := self._load(name)) else ()):
                effects = (
                    _effect(imported, chain, changeable, name in self.modules) for chain in each.now.changes
                )
                if at not in self.included.get(name, ()) and any(effects) and (known := self.module(name)):
                    self._include(known, at)

    def add_initializers(self, labels: Collection[str], deciding: Collection[str]) -> None:
        """A service may build a value in a function that its server calls, such as a lifespan. A replay then calls it.

        `labels` name the values that were not recorded, and `deciding` the functions that the decision itself may call.
        """
        ran = [each for found in self.included.values() for each in found.values()]
        unbuilt = set(labels).difference(*(each.now.stored for each in ran))
        called = {chain[-1] for each in ran for chain in each.now.changes if chain}
        for imported in sources.own_modules() if unbuilt else ():
            name = modules.module_name(imported.__name__)
            is_related = name in self.modules or any(
                getattr(each, "__module__", None) in self.modules for each in _functions(imported)
            )
            for each in found.statements if is_related and (found := self._load(name)) else ():
                node = each.node
                if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) or node.name in {
                    *called,
                    *deciding,
                }:
                    continue
                required = [
                    arg.arg for arg in node.args.args[: len(node.args.args) - len(node.args.defaults)]
                ]
                if unbuilt & (each.later.binds | each.later.stored) and len(required) < 2:
                    self.initializers.append((name, node.name, required))
                    self.need(name, node.name)
        self.settle()

    def plan(self, module: str) -> list[Any]:
        """What a replay does as it imports a module: each item is a statement to run, or the name of a value to set."""
        binders = self.modules[module].binders
        kept = [name for (each, name), is_built in self.needed.items() if each == module and not is_built]
        items: list[tuple[float, Any]] = [
            (at, [each.number, each.part]) for at, each in self.included[module].items()
        ]
        items += [
            (binders[name][-1] + 0.5 if name in binders else float("inf"), name) for name in sorted(kept)
        ]
        return [item for _, item in sorted(items, key=lambda each: each[0])]

    def called(self) -> set[str]:
        """The names that the included functions use when they are called."""
        functions = (each for _, each in self.start_up() if each.later.reads)
        return {name for each in functions for name in each.later.reads | each.attributes}

    def start_up(self) -> Iterator[tuple[Module, Statement]]:
        return (
            (self.modules[name], each) for name, found in self.included.items() for each in found.values()
        )


def _imports_package(statement: Statement) -> bool:
    """`import a.b` and `import a.c` both bind `a`, and both are needed."""
    return isinstance(statement.node, ast.Import)


def _functions(module: ModuleType) -> Iterator[Any]:
    return (each for each in list(vars(module).values()) if type(each) is FunctionType)


def _is_decision(value: object) -> bool:
    return type(value) is FunctionType and "tracebench_decision" in vars(value)


def _effect(module: ModuleType, chain: Chain, changeable: Collection[int], is_in_slice: bool) -> bool:
    """Whether a statement that changes or calls `chain` changes one of these values, or a library's settings."""
    value: Any = module
    for at, name in enumerate(chain):
        if not isinstance(value, ModuleType) or (at and not sources.file_of(value)):
            break
        value = vars(value).get(name)
        if id(value) in changeable and (chain[at + 1 :] or type(value) is FunctionType):
            return True
    if not (is_in_slice and chain and _SETTING.fullmatch(chain[-1])):
        return False
    owner = (
        value.__module__ if type(value) is FunctionType else isinstance(value, ModuleType) and value.__name__
    )
    return bool(owner and not modules.find(owner) and owner.partition(".")[0] not in _not_settings())


def _not_settings() -> set[str]:
    """Packages whose set-up a replay must not repeat: the trackers, and the process's own environment."""
    return {"os", "sys", "signal", "multiprocessing", *(each.partition(".")[0] for each in callers.ignored)}


def local_definition(module: Module, function: FunctionType) -> Statement:
    """What a function uses that is defined inside another, or is a lambda."""
    statement = Statement(0, None, ast.Pass())
    statements.read_code(function.__code__, statement, statement.later)
    line = function.__code__.co_firstlineno
    if found := module.definition(line):
        whole = statements.analysed(Statement(0, None, _plain(found.node)), module.package, ())
        statement.imports, statement.attributes = whole.imports, whole.attributes
        statement.later.constants, statement.later.stored = whole.later.constants, whole.later.stored
    statement.later.constants.update(
        each for each in function.__code__.co_consts if isinstance(each, str | int | float)
    )
    return statement


def _plain(node: ast.stmt) -> ast.stmt:
    """A nested function, less its `nonlocal` lines, which compile only inside the function around it."""

    class Remover(ast.NodeTransformer):
        def visit_Nonlocal(self, node: ast.Nonlocal) -> ast.stmt:
            return ast.copy_location(ast.Pass(), node)

    return Remover().visit(ast.parse(ast.unparse(node)).body[0])  # type: ignore[no-any-return]
