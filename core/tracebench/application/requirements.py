"""Finds all that one decision function needs: its code, the values that this code reads, and the start-up that builds the rest."""

import builtins
import inspect
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import FunctionType
from typing import Any

from tracebench.application import slices
from tracebench.application.modules import Loader, Module, module_name
from tracebench.application.slices import Slice
from tracebench.application.state import ABSENT, DEFINITIONS, FUNCTION, MODULE, RecordedValue, ValueContext
from tracebench.capsule.format.state import Key
from tracebench.environment import sources
from tracebench.steps.functions import step_codes
from tracebench.steps.interface import StepInstrumentor

ENTRY = "<entry>"
"""Stands for a module in the names of the decision's own function, and of the arguments that are not data."""
_NOT_STARTED = {"django": "Django", "flask_sqlalchemy": "Flask-SQLAlchemy"}
"""The packages that work only once their framework has started, which it does not in a replay."""


def step_lines(instrumentors: Iterable[StepInstrumentor]) -> dict[str, set[int]]:
    """By file, the first line of each function that is a step."""
    codes, values = (
        list(step_codes),
        [each for module in sources.own_modules() for each in list(vars(module).values())],
    )
    for instrumentor in instrumentors:
        functions = (inspect.unwrap(each) for value in values for each in instrumentor.step_functions(value))
        codes += [each.__code__ for each in functions if hasattr(each, "__code__")]
    lines: dict[str, set[int]] = {}
    for code in codes:
        lines.setdefault(os.path.abspath(code.co_filename), set()).add(code.co_firstlineno)
    return lines


class Requirements:
    """One pass over an application. `extra` is what only running it has shown to be needed."""

    def __init__(
        self,
        around: ValueContext,
        load: Loader,
        function: Callable[..., Any],
        held: Mapping[str, Any],
        extra: Collection[Key],
    ) -> None:
        self._around, self.code = around, Slice(load, self._keep)
        self.roots: dict[Key, RecordedValue] = {}
        self.asked: set[Key] = set()
        """What the values have asked for by name."""
        inner = inspect.unwrap(function)
        if type(inner) is FunctionType:
            load.make_bare(inner)
        self._take((ENTRY, ""), RecordedValue(around, function, FUNCTION, is_local=True))
        for name, value in held.items():
            self._take((ENTRY, name), RecordedValue(around, value, name, is_local=True))
        self.code.settle()
        deciding = {getattr(inner, "__name__", ""), *self.code.called()}
        for key in extra:
            self._need(*key)
        self.code.settle()
        unbuilt = [
            label
            for (module, name), root in self.roots.items()
            for label, _ in (() if root.is_local else root.unkept)
            if label != name or self.code.modules[module].starts_as_none(name)
        ]
        self.code.add_initializers(unbuilt, deciding)

    def _keep(self, module: Module, name: str) -> bool:
        value = module.values.get(name, ABSENT)
        if not module.values or name.startswith("__") or (value is ABSENT and hasattr(builtins, name)):
            return False
        self._take((module.name, name), root := RecordedValue(self._around, value, name))
        return root.node is not None and root.is_whole

    def _take(self, key: Key, root: RecordedValue) -> None:
        self.roots[key] = root
        for each in root.needs:
            self._need(*each)
        for function in root.functions:
            if module := self.code.module(module_name(function.__globals__["__name__"])):
                self.code.follow(module, slices.local_definition(module, function))

    def _need(self, module: str, name: str) -> None:
        self.asked.add((module, name))
        if name == DEFINITIONS:
            self.code.need_definitions(module)
        elif name == MODULE:
            self.code.hold(module)
        else:
            self.code.need(module, name)

    def packages(self) -> set[str]:
        """The libraries that the code imports."""
        imported = {name.partition(".")[0] for _, each in self.code.start_up() for name, _ in each.imports}
        return imported - self.code.modules.keys()

    def blockers(self) -> Iterator[str]:
        for package in sorted(self.packages() & _NOT_STARTED.keys()):
            yield f"{_NOT_STARTED[package]}, which a replay does not start: use it only inside a @tracebench.step"
