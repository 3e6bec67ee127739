"""One of the user's modules, as it was imported."""

import ast
import inspect
import os
import sys
from collections.abc import Collection, Mapping
from functools import cached_property
from types import FrameType, FunctionType, ModuleType
from typing import Any

from tracebench.environment import code, sources, statements
from tracebench.environment.statements import Statement

SCRIPT = "__main__"


def module_name(name: object) -> str:
    """A worker that multiprocessing spawns has the script under another name."""
    return SCRIPT if name == "__mp_main__" else str(name)


def running_lines() -> dict[str, int]:
    """The line of each module whose top level has not run to its end, by file."""
    found = {}
    for top in sys._current_frames().values():
        frame: FrameType | None = top
        while frame:
            if frame.f_code.co_name == "<module>":
                found[os.path.abspath(frame.f_code.co_filename)] = frame.f_lineno
            frame = frame.f_back
    return found


def find(name: str) -> "str | bool":
    """The file of one of the user's modules. True for a namespace package of theirs, and False for a library's module."""
    if name == SCRIPT:
        return sources.file_of(sys.modules[SCRIPT]) or False
    if (spec := code.spec_of(name)) is None:
        return False
    return os.path.abspath(spec.origin) if spec.has_location and spec.origin else True


class Module:
    """Its source and its statements. Making one raises OSError, ValueError or SyntaxError if the source cannot be read."""

    def __init__(self, name: str, file: str | None, running: int | None, steps: Collection[int]) -> None:
        self.name, self.file, self._running, self._steps = name, file, running, steps
        if file and file not in sources.imported:
            sources.keep(file)
        if file and file not in sources.imported:
            raise ValueError("it is no Python source, or is too large")
        self.source = sources.imported[file] if file else b""
        self.tree = ast.parse(self.source)
        self.is_package = not file or file.endswith("/__init__.py")
        self.package = str(
            self.values.get("__package__") or (name if self.is_package else name.rpartition(".")[0])
        )
        self.bare: list[int] = []
        """The definitions that lose their outer decorators."""

    @property
    def values(self) -> dict[str, Any]:
        """Its globals. One that has not been imported has none."""
        return vars(sys.modules[self.name]) if self.name in sys.modules else {}

    @cached_property
    def statements(self) -> list[Statement]:
        running = self._running or (sys.maxsize if self.name == SCRIPT else None)
        found = statements.top_level(self.tree, self.package, running, self._steps)
        for each in found:
            for module, name in each.imports if isinstance(each.node, ast.ImportFrom) else ():
                if name == "*" and module in sys.modules:
                    each.now.binds.update(key for key in vars(sys.modules[module]) if not key.startswith("_"))
        return found

    @cached_property
    def binders(self) -> dict[str, list[int]]:
        """For each name, the places of the statements that bind it."""
        found: dict[str, list[int]] = {}
        for at, each in enumerate(self.statements):
            for name in each.now.binds:
                found.setdefault(name, []).append(at)
        return found

    def starts_as_none(self, name: str) -> bool:
        """Whether start-up gives a name no value but None."""
        values = (getattr(self.statements[at].node, "value", 0) for at in self.binders.get(name, ()))
        return all(value is None or getattr(value, "value", 0) is None for value in values)

    def definition(self, line: int) -> Statement | None:
        """The function, at any depth, whose code starts on a line."""
        for number, node in enumerate(statements.numbered(self.tree)):
            if (
                isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
                and statements.first_line(node) == line
            ):
                return Statement(number, None, node)
        return None

    def edited(self, names: Collection[str]) -> str | None:
        """One of these functions or classes whose code in memory is not what the source says."""
        subset = ModuleType(self.values.get("__name__", self.name))
        for name in names:
            value = self.values.get(name)
            vars(subset)[name] = inspect.unwrap(value) if type(value) is FunctionType else value
        compiled = compile(self.source, self.values.get("__file__") or "", "exec", dont_inherit=True)
        return code.changed_name(subset, compiled, {})


class Loader:
    """Finds and reads the user's modules, each once. Both arguments give lines by file, as for `statements.top_level`."""

    def __init__(self, running: Mapping[str, int], steps: Mapping[str, Collection[int]]) -> None:
        self._running, self._steps = running, steps
        self._found: dict[str, Module | None] = {}
        self.blockers: dict[str, None] = {}

    def __call__(self, name: str) -> Module | None:
        if name not in self._found:
            self._found[name] = None
            if found := name and find(name):
                file = found if isinstance(found, str) else ""
                try:
                    self._found[name] = Module(
                        name, file or None, self._running.get(file), self._steps.get(file, ())
                    )
                except (OSError, ValueError, SyntaxError):
                    self.blockers[f"the module {name}, whose source cannot be read"] = None
        return self._found[name]

    def make_bare(self, function: FunctionType) -> None:
        """Take the outer decorators off a decision's definition."""
        if (module := self(module_name(function.__globals__["__name__"]))) is None:
            self.blockers[f"the source of {function.__name__}, which is in no file of the job's"] = None
        elif not module.bare and (found := module.definition(function.__code__.co_firstlineno)):
            module.bare.append(found.number)
            statements.without_outer_decorators(found.node)
