"""Splits a module into its top-level statements, and finds the names that each one reads, binds and changes.

A replay of a whole decision runs only some of these statements. `application.slices` chooses them.
"""

import ast
import copy
import dis
import inspect
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from tracebench.source.bytecode import imports_in

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
IMPORTS = (ast.Import, ast.ImportFrom)
NameChain = tuple[str, ...]  # A name and the attributes that follow it, such as `app.state.model`.


@dataclass(eq=False)
class NameUses:
    """How some code uses the globals of its module."""

    reads: set[str] = field(default_factory=set)
    binds: set[str] = field(default_factory=set)
    changes: set[NameChain] = field(default_factory=set)
    """The objects that it assigns into, marked by a final "=", and the functions that it calls only for their effect."""
    assigned_fields: set[str] = field(default_factory=set)
    """The attributes and keys that it assigns, and the keywords of those calls."""
    constants: set[Any] = field(default_factory=set)


@dataclass(eq=False)
class Statement:
    """One top-level statement, or one part of it."""

    node: ast.stmt
    number: int = 0  # Its index in `all_statements`.
    part: int | None = None  # As for `statement_part`.
    on_import: NameUses = field(default_factory=NameUses)  # The uses by the statement itself.
    on_call: NameUses = field(default_factory=NameUses)
    """The uses by the bodies of the functions that it defines."""
    attributes: set[str] = field(default_factory=set)
    imports: list[tuple[str, str | None]] = field(default_factory=list)

    def has_line(self, line: int) -> bool:
        return self.node.lineno <= line <= (self.node.end_lineno or 0)


def all_statements(tree: ast.Module) -> list[ast.stmt]:
    """List the statements at every depth. A capsule names one by its index here, since masking may move its line."""
    return [each for each in ast.walk(tree) if isinstance(each, ast.stmt)]


def outside_functions(node: ast.AST) -> Iterator[ast.AST]:
    """Yield a node and all that is inside it, outermost first, except for what is in a function or a class."""
    yield node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, (*FUNCTIONS, ast.Lambda, ast.ClassDef)):
            yield from outside_functions(child)


def statement_part(statement: ast.stmt, part: int | None) -> ast.stmt:
    """Return a statement that imports just one name of an import, or enters just one item of a `with`."""
    if isinstance(statement, IMPORTS) and part is not None:
        single = copy.copy(statement)
        single.names = [statement.names[part]]
        return single
    if isinstance(statement, ast.With) and part is not None:
        item = statement.items[part]
        assert item.optional_vars
        # The context manager gets a name, since it may close what it opened if it is garbage-collected.
        name = ast.Name(f"_entered_{statement.lineno}_{part}", ast.Store())
        enter = ast.Attribute(ast.NamedExpr(name, item.context_expr), "__enter__", ast.Load())
        assignment = ast.Assign([item.optional_vars], ast.Call(enter, [], []))
        return ast.fix_missing_locations(ast.copy_location(assignment, statement))
    return statement


def strip_outer_decorators(definition: ast.stmt) -> None:
    """Remove the decorator that makes a function a decision, and those above it, such as a web framework's route."""
    assert isinstance(definition, FUNCTIONS)
    names = list(map(last_name, definition.decorator_list))
    first_kept = next((names.index(each) + 1 for each in ("decision", "trace") if each in names), 0)
    definition.decorator_list = [
        each
        for index, each in enumerate(definition.decorator_list)
        if index >= first_kept or names[index] in ("staticmethod", "classmethod")
    ]


def first_line(definition: Any) -> int:
    """Return the line of a definition's first decorator, or else its own, as `co_firstlineno` does."""
    return int(min(each.lineno for each in (definition, *getattr(definition, "decorator_list", ()))))


def top_level_statements(
    tree: ast.Module, package: str, running_line: int | None, step_lines: Collection[int]
) -> list[Statement]:
    """Analyse the statements before `running_line`, or all of them if the module has finished importing."""
    numbers = {id(each): number for number, each in enumerate(all_statements(tree))}
    return [
        analyse(Statement(statement_part(node, part), numbers[id(node)], part), package, step_lines)
        for node, part in _flatten(tree.body, running_line)
    ]


