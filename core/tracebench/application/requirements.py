"""Finds everything that one decision function needs, by joining the slice of start-up with the recorded values.

Each feeds the other. The slice asks for a global to be recorded, and a recorded object needs its class from the slice.
"""

import builtins
import inspect
import os
import sys
from collections.abc import Callable, Collection, Iterable
from functools import cache
from types import FunctionType
from typing import Any

from tracebench.application.changes import CallDetails
from tracebench.application.form_values import form_names
from tracebench.application.modules import Module
from tracebench.application.slices import Slice
from tracebench.application.state import ABSENT, DEFINITIONS, FUNCTION, MODULE, RecordedValue, ValueContext
from tracebench.capsule.format.state import Key
from tracebench.evidence.capture_gap import CaptureGap
from tracebench.source.loaded_files import user_modules
from tracebench.source.modules import ModuleReader
from tracebench.source.ownership import SCRIPT, canonical_name, is_user_module
from tracebench.steps.callers import source_line
from tracebench.steps.functions import StepFunctions
from tracebench.steps.interface import StepInstrumentor
from tracebench.steps.named_code import UnpickledNames

ENTRY = "<entry>"
"""The module name under which the decision's own function, and its arguments that are not data, are recorded."""
DECISION_FUNCTION = ""
"""The name of the decision function itself in that module."""
_FRAMEWORKS = {"django": "Django", "flask_sqlalchemy": "Flask-SQLAlchemy"}
"""These packages work only once their framework has started, and a replay does not start it."""
_UNPICKLERS = {"pickle", "joblib", "dill", "cloudpickle", "read_pickle", "allow_pickle", "weights_only"}
"""Code that uses one of these packages or names may load any pickle that the job has loaded."""


def step_lines(instrumentors: Iterable[StepInstrumentor]) -> dict[str, set[int]]:
    """Return, by file, the first line of each function that is a step."""
    codes = list(StepFunctions.current().by_code)
    values = [each for module in user_modules() for each in list(vars(module).values())]
    for instrumentor in instrumentors:
        functions = (inspect.unwrap(each) for value in values for each in instrumentor.step_functions(value))
        codes += [each.__code__ for each in functions if hasattr(each, "__code__")]
    lines: dict[str, set[int]] = {}
    for code in codes:
        lines.setdefault(os.path.abspath(code.co_filename), set()).add(code.co_firstlineno)
    return lines


def _is_other_run(script: Module, function: FunctionType) -> bool:
    """Streamlit runs a script anew for each visitor, and `__main__` is that of the run which began last."""
    own = function.__globals__
    return own is not script.globals and own.get("__file__") == script.globals.get("__file__")


class Requirements:
    """One analysis of an application. `discovered` are the globals that only running it has shown to be needed.

    `unpickled` are the globals that its decisions' pickles have asked for.
    """

    def __init__(
        self,
        context: ValueContext,
        reader: ModuleReader[Module],
        function: Callable[..., Any],
        call: CallDetails,
        discovered: Collection[Key],
        unpickled: set[Key],
    ) -> None:
        self._context, self.slice = context, Slice(reader.read, self._record_global)
        self._call, self._form_names = call, cache(form_names)
        self.values: dict[Key, RecordedValue] = {}
        self.requested: set[Key] = set()
        """The globals that were asked for by a recorded value, or as `discovered`."""
        self.aliases: dict[str, dict[str, Key]] = {}
        """By the module and name that a pickle asks for, the place where that class is really defined."""
        self.blockers: list[CaptureGap | str] = []
        if type(inner := inspect.unwrap(function)) is FunctionType:
            if module := reader.read(canonical_name(inner.__globals__["__name__"])):
                module.undecorate(inner)
                if module.name == SCRIPT and _is_other_run(module, inner):
                    self.blockers.append("the script's variables, since another run of the script has begun")
            else:
                self.blockers.append(f"the source of {inner.__name__}, which is in none of the job's files")
        self._add((ENTRY, DECISION_FUNCTION), RecordedValue(context, call, function, FUNCTION, is_local=True))
        for name, value in call.object_arguments.items():
            self._add((ENTRY, name), RecordedValue(context, call, value, name, is_local=True))
        self.slice.complete()
        called_by_decision = {getattr(inner, "__name__", ""), *self.slice.names_used_by_functions()}
        for key in discovered:
            self._need(*key)
        self.slice.complete()
        if _UNPICKLERS & (self._imported_packages() | self.slice.words):
            unpickled = unpickled | UnpickledNames.current().keys
        for key in sorted(unpickled):
            self._need_unpickled(*key)
        self.slice.complete()
        self.unrecorded = [
            label
            for (module_name, name), value in self.values.items()
            if not value.is_local
            for label, _ in value.unrecorded
            if label != name or self.slice.modules[module_name].starts_as_none(name)
        ]
        self.slice.add_initializers(self.unrecorded, called_by_decision)
        self.libraries = self._imported_packages() - self.slice.modules.keys()
        for library in sorted(self.libraries & _FRAMEWORKS.keys()):
            file, line = next(
                source_line(module.name, module.file or "", each.node.lineno)
                for module, each in self.slice.statements()
                if any(name.partition(".")[0] == library for name, _ in each.imports)
            )
            what = f"{_FRAMEWORKS[library]}, which a replay does not start"
            fix = "use what this line imports only inside a @tracebench.step"
            self.blockers.append(CaptureGap(what=what, fix=fix, file=file, line=line))

    def _imported_packages(self) -> set[str]:
        return {name.partition(".")[0] for _, each in self.slice.statements() for name, _ in each.imports}

    def _need_unpickled(self, module: str, name: str) -> None:
        """Jobs put a class where an old pickle expects it, as with `sys.modules["__main__"].Model = Model`."""
        found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
        if not isinstance(found, type | FunctionType):
            return
        home = canonical_name(found.__module__), found.__qualname__
        if home == (module, name) or "." in home[1]:
            self._need(module, name)
        elif is_user_module(module):
            self._need(*home)
            self.aliases.setdefault(module, {})[name] = home
            if canonical_name(sys.modules[module].__name__) == module != SCRIPT:
                self.slice.add_module(module)

    def _record_global(self, module: Module, name: str) -> bool:
        value = module.globals.get(name, ABSENT)
        if not module.globals or name.startswith("__") or (value is ABSENT and hasattr(builtins, name)):
            return False
        is_own = name in self._form_names(module)
        recorded = RecordedValue(self._context, self._call, value, name, is_own=is_own)
        self._add((module.name, name), recorded)
        return recorded.node is not None and recorded.is_complete

    def _add(self, key: Key, value: RecordedValue) -> None:
        self.values[key] = value
        for each in value.needs:
            self._need(*each)
        for function in value.nested_functions:
            if module := self.slice.add_module(canonical_name(function.__globals__["__name__"])):
                self.slice.follow(module, module.analyse_nested(function))

    def _need(self, module: str, name: str) -> None:
        self.requested.add((module, name))
        if name == DEFINITIONS:
            self.slice.need_definitions(module)
        elif name == MODULE:
            self.slice.need_module_object(module)
        else:
            self.slice.need(module, name)
