"""Records the value of a global that a decision reads, as a tree of nodes from which a replay can put it back.

An application's memory may hold anyone's data, and one person's entry must not. So a string is recorded only if the stored
code or config already contains it, or if it is plainly a setting. Anything else, such as a cache of customers, is left
out, and the replay's start-up builds it instead. docs/format.md lists the kinds of node.
"""

import datetime
import inspect
import logging
import random
import re
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any, Protocol
from uuid import UUID

from pydantic import SecretStr

from tracebench.capsule.format import objects
from tracebench.capture.interface import ModelKind
from tracebench.capture.pins import Pin
from tracebench.process import known_secrets
from tracebench.source.loaded_files import user_modules
from tracebench.source.model_code import is_number
from tracebench.source.ownership import canonical_name, is_user_file, is_user_object, user_module_file
from tracebench.steps.functions import StepFunctions
from tracebench.text.safe_text import MASK, is_secret

ABSENT = object()
MODULE, DEFINITIONS = "<module>", "<definitions>"
"""In `needs`, in place of a global's name: the module object itself, and all of its classes and functions."""
FUNCTION = "the decision's function"
_MAX_ITEMS, _MAX_DEPTH, _MAX_REPEATS = 500, 8, 20_000
_NUMBERS = (int, float, Decimal, datetime.date, datetime.time, datetime.timedelta)
_SCALARS = (*_NUMBERS, str, type(None))
_SETTINGS_OBJECT = re.compile(
    r"(?:^|_)(?:config|configuration|settings|cfg|conf|options|thresholds|prompts)$", re.IGNORECASE
)
_SETTING_NAME = re.compile(
    r"(?:^|_)(?:prompt|template|instructions|system|url|uri|dsn|host|endpoint|model(?:_name|_id)?|path|dir|db|version"
    r"|deployment|region)$",
    re.IGNORECASE,
)
_PATH_OR_URL = re.compile(r"(?:[a-z][\w+]*:)?/\S*")
_LOCKS = {type(threading.Lock()): "Lock", type(threading.RLock()): "RLock"}
Node = list[Any] | None  # A list that starts with the node's kind, or None for a value that is not recorded.


class ValueContext(Protocol):
    """The facts about an application that decide how its values are recorded."""

    words: set[Any]  # The attribute names, strings and numbers in its code.
    assigned: set[str]
    """The globals, attributes and keys that its functions assign, and that may therefore hold a request's data."""

    def is_stored(self, value: object, is_key: bool = False) -> bool:
        """Whether the stored code, files or variables contain a string or number, so that recording it reveals nothing."""

    def pinned_model(self, value: object) -> tuple[ModelKind, Pin] | None: ...

    def stand_in(self, value: object) -> tuple[str, dict[str, Any]] | None:
        """For a client or connection, return the instrumentor that replaces it in a replay, and its description."""


def global_name(value: object) -> tuple[str, str] | None:
    """Return the module and name of one of the user's globals that holds this very object."""
    for module in user_modules():
        for name, each in list(vars(module).items()):
            if each is value:
                return canonical_name(module.__name__), name
    return None


