"""The user's own modules that a model needs: finding them, sealing their source, and importing it in a replay."""

import ast
import dis
import gc
import io
import json
import logging
import os
import sys
import tokenize
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import resolve_name, spec_from_file_location
from inspect import getattr_static
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from tracebench.environment.installed import installed_paths, is_below
from tracebench.process import known_secrets
from tracebench.store import versions
from tracebench.text.safe_text import MASK, is_secret, is_secret_name

INDEX = "code.json"
_MOST_OBJECTS = 5_000_000
_SIZE_LIMIT = 16 << 20
_SCRIPTS = ("__main__", "__mp_main__")
_PATCHES = "tracebench.process.patches"
_DYNAMIC_IMPORTS = {"import_module", "__import__"}
_NO_CODE = {str, bytes, int, float, bool, type(None)}


@cache
def is_own_file(file: str) -> bool:
    return not is_below(os.path.realpath(file), installed_paths())


def spec_of(name: str) -> ModuleSpec | None:
    """Where a module of the user's is, whether or not it has been imported. Nothing is imported to find out."""
    if name in _SCRIPTS:
        return None
    if name in sys.modules:
        spec = getattr_static(sys.modules[name], "__spec__", None)
    elif "." not in name:
        spec = next(filter(None, (finder.find_spec(name, None) for finder in list(sys.meta_path))), None)
    else:
        parent = spec_of(name.rpartition(".")[0])
        spec = parent and PathFinder.find_spec(name, parent.submodule_search_locations or [])
    if not isinstance(spec, ModuleSpec):
        return None
    place = spec.origin if spec.has_location else next(iter(spec.submodule_search_locations or ()), None)
    return spec if place and is_own_file(place) else None


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from codes_in(inner)


def _imports(code: CodeType, package: str) -> Iterator[str]:
    """The modules that code imports, at its top or inside its functions."""
    for each in codes_in(code):
        steps = [step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]
        for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                with suppress(ImportError):
                    module = resolve_name("." * level.argval + step.argval, package)
                    yield from (module, *(f"{module}.{name}" for name in names.argval or ()))
        if _DYNAMIC_IMPORTS.intersection(each.co_names):  # It could name any of them.
            yield from list(sys.modules)


