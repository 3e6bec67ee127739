"""Collects the user's modules that a pickled model needs, since a pickle holds only the names of its classes."""

import ast
import gc
import json
import logging
import sys
from contextlib import suppress
from inspect import getattr_static
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from tracebench.source.bytecode import DYNAMIC_IMPORTS, imports_in, nested_code
from tracebench.source.importer import SealedImporter
from tracebench.source.modules import ModuleReader, SourceModule, is_patch, masked_files
from tracebench.source.ownership import SCRIPT, canonical_name, is_user_file
from tracebench.store import versions
from tracebench.text.safe_text import is_secret_name

CODE_INDEX = "code.json"
_MAX_OBJECTS = 5_000_000
_SCALARS = {str, bytes, int, float, bool, type(None)}


class ModelCode:
    """The modules that define a model's objects, and all that they import. `blockers` name what cannot be stored."""

    def __init__(self, model: object) -> None:
        self._reader = ModuleReader(SourceModule)
        self.blockers = self._reader.blockers
        self.modules: dict[str, SourceModule] = {}
        self.unimportable: list[str] = []
        """The classes and functions that only cloudpickle can save, such as those of the script itself."""
        self.words: set[str] = set()  # The names and string constants in the code.
        self._literals: dict[str, dict[str, object]] = {}
        self._visited: set[str] = set()
        self._walk(model)
        self.files, self.is_masked = masked_files(self.modules.values())
        if self.modules:
            paths = {name: module.stored_path for name, module in self.modules.items()}
            index = {"schema": versions.newest(versions.CODE), "modules": paths}
            self.files[CODE_INDEX] = json.dumps(index, sort_keys=True).encode()

    def numbers(self) -> dict[str, dict[str, object]]:
        """Return the global numbers that the source does not state, such as a threshold that the job has set."""
        numbers: dict[str, dict[str, object]] = {}
        for module, literals in self._literals.items():
            for name, value in list(self.modules[module].globals.items()):
                if is_number(value) and literals.get(name) != value and not is_secret_name(name):
                    numbers.setdefault(module, {})[name] = value
        return numbers

    def tables(self) -> list[object]:
        """Return the global strings, containers and arrays. One that starts as an empty literal is a cache, and is left out."""
        return [
            value
            for module, literals in self._literals.items()
            for name, value in list(self.modules[module].globals.items())
            if not name.startswith("__") and literals.get(name, True) and _is_table(value)
        ]

    def _walk(self, model: object) -> None:
        """Follow the model's references, and stop at classes and functions that can be imported."""
        waiting, visited = [model], dict[int, object]()
        while waiting and len(visited) < _MAX_OBJECTS:
            value: Any = waiting.pop()
            if (kind := type(value)) in _SCALARS or id(value) in visited:
                continue
            visited[id(value)] = value
            if issubclass(kind, ModuleType):
                self._add_module(getattr_static(value, "__name__", ""))
            elif issubclass(kind, type):
                waiting += self._add_class(value)
            elif kind is FunctionType:
                waiting += self._add_function(value)
            elif is_patch(value):
                waiting.append(getattr(value, "__wrapped__", None))
            elif not issubclass(kind, logging.Logger | FrameType):
                waiting += (kind, *gc.get_referents(value))
        if waiting:
            self.blockers.append(f"the code of a model of over {_MAX_OBJECTS:,} objects")

    def _add_class(self, cls: type) -> list[object]:
        """Add a class's module. If a pickle has to copy the class whole, return the objects that it refers to."""
        self._add_module(name := canonical_name(cls.__module__))
        if (module := sys.modules.get(name)) is None:
            is_copied = any(type(each) is FunctionType for each in vars(cls).values())
        else:
            is_hidden = name in self.modules and getattr(module, cls.__name__, None) is not cls
            is_copied = name == SCRIPT or is_hidden
        if not is_copied:
            return []
        self.unimportable.append(cls.__name__)
        return [*cls.__bases__, *vars(cls).values()]

    def _add_function(self, function: FunctionType) -> list[object]:
        """Add a function's module, and return the objects that the function refers to."""
        name, code = canonical_name(function.__module__), function.__code__
        references: list[object] = [function.__closure__, function.__defaults__, function.__kwdefaults__]
        if name != SCRIPT:
            if code.co_filename.startswith("<") or not is_user_file(code.co_filename):
                return [*references, vars(function).get("__wrapped__")]
            if (module := sys.modules.get(name)) is not None and function.__globals__ is vars(module):
                self._add_module(name)
                return references
        self.unimportable.append(function.__name__)
        self._add_code(code, function.__globals__.get("__package__") or "")
        names = (used for each in nested_code(code) for used in each.co_names)
        return [*references, *map(function.__globals__.get, names)]

    def _add_module(self, name: str) -> None:
        """The script is never stored, since importing it would run the job again."""
        if name in self._visited or name == SCRIPT:
            return
        self._visited.add(name)
        if (module := self._reader.read(name)) is None:
            return
        self._add_module(name.rpartition(".")[0])
        self.modules[name] = module
        if module.file:
            self._literals[name] = _literals(module.tree)
            self.blockers += module.mismatches(module.globals, self._literals[name])
            self._add_code(module.code, module.package)

    def _add_code(self, code: CodeType, package: str) -> None:
        """Note the words in some code, and add the modules that it imports."""
        for module, name in imports_in(code, package):
            self._add_module(module)
            if name:
                self._add_module(f"{module}.{name}")
        for each in nested_code(code):
            self.words.update(each.co_names, (text for text in each.co_consts if isinstance(text, str)))
            if DYNAMIC_IMPORTS.intersection(each.co_names):
                for module in list(sys.modules):
                    self._add_module(module)


def is_number(value: object) -> bool:
    """A NumPy scalar counts too."""
    return type(value) in (bool, int, float) or (
        type(value).__module__ == "numpy" and getattr(value, "ndim", 1) == 0 and hasattr(value, "item")
    )


def _is_table(value: object) -> bool:
    is_array = hasattr(type(value), "shape") and not is_number(value)
    return is_array or isinstance(value, str | list | tuple | dict | set)


def _literals(tree: ast.Module) -> dict[str, object]:
    """Return the globals that are assigned exactly once, to a literal."""
    names = (node for node in ast.walk(tree) if isinstance(node, ast.Name))
    assigned = [node.id for node in names if isinstance(node.ctx, ast.Store)]
    literals: dict[str, object] = {}
    for node in tree.body:
        if not isinstance(node, ast.FunctionDef | ast.ClassDef):
            for use in ast.walk(node):  # A later statement may fill a table in, as `RATES["a"] = 1` does.
                if isinstance(use, ast.Subscript | ast.Attribute) and isinstance(use.value, ast.Name):
                    literals.pop(use.value.id, None)
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if isinstance(target, ast.Name) and assigned.count(target.id) == 1:
                with suppress(ValueError, TypeError):
                    literals[target.id] = ast.literal_eval(node.value)
    return literals


def install_model_code(folder: Path) -> None:
    """In a replay, import a model's modules from the folder that holds its `ModelCode.files`."""
    paths = json.loads((folder / CODE_INDEX).read_bytes())["modules"]
    SealedImporter({name: path and str(folder / path) for name, path in paths.items()}).install()
