"""Copies single classes and functions out of the user's source, and leaves out the script around them.

A torch model's classes are often defined in the training script, which a replay must not run. So the definitions go into
one `source.py`, and the imports and constants that they use into `source.json`.
"""

import ast
import inspect
import json
import sys
import textwrap
from collections.abc import Callable
from functools import cache, reduce
from importlib.util import decode_source
from types import ModuleType
from typing import Any

from tracebench.source.bytecode import nested_code
from tracebench.source.loaded_files import LoadedFiles
from tracebench.source.masking import mask_source
from tracebench.source.ownership import is_user_module
from tracebench.source.statements import first_line
from tracebench.text.safe_text import MASK, is_secret_name

_SEALED = "sealed"
_NAMES_FILE = "source.json"
_Resolver = Callable[[str], Any]


class NotStorable(Exception):
    """A value that cannot be stored as source or JSON. The message is a noun phrase that describes the value."""


class SourceExcerpt:
    """Collects definitions, with every definition, import and constant that they use. `encode` makes a constant JSON."""

    CODE_FILE = "source.py"

    def __init__(self, encode: Callable[[Any], Any]) -> None:
        self._encode = encode
        self._values: dict[str, Any] = {}
        self._imports: dict[str, str] = {}
        self._constants: dict[str, Any] = {}
        self._definitions: list[str] = []
        self.is_masked = False

    def add(self, definition: Any) -> str:
        """Return the name by which a replay finds a class or function: `module:name` in a library, or `sealed:name`."""
        module, name = getattr(definition, "__module__", None), getattr(definition, "__name__", "")
        if module and not is_user_module(module):
            for path in (getattr(definition, "__qualname__", name), name):
                if reduce(_attribute, path.split("."), sys.modules[module]) is definition:
                    return f"{module}:{path}"
        elif name.isidentifier() and not inspect.ismethod(definition):
            self._add_global(name, definition)
            return f"{_SEALED}:{name}"
        raise NotStorable(f"{name or 'a function'}, which cannot be imported by name")

    def _add_global(self, name: str, value: Any) -> None:
        if name in self._values:
            if self._values[name] is not value:
                raise NotStorable(f"two different values that are both called {name}")
            return
        self._values[name] = value
        if isinstance(value, ModuleType):
            if is_user_module(value.__name__):
                raise NotStorable(f"the local module {value.__name__}: import its names with `from`")
            self._imports[name] = f"{value.__name__}:"
        elif not (isinstance(value, type) or inspect.isroutine(value)):
            if is_secret_name(name):
                raise NotStorable(f"{name}, which may be a secret")
            self._constants[name] = self._encode(value)
        elif not (value.__module__ and is_user_module(value.__module__)):
            self._imports[name] = self.add(value)
        else:
            text, names = _read(value)
            self.is_masked |= MASK in text
            for used, used_value in _outer_values(value, names).items():
                self._add_global(used, used_value)
            self._definitions.append(text if name == value.__name__ else f"{text}{name} = {value.__name__}\n")

    def files(self) -> dict[str, bytes]:
        if not self._definitions:
            return {}
        names = json.dumps({"imports": self._imports, "constants": self._constants}, indent=1)
        code = "\n\n".join(["from __future__ import annotations\n", *self._definitions])
        return {self.CODE_FILE: code.encode(), _NAMES_FILE: names.encode()}

    @classmethod
    def load(
        cls, read: Callable[[str], bytes | None], import_name: _Resolver, decode: Callable[[Any], Any]
    ) -> _Resolver:
        """Run the stored definitions, and return a function that resolves the names that `add` gave."""
        module = ModuleType(f"tracebench_{_SEALED}")
        if code := read(cls.CODE_FILE):
            names = json.loads(read(_NAMES_FILE) or "")
            vars(module).update({name: import_name(each) for name, each in names["imports"].items()})
            vars(module).update({name: decode(each) for name, each in names["constants"].items()})
            sys.modules[module.__name__] = module  # Dataclasses look their module up.
            exec(compile(code, cls.CODE_FILE, "exec"), vars(module))

        def resolve(name: str) -> Any:
            origin, _, path = name.partition(":")
            return getattr(module, path) if origin == _SEALED else import_name(name)

        return resolve


def _attribute(holder: Any, name: str) -> Any:
    return getattr(holder, name, None)


@cache
def _read(definition: Any) -> tuple[str, list[str]]:
    """Return a definition's masked source, and the names in it."""
    try:
        text = textwrap.dedent(_imported_source(definition) or inspect.getsource(definition))
        names = [node.id for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name)]
    except (OSError, TypeError, SyntaxError):
        raise NotStorable(f"{definition.__name__}, whose source cannot be read") from None
    return mask_source(text.encode()).decode(), list(dict.fromkeys(names))


def _imported_source(definition: Any) -> str | None:
    """Cut a definition out of its module as that was imported. None if the import was not seen, as in a notebook."""
    definition = definition if isinstance(definition, type) else inspect.unwrap(definition)
    if (source := LoadedFiles.current().sources.get(inspect.getfile(definition))) is None:
        return None
    if isinstance(definition, type):
        classes = (each for each in ast.walk(ast.parse(source)) if isinstance(each, ast.ClassDef))
        starts = [first_line(each) for each in classes if each.name == definition.__name__]
    else:
        starts = [definition.__code__.co_firstlineno]
    if len(starts) != 1:  # `inspect` tells classes of the same name apart.
        return None
    lines = [f"{each}\n" for each in decode_source(source).split("\n")]
    return "".join(inspect.getblock(lines[starts[0] - 1 :]))


def _outer_values(definition: Any, names: list[str]) -> dict[str, Any]:
    """Return the values of those `names` that are globals or closure variables of a definition."""
    members = vars(definition).values() if isinstance(definition, type) else [definition]
    members = [getattr(each, "__func__", getattr(each, "fget", each)) for each in members]
    functions = [inspect.unwrap(each) for each in members if inspect.isfunction(each)]
    module = getattr(sys.modules.get(definition.__module__), "__dict__", {})
    scope = dict(functions[0].__globals__ if functions else module)
    local, outer = set[str](), set[str]()
    for function in functions:
        scope |= inspect.getclosurevars(function).nonlocals
        outer.update(function.__code__.co_freevars)
        for code in nested_code(function.__code__):
            local.update(code.co_varnames, code.co_cellvars)
            outer.update(code.co_names)
    return {name: scope[name] for name in names if name in scope and name not in local - outer}
