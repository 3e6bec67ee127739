"""Seals an application for one decision function, and says at each call what state it is in."""

import inspect
import json
import logging
import os
import re
import sys
import threading
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

from tracebench import versions
from tracebench.application import modules, reads, slicing
from tracebench.application.modules import Module, module_name
from tracebench.application.slicing import Slice
from tracebench.application.state import ABSENT, FUNCTION, Root
from tracebench.capsule.format import objects, payloads
from tracebench.capsule.format.manifest import Part
from tracebench.capture.interface import ModelKind
from tracebench.capture.pins import Pin
from tracebench.capture.session import Session
from tracebench.environment import code, sources, statements
from tracebench.environment.variables import variables_for
from tracebench.evidence.record import Component
from tracebench.safe_text import counted, one_line, shorten
from tracebench.steps.functions import ids_of_held, step_codes
from tracebench.steps.tape import unrecorded

ENTRY = "<entry>"
"""Stands for a module in the names of the decision's own function, and of the arguments that are not data."""
_MOST_PASSES = 5
_SHORT_TEXT = 24
_DRAWING = {
    "random",
    "rand",
    "randn",
    "randint",
    "choice",
    "sample",
    "shuffle",
    "multinomial",
    "normal",
    "uniform",
}
Key = tuple[str, str]


@dataclass(frozen=True, eq=False)
class Sealed:
    """An application's stored parts. It is the same object for as long as they stay the same."""

    parts: Mapping[Component, tuple[Part, ...]]
    blockers: tuple[str, ...]
    shared: Mapping[Key, bytes]
    """The values that are sealed with it."""
    words: frozenset[Any]


class Moment(NamedTuple):
    """An application as a decision found it."""

    sealed: Sealed
    values: Mapping[Key, bytes]
    own: bytes
    """The values that go into the decision's entry."""
    pins: tuple[Pin, ...]
    blockers: tuple[str, ...]
    may_draw: bool
    pinned: frozenset[int]
    """The ids of the models that `pins` are of."""
    held: frozenset[int]


def _encoded(values: Mapping[Key, bytes]) -> bytes:
    return payloads.encode([[*key, data] for key, data in values.items()]) if values else b""


