"""Adds to each of the user's modules the analysis of its top-level statements, from which a `Slice` chooses."""

import ast
import os
import sys
import traceback
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from inspect import unwrap
from types import FunctionType

from tracebench.source import statements
from tracebench.source.modules import SourceModule
from tracebench.source.ownership import SCRIPT
from tracebench.source.statements import FUNCTIONS, Statement, first_line, top_level_statements

StepLines = Mapping[str, Collection[int]]


def running_lines() -> dict[str, int]:
    """Return, by file, the current line of each module whose top level is still running in some thread."""
    return {
        os.path.abspath(frame.f_code.co_filename): line
        for top in sys._current_frames().values()
        for frame, line in traceback.walk_stack(top)
        if frame.f_code.co_name == "<module>"
    }


class Module(SourceModule):
    """A module's start-up is its statements before the running line. `running` and `steps` give lines by file."""

    def __init__(self, name: str, file: str | None, running: Mapping[str, int], steps: StepLines) -> None:
        super().__init__(name, file)
        # A script that has run to its end has also run its `__main__` guard, unlike an imported module.
        self.running_line = running.get(file or "") or (sys.maxsize if name == SCRIPT else None)
        self._step_lines = steps.get(file or "", ())
        self.undecorated: list[int] = []
        """The statement number of the decision's function, if this module defines it."""

    @cached_property
    def statements(self) -> list[Statement]:
        start_up = top_level_statements(self.tree, self.package, self.running_line, self._step_lines)
        for statement in start_up:
            for module, name in statement.imports if isinstance(statement.node, ast.ImportFrom) else ():
                if name == "*" and module in sys.modules:
                    public = (key for key in vars(sys.modules[module]) if not key.startswith("_"))
                    statement.on_import.binds.update(public)
        return start_up

    @cached_property
    def running_loop(self) -> ast.stmt | None:
        """The innermost top-level loop that was running at the first decision."""
        return self._running_loops[-1] if self._running_loops else None

    @cached_property
    def _running_loops(self) -> list[ast.stmt]:
        line, nodes = self.running_line or 0, statements.outside_functions(self.tree)
        loops = (each for each in nodes if isinstance(each, ast.For | ast.While))
        return [each for each in loops if each.lineno <= line <= (each.end_lineno or 0)]

    @cached_property
    def start_up_end(self) -> int:
        """The first line that may run again, or for the first time, after the first decision."""
        return self._running_loops[0].lineno if self._running_loops else self.running_line or sys.maxsize

    @cached_property
    def binders(self) -> dict[str, list[int]]:
        """For each global, the indexes in `statements` of those that bind it."""
        binders: dict[str, list[int]] = {}
        for index, statement in enumerate(self.statements):
            for name in statement.on_import.binds:
                binders.setdefault(name, []).append(index)
        return binders

    def starts_as_none(self, name: str) -> bool:
        """Whether start-up gives a global no value other than None."""
        values = (getattr(self.statements[index].node, "value", 0) for index in self.binders.get(name, ()))
        return all(value is None or getattr(value, "value", 0) is None for value in values)

    def _definition_of(self, function: FunctionType) -> Statement | None:
        for number, node in enumerate(statements.all_statements(self.tree)):
            if isinstance(node, FUNCTIONS) and first_line(node) == function.__code__.co_firstlineno:
                return Statement(node, number)
        return None

    def undecorate(self, decision: FunctionType) -> None:
        """Remove a decision's outer decorators, so that a replay calls it directly and needs no web framework."""
        if not self.undecorated and (definition := self._definition_of(decision)):
            self.undecorated.append(definition.number)
            statements.strip_outer_decorators(definition.node)

    def analyse_nested(self, function: FunctionType) -> Statement:
        """Find the uses of a lambda, or of a function that is defined inside another."""
        statement = Statement(ast.Pass())
        code, uses = function.__code__, statement.on_call
        statements.scan_bytecode(code, statement, uses)
        if definition := self._definition_of(function):
            node = _WithoutNonlocal().visit(ast.parse(ast.unparse(definition.node)).body[0])
            whole = statements.analyse(Statement(node), self.package, ())
            statement.imports, statement.attributes = whole.imports, whole.attributes
            uses.constants, uses.assigned_fields = whole.on_call.constants, whole.on_call.assigned_fields
        uses.constants.update(each for each in code.co_consts if isinstance(each, str | int | float))
        return statement

    def edits(self, names: Collection[str]) -> Iterator[str]:
        """Yield a replay blocker if the code in memory of one of these functions or classes differs from the source."""
        values = {name: self.globals.get(name) for name in names}
        unwrapped = {name: unwrap(each) for name, each in values.items() if type(each) is FunctionType}
        return self.mismatches(values | unwrapped, {})


class _WithoutNonlocal(ast.NodeTransformer):
    """Removes `nonlocal` statements, which compile only inside the enclosing function."""

    def visit_Nonlocal(self, node: ast.Nonlocal) -> ast.stmt:
        return ast.copy_location(ast.Pass(), node)
