"""Starts a sealed application in the clean room: it imports the sealed modules, and runs only what the decision needs."""

import __future__

import ast
import asyncio
import inspect
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from tracebench.application.modules import SCRIPT
from tracebench.environment import statements
from tracebench.environment.code import codes_in
from tracebench.steps.files import Mirror
from tracebench.steps.tape import position
from tracebench.text.safe_text import shorten


class StartUp:
    """An import hook for the sealed modules. `assign` sets one recorded value in a module."""

    def __init__(
        self, description: Mapping[str, Any], trees: Path, assign: Callable[[ModuleType, str], None]
    ) -> None:
        self._modules: Mapping[str, Any] = description["modules"]
        self._initializers, self._assign = description["initializers"], assign
        self.failures: list[str] = []
        """The statements that raised. Most do no harm, so they are shown only if a decision then raises."""
        self._entered: list[object] = []
        source = trees / description["code"]
        files = {path: trees / tree / "file" for path, tree in description["files"].items()}
        files |= {each["file"]: source / each["source"] for each in self._modules.values() if each["file"]}
        for path, sealed in files.items():
            (copy := Path(Mirror.of(os.path.normpath(f"/{path}")))).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(sealed, copy) if sealed.stat().st_size < 1 << 20 else copy.symlink_to(sealed)
        os.makedirs(folder := Mirror.of(description["folder"]), exist_ok=True)
        os.chdir(folder)

    def run(self) -> None:
        sys.meta_path.insert(0, self)
        if SCRIPT in self._modules:
            del sys.modules[SCRIPT]
        for name, each in self._modules.items():
            if each["imported"]:
                with self._tolerating(name):
                    import_module(name)

    def initialize(self, loop: asyncio.AbstractEventLoop) -> None:
        """Call the functions that a server would call as it starts, such as a lifespan."""
        for module, name, parameters in self._initializers:
            with self._tolerating(f"{module}.{name}"):
                values = vars(import_module(module))
                self._entered.append(result := values[name](*map(values.get, parameters)))
                if hasattr(result, "__aenter__") or inspect.isasyncgen(result):
                    result = result.__aenter__() if hasattr(result, "__aenter__") else anext(result)
                if inspect.isawaitable(result):
                    loop.run_until_complete(result)
                elif hasattr(result, "__enter__"):
                    result.__enter__()

    def finish(self) -> None:
        self.modules = [sys.modules[name] for name in self._modules if name in sys.modules]
        self._late = [name for name in self._modules if name not in sys.modules]

    def forget_late_imports(self) -> None:
        for name in self._late:
            sys.modules.pop(name, None)

    def code(self, module: str, name: str, line: int) -> CodeType:
        file = Mirror.of(self._modules[module]["file"])
        whole = compile(Path(file).read_bytes(), file, "exec", dont_inherit=True)
        named = (each for each in codes_in(whole) if each.co_qualname == name)
        return min(
            named, key=lambda each: abs(each.co_firstlineno - line)
        )  # Masking a secret may move a line.

    @contextmanager
    def _tolerating(self, where: str) -> Iterator[None]:
        token = position.set(None)
        try:
            yield
        except (ImportError, MemoryError) as error:
            self.failures.insert(0, f"{where} raised {shorten(repr(error), 200)}")
            self.cause = self.cause or error
        except BaseException as error:
            self.failures.append(f"{where} raised {shorten(repr(error), 200)}")
        finally:
            position.reset(token)

    cause: Exception | None = None
    """The first failure that may be this machine's fault."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if (found := self._modules.get(name)) is None:
            return None
        file = found["file"] and Mirror.of(found["file"])
        spec = ModuleSpec(name, self, origin=file, is_package=not file or file.endswith("/__init__.py"))  # type: ignore[arg-type]
        spec.has_location = bool(file)
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        found = self._modules[module.__name__]
        if not found["file"]:
            return
        module.__package__, file = found["package"], str(module.__file__)
        with self._tolerating(module.__name__):
            tree = ast.parse(Path(file).read_bytes())
            module.__doc__, every = ast.get_docstring(tree, clean=False), statements.numbered(tree)
            for number in found["bare"]:
                statements.without_outer_decorators(every[number])
            futures = (
                each for each in tree.body if isinstance(each, ast.ImportFrom) and each.module == "__future__"
            )
            flags = sum(
                {getattr(__future__, name.name).compiler_flag for each in futures for name in each.names}
            )
            for item in found["start_up"]:
                if isinstance(item, str):
                    with self._tolerating(f"{module.__name__}.{item}"):
                        self._assign(module, item)
                    continue
                node = statements.runnable(every[item[0]], item[1])
                with self._tolerating(f"line {node.lineno} of {os.path.basename(file)}"):
                    exec(
                        compile(ast.Module([node], []), file, "exec", flags, dont_inherit=True), vars(module)
                    )