class Application:
    """The code, start-up and state that one function's decisions depend on."""

    def __init__(self, function: Callable[..., Any], session: Session) -> None:
        self._function, self._session, self._lock = function, session, threading.RLock()
        self.words: set[Any] = set()
        self.written: set[str] = set()
        self._texts: set[Any] = set()
        self._files: list[str] = []
        """The sealed files' texts."""
        self._running: dict[str, int] | None = None
        self._roots: dict[Key, Root] = {}
        self._namespaces: list[tuple[dict[str, Any], str, Root]] = []
        self._extra: set[Key] = set()
        """What only running it has shown to be needed: the classes of its values, and the modules of its models."""
        self._moment: Moment | None = None
        self._stamp: object = None
        self._environment: dict[Any, Any] = {}

    def is_sealed(self, value: object, is_key: bool = False) -> bool:
        if not isinstance(value, str | int | float):
            return False
        if value in (self.words if is_key else self._texts) or value in ("", 0, 1):
            return True
        if len(text := str(value)) > _SHORT_TEXT:
            return any(text in each for each in self._files)
        return any(
            text in each and re.search(rf"(?<![\w.]){re.escape(text)}(?!\w)", each) for each in self._files
        )

    def model(self, value: object) -> tuple[ModelKind, Pin] | None:
        return self._session.models.pinned(value)

    def described(self, value: object) -> tuple[str, dict[str, Any]] | None:
        for name, each in list(self._session.steps.installed.items()):
            if (description := each.describe(value)) is not None:
                return name, description
        return None

    def _sources_stamp(self) -> object:
        return sources.revision[0], len(objects.own_classes), len(self._extra)

    def now(self, held: Mapping[str, Any]) -> Moment:
        """The application as it is. `held` has the call's arguments that are not data, such as `self`."""
        moment = self._moment
        if moment and not held and self._stamp == self._sources_stamp() and not self._changed():
            return moment
        with self._lock, unrecorded():
            if (
                self._moment is None
                or self._stamp != self._sources_stamp()
                or self._environment != _environ()
            ):
                self._seal(held)
            assert self._moment
            for key, root in list(self._roots.items()):
                value = root.value if root.is_local else vars(sys.modules[key[0]]).get(key[1], ABSENT)
                if key[0] == ENTRY and key[1]:
                    value = held.get(key[1], ABSENT)
                if value is not root.value or root.has_changed():
                    self._roots[key] = root = Root(self, value, root.label, root.is_local)
                    self._extra |= root.needs - self._needed
            for name in held:
                if (ENTRY, name) not in self._roots:
                    self._extra.add((ENTRY, name))
            if self._stamp != self._sources_stamp():
                self._seal(held)
            return self._note(self._moment.sealed)

    def _changed(self) -> bool:
        for namespace, name, root in self._namespaces:
            if namespace.get(name, ABSENT) is not root.value or root.has_changed():
                return True
        return self._environment != _environ()

    def _note(self, sealed: Sealed) -> Moment:
        roots = self._roots
        self._namespaces = [
            ({name: root.value} if root.is_local else vars(sys.modules[module]), name, root)
            for (module, name), root in roots.items()
        ]
        values = {key: root.data for key, root in roots.items() if root.node}
        models = [each for root in roots.values() for each in root.models]
        blockers = tuple(
            f"the {kind} in {shorten(label, 40)}, which no start-up builds"
            for root in roots.values()
            if root.is_local
            for label, kind in root.unkept
            if label in self.words or label == root.label or label in self._closed_over
        )
        may_draw = bool(_DRAWING & self.words) or any(kind.may_draw for _, kind, _ in models)
        held = ids_of_held(root.value for root in roots.values())
        pins = tuple(dict.fromkeys(pin for *_, pin in models))
        self._moment = Moment(
            sealed,
            values,
            _own(values, sealed),
            pins,
            blockers,
            may_draw,
            frozenset(id(model) for model, *_ in models),
            held,
        )
        return self._moment

    def after(self, moment: Moment, called: Collection[Pin], held: Mapping[str, Any]) -> Moment:
        """The moment again, with the code that the decision imported, or turned out to need, as it ran."""
        for pin in called:
            self._extra.update((name, "def") for name in (pin.code.modules if pin.code else ()))
        if self._stamp == self._sources_stamp():
            return moment
        with self._lock, unrecorded():
            self._seal(held)
            assert self._moment
            values = {**self._moment.values, **moment.values}
            return moment._replace(sealed=self._moment.sealed, own=_own(values, self._moment.sealed))

    def _seal(self, held: Mapping[str, Any]) -> None:
        if self._running is None:  # Later, a script has gone on into its batch.
            self._running = modules.running_lines()
        self._environment, loaded = dict(_environ()), _Loader(self._running, self._step_lines())
        names = self._session.settings.known_names()
        for _ in range(_MOST_PASSES):
            known = len(self.words), len(self._texts), len(self._files), len(self.written)
            sliced = self._slice(loaded, held)
            packages = {name.partition(".")[0] for _, each in sliced.start_up() for name, _ in each.imports}
            packages |= {
                part for each in packages for part in each.split("_")[1:]
            }  # As in `langchain_openai`.
            variables = variables_for(sliced.words, packages - sliced.modules.keys())
            places = [str(root.value) for root in self._roots.values() if isinstance(root.value, str | Path)]
            found = reads.Reads(sliced, [*places, *variables.values()], names)
            files, blockers = self._contents(found)
            self.words |= sliced.words
            self.written |= sliced.written
            self._texts |= found.texts | self.words | {*variables.values()}
            texts = [each for each in files.values() if isinstance(each, bytes) and b"\0" not in each]
            self._files = list(
                dict.fromkeys([*self._files[-64:], *(each.decode(errors="replace") for each in texts)])
            )
            if known == (len(self.words), len(self._texts), len(self._files), len(self.written)):
                break
        self._stamp = self._sources_stamp()
        self._note(self._store(sliced, variables, found, files, [*loaded.blockers, *blockers]))

    def _step_lines(self) -> dict[str, set[int]]:
        codes = list(step_codes)
        for module in sources.own_modules():
            for value in list(vars(module).values()):
                for each in list(self._session.steps.installed.values()):
                    functions = (inspect.unwrap(function) for function in each.step_functions(value))
                    codes += [function.__code__ for function in functions if hasattr(function, "__code__")]
        lines: dict[str, set[int]] = {}
        for each_code in codes:
            lines.setdefault(os.path.abspath(each_code.co_filename), set()).add(each_code.co_firstlineno)
        return lines

    def _slice(self, loaded: "_Loader", held: Mapping[str, Any]) -> Slice:
        self._roots, self._closed_over = {}, set[str]()

        def take(key: Key, root: Root) -> None:
            self._roots[key] = root
            for module, name in root.needs:
                need(module, name)
            for function in root.functions:
                self._closed_over.update(function.__code__.co_freevars)
                if module_found := sliced.module(module_name(function.__globals__["__name__"])):
                    sliced.follow(module_found, slicing.local_definition(module_found, function))
            for *_, pin in root.models:
                for module in pin.code.modules if pin.code else ():
                    sliced.need_definitions(module)

        def need(module: str, name: str) -> None:
            self._needed.add((module, name))
            if name == "def":
                sliced.need_definitions(module)
            elif name == "*":
                sliced.hold(module)
            elif module != ENTRY:
                sliced.need(module, name)

        def keep(module: Module, name: str) -> bool:
            value = module.values.get(name, ABSENT)
            if not module.values or name.startswith("__") or (value is ABSENT and name not in self.written):
                return False
            take((module.name, name), root := Root(self, value, name))
            return root.node is not None and root.is_whole

        sliced, self._needed = Slice(loaded, keep), set[Key]()
        inner = inspect.unwrap(self._function)
        if type(inner) is FunctionType:
            name = module_name(inner.__globals__["__name__"])
            if home := loaded(name):
                loaded.make_bare(home, inner.__code__.co_firstlineno)
            else:
                loaded.blockers[f"the source of {inner.__name__}, which is in no file of the job's"] = None
        take((ENTRY, ""), Root(self, self._function, FUNCTION, is_local=True))
        for name, value in held.items():
            take((ENTRY, name), Root(self, value, name, is_local=True))
        sliced.settle()
        deciding = {getattr(inner, "__name__", ""), *_called_by(sliced)}
        for module, name in list(self._extra):
            need(module, name)
        for each in list(objects.own_classes):
            module, _, name = each.partition(":")
            if module in sys.modules and "<locals>" not in name:  # Only a step's own code may mention it.
                need(module, name.partition(".")[0])
        sliced.settle()
        unbuilt = [
            label
            for (module, name), root in self._roots.items()
            for label, _ in (() if root.is_local else root.unkept)
            if label != name or _starts_as_none(sliced.modules[module], name)
        ]
        sliced.add_initializers(unbuilt, deciding)
        return sliced

    def _contents(self, found: reads.Reads) -> tuple[dict[str, Path | bytes], list[str]]:
        files, blockers = {}, []
        for path, component in found.sealed.items():
            try:
                files[path] = reads.content_of(path, component)
            except OSError:
                blockers.append(
                    f"the file {os.path.basename(path)}, which has changed or gone since it was read"
                )
        return files, blockers

    def _store(
        self,
        sliced: Slice,
        variables: Mapping[str, str],
        found: reads.Reads,
        files: Mapping[str, Path | bytes],
        blockers: list[str],
    ) -> Sealed:
        store, parts = self._session.pins.store, dict[Component, list[Part]]()
        source = {
            _sealed_name(module): code.masked_source(module.source)
            for module in sliced.modules.values()
            if module.file
        }
        is_masked = any(
            source[_sealed_name(each)] != each.source for each in sliced.modules.values() if each.file
        )
        if is_masked:
            _warn_of_secret()
        for module in sliced.modules.values():
            if name := module.edited([name for each, name in sliced.needed if each == module.name]):
                blockers.append(f"the module {module.name}, whose {name} is not what its file says")
        names = shorten(", ".join(sorted(sliced.modules)))
        own = store(Component.MODEL, f"the application's code: {names}", source or {"empty": b""})
        parts[Component.MODEL] = [
            own.model_copy(update={"warning": "secrets in its source were masked" if is_masked else None})
        ]
        places = {}
        for path, content in files.items():
            name = os.path.basename(path)
            part = store(found.sealed[path], f"{name}, as it was read", {"file": content})
            parts.setdefault(found.sealed[path], []).append(part)
            places[path] = part.tree
        for path in found.data[:5]:
            name = one_line(os.path.basename(path))
            why = f"the data file {name} ({reads.digest_of(path)}), which may hold personal data"
            blockers.append(f"{why}: read it in a @tracebench.step, or list it under names.config.artifacts")
        shared = {key: root.data for key, root in self._roots.items() if root.node and not root.is_private}
        description = {
            "schema": versions.newest(versions.APPLICATION),
            "code": own.tree,
            "modules": {
                name: {
                    "source": _sealed_name(module) if module.file else None,
                    "file": module.file,
                    "package": module.package,
                    "imported": bool(module.values),
                    "bare": module.bare,
                    "start_up": sliced.plan(
                        name,
                        [each for (at, each), built in sliced.needed.items() if at == name and not built],
                    ),
                }
                for name, module in sorted(sliced.modules.items())
            },
            "initializers": sliced.initializers,
            "folder": os.getcwd(),
            "files": places,
            "variables": variables,
        }
        count = counted(sum(len(each) for each in sliced.included.values()), "statement")
        plan = {"application.json": json.dumps(description).encode(), "state.bin": _encoded(shared)}
        parts.setdefault(Component.CONFIG, []).append(
            store(Component.CONFIG, f"its start-up: {count}, and its settings", plan)
        )
        words = frozenset(self.words | {each.lower() for each in self.words if isinstance(each, str)})
        return Sealed({key: tuple(each) for key, each in parts.items()}, tuple(blockers), shared, words)


