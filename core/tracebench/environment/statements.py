"""A module's top-level statements, and the names that each one reads, binds and changes."""

import ast
import copy
import dis
import inspect
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import resolve_name
from types import CodeType
from typing import Any

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_SURE = (*_FUNCTIONS, ast.ClassDef, ast.Assign, ast.AnnAssign, ast.Import, ast.ImportFrom)
_KEPT_DECORATORS = ("staticmethod", "classmethod")
Chain = tuple[str, ...]
"""A name and the attributes that follow it, such as `app.state.model`."""


def numbered(tree: ast.Module) -> list[ast.stmt]:
    """Every statement at any depth. Its place in this list names it, and masking a secret does not move it."""
    return [each for each in ast.walk(tree) if isinstance(each, ast.stmt)]


def runnable(statement: ast.stmt, part: int | None) -> ast.stmt:
    """A statement, or one part of it: one name of an import, or the entering of one item of a `with`."""
    if isinstance(statement, ast.Import | ast.ImportFrom) and part is not None:
        one = copy.copy(statement)
        one.names = [statement.names[part]]
        return one
    if isinstance(statement, ast.With) and part is not None:
        item = statement.items[part]
        assert item.optional_vars
        # The manager is kept, since one that is collected may close what it opened.
        manager = ast.NamedExpr(
            ast.Name(f"_entered_{statement.lineno}_{part}", ast.Store()), item.context_expr
        )
        entered = ast.Call(ast.Attribute(manager, "__enter__", ast.Load()), [], [])
        return ast.fix_missing_locations(
            ast.copy_location(ast.Assign([item.optional_vars], entered), statement)
        )
    return statement


def without_outer_decorators(definition: ast.stmt) -> None:
    """Drop the decorator that makes a function a decision, and those around it, such as a web framework's route."""
    assert isinstance(definition, _FUNCTIONS)
    names = [(chain_of(each) or ("",))[-1] for each in definition.decorator_list]
    outer = next((names.index(each) + 1 for each in ("decision", "trace") if each in names), 0)
    definition.decorator_list = [
        each
        for at, each in enumerate(definition.decorator_list)
        if at >= outer or names[at] in _KEPT_DECORATORS
    ]


def first_line(definition: Any) -> int:
    """The line that a function's code object gives as its first."""
    return int(min(each.lineno for each in (definition, *definition.decorator_list)))


def chain_of(node: ast.AST) -> Chain:
    if isinstance(node, ast.Attribute):
        return (*base, node.attr) if (base := chain_of(node.value)) else ()
    if isinstance(node, ast.Call | ast.Subscript | ast.Await):
        return chain_of(node.func if isinstance(node, ast.Call) else node.value)
    return (node.id,) if isinstance(node, ast.Name) else ()


@dataclass(eq=False)
class Uses:
    """What some code does with its module's names."""

    reads: set[str] = field(default_factory=set)
    binds: set[str] = field(default_factory=set)
    changes: set[Chain] = field(default_factory=set)
    """What it assigns into, or calls only for the effect."""
    stored: set[str] = field(default_factory=set)
    """The attributes and keys that it assigns."""
    constants: set[Any] = field(default_factory=set)


@dataclass(eq=False)
class Statement:
    """One top-level statement, or one part of it."""

    number: int
    part: int | None
    node: ast.stmt
    now: Uses = field(default_factory=Uses)
    later: Uses = field(default_factory=Uses)
    """What the functions that it defines do when they are called."""
    attributes: set[str] = field(default_factory=set)
    imports: list[tuple[str, str | None]] = field(default_factory=list)
    """Each module that it imports anywhere, with the name that it takes from there."""

    @property
    def surely_binds(self) -> bool:
        return isinstance(self.node, _SURE)

    def has_line(self, line: int) -> bool:
        return self.node.lineno <= line <= (self.node.end_lineno or 0)


