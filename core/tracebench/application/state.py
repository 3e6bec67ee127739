"""The values that a decision's code reads from its modules, recorded so that a replay can put them back.

An application's memory may hold anyone's data, and one person's entry must not. So a text is kept only if the sealed code
or config has it already, or it is plainly a setting. What is not kept, such as a cache of customers, is left to start-up.
docs/format.md lists the nodes.
"""

import datetime
import inspect
import logging
import random
import re
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any, Protocol
from uuid import UUID

from pydantic import SecretStr

from tracebench.application.modules import module_name
from tracebench.capsule.format import objects
from tracebench.capture.interface import ModelKind
from tracebench.capture.pins import Pin
from tracebench.environment import sources
from tracebench.environment.code import is_number, is_own, is_own_file
from tracebench.process import known_secrets
from tracebench.steps.functions import step_codes
from tracebench.text.safe_text import MASK, is_secret

ABSENT = object()
MODULE, DEFINITIONS = "<module>", "<definitions>"
"""In place of a name that is needed: the module as an object, and all of its classes and functions."""
FUNCTION = "the decision's function"
_MOST_ITEMS, _DEEPEST = 500, 8
_NUMBERS = (int, float, Decimal, datetime.date, datetime.time, datetime.timedelta)
_SETTINGS = re.compile(
    r"(?:^|_)(?:config|configuration|settings|cfg|conf|options|thresholds|prompts)$", re.IGNORECASE
)
_SETTING = re.compile(
    r"(?:^|_)(?:prompt|template|instructions|system|url|uri|dsn|host|endpoint|model(?:_name|_id)?|path|dir|db|version"
    r"|deployment|region)$",
    re.IGNORECASE,
)
_PLACE = re.compile(r"(?:[a-z][\w+]*:)?/\S*")
_LOCKS = {type(threading.Lock()): "Lock", type(threading.RLock()): "RLock"}
Node = list[Any] | None


class ValueContext(Protocol):
    """What a walk must know of the application and of the session."""

    words: set[Any]
    written: set[str]

    def is_sealed(self, value: object, is_key: bool = False) -> bool: ...

    def model(self, value: object) -> tuple[ModelKind, Pin] | None: ...

    def described(self, value: object) -> tuple[str, dict[str, Any]] | None: ...


def _generator_state(value: Any) -> Any:
    if type(value) is random.Random:
        return value.getstate()
    if type(value).__module__.startswith("numpy.random"):
        return value.bit_generator.state if hasattr(value, "bit_generator") else value.__getstate__()
    return None


def global_name(value: object) -> tuple[str, str] | None:
    """The module and name under which a value can be found again."""
    for module in sources.own_modules():
        for name, each in list(vars(module).items()):
            if each is value:
                return module_name(module.__name__), name
    return None


