"""Finds how each function of a module reads and changes the variables, attributes and keys that hold values.

Python cannot report the reads of a plain dict, so the source has to say whether a decision reads one key, all, or none.
A holder is known by its last name alone: `self.seen`, `rules.seen` and `STATE["seen"]` are all `seen`.
"""

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto

from tracebench.source.statements import FUNCTIONS, last_name, name_chain

CONSTRUCTORS = ("__init__", "__post_init__")
RESULT = "<result>"
Slot = tuple[str, str | int]
"""A function's name, and one of its variables: a name, an argument's position, `self` or `RESULT`."""

_ADDS = {"append", "appendleft", "extend", "extendleft", "insert", "add", "discard", "update", "clear", "put"}
_TAKES = {"pop", "popleft", "popitem", "setdefault", "get_nowait", "partial_fit"}
_CHANGES_IF_DISCARDED = re.compile(
    "|".join(_ADDS)
    + r"|remove|subtract|sort|reverse|rotate|move_to_end|\w+_update|put_nowait|set|fill|add_\w*messages?|save_context"
)
"""Where the result of such a method is used, as in `table.sort("age")`, it is a new object."""
_CHANGING_FUNCTIONS = re.compile(r"heap(?:push|pop|replace|pushpop|ify)|insort\w*|shuffle|setattr")
_BY_KEY = {"get", "setdefault", "pop", "remove", "move_to_end"}
_GIVES_ITEMS = {"get", "setdefault", "values", "items"}
_LOG_LEVELS = {"debug", "info", "warning", "error", "exception", "critical"}
_BUILT_IN_METHODS = {name for cls in (dict, list, set, str) for name in dir(cls)}
_TALLIES = (Counter, defaultdict)


class Reading(Enum):
    """How much of a value an access depends on."""

    ATTRIBUTE = auto()
    KEY = auto()
    WHOLE = auto()


@dataclass(eq=False)
class Scope:
    """A function, a lambda, or a module's top level, whose name is empty."""

    module: str
    node: ast.AST
    outer: "Scope | None" = None
    owner: ast.ClassDef | None = None  # The class of a method.
    inner: list["Scope"] = field(default_factory=list)
    accesses: list["Access"] = field(default_factory=list)
    bindings: dict[str, list[ast.AST]] = field(default_factory=dict)
    """For each local variable, the arguments, assignments and loops that bind it."""

    @property
    def name(self) -> str:
        return getattr(self.node, "name", "<lambda>" if self.outer else "")

    @property
    def positional(self) -> list[str]:
        """The names of the arguments that a call gives by position. A method's `self` is not among them."""
        if not isinstance(self.node, (*FUNCTIONS, ast.Lambda)):
            return []
        names = [each.arg for each in (*self.node.args.posonlyargs, *self.node.args.args)]
        return names[1:] if self.owner and "staticmethod" not in self.decorators else names

    @property
    def decorators(self) -> list[str]:
        return list(map(last_name, getattr(self.node, "decorator_list", ())))


@dataclass(eq=False)
class Access:
    """One mention of a holder."""

    scope: Scope
    node: ast.expr
    name: str
    is_shared: bool = True
    """False if the holder is a local variable, or is part of an object that the function has just made."""
    reading: Reading | None = None
    key: ast.expr | None = None
    blind_for: tuple[type, ...] = ()
    """The types for which it only adds to the value, so that it cannot depend on what the value held."""
    rebinds: bool = False
    changes: bool = False
    flows_to: list[Slot] = field(default_factory=list)
    """The variables that get the value or a part of it. A change to one of them is a change to the value."""
    call: ast.Call | None = None  # If the value is called.
    is_decorator: bool = False
    receiver: str = ""
    """The function that gets the value as an argument, or as `self`."""
    guard: ast.AST | None = None
    """For an assignment that only fills in a missing value, as under `if model is None`: the code that does so."""
    is_discarded: bool = False  # Whether it, or a method of it, is called only for its effect.


def scopes_of(module: str, tree: ast.Module) -> list[Scope]:
    """Return a module's top level, and then all of its functions."""
    return _Scanner(module, tree).scopes