class SealedCode:
    """The source of the user's modules that one model needs. `blockers` name what could not be sealed."""

    def __init__(self, model: object) -> None:
        self.files: dict[str, bytes] = {}
        self.blockers: list[str] = []
        self.is_masked = False
        self.unimportable: list[str] = []
        """The script's own classes and functions, and others that only cloudpickle can save."""
        self.modules: dict[str, str | None] = {}
        """The file of each, or None for a namespace package."""
        self.words: set[str] = set()
        """The names and texts in that code."""
        self._literals: dict[str, dict[str, object]] = {}
        self._asked: set[str] = set()
        self._walk(model)
        if self.modules:
            self.files[INDEX] = json.dumps(
                {"schema": versions.newest(versions.CODE), "modules": self.modules}, sort_keys=True
            ).encode()

    def numbers(self) -> dict[str, dict[str, object]]:
        """The modules' top-level numbers that their source does not state, such as a threshold that the job has set."""
        found = {
            module: {
                name: value
                for name, value in list(vars(sys.modules[module]).items())
                if is_number(value)
                and (name not in literals or literals[name] != value)
                and not is_secret_name(name)
            }
            for module, literals in self._literals.items()
            if module in sys.modules
        }
        return {module: values for module, values in found.items() if values}

    def tables(self) -> list[object]:
        """The modules' other top-level data. A name that the source sets to an empty literal is a cache, and is left out."""
        return [
            value
            for module, literals in self._literals.items()
            for name, value in list(vars(sys.modules[module]).items() if module in sys.modules else ())
            if not name.startswith("__")
            and literals.get(name, True)
            and (
                isinstance(value, str | list | tuple | dict | set)
                or (hasattr(type(value), "shape") and not is_number(value))
            )
        ]

    def _walk(self, model: object) -> None:
        """Follow all that the model refers to, as far as classes and functions that can be imported."""
        waiting, seen = [model], dict[int, object]()
        while waiting and len(seen) < _MOST_OBJECTS:
            if type(each := waiting.pop()) in _NO_CODE or id(each) in seen:
                continue
            seen[id(each)], kind = each, type(each)
            if issubclass(kind, ModuleType):
                self._add(getattr_static(each, "__name__", ""))
            elif kind is FunctionType or issubclass(kind, type):
                waiting += self._definition(each)
            elif kind.__module__ == _PATCHES:
                waiting.append(getattr(each, "__wrapped__", None))
            elif not issubclass(kind, logging.Logger | FrameType):
                waiting += (kind, *gc.get_referents(each))
        if waiting:
            self.blockers.append(f"the code of a model of over {_MOST_OBJECTS:,} objects")

    def _definition(self, definition: Any) -> list[object]:
        """Seal a class's or a function's module. If a pickle holds it whole, return what it refers to."""
        name = str(definition.__module__)
        module = sys.modules.get(name)
        if isinstance(definition, type):
            self._add(name)
            is_importable = name not in _SCRIPTS and getattr(module, definition.__name__, None) is definition
            is_librarys = module is not None and name not in (*_SCRIPTS, *self.modules)
            if (
                is_importable
                or is_librarys
                or (
                    module is None
                    and not any(type(each) is FunctionType for each in vars(definition).values())
                )
            ):
                return []
            self.unimportable.append(definition.__name__)
            return [*definition.__bases__, *vars(definition).values()]
        kept = [definition.__closure__, definition.__defaults__, definition.__kwdefaults__]
        if name not in _SCRIPTS and (
            definition.__code__.co_filename.startswith("<")
            or not is_own_file(definition.__code__.co_filename)
        ):
            return [*kept, vars(definition).get("__wrapped__")]
        if module is not None and name not in _SCRIPTS and definition.__globals__ is vars(module):
            self._add(name)
            return kept
        self.unimportable.append(definition.__name__)
        self._note_words(definition.__code__)
        for imported in _imports(definition.__code__, definition.__globals__.get("__package__") or ""):
            self._add(imported)
        return kept + [
            definition.__globals__.get(used)
            for code in codes_in(definition.__code__)
            for used in code.co_names
        ]

    def _note_words(self, code: CodeType) -> None:
        for each in codes_in(code):
            self.words.update(each.co_names, (text for text in each.co_consts if isinstance(text, str)))

    def _add(self, name: str) -> None:
        if not name or name in self._asked:
            return
        self._asked.add(name)
        if (spec := spec_of(name)) is None:
            return
        self._add(name.rpartition(".")[0])
        if not spec.has_location or not spec.origin:
            self.modules[name] = None
            return
        try:
            if not spec.origin.endswith(".py") or os.path.getsize(spec.origin) > _SIZE_LIMIT:
                raise ValueError
            tree = ast.parse(source := Path(spec.origin).read_bytes())
            code = compile(tree, spec.origin, "exec", dont_inherit=True)
        except (OSError, ValueError, SyntaxError):
            self.blockers.append(f"the module {name}, whose source cannot be read")
            return
        self._literals[name] = _literals(tree)
        self._note_words(code)
        if name in sys.modules and (changed := changed_name(sys.modules[name], code, self._literals[name])):
            self.blockers.append(f"the module {name}, whose {changed} is not what its file now says")
        file = name.replace(".", "/") + (".py" if spec.submodule_search_locations is None else "/__init__.py")
        self.modules[name], self.files[file] = file, masked_source(source)
        self.is_masked |= self.files[file] != source
        for imported in _imports(code, spec.parent or ""):
            self._add(imported)


def is_number(value: object) -> bool:
    return type(value) in (bool, int, float) or (
        type(value).__module__ == "numpy" and getattr(value, "ndim", 1) == 0 and hasattr(value, "item")
    )