@dataclass
class RecordedValue:
    """One name's value as it is recorded, and what tells cheaply whether it has changed."""

    around: ValueContext
    value: Any
    label: str
    is_local: bool = False
    """Whether only the decision's call holds it, so that no start-up builds it."""
    is_whole: bool = True
    is_private: bool = False
    """Whether it has a value that nothing sealed has. It then goes into each decision's own entry."""
    unkept: list[tuple[str, str]] = field(default_factory=list)
    """The label and the class of each value that code may read, and that is not recorded."""
    needs: set[tuple[str, str]] = field(default_factory=set)
    functions: list[FunctionType] = field(default_factory=list)
    models: list[tuple[Any, ModelKind, Pin]] = field(default_factory=list)
    _watched: list[tuple[Any, Any]] = field(default_factory=list)
    _checks: list[Callable[[], bool]] = field(default_factory=list)
    _above: set[int] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.node = self._node(self.value, self.label, False) if self.value is not ABSENT else None
        self.data = objects.encode(self.node, [])

    def has_changed(self) -> bool:
        try:
            for container, copy in self._watched:
                if container != copy:
                    return True
        except Exception:  # An array took another's place.
            return True
        return any(has_changed() for has_changed in self._checks) if self._checks else False

    def missing(self) -> list[tuple[str, str]]:
        """The label and class of each value that code reads, and that a replay will not have."""
        used = {
            self.label,
            *self.around.words,
            *(name for each in self.functions for name in each.__code__.co_freevars),
        }
        return [each for each in self.unkept if each[0] in used] if self.is_local and self.unkept else []

    def _unkept(self, value: object, label: str) -> None:
        self.is_whole = False
        self.unkept.append((label, type(value).__name__))

    def _node(self, value: Any, label: str, is_setting: bool) -> Node:
        if value is None or isinstance(value, bool):
            return ["value", value]
        if isinstance(value, Enum):
            self._need(type(value))
            return ["value", value]
        if isinstance(value, str | PurePath | SecretStr | UUID):
            return self._text(value, label, is_setting)
        if isinstance(value, _NUMBERS) or is_number(value):
            self.is_private |= not self.around.is_sealed(value)
            return ["value", value]
        if id(value) in self._above or len(self._above) > _DEEPEST:
            return self._reference(value, label)
        self._above.add(id(value))
        try:
            is_setting |= bool(_SETTINGS.search(label))
            return self._object(value, label, is_setting) or self._reference(value, label)
        finally:
            self._above.discard(id(value))

    def _text(self, value: Any, label: str, is_setting: bool) -> Node:
        text = value.get_secret_value() if isinstance(value, SecretStr) else str(value)
        if isinstance(value, SecretStr) or is_secret(label, text) or known_secrets.mask_known(text) == MASK:
            known_secrets.remember(text)
            return ["value", MASK if isinstance(value, str) else value]
        if not self.around.is_sealed(text):
            is_setting = is_setting or bool(_SETTING.search(label) or _PLACE.fullmatch(text))
            # What an object that is made for one request is given, and keeps unchanged, is that request's own.
            is_setting |= (
                self.is_local and len(self._above) == 1 and objects.fields_of(self.value) is not None
            )
            if not is_setting or label in self.around.written:
                self._unkept(value, label)
                return None
            self.is_private = True
        return ["value", value]

    def _need(self, definition: Any) -> None:
        self.needs.add((module_name(definition.__module__), definition.__qualname__.partition(".")[0]))

    def _reference(self, value: Any, label: str) -> Node:
        """What is not recorded is still there in a replay, if start-up builds it under a name."""
        is_definition = isinstance(value, type | FunctionType | ModuleType) or callable(value)
        if self.is_local and (found := global_name(value)):
            self.needs.add(found)
            return ["global", *found]
        if is_definition and not self.is_local and (len(self._above) == 0 or global_name(value)):
            self.is_whole = False
        else:
            self._unkept(value, label)
        return None

    def _object(self, value: Any, label: str, is_setting: bool) -> Node:
        if isinstance(value, type | FunctionType | MethodType | ModuleType):
            return self._definition(value, label)
        if found := self.around.model(value):
            kind, pin = found
            self._checks.append(lambda: (self.around.model(value) or found)[1] is not pin)
            if not pin.part.tree:  # It is a gap only if it is called.
                return None
            self.models.append((value, kind, pin))
            self.needs.update((module, DEFINITIONS) for module in (pin.code.modules if pin.code else ()))
            return ["model", pin.part.tree, pin.replayer, dict(pin.call)]
        described = self.around.described(value)
        if self.is_local and (described or is_own(value)) and global_name(value):
            return None
        if described:
            # What the job put into a library's object follows the rules for any value.
            parts = {
                name: self._node(each, name, not isinstance(each, dict))
                for name, each in described[1].items()
            }
            return ["stand_in", described[0], parts]
        if isinstance(value, logging.Logger):
            return ["made", "logging:getLogger", value.name]
        if type(value) in _LOCKS:
            return ["made", f"threading:{_LOCKS[type(value)]}"]
        if (state := _generator_state(value)) is not None:
            self.is_private, before = True, objects.encode(state)
            self._checks.append(lambda: objects.encode(_generator_state(value)) != before)
            return ["generator", objects.name_of(type(value)), state]
        return self._container(value, label, is_setting)

    def _container(self, value: Any, label: str, is_setting: bool) -> Node:
        if isinstance(value, dict | list | set | tuple | frozenset) and len(value) > _MOST_ITEMS:
            return None
        if isinstance(value, dict):
            self._watched.append((value, dict(value)))
            keys = [key for key in list(value) if is_setting or self.around.is_sealed(key, is_key=True)]
            is_complete = len(keys) == len(value)
            self.is_private |= is_setting and not all(self.around.is_sealed(key, is_key=True) for key in keys)
            self.is_whole &= type(value) is dict
            self.is_whole &= is_complete
            return ["dict", {key: self._node(value[key], str(key), is_setting) for key in keys}, is_complete]
        if type(value) in (list, set, tuple, frozenset):
            if isinstance(value, list | set):
                self._watched.append((value, value.copy()))
            before, items = (
                self.is_private,
                sorted(value, key=repr) if isinstance(value, set | frozenset) else value,
            )
            self.is_private, unkept = False, len(self.unkept)
            nodes = [self._node(each, label, is_setting) for each in list(items)]
            # A list of unknown numbers may be a list of people's ids or amounts.
            is_kept = all(nodes) and (is_setting or not self.is_private)
            self.is_private = before or (is_kept and self.is_private)
            if (
                not is_kept
                and self.is_local
                and all(isinstance(each, (str, dict, tuple, *_NUMBERS)) for each in items)
            ):
                self.is_whole, self.unkept[unkept:] = False, []
                return [
                    "made",
                    f"builtins:{type(value).__name__}",
                ]  # Such as a history. A replay starts it empty.
            return [type(value).__name__, nodes] if is_kept else None
        if (fields := objects.fields_of(value)) is None or "<locals>" in type(value).__qualname__:
            return None
        if not is_own(value) and type(value).__module__ != "types":
            return None
        self._need(type(value))
        is_setting |= bool(_SETTINGS.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(value).__name__)))
        if hasattr(value, "__dict__"):
            self._watched.append((vars(value), dict(vars(value))))
        self.is_whole &= not getattr(value, "__pydantic_private__", None) and _has_plain_bases(value)
        is_record = objects.is_record(value)
        used = {name: each for name, each in fields.items() if is_record or name in self.around.words}
        return [
            "object",
            objects.name_of(type(value)),
            {name: self._node(each, name, is_setting) for name, each in used.items()},
        ]

    def _definition(self, value: Any, label: str) -> Node:
        if isinstance(value, type) and not self.is_local:
            return self._class(value) if len(self._above) == 1 else None
        if not self.is_local:
            return None
        if isinstance(value, ModuleType):
            self.needs.add((value.__name__, MODULE))
            return ["made", "importlib:import_module", value.__name__]
        if isinstance(value, MethodType):
            return ["method", self._node(value.__self__, "self", False), value.__name__]
        inner = inspect.unwrap(value)
        code = getattr(inner, "__code__", None)
        if _is_found_by_name(value, is_entry=len(self._above) == 1 and self.label == FUNCTION):
            self._need(value)
            return ["global", module_name(value.__module__), value.__qualname__]
        if code is None or not is_own_file(code.co_filename):
            return None
        function = value if is_own_file(value.__code__.co_filename) else inner
        place = [
            module_name(function.__globals__["__name__"]),
            function.__code__.co_qualname,
            function.__code__.co_firstlineno,
        ]
        if function is inner and code in step_codes:
            self.needs.add((str(place[0]), MODULE))
            return ["step", *place, *step_codes[code]]
        self.functions.append(function)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        contents = _contents(cells)
        self._checks.append(
            lambda: any(each is not contents.get(name) for name, each in _contents(cells).items())
        )
        parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
        defaults = {
            each.name: each.default
            for each in parameters
            if isinstance(each.default, (*_NUMBERS, str, type(None)))
        }
        held = {
            name: ["itself"] if each is value else self._node(each, name, False)
            for name, each in contents.items()
        }
        return ["function", *place, held, defaults]

    def _class(self, cls: type) -> Node:
        """The numbers and texts that a job may have set on one of its own classes."""
        self.is_whole = False
        if issubclass(cls, Enum) or not is_own_file(
            sources.file_of(inspect.getmodule(cls)) or inspect.__file__
        ):
            return ["class", {}]
        plain = {
            name: each
            for name, each in vars(cls).items()
            if name in self.around.words
            and not name.startswith("__")
            and isinstance(each, (*_NUMBERS, str, dict, list))
        }
        if plain:
            self._checks.append(lambda: any(vars(cls).get(name) is not each for name, each in plain.items()))
        return ["class", {name: self._node(each, name, False) for name, each in plain.items()}]


def _is_found_by_name(definition: Any, is_entry: bool) -> bool:
    """A decision's own function may lie under decorators, which a replay takes off."""
    found: Any = sys.modules.get(definition.__module__)
    for name in definition.__qualname__.split("."):
        found = inspect.getattr_static(found, name, None)
    while (
        found is not definition
        and (is_entry or isinstance(found, staticmethod))
        and hasattr(found, "__wrapped__")
    ):
        found = found.__wrapped__
    return found is definition


def _has_plain_bases(value: object) -> bool:
    """A library's base class has state of its own, which only its constructor makes."""
    packages = {
        each.__module__.partition(".")[0]
        for each in type(value).__mro__
        if not sources.file_of(inspect.getmodule(each))
    }
    return packages <= {"builtins", "abc", "typing", "types", "pydantic", "pydantic_settings"}


def _contents(cells: Mapping[str, Any]) -> dict[str, Any]:
    found = {}
    for name, cell in cells.items():
        try:
            found[name] = cell.cell_contents
        except ValueError:  # It is not assigned yet.
            continue
    return found
