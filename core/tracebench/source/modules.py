"""Reads the user's modules by name, and checks that their source still matches the code in memory."""

import ast
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from types import FunctionType
from typing import Any, Generic, TypeVar

from tracebench.source.bytecode import nested_code
from tracebench.source.loaded_files import LoadedFiles
from tracebench.source.masking import mask_source
from tracebench.source.ownership import SCRIPT, user_module_file, user_module_spec


class SourceModule:
    """One of the user's modules, which need not have been imported yet. A namespace package has no `file`."""

    def __init__(self, name: str, file: str | None) -> None:
        """Raise ValueError or SyntaxError if the source cannot be read."""
        if (source := LoadedFiles.current().source_of(file) if file else b"") is None:
            raise ValueError(f"{file} is missing, too large, or not Python source")
        self.name, self.file, self.source, self.tree = name, file, source, ast.parse(source)
        self.code = compile(self.tree, self.globals.get("__file__") or file or "", "exec", dont_inherit=True)
        self.is_package = not file or file.endswith("/__init__.py")
        package = name if self.is_package else name.rpartition(".")[0]
        self.package = str(self.globals.get("__package__") or package)
        suffix = "/__init__.py" if self.is_package else ".py"
        self.stored_path = name.replace(".", "/") + suffix if file else None

    @property
    def globals(self) -> dict[str, Any]:
        """Empty if the module has not been imported."""
        return vars(sys.modules[self.name]) if self.name in sys.modules else {}

    def mismatches(self, values: Mapping[str, Any], literals: Mapping[str, object]) -> Iterator[str]:
        """Yield a replay blocker if one of these globals differs from the source.

        Either the file was edited before TraceBench read it, or the job has changed one of the `literals`.
        """
        compiled, file = set(nested_code(self.code)), self.code.co_filename
        for name, value in list(values.items()):
            is_own_class = isinstance(value, type) and value.__module__ == self.globals.get("__name__")
            functions = map(_unwrapped, vars(value).values() if is_own_class else [value])
            codes = (each.__code__ for each in functions if type(each) is FunctionType)
            # An empty literal is a cache, and numbers are recorded with each call.
            literal = literals.get(name)
            is_comparable = literal and type(value) is type(literal) and not isinstance(value, int | float)
            is_edited = any(code.co_filename == file and code not in compiled for code in codes)
            if is_edited or (is_comparable and value != literal):
                yield f"the module {self.name}, whose {name} differs from its source file"
                return


def is_patch(value: object) -> bool:
    """Whether a value is one of TraceBench's wrappers around a function."""
    return type(value).__module__ == "tracebench.process.patches"


def _unwrapped(member: Any) -> Any:
    is_wrapper = type(member) in (staticmethod, classmethod) or is_patch(member)
    return member.__wrapped__ if is_wrapper else member


_Module = TypeVar("_Module", bound=SourceModule)


class ModuleReader(Generic[_Module]):
    """Finds and reads the user's modules, each once. `create` makes a module from its name and its file."""

    def __init__(self, create: Callable[[str, str | None], _Module]) -> None:
        self._create = create
        self._modules: dict[str, _Module | None] = {}
        self.blockers: list[str] = []

    def read(self, name: str) -> _Module | None:
        """Return None for a library's module. Do so too, and add a blocker, if the source cannot be read."""
        if name and name not in self._modules:
            self._modules[name] = None
            if name == SCRIPT and (file := user_module_file(sys.modules[SCRIPT])):
                self._read(name, file)
            elif spec := user_module_spec(name):
                self._read(name, os.path.abspath(spec.origin) if spec.has_location and spec.origin else None)
        return self._modules.get(name)

    def _read(self, name: str, file: str | None) -> None:
        try:
            self._modules[name] = self._create(name, file)
        except (ValueError, SyntaxError):
            self.blockers.append(f"the module {name}, whose source cannot be read")


def masked_files(modules: Collection[SourceModule]) -> tuple[dict[str, bytes], bool]:
    """Return the modules' masked source by stored path, and whether any of it had a secret."""
    files = {each.stored_path: mask_source(each.source) for each in modules if each.stored_path}
    return files, any(files[each.stored_path] != each.source for each in modules if each.stored_path)