@cache
def _warn_of_secret() -> None:
    logging.getLogger("tracebench").warning(
        "TraceBench masked a secret that is written in the application's source: read it from the environment"
    )


def _environ() -> dict[Any, Any]:
    return os.environ._data  # type: ignore[attr-defined, no-any-return]


def _own(values: Mapping[Key, bytes], sealed: Sealed) -> bytes:
    return _encoded({key: data for key, data in values.items() if sealed.shared.get(key) != data})


def _sealed_name(module: Module) -> str:
    return module.name.replace(".", "/") + ("/__init__.py" if module.is_package else ".py")


def _called_by(sliced: Slice) -> set[str]:
    """The names that the sliced functions read when they are called."""
    return {
        name
        for _, each in sliced.start_up()
        for name in each.later.reads | (each.attributes if each.later.reads else set())
    }


def _starts_as_none(module: Module, name: str) -> bool:
    values = (getattr(module.statements[at].node, "value", 0) for at in module.binders.get(name, ()))
    return all(value is None or getattr(value, "value", 0) is None for value in values)


class _Loader:
    """Finds and reads the user's modules, each once."""

    def __init__(self, running: Mapping[str, int], steps: Mapping[str, Collection[int]]) -> None:
        self._running, self._steps = running, steps
        self._found: dict[str, Module | None] = {}
        self.blockers: dict[str, None] = {}

    def __call__(self, name: str) -> Module | None:
        if name not in self._found:
            self._found[name], file = None, modules.find(name) if name else False
            try:
                if file:
                    path = None if file is True else file
                    self._found[name] = Module(
                        name, path, self._running.get(str(path)), self._steps.get(str(path), ())
                    )
            except (OSError, ValueError, SyntaxError):
                self.blockers[f"the module {name}, whose source cannot be read"] = None
        return self._found[name]

    def make_bare(self, module: Module, line: int) -> None:
        if not module.bare and (found := module.definition(line)):
            module.bare.append(found.number)
            statements.without_outer_decorators(found.node)
