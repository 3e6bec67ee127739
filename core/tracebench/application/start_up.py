"""Starts a sealed application in the clean room.

The sealed files are laid out in a mirror of their recorded paths. Importing a sealed module then follows its import plan:
it runs the statements that the slice chose, and sets the recorded globals between them.
"""

import __future__

import ast
import asyncio
import inspect
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from tracebench.application.caches import UserCaches
from tracebench.process.mode import Mode
from tracebench.source import statements
from tracebench.source.bytecode import nested_code
from tracebench.source.importer import SealedImporter
from tracebench.source.ownership import SCRIPT
from tracebench.steps.context import position
from tracebench.text.safe_text import shorten

_MAX_COPIED_BYTES = 1 << 20
_WITHOUT_CACHE_STEPS = "tracebench/application/v1"


class StartUp(SealedImporter):
    """`description` is `application.json`, `trees` holds the sealed trees, and `assign` sets one recorded global."""

    def __init__(
        self, description: Mapping[str, Any], trees: Path, assign: Callable[[ModuleType, str], None]
    ) -> None:
        self._plans: Mapping[str, Any] = description["modules"]
        paths = {name: plan["file"] for name, plan in self._plans.items()}
        super().__init__({name: path and Mode.current().mirror_path(path) for name, path in paths.items()})
        self._initializers, self._assign = description["initializers"], assign
        self._aliases: Mapping[str, Mapping[str, list[str]]] = description.get("aliases", {})
        self._has_cache_steps = description["schema"] != _WITHOUT_CACHE_STEPS
        self.failures: list[str] = []
        """The statements that raised. Most do no harm, so they are shown only if a decision then raises."""
        self.cause: Exception | None = None
        """The first failure that may be this machine's fault, such as a missing package."""
        self._entered: list[object] = []
        """The initializers' results, which might close their resources if they were garbage-collected."""
        source = trees / description["code"]
        files = {path: trees / tree / "file" for path, tree in description["files"].items()}
        files |= {plan["file"]: source / plan["source"] for plan in self._plans.values() if plan["file"]}
        for path, sealed in files.items():
            mirrored = Path(Mode.current().mirror_path(os.path.normpath(f"/{path}")))
            mirrored.parent.mkdir(parents=True, exist_ok=True)
            if sealed.stat().st_size < _MAX_COPIED_BYTES:
                shutil.copyfile(sealed, mirrored)
            else:
                mirrored.symlink_to(sealed)
        os.makedirs(folder := Mode.current().mirror_path(description["folder"]), exist_ok=True)
        os.chdir(folder)

    def run(self) -> None:
        """Import the modules that had been imported when the application was recorded."""
        self.install()
        if SCRIPT in self._plans:
            del sys.modules[SCRIPT]
        for name in self._aliases.keys() - self._plans.keys():
            self._add_aliases(name, sys.modules.setdefault(name, ModuleType(name)))
        for name, plan in self._plans.items():
            if plan["imported"]:
                with self._noting_failure(name):
                    import_module(name)

    def _add_aliases(self, name: str, module: ModuleType) -> None:
        """Let a pickle find a class under its old name. The class is looked up late, since it may not exist yet."""

        def find(alias: str) -> Any:
            if alias not in self._aliases[name]:
                raise AttributeError(f"module {name!r} has no attribute {alias!r}")
            home, real_name = self._aliases[name][alias]
            return getattr(import_module(home), real_name)

        if name in self._aliases:
            vars(module)["__getattr__"] = find

    def initialize(self, loop: asyncio.AbstractEventLoop) -> None:
        """Call the functions that a server would call as it starts, such as a lifespan."""
        for module, name, parameters in self._initializers:
            with self._noting_failure(f"{module}.{name}"):
                values = vars(import_module(module))
                self._entered.append(result := values[name](*map(values.get, parameters)))
                if hasattr(result, "__aenter__"):
                    result = result.__aenter__()
                elif inspect.isasyncgen(result):
                    result = anext(result)
                if inspect.isawaitable(result):
                    loop.run_until_complete(result)
                elif hasattr(result, "__enter__"):
                    result.__enter__()

    def finish(self) -> None:
        """Note which modules start-up imported, and which are left for a decision to import."""
        self.modules = [sys.modules[name] for name in self._plans if name in sys.modules]
        for module in self.modules:
            self._watch_caches(module)
        self._late = [name for name in self._plans if name not in sys.modules]

    def forget_late_imports(self) -> None:
        for name in self._late:
            sys.modules.pop(name, None)

    def code(self, module: str, name: str, line: int) -> CodeType:
        """Compile a nested function. The nearest line is taken, since masking a secret may have moved it."""
        file = str(self.files[module])
        whole = compile(Path(file).read_bytes(), file, "exec", dont_inherit=True)
        candidates = (each for each in nested_code(whole) if each.co_qualname == name)
        return min(candidates, key=lambda each: abs(each.co_firstlineno - line))

    @contextmanager
    def _noting_failure(self, where: str) -> Iterator[None]:
        """Run start-up code outside any decision, and carry on if it raises."""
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

    def spec_of(self, name: str, file: str) -> ModuleSpec:
        spec = ModuleSpec(name, self, origin=file, is_package=file.endswith("/__init__.py"))  # type: ignore[arg-type]
        spec.has_location = True
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        plan, file = self._plans[module.__name__], str(module.__file__)
        module.__package__ = plan["package"]
        self._add_aliases(module.__name__, module)
        with self._noting_failure(module.__name__):
            tree = ast.parse(Path(file).read_bytes())
            module.__doc__ = ast.get_docstring(tree, clean=False)
            numbered, flags = statements.all_statements(tree), _future_flags(tree)
            for number in plan["bare"]:
                statements.strip_outer_decorators(numbered[number])
            for action in plan["start_up"]:
                if isinstance(action, str):
                    with self._noting_failure(f"{module.__name__}.{action}"):
                        self._assign(module, action)
                    continue
                node = statements.statement_part(numbered[action[0]], action[1])
                with self._noting_failure(f"line {node.lineno} of {os.path.basename(file)}"):
                    code = compile(ast.Module([node], []), file, "exec", flags, dont_inherit=True)
                    exec(code, vars(module))
        self._watch_caches(module)

    def _watch_caches(self, module: ModuleType) -> None:
        if self._has_cache_steps:
            UserCaches.current().watch(module)


def _future_flags(tree: ast.Module) -> int:
    """Each statement is compiled alone, so a `from __future__` import must be passed on as compiler flags."""
    futures = (each for each in tree.body if isinstance(each, ast.ImportFrom) and each.module == "__future__")
    return sum({getattr(__future__, alias.name).compiler_flag for each in futures for alias in each.names})