@dataclass
class RecordedValue:
    """The record of one global or argument, with a cheap check of whether the value has changed since."""

    context: ValueContext
    value: Any
    label: str
    is_local: bool = False
    """True for the decision's function and its arguments, which no start-up statement builds."""
    is_complete: bool = True  # Whether the record alone is enough to rebuild the value.
    is_private: bool = False
    """Whether the record has a value that is stored nowhere else. It then goes into each decision's erasable entry."""
    unrecorded: list[tuple[str, str]] = field(default_factory=list)
    """The label and class name of each part that was left out."""
    needs: set[tuple[str, str]] = field(default_factory=set)
    """The globals, such as classes, that a replay needs in order to rebuild the value."""
    nested_functions: list[FunctionType] = field(default_factory=list)
    models: list[tuple[Any, ModelKind, Pin]] = field(default_factory=list)
    _copies: list[tuple[Any, Any]] = field(default_factory=list)
    _change_checks: list[Callable[[], bool]] = field(default_factory=list)
    _path: set[int] = field(default_factory=set)
    """The ids of the objects from the root down to the one that is being recorded."""
    _visited: set[int] = field(default_factory=set)
    _repeats: int = 0
    """The items that were met again through a shared reference. A few shared lists can make billions of them."""

    def __post_init__(self) -> None:
        self.node = self._node(self.value, self.label) if self.value is not ABSENT else None
        self.data = objects.encode(self.node, [])

    def has_changed(self) -> bool:
        try:
            for container, copy in self._copies:
                if container != copy:
                    return True
        except Exception:  # Comparing raises if an array has replaced an item.
            return True
        return any(check() for check in self._change_checks) if self._change_checks else False

    def missing_in_replay(self) -> list[tuple[str, str]]:
        """Return the `unrecorded` parts that the code reads and that no start-up will build."""
        if not (self.is_local and self.unrecorded):
            return []
        closure = {name for each in self.nested_functions for name in each.__code__.co_freevars}
        used = {self.label, *self.context.words, *closure}
        return [each for each in self.unrecorded if each[0] in used]

    def _leave_out(self, value: object, label: str) -> None:
        self.is_complete = False
        self.unrecorded.append((label, type(value).__name__))

    def _need(self, definition: Any) -> None:
        self.needs.add((canonical_name(definition.__module__), definition.__qualname__.partition(".")[0]))

    def _node(self, value: Any, label: str, is_setting: bool = False) -> Node:
        """`is_setting` is True inside a settings object, where every string may be recorded."""
        if value is None or isinstance(value, bool):
            return ["value", value]
        if isinstance(value, Enum):
            self._need(type(value))
            return ["value", value]
        if isinstance(value, str | PurePath | SecretStr | UUID):
            return self._text(value, label, is_setting)
        if isinstance(value, _NUMBERS) or is_number(value):
            self.is_private |= not self.context.is_stored(value)
            return ["value", value]
        if id(value) in self._path or len(self._path) > _MAX_DEPTH or self._is_repeated_too_often(value):
            return self._reference(value, label)
        self._path.add(id(value))
        try:
            is_setting |= bool(_SETTINGS_OBJECT.search(label))
            return self._object(value, label, is_setting) or self._reference(value, label)
        finally:
            self._path.discard(id(value))

    def _is_repeated_too_often(self, value: Any) -> bool:
        if id(value) not in self._visited:
            self._visited.add(id(value))
            return False
        self._repeats += min(len(value), _MAX_ITEMS) if isinstance(value, dict | list | tuple | set) else 1
        return self._repeats > _MAX_REPEATS

    def _text(self, value: Any, label: str, is_setting: bool) -> Node:
        text = value.get_secret_value() if isinstance(value, SecretStr) else str(value)
        if isinstance(value, SecretStr) or is_secret(label, text) or known_secrets.mask_known(text) == MASK:
            known_secrets.remember(text)
            return ["value", MASK if isinstance(value, str) else value]
        if not self.context.is_stored(text):
            # A direct field of an object that is made for one request, if it is never reassigned, belongs to that request.
            is_field = self.is_local and len(self._path) == 1 and objects.fields_of(self.value) is not None
            is_allowed = is_setting or is_field or _SETTING_NAME.search(label) or _PATH_OR_URL.fullmatch(text)
            if not is_allowed or label in self.context.assigned:
                self._leave_out(value, label)
                return None
            self.is_private = True
        return ["value", value]

    def _reference(self, value: Any, label: str) -> Node:
        """Handle a value that cannot be recorded. A replay still has it if start-up builds it as a global."""
        if self.is_local and (name := global_name(value)):
            self.needs.add(name)
            return ["global", *name]
        is_definition = isinstance(value, ModuleType) or callable(value)
        if is_definition and not self.is_local and (not self._path or global_name(value)):
            self.is_complete = False
        else:
            self._leave_out(value, label)
        return None

    def _object(self, value: Any, label: str, is_setting: bool) -> Node:
        if isinstance(value, type | FunctionType | MethodType | ModuleType):
            if self.is_local:
                return self._definition(value)
            return self._class(value) if isinstance(value, type) and len(self._path) == 1 else None
        if pinned := self.context.pinned_model(value):
            return self._model(value, *pinned)
        stand_in = self.context.stand_in(value)
        if self.is_local and (stand_in or is_user_object(value)) and global_name(value):
            return None  # It becomes a reference, so that the argument and the global stay one object.
        if stand_in:
            instrumentor, options = stand_in
            # A client's options are settings, but a dict that the job has filled may hold anyone's data.
            parts = {key: self._node(each, key, not isinstance(each, dict)) for key, each in options.items()}
            return ["stand_in", instrumentor, parts]
        if isinstance(value, logging.Logger):
            return ["made", "logging:getLogger", value.name]
        if type(value) in _LOCKS:
            return ["made", f"threading:{_LOCKS[type(value)]}"]
        if (state := _random_state(value)) is not None:
            self.is_private, before = True, objects.encode(state)
            self._change_checks.append(lambda: objects.encode(_random_state(value)) != before)
            return ["generator", objects.name_of(type(value)), state]
        if isinstance(value, dict | list | set | tuple | frozenset) and len(value) > _MAX_ITEMS:
            return None
        if isinstance(value, dict):
            return self._dict(value, is_setting)
        if type(value) in (list, set, tuple, frozenset):
            return self._sequence(value, label, is_setting)
        return self._instance(value, is_setting)

    def _model(self, model: Any, kind: ModelKind, pin: Pin) -> Node:
        self._change_checks.append(lambda: (self.context.pinned_model(model) or (kind, pin))[1] is not pin)
        if not pin.part.tree:  # A model that could not be stored is a gap only if it is called.
            return None
        self.models.append((model, kind, pin))
        self.needs.update((module, DEFINITIONS) for module in (pin.code.modules if pin.code else ()))
        return ["model", pin.part.tree, pin.replayer, dict(pin.call)]

    def _dict(self, value: dict[Any, Any], is_setting: bool) -> Node:
        """Outside settings, a key that the code does not mention may be a person's id, so its item is left out."""
        self._copies.append((value, dict(value)))
        stored = [key for key in list(value) if self.context.is_stored(key, is_key=True)]
        keys = list(value) if is_setting else stored
        has_all_keys = len(keys) == len(value)
        self.is_private |= len(keys) > len(stored)
        self.is_complete &= has_all_keys and type(value) is dict
        return ["dict", {key: self._node(value[key], str(key), is_setting) for key in keys}, has_all_keys]

    def _sequence(self, value: Any, label: str, is_setting: bool) -> Node:
        """Record all of the items or none. Outside settings, unknown numbers may be people's ids or amounts."""
        if isinstance(value, list | set):
            self._copies.append((value, value.copy()))
        items = sorted(value, key=repr) if isinstance(value, set | frozenset) else list(value)
        was_private, self.is_private, first_left_out = self.is_private, False, len(self.unrecorded)
        nodes = [self._node(each, label, is_setting) for each in items]
        if all(nodes) and (is_setting or not self.is_private):
            self.is_private |= was_private
            return [type(value).__name__, nodes]
        self.is_private = was_private
        if self.is_local and all(isinstance(each, (str, dict, tuple, *_NUMBERS)) for each in items):
            # This is data that has built up, such as a history. A replay starts with an empty one.
            self.is_complete = False
            del self.unrecorded[first_left_out:]
            return ["made", f"builtins:{type(value).__name__}"]
        return None

    def _instance(self, value: Any, is_setting: bool) -> Node:
        """Record an object of one of the user's classes, or a `SimpleNamespace`, by the fields that the code mentions."""
        cls = type(value)
        if (fields := objects.fields_of(value)) is None or "<locals>" in cls.__qualname__:
            return None
        if not is_user_object(value) and cls.__module__ != "types":
            return None
        self._need(cls)
        is_setting |= bool(_SETTINGS_OBJECT.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", cls.__name__)))
        if hasattr(value, "__dict__"):
            self._copies.append((vars(value), dict(vars(value))))
        self.is_complete &= not getattr(value, "__pydantic_private__", None) and _has_plain_bases(cls)
        is_record = objects.is_record(value)
        used = {name: each for name, each in fields.items() if is_record or name in self.context.words}
        nodes = {name: self._node(each, name, is_setting) for name, each in used.items()}
        return ["object", objects.name_of(cls), nodes]

    def _definition(self, value: Any) -> Node:
        """Record a module, class, method or function that the call itself holds."""
        if isinstance(value, ModuleType):
            self.needs.add((value.__name__, MODULE))
            return ["made", "importlib:import_module", value.__name__]
        if isinstance(value, MethodType):
            return ["method", self._node(value.__self__, "self"), value.__name__]
        if _is_importable(value, is_decision=len(self._path) == 1 and self.label == FUNCTION):
            self._need(value)
            return ["global", canonical_name(value.__module__), value.__qualname__]
        inner = inspect.unwrap(value)
        if not (hasattr(inner, "__code__") and is_user_file(inner.__code__.co_filename)):
            return None
        function = value if is_user_file(value.__code__.co_filename) else inner
        module, code = canonical_name(function.__globals__["__name__"]), function.__code__
        location = module, code.co_qualname, code.co_firstlineno
        if function is inner and code in StepFunctions.current().by_code:
            self.needs.add((module, MODULE))
            return ["step", *location, *StepFunctions.current().by_code[code]]
        self.nested_functions.append(function)
        closure = _closure(function)
        self._change_checks.append(lambda: _is_rebound(_closure(function), closure))
        parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
        defaults = {each.name: each.default for each in parameters if isinstance(each.default, _SCALARS)}
        nodes = {key: ["itself"] if cell is value else self._node(cell, key) for key, cell in closure.items()}
        return ["function", *location, nodes, defaults]

    def _class(self, cls: type) -> Node:
        """Record the plain attributes of one of the user's classes, since the job may have set them after the import."""
        self.is_complete = False
        if issubclass(cls, Enum) or not user_module_file(inspect.getmodule(cls)):
            return ["class", {}]
        plain = {
            name: each
            for name, each in vars(cls).items()
            if name in self.context.words
            and not name.startswith("__")
            and isinstance(each, (*_NUMBERS, str, dict, list))
        }
        if plain:
            self._change_checks.append(lambda: _is_rebound(plain, vars(cls)))
        return ["class", {name: self._node(each, name) for name, each in plain.items()}]


def _random_state(value: Any) -> Any:
    if type(value) is random.Random:
        return value.getstate()
    if type(value).__module__.startswith("numpy.random"):
        return value.bit_generator.state if hasattr(value, "bit_generator") else value.__getstate__()
    return None


def _is_importable(definition: Any, is_decision: bool) -> bool:
    """Whether a definition's name leads back to it. A decision's name may lead to decorators, which a replay removes."""
    named: Any = sys.modules.get(definition.__module__)
    for name in definition.__qualname__.split("."):
        named = inspect.getattr_static(named, name, None)
    while named is not definition and (is_decision or isinstance(named, staticmethod)):
        if (named := getattr(named, "__wrapped__", None)) is None:
            return False
    return named is definition


def _has_plain_bases(cls: type) -> bool:
    """Most libraries' base classes have state of their own, which only their constructors can build."""
    bases = (base for base in cls.__mro__ if not user_module_file(inspect.getmodule(base)))
    packages = {base.__module__.partition(".")[0] for base in bases}
    return packages <= {"builtins", "abc", "typing", "types", "pydantic", "pydantic_settings"}


def _is_rebound(values: Mapping[str, Any], others: Mapping[str, Any]) -> bool:
    return any(value is not others.get(name) for name, value in values.items())


def _closure(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable is not assigned yet.
            values[name] = cell.cell_contents
    return values
