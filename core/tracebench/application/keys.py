"""Works out, from a call's arguments, every key under which a decision may look into a table such as `ATTEMPTS[card]`.

It runs none of the user's code. If any key could come from anywhere else, it gives up.
"""

import ast
import datetime
from collections.abc import Iterable, Mapping
from enum import Enum
from itertools import product
from types import NoneType
from typing import Any
from uuid import UUID

from tracebench.application.usage import Usage
from tracebench.capsule.format import objects
from tracebench.source.accesses import Access, Scope

_KEY_TYPES = (str, int, float, bytes, NoneType, UUID, datetime.date, Enum)
_TEXT_METHODS = ("lower", "upper", "casefold", "strip")
_FUNCTION_POSITIONS = {"submit": 0, "to_thread": 0, "run_in_threadpool": 0, "run_in_executor": 1}
"""These call one of their arguments in a thread, and give it the arguments that follow."""
_MAX_DEPTH, _MAX_KEYS = 12, 500


class _UnknownKey(Exception):
    """A key does not follow from the arguments."""


def keys_read(usage: Usage, readers: Iterable[Access], arguments: Mapping[str, Any]) -> list[Any] | None:
    """Return None unless each of the `readers` looks up a key that follows from the arguments."""
    finder = _KeyFinder(usage, arguments)
    try:
        keys = [key for each in readers for key in finder.values(each.key, each.scope, 0)]
    except _UnknownKey:
        return None
    return list(dict.fromkeys(keys)) if all(map(_is_key, keys)) else None


def _is_key(value: object) -> bool:
    return all(map(_is_key, value)) if type(value) is tuple else isinstance(value, _KEY_TYPES)


class _KeyFinder:
    def __init__(self, usage: Usage, arguments: Mapping[str, Any]) -> None:
        self._usage, self._arguments = usage, arguments

    def values(self, node: ast.AST | None, scope: Scope, depth: int) -> list[Any]:
        """Return every value that an expression may have."""

        def of(inner: ast.AST, *types: type) -> list[Any]:
            found = self.values(inner, scope, depth + 1)
            if types and not all(type(each) in types for each in found):
                raise _UnknownKey
            return found

        found: list[Any] | None = None
        match node if depth < _MAX_DEPTH else None:
            case ast.Constant(value=value):
                found = [value]
            case ast.Name(id=name):
                found = self._variable(name, scope, depth + 1)
            case ast.NamedExpr(value=inner):
                found = of(inner)
            case ast.Tuple(elts=items):
                found = list(product(*map(of, items)))
            case ast.JoinedStr(values=parts):
                found = list(map("".join, product(*map(of, parts))))
            case (
                ast.FormattedValue(value=inner, conversion=-1, format_spec=None)
                | ast.Call(func=ast.Name(id="str"), args=[inner])
            ):
                found = list(map(str, of(inner, str, int, UUID)))
            case ast.Call(func=ast.Attribute(value=inner, attr=method), args=[]) if method in _TEXT_METHODS:
                found = [getattr(each, method)() for each in of(inner, str)]
            case ast.Subscript(value=inner, slice=ast.Constant(value=key)):
                found = [each[key] for each in of(inner, dict) if key in each]
            case ast.Attribute(value=inner, attr=name):
                found = [_field(each, name) for each in of(inner)]
        if found is None or len(found) > _MAX_KEYS:
            raise _UnknownKey
        return found

    def _variable(self, name: str, scope: Scope, depth: int) -> list[Any]:
        found: list[Any] = []
        for binding in scope.bindings.get(name) or [scope.node]:  # A global's value may be anything.
            match binding:
                case ast.arg():
                    found += self._argument(name, scope, depth)
                case ast.Assign(value=value) | ast.AnnAssign(value=value) | ast.NamedExpr(value=value):
                    found += self.values(value, scope, depth)
                case ast.For(iter=source) | ast.comprehension(iter=source):
                    sequences = self.values(source, scope, depth)
                    if not all(type(each) in (list, tuple, set) for each in sequences):
                        raise _UnknownKey
                    found += [item for each in sequences for item in each]
                case _:
                    raise _UnknownKey
        if (scope.name, name) in self._usage.changed_slots and not all(map(_is_key, found)):
            raise _UnknownKey
        return found

    def _argument(self, name: str, scope: Scope, depth: int) -> list[Any]:
        """Collect what the decision's caller, and each call in the replayed code, passes under a name."""
        usage, found = self._usage, list[Any]()
        mentions = [
            each
            for each in usage.mentions.get(scope.name, ())
            if each.reading and scope in usage.functions_named(each)
        ]
        if scope is usage.decision and name in self._arguments:
            found.append(self._arguments[name])
        elif scope is usage.decision or not mentions or usage.is_named_at_start_up(scope.name):
            raise _UnknownKey
        if not usage.passes_arguments_on(scope):
            raise _UnknownKey
        for each in mentions:
            call = each.call or self._call_in_thread(each)
            if not call or any(isinstance(item, ast.Starred) for item in call.args):
                raise _UnknownKey
            given = dict(zip(scope.positional, call.args, strict=False))
            given |= {str(item.arg): item.value for item in call.keywords}
            found += self.values(given.get(name), each.scope, depth)
        return found

    def _call_in_thread(self, function: Access) -> ast.Call | None:
        """Read `pool.submit(count, card)` as `count(card)`, unless the user has a `submit` of their own."""
        for each in function.scope.accesses:
            position = _FUNCTION_POSITIONS.get(each.name)
            if each.call and position is not None and not self._usage.functions[each.name]:
                arguments = each.call.args[position:]
                if arguments and arguments[0] is function.node:
                    return ast.Call(function.node, arguments[1:], each.call.keywords)
        return None


def _field(record: object, name: str) -> Any:
    fields = objects.fields_of(record) or {}
    if name not in fields or isinstance(getattr(type(record), name, None), property):
        raise _UnknownKey
    return fields[name]