def _flatten(body: Sequence[ast.stmt], running_line: int | None) -> Iterator[tuple[ast.stmt, int | None]]:
    """Take apart imports, `with` blocks, a script's `__main__` guard, and any block that is still running."""
    line = running_line or 0
    for node in body:
        if line and node.lineno > line:
            return
        is_running = 0 < line <= (node.end_lineno or 0)
        if isinstance(node, ast.With):
            if not (is_running and line < node.body[0].lineno):
                yield from ((node, part) for part, item in enumerate(node.items) if item.optional_vars)
            yield from _flatten(node.body, line)
        elif isinstance(node, ast.If) and "__name__" in ast.unparse(node.test) and not is_running:
            yield from _flatten(node.body if line else node.orelse, line)
        elif is_running and not isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            for name in ("body", "orelse", "finalbody"):
                block = getattr(node, name, None)
                if block and (isinstance(node, ast.Try) or block[-1].end_lineno >= line):
                    yield from _flatten(block, line)
        elif isinstance(node, IMPORTS):
            yield from ((node, part) for part in range(len(node.names)))
        else:
            yield node, None


def analyse(statement: Statement, package: str, step_lines: Collection[int]) -> Statement:
    """Fill in a statement's uses. Skip the steps that start on `step_lines`, since a replay never runs their bodies."""

    def steps_in(node: ast.stmt) -> list[Any]:
        functions = (each for each in ast.walk(node) if isinstance(each, FUNCTIONS))
        return [each for each in functions if first_line(each) in step_lines]

    if steps_in(node := statement.node):
        node = copy.deepcopy(node)
        for step in steps_in(node):
            step.body = [ast.copy_location(ast.Pass(), step)]
    code = compile(ast.Module([node], []), "", "exec", dont_inherit=True)
    statement.imports += imports_in(code, package)
    scan_bytecode(code, statement, statement.on_import, is_top=True)
    _scan_tree(node, statement, statement.on_import)
    return statement


def scan_bytecode(code: CodeType, statement: Statement, uses: NameUses, is_top: bool = False) -> None:
    """Find the globals that are read and bound. Bytecode tells a global from a local, which the syntax tree does not."""
    for each in dis.get_instructions(code):
        if each.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            uses.reads.add(each.argval)
        elif each.opname == "STORE_GLOBAL" or (is_top and each.opname == "STORE_NAME"):
            uses.binds.add(each.argval)
        elif each.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_NAME"):
            statement.attributes.add(each.argval)
    for inner in filter(inspect.iscode, code.co_consts):
        # Class bodies and comprehensions run at once. Only a function's body waits for a call.
        is_function = inner.co_flags & inspect.CO_OPTIMIZED and not inner.co_name.endswith("comp>")
        scan_bytecode(inner, statement, statement.on_call if is_function else uses)


def _scan_tree(node: ast.AST, statement: Statement, uses: NameUses) -> None:
    """Find the constants, and the objects that are changed in place."""
    match node:
        case ast.Constant(value=str() | int() | float() as value):
            uses.constants.add(value)
        case ast.keyword(arg=str(name)) | ast.AnnAssign(target=ast.Name(id=name)):
            statement.attributes.add(name)
        case (
            ast.Attribute(ctx=ast.Store(), attr=key)
            | ast.Subscript(ctx=ast.Store(), slice=ast.Constant(value=key))
        ):
            uses.changes.add((*name_chain(node.value), "="))
            uses.assigned_fields.add(str(key))
        case ast.Subscript(ctx=ast.Store() | ast.Del()):
            uses.changes.add((*name_chain(node.value), "="))
        case ast.Expr(value=ast.Call() | ast.Await() as call):
            uses.changes.add(name_chain(call))
            uses.assigned_fields.update(each.arg or "" for each in getattr(call, "keywords", ()))
    if isinstance(node, FUNCTIONS) and node.name in ("__init__", "__post_init__"):
        # A field that only the constructor assigns does not change afterwards, so it does not count as assigned.
        before = set(statement.on_call.assigned_fields)
        for line in node.body:
            _scan_tree(line, statement, statement.on_call)
        statement.on_call.assigned_fields = before
        return
    uses.changes.update(map(name_chain, getattr(node, "decorator_list", ())))
    for name, value in ast.iter_fields(node):
        is_function_body = name == "body" and isinstance(node, (*FUNCTIONS, ast.Lambda))
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST):
                _scan_tree(child, statement, statement.on_call if is_function_body else uses)


def name_chain(node: ast.AST) -> NameChain:
    match node:
        case ast.Attribute(value=inner, attr=name) if base := name_chain(inner):
            return *base, name
        case ast.Call(func=inner) | ast.Subscript(value=inner) | ast.Await(value=inner):
            return name_chain(inner)
    return (node.id,) if isinstance(node, ast.Name) else ()


def last_name(node: ast.AST) -> str:
    return (name_chain(node) or ("",))[-1]