def _literals(tree: ast.Module) -> dict[str, object]:
    """The top-level names that are assigned once, to a literal."""
    stores = [
        node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    ]
    found: dict[str, object] = {}
    for node in tree.body:
        if not isinstance(
            node, ast.FunctionDef | ast.ClassDef
        ):  # A table may be filled in as the module is imported.
            for use in ast.walk(node):
                if isinstance(use, ast.Subscript | ast.Attribute) and isinstance(use.value, ast.Name):
                    found.pop(use.value.id, None)
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if isinstance(target, ast.Name) and stores.count(target.id) == 1:
                with suppress(ValueError, TypeError):
                    found[target.id] = ast.literal_eval(node.value)
    return found


def changed_name(module: ModuleType, code: CodeType, literals: Mapping[str, object]) -> str | None:
    """A name that differs between a module in memory and its file: the file was edited, or the job changed the name."""
    compiled = set(codes_in(code))
    for name, value in list(vars(module).items()):
        is_own_class = isinstance(value, type) and value.__module__ == module.__name__
        for each in vars(value).values() if is_own_class else [value]:
            is_wrapped = type(each) in (staticmethod, classmethod) or type(each).__module__ == _PATCHES
            function = each.__wrapped__ if is_wrapped else each
            if (
                type(function) is FunctionType
                and function.__code__.co_filename == code.co_filename
                and function.__code__ not in compiled
            ):
                return name
        # An empty literal is a cache. Numbers are recorded with each call.
        stated = literals.get(name)
        if stated and type(value) is type(stated) and not isinstance(value, int | float) and value != stated:
            return name
    return None


def masked_source(source: bytes) -> bytes:
    """The source with its secrets masked. Only strings and comments change, so that it still runs."""
    encoding = tokenize.detect_encoding(io.BytesIO(source).readline)[0]
    text = source.decode(encoding)
    tokens, secrets = list(tokenize.generate_tokens(io.StringIO(text).readline)), {}
    for at, token in enumerate(tokens):
        if token.type == tokenize.STRING and is_secret(
            _name_before(tokens[max(0, at - 4) : at]), token.string.strip("'\"")
        ):
            secrets[token.start] = token, repr(MASK)
            known_secrets.remember(token.string.strip("'\""))
        elif tokenize.tok_name[token.type] in ("STRING", "COMMENT", "FSTRING_MIDDLE"):
            secrets[token.start] = token, known_secrets.masked(token.string)
    starts = [0]
    for line in io.StringIO(text):
        starts.append(starts[-1] + len(line))
    for token, masked in reversed(secrets.values()):
        if masked != token.string:
            start = starts[token.start[0] - 1] + token.start[1]
            text = text[:start] + masked + text[start + len(token.string) :]
    return text.encode(encoding)


def _name_before(before: Sequence[tokenize.TokenInfo]) -> str:
    """The name of the value that follows, as in `API_KEY = `, `API_KEY: str = `, `"password": ` or `getenv("API_KEY", `."""
    words = ["", "", "", "", *(token.string.strip("'\"") for token in before)]
    if words[-1] == "," and words[-4] in ("get", "getenv", "setdefault"):
        return words[-2]
    return words[-4 if words[-3] == ":" else -2] if words[-1] in ("=", ":") else ""


def load_sealed_code(folder: Path) -> None:
    """From now on the sealed modules are imported from this folder, before any others of their names."""
    modules = json.loads((folder / INDEX).read_bytes())["modules"]

    class Finder:
        @staticmethod
        def find_spec(
            name: str, path: Sequence[str] | None = None, target: object = None
        ) -> ModuleSpec | None:
            if name not in modules:
                return None
            return (
                spec_from_file_location(name, folder / modules[name])
                if modules[name]
                else ModuleSpec(name, None, is_package=True)
            )

    sys.meta_path.insert(0, Finder)


def is_own(value: object) -> bool:
    """Whether an object's class is the user's own, and not a library's."""
    name = type(value).__module__
    return name in _SCRIPTS or name not in sys.modules or spec_of(name) is not None