class _Scanner:
    def __init__(self, module: str, tree: ast.Module) -> None:
        nodes = list(ast.walk(tree))
        self._parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
        imported = (each for node in nodes if isinstance(node, ast.ImportFrom) for each in node.names)
        self._original_names = {each.asname: each.name for each in imported if each.asname}
        self.scopes = [Scope(module, tree)]
        for scope in self.scopes:
            inside = list(self._nodes_of(scope))
            self._find_bindings(scope, inside)
            scope.accesses += filter(None, (self._access(scope, node) for node in inside))

    def _nodes_of(self, scope: Scope) -> Iterator[ast.AST]:
        """Yield the nodes that run in a scope, and add each function among them to `scopes`."""
        body = getattr(scope.node, "body", [])
        waiting: list[ast.AST] = body[::-1] if isinstance(body, list) else [body]
        while waiting:
            yield (node := waiting.pop())
            if isinstance(node, (*FUNCTIONS, ast.Lambda)):
                owner = parent if isinstance(parent := self._parents[node], ast.ClassDef) else None
                scope.inner.append(Scope(scope.module, node, scope, owner))
                self.scopes.append(scope.inner[-1])
                waiting += filter(None, (*node.args.defaults, *node.args.kw_defaults))
                waiting += getattr(node, "decorator_list", ())
            else:
                annotation = getattr(node, "annotation", None)
                waiting += (each for each in ast.iter_child_nodes(node) if each is not annotation)

    def _find_bindings(self, scope: Scope, inside: list[ast.AST]) -> None:
        if not isinstance(scope.node, (*FUNCTIONS, ast.Lambda)):
            return
        for each in ast.iter_child_nodes(scope.node.args):
            if isinstance(each, ast.arg):
                scope.bindings[each.arg] = [each]
        outer = {
            name for node in inside if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names
        }
        for node in inside:
            if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load) and node.id not in outer:
                scope.bindings.setdefault(node.id, []).append(self._parents[node])
            elif isinstance(node, ast.MatchAs | ast.MatchStar | ast.ExceptHandler) and node.name:
                scope.bindings.setdefault(node.name, []).append(node)

    def _access(self, scope: Scope, node: ast.AST) -> Access | None:
        match node:
            case ast.Name(id=name):
                is_shared = name not in scope.bindings or name in _with_mutable_default(scope)
                access = Access(scope, node, self._original_names.get(name, name), is_shared)
            case ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(value=str(name))):
                access = Access(scope, node, name, _may_be_shared(scope, node))
            case ast.Call(func=ast.Attribute(attr=method), args=[ast.Constant(value=str(name)), *_]) if (
                method in _BY_KEY
            ):
                access = Access(scope, node, name, _may_be_shared(scope, node.func.value))  # type: ignore[attr-defined]
            case ast.Call(func=ast.Name(id="getattr"), args=[_, ast.Constant(value=str(name)), *_]):
                access = Access(scope, node, name)
            case _:
                return None
        parent = self._parents[node]
        if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            binder = parent
            while isinstance(binder, ast.Tuple | ast.List | ast.Starred):
                binder = self._parents[binder]
            access.rebinds = not isinstance(binder, ast.comprehension)
            access.changes = isinstance(parent, ast.AugAssign) and access.is_shared
            access.guard = self._guard(access, parent)
            return access
        if isinstance(parent, ast.Call) and parent.func is node:
            access.call, access.is_discarded = parent, self._is_statement(parent)
        access.is_decorator = node in getattr(parent, "decorator_list", ())
        self._find_reading(access, parent)
        self._follow(access)
        return access

    def _is_statement(self, call: ast.AST) -> bool:
        parent = self._parents[call]
        return isinstance(self._parents[parent] if isinstance(parent, ast.Await) else parent, ast.Expr)

    def _method_call(self, node: ast.AST) -> tuple[str, ast.Call] | None:
        """Return the name and the call of the method that is called on a node."""
        if isinstance(method := self._parents[node], ast.Attribute):
            call = self._parents[method]
            return (method.attr, call) if isinstance(call, ast.Call) and call.func is method else None
        return None

    def _is_added_to(self, node: ast.AST) -> bool:
        called = self._method_call(node)
        return bool(called and called[0] in _ADDS and self._is_statement(called[1]))

    def _find_reading(self, access: Access, parent: ast.AST) -> None:
        node, access.reading = access.node, Reading.WHOLE
        if isinstance(parent, ast.Subscript) and parent.value is node:
            access.reading, access.key = Reading.KEY, parent.slice
            if isinstance(self._parents[parent], ast.AugAssign) and isinstance(parent.ctx, ast.Store):
                access.blind_for = _TALLIES
            elif isinstance(parent.ctx, ast.Store):
                access.blind_for = (dict,)
            elif self._is_added_to(parent):
                access.blind_for = (defaultdict,)
            return  # A missing key raises, even in a line that only logs.
        if self._is_added_to(node):
            access.blind_for = (object,)
        elif called := self._method_call(node):
            method, call = called
            access.is_discarded |= self._is_statement(call)
            if method in _BY_KEY and call.args:
                access.reading, access.key = Reading.KEY, call.args[0]
                is_filled = method == "setdefault" and self._is_added_to(call)
                if is_filled or (method == "get" and self._is_written_back(node, call)):
                    access.blind_for = (dict,)
            elif method not in _BUILT_IN_METHODS:
                access.reading, access.receiver = Reading.ATTRIBUTE, method
        elif isinstance(parent, ast.Attribute):
            access.reading = Reading.WHOLE if parent.attr in _BUILT_IN_METHODS else Reading.ATTRIBUTE
        elif isinstance(parent, ast.Compare) and parent.comparators == [node]:
            if isinstance(parent.ops[0], ast.In | ast.NotIn):
                access.reading, access.key = Reading.KEY, parent.left
        elif self._is_only_logged(node):
            access.reading = None

    def _is_written_back(self, node: ast.AST, call: ast.Call) -> bool:
        """Whether a call is the `get` of `counts[key] = counts.get(key, 0) + 1`."""
        match self._parents[call], self._parents.get(self._parents[call]):
            case ast.BinOp(op=ast.Add() | ast.Sub()), ast.Assign(targets=[ast.Subscript(value=holder)]):
                return len(call.args) == 2 and ast.unparse(holder) == ast.unparse(node)
        return False

    def _is_only_logged(self, node: ast.AST) -> bool:
        match parent := self._parents[node]:
            case ast.FormattedValue() | ast.JoinedStr() | ast.Call(func=ast.Name(id="len" | "dict" | "sum")):
                return self._is_only_logged(parent)
            case ast.Call(func=ast.Name(id="print"), keywords=[]):
                return True
            case ast.Call(func=ast.Attribute(attr=level)):
                return level in _LOG_LEVELS and self._is_statement(parent)
        return False

    def _follow(self, access: Access) -> None:
        """Follow a value through its attributes and items, to the place where it is changed or handed on."""
        node: ast.AST = access.call or access.node
        while True:
            parent = self._parents[node]
            if called := self._method_call(node):
                method, node = called
                is_for_effect = self._is_statement(node) and (
                    _CHANGES_IF_DISCARDED.fullmatch(method)
                    or any(each.arg == "inplace" for each in node.keywords)
                )
                if method in _TAKES or is_for_effect:
                    access.changes = True
                elif method not in _BUILT_IN_METHODS:
                    access.flows_to.append((method, "self"))
                if method not in _GIVES_ITEMS:
                    return
            elif isinstance(parent, ast.Attribute | ast.Subscript) and parent.value is node:
                if not isinstance(parent.ctx, ast.Load):
                    access.changes, access.guard = True, self._guard(access, self._parents[parent])
                    return
                node = parent
            elif isinstance(parent, ast.Await | ast.BoolOp | ast.IfExp):
                node = parent
            else:
                self._hand_on(access, node, parent)
                return

    def _hand_on(self, access: Access, node: ast.AST, parent: ast.AST) -> None:
        function = access.scope.name
        match parent:
            case ast.Return():
                access.flows_to.append((function, RESULT))
            case ast.Call() | ast.keyword():
                call = parent if isinstance(parent, ast.Call) else self._parents[parent]
                if not isinstance(call, ast.Call) or node is call.func:
                    return
                callee = last_name(call.func)
                place = str(parent.arg) if isinstance(parent, ast.keyword) else call.args.index(node)  # type: ignore[arg-type]
                access.flows_to.append((callee, place))
                access.changes |= place == 0 and bool(_CHANGING_FUNCTIONS.fullmatch(callee))
                if node is access.node and isinstance(node, ast.Name):
                    access.receiver = callee
            case ast.Assign() | ast.AnnAssign() | ast.NamedExpr() | ast.For() | ast.comprehension():
                for target in getattr(parent, "targets", None) or [getattr(parent, "target")]:  # noqa: B009
                    names = target.elts if isinstance(target, ast.Tuple) else [target]
                    access.flows_to += [(function, each.id) for each in names if isinstance(each, ast.Name)]

    def _guard(self, access: Access, assignment: ast.AST) -> ast.AST | None:
        def is_holder(node: ast.AST) -> bool:
            return ast.unparse(node) == ast.unparse(access.node)

        if not isinstance(assignment, ast.Assign | ast.AnnAssign):
            return None
        if isinstance(assignment.value, ast.BoolOp) and isinstance(assignment.value.op, ast.Or):
            return assignment if is_holder(assignment.value.values[0]) else None
        block = self._parents[assignment]
        match block.test if isinstance(block, ast.If) and assignment in block.body else None:
            case (
                ast.Compare(left=holder, ops=[ast.Is()])
                | ast.Compare(ops=[ast.NotIn()], comparators=[holder])
                | ast.UnaryOp(op=ast.Not(), operand=holder)
            ) if is_holder(holder):
                return block
        return None


def _with_mutable_default(scope: Scope) -> set[str]:
    """Return the arguments whose defaults outlive a call, as in `def check(card, seen={})`."""
    assert isinstance(scope.node, (*FUNCTIONS, ast.Lambda))
    args = scope.node.args
    pairs = (
        *zip(reversed([*args.posonlyargs, *args.args]), reversed(args.defaults), strict=False),
        *zip(args.kwonlyargs, args.kw_defaults, strict=True),
    )
    return {
        each.arg for each, default in pairs if isinstance(default, ast.Dict | ast.List | ast.Set | ast.Call)
    }


def _may_be_shared(scope: Scope, node: ast.expr) -> bool:
    """Whether an attribute or a key may belong to an object that outlives the function's call."""
    root, *attributes = name_chain(node) or ("",)
    if root not in scope.bindings or root in _with_mutable_default(scope):
        return True
    if not attributes or (root == "self" and scope.name in CONSTRUCTORS):
        return False
    values = [getattr(each, "value", None) for each in scope.bindings[root]]
    return not all(isinstance(each, ast.Call) and last_name(each)[:1].isupper() for each in values)