def top_level(tree: ast.Module, package: str, running: int | None, steps: Collection[int]) -> list[Statement]:
    """The statements before the line that is `running`. The bodies of the functions that start on `steps` do not count.

    A `with` block, a script's `__main__` guard, and a block that is still running are taken apart into their statements.
    """
    numbers = {id(each): at for at, each in enumerate(numbered(tree))}

    def flattened(body: Sequence[ast.stmt]) -> Iterator[tuple[ast.stmt, int | None]]:
        for node in body:
            if running is not None and node.lineno > running:
                return
            is_running = running is not None and running <= (node.end_lineno or 0)
            if isinstance(node, ast.With):
                if not (is_running and running and running < node.body[0].lineno):
                    yield from ((node, at) for at, item in enumerate(node.items) if item.optional_vars)
                yield from flattened(node.body)
            elif isinstance(node, ast.If) and "__name__" in ast.unparse(node.test) and not is_running:
                yield from flattened(node.body if running else node.orelse)
            elif is_running and not isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
                for name in ("body", "orelse", "finalbody"):
                    block = getattr(node, name, None)
                    if block and (isinstance(node, ast.Try) or block[-1].end_lineno >= running):
                        yield from flattened(block)
            elif isinstance(node, ast.Import | ast.ImportFrom):
                yield from ((node, at) for at in range(len(node.names)))
            else:
                yield node, None

    return [
        analysed(Statement(numbers[id(node)], part, runnable(node, part)), package, steps)
        for node, part in flattened(tree.body)
    ]


def analysed(statement: Statement, package: str, steps: Collection[int]) -> Statement:
    node = statement.node
    if any(isinstance(each, _FUNCTIONS) and first_line(each) in steps for each in ast.walk(node)):
        for each in ast.walk(node := copy.deepcopy(node)):
            if isinstance(each, _FUNCTIONS) and first_line(each) in steps:
                each.body = [ast.copy_location(ast.Pass(), each)]
    read_code(
        compile(ast.Module([node], []), "", "exec", dont_inherit=True), statement, statement.now, is_top=True
    )
    _read_tree(node, statement, statement.now, package)
    return statement


def read_code(code: CodeType, statement: Statement, uses: Uses, is_top: bool = False) -> None:
    """The compiler knows which names are global."""
    for each in dis.get_instructions(code):
        if each.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            uses.reads.add(each.argval)
        elif each.opname == "STORE_GLOBAL" or (is_top and each.opname == "STORE_NAME"):
            uses.binds.add(each.argval)
        elif each.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_NAME"):
            statement.attributes.add(each.argval)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            is_function = constant.co_flags & inspect.CO_OPTIMIZED and not constant.co_name.endswith("comp>")
            read_code(constant, statement, statement.later if is_function else uses)


def _read_tree(node: ast.AST, statement: Statement, uses: Uses, package: str) -> None:
    match node:
        case ast.Constant(value=str() | int() | float() as value):
            uses.constants.add(value)
        case ast.keyword(arg=str(name)) | ast.AnnAssign(target=ast.Name(id=name)):
            statement.attributes.add(name)
        case (
            ast.Attribute(ctx=ast.Store(), attr=key)
            | ast.Subscript(ctx=ast.Store(), slice=ast.Constant(value=key))
        ):
            uses.changes.add((*chain_of(node.value), "="))
            uses.stored.add(str(key))
        case ast.Subscript(ctx=ast.Store() | ast.Del()):
            uses.changes.add((*chain_of(node.value), "="))
        case ast.Expr(value=ast.Call() | ast.Await() as call):
            uses.changes.add(chain_of(call))
            uses.stored.update(each.arg or "" for each in getattr(call, "keywords", ()))
        case ast.Import(names=names):
            statement.imports += [(each.name, None) for each in names]
        case ast.ImportFrom(names=names):
            with suppress(ImportError):
                module = resolve_name("." * node.level + (node.module or ""), package)
                statement.imports += [(module, each.name) for each in names]
    if isinstance(node, _FUNCTIONS) and node.name in ("__init__", "__post_init__"):
        before = set(statement.later.stored)
        for line in node.body:
            _read_tree(line, statement, statement.later, package)
        statement.later.stored = before  # What a constructor sets does not change afterwards.
        return
    uses.changes.update(map(chain_of, getattr(node, "decorator_list", ())))
    for name, value in ast.iter_fields(node):
        inner = statement.later if name == "body" and isinstance(node, (*_FUNCTIONS, ast.Lambda)) else uses
        for each in value if isinstance(value, list) else [value]:
            if isinstance(each, ast.AST):
                _read_tree(each, statement, inner, package)
