"""The source of a user's own modules: only the definitions that they need, never the script around them."""

import ast
import importlib
import inspect
import json
import sys
import sysconfig
import textwrap
from collections.abc import Callable
from functools import cache, reduce
from types import ModuleType
from typing import Any

import torch

from tracebench.adapter.replay import NotReplayable, Reason
from tracebench.text.safe_text import is_secret_name
from tracebench_torch.values import NotPlain, from_json, to_json

_SEALED = "sealed"
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_NEEDS_TRUST = (
    "its model runs Python code that is sealed with it: pass --trust-code if you trust its signer with that"
)


def _is_installed(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None)
    return module != "__main__" and (file is None or file.startswith(_INSTALLED) or "site-packages" in file)


@cache
def _parsed(definition: Any) -> tuple[str, list[str]]:
    try:
        text = textwrap.dedent(inspect.getsource(definition))
        tree = ast.parse(text)
    except (OSError, TypeError, SyntaxError):
        raise NotPlain(f"{definition.__name__}, whose source cannot be read") from None
    nodes = list(ast.walk(tree))
    return text, list(dict.fromkeys(node.id for node in nodes if isinstance(node, ast.Name)))


def _functions(definition: Any) -> list[Any]:
    members = vars(definition).values() if isinstance(definition, type) else [definition]
    unwrapped = (getattr(each, "__func__", getattr(each, "fget", each)) for each in members)
    return [inspect.unwrap(each) for each in unwrapped if inspect.isfunction(each)]


def _uses(definition: Any) -> dict[str, Any]:
    """Return the globals and closure variables that a definition's source refers to, by name."""
    functions = _functions(definition)
    module = vars(sys.modules[definition.__module__]) if definition.__module__ in sys.modules else {}
    scope = dict(functions[0].__globals__ if functions else module)
    local: set[str] = set()
    outer: set[str] = set()
    codes = [function.__code__ for function in functions]
    for function in functions:
        scope |= inspect.getclosurevars(function).nonlocals
        outer.update(function.__code__.co_freevars)
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
        local.update(code.co_varnames, code.co_cellvars)
        outer.update(code.co_names)
    return {
        name: scope[name] for name in _parsed(definition)[1] if name in scope and name not in local - outer
    }


class Source:
    """A collector of the definitions, imports and constants that a user's own modules need."""

    def __init__(self) -> None:
        self._bound: dict[str, Any] = {}
        self._imports: dict[str, str] = {}
        self._constants: dict[str, Any] = {}
        self._definitions: list[str] = []

    def name_of(self, definition: Any) -> str:
        module, name = getattr(definition, "__module__", None), getattr(definition, "__name__", "")
        if module and _is_installed(module):
            for path in (getattr(definition, "__qualname__", name), name):
                if _lookup(sys.modules.get(module), path) is definition:
                    return f"{module}:{path}"
        elif name.isidentifier() and not inspect.ismethod(definition):
            self._bind(name, definition)
            return f"{_SEALED}:{name}"
        raise NotPlain(f"{name or 'a function'}, which has no name to load it by")

    def _bind(self, name: str, value: Any) -> None:
        if name in self._bound:
            if self._bound[name] is not value:
                raise NotPlain(f"two things called {name}")
            return
        self._bound[name] = value
        if isinstance(value, ModuleType):
            if not _is_installed(value.__name__):
                raise NotPlain(f"the local module {value.__name__}: import its names with `from`")
            self._imports[name] = f"{value.__name__}:"
        elif not (isinstance(value, type) or inspect.isroutine(value)):
            if is_secret_name(name):
                raise NotPlain(f"{name}, which may be a secret")
            self._constants[name] = to_json(value)
        elif _is_installed(value.__module__):
            self._imports[name] = self.name_of(value)
        else:
            for used, its_value in _uses(value).items():
                self._bind(used, its_value)
            alias = "" if name == value.__name__ else f"{name} = {value.__name__}\n"
            self._definitions.append(_parsed(value)[0] + alias)

    def files(self) -> dict[str, bytes]:
        if not self._definitions:
            return {}
        names = json.dumps({"imports": self._imports, "constants": self._constants}, indent=1)
        code = "\n\n".join(["from __future__ import annotations\n", *self._definitions])
        return {"source.py": code.encode(), "source.json": names.encode()}


def _lookup(module: Any, path: str) -> Any:
    return reduce(lambda holder, name: getattr(holder, name, None), filter(None, path.split(".")), module)


def _imported(name: str) -> Any:
    module, _, path = name.partition(":")
    if (found := _lookup(importlib.import_module(module), path)) is None:
        raise NotReplayable(Reason.OTHER_RUNTIME, f"the installed {module} has no {path}")
    return found


def loader(
    read: Callable[[str], bytes | None], trust_code: bool, device: torch.device
) -> Callable[[str], Any]:
    """Return a function that resolves the names made by `Source.name_of`.

    Without `trust_code`, it resolves only torch's own layers and functions.
    """
    sealed = ModuleType(f"tracebench_{_SEALED}")
    if code := read("source.py"):
        if not trust_code:
            raise NotReplayable(Reason.NEEDS_TRUST, _NEEDS_TRUST)
        names = json.loads(read("source.json") or "")
        vars(sealed).update({name: _imported(each) for name, each in names["imports"].items()})
        vars(sealed).update({name: from_json(each, device) for name, each in names["constants"].items()})
        sys.modules[sealed.__name__] = sealed  # Dataclasses look their module up.
        exec(compile(code, "source.py", "exec"), vars(sealed))

    def named(name: str) -> Any:
        module, _, path = name.partition(":")
        if module == _SEALED:
            return getattr(sealed, path)
        if trust_code:
            return _imported(name)
        if module.startswith(("torch.nn.", "torch._C._nn")) and path.isidentifier():
            found = _imported(name)
            is_layer = isinstance(found, type) and issubclass(found, torch.nn.Module)
            if is_layer or getattr(found, "__module__", None) in ("torch.nn.functional", "torch._C._nn"):
                return found
        raise NotReplayable(Reason.NEEDS_TRUST, _NEEDS_TRUST)

    return named
