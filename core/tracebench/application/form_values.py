"""Finds the globals that a script sets anew for each person: those of its batch loop, its form's widgets or its arguments.

They are a decision's input as much as its arguments are. So they are recorded whole, in that decision's entry alone.
"""

import ast
import re
from collections.abc import Iterator
from types import FunctionType, ModuleType

from tracebench.application.modules import Module
from tracebench.source.ownership import SCRIPT
from tracebench.source.statements import Statement, outside_functions

_FORM_PACKAGES = {"streamlit", "marimo", "panel", "ipywidgets", "questionary"}
_READS_DATA = re.compile(r"open|read\w*|load|load_\w+|from_pretrained|fetch\w*|execute|query|join|connect")
_PLAIN_TYPES = (str, int, float, bool, dict, list, tuple)
_MAX_FIELD_LENGTH = 1000


def form_names(module: Module) -> set[str]:
    if not module.running_line:
        return set()
    fields: set[str] = set()
    names: set[str] = set()
    for statement in module.statements:
        uses = statement.on_import
        if statement.imports or statement.on_call.reads or _reads_data(module, statement):
            continue
        if "input" in uses.reads or uses.reads & fields or any(_is_form(module, each) for each in uses.reads):
            fields |= {name for name in uses.binds if not _is_form(module, name)}
        elif "argv" in statement.attributes:
            names |= {name for name in uses.binds if type(module.globals.get(name)) in _PLAIN_TYPES}
        elif module.name == SCRIPT and _may_be_field(module, statement):
            names |= uses.binds
    if not module.running_loop:
        return fields | names
    # A table that is made outside the loop is everyone's.
    single = (name for name in fields | names if isinstance(module.globals.get(name), str | int | float))
    return {*single, *_set_in_each_turn(module.running_loop, module.running_line)}


def _set_in_each_turn(loop: ast.stmt, running_line: int) -> Iterator[str]:
    """Yield the names that a loop binds before it decides. One that it read earlier in the turn is the last person's."""
    nodes = [each for each in outside_functions(loop) if getattr(each, "lineno", 0) <= running_line]
    names = [each for each in nodes if isinstance(each, ast.Name)]
    deciding = [each for each in nodes if isinstance(each, ast.stmt)][-1]
    kept = [each.target for each in nodes if isinstance(each, ast.AugAssign)] + getattr(
        deciding, "targets", []
    )
    outlasting = {each for target in kept for each in ast.walk(target)}
    carried, bound = set[str](), set[str]()
    for name in sorted(names, key=lambda each: (each.lineno, isinstance(each.ctx, ast.Store))):
        if isinstance(name.ctx, ast.Store) and name not in outlasting:
            bound.add(name.id)
        elif name.id not in bound:
            carried.add(name.id)
    yield from bound - carried


def _reads_data(module: Module, statement: Statement) -> bool:
    """Whether a statement, or a function of its module that it calls, reads a file or a table, which may be everyone's."""
    reads = statement.on_import.reads
    called = [each for each in module.statements if getattr(each.node, "name", None) in reads]
    names = reads.union(statement.attributes, *(each.attributes | each.on_call.reads for each in called))
    return any(map(_READS_DATA.fullmatch, names))


def _is_form(module: Module, name: str) -> bool:
    """Whether a global is a form library, one of its functions, or one of its containers, such as a column."""
    value = module.globals.get(name)
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in _FORM_PACKAGES
    origin = value.__module__ if isinstance(value, FunctionType) else type(value).__module__
    return str(origin).partition(".")[0] in _FORM_PACKAGES


def _may_be_field(module: Module, statement: Statement) -> bool:
    """A short value that a call returned may come from a form library that we do not know."""
    values = [module.globals.get(name) for name in statement.on_import.binds]
    return any(isinstance(each, ast.Call) for each in ast.walk(statement.node)) and all(
        isinstance(each, int | float) or (isinstance(each, str) and len(each) <= _MAX_FIELD_LENGTH)
        for each in values
    )
