"""Records the value of a global that a decision reads, as a tree of nodes from which a replay can put it back.

An application's memory may hold anyone's data, and one person's entry must not. So a string is recorded only if the stored
code or config already contains it, or if it is plainly a setting. Anything else, such as a cache of customers, is left
out, and the replay's start-up builds it instead. That will not do for a value that changes after start-up: of such a table
only the keys that this decision reads are recorded, and any other part that is left out is a gap. docs/format.md lists the kinds of node.
"""

import argparse
import ast
import datetime
import inspect
import itertools
import logging
import random
import re
import sys
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from enum import Enum
from functools import cached_property, partial
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, Protocol
from uuid import UUID

from pydantic import SecretStr

from tracebench.application.changes import CallDetails, ChangeRules, is_data, is_watched_cache
from tracebench.application.function_state import closure_of, defaults_of, kept_by, user_functions_behind
from tracebench.application.watches import CONTAINERS, MAX_ITEMS, HiddenPart, any_differs, copy_of, is_large
from tracebench.capsule.format import objects, payloads
from tracebench.capture.interface import ModelKind
from tracebench.capture.pins import MAX_SEPARATE_PARTS, Pin
from tracebench.evidence.capture_gap import CaptureGap
from tracebench.process import known_secrets
from tracebench.source.loaded_files import user_modules
from tracebench.source.model_code import is_number
from tracebench.source.ownership import canonical_name, is_user_file, is_user_object, user_module_file
from tracebench.steps.functions import StepFunctions
from tracebench.text.safe_text import MASK, is_secret, shorten

ABSENT = object()
MODULE, DEFINITIONS, EVERY_GLOBAL = "<module>", "<definitions>", "*"
"""In `needs`, in place of a global's name: the module object itself, its classes and functions, and all its globals."""
FUNCTION = "the decision's function"
_MAX_OWN_ITEMS, _MAX_DEPTH, _MAX_REPEATS = 10_000, 8, 20_000
_COLLECTIONS = (Counter, OrderedDict, defaultdict, deque)
_MAKE_AT_TOP = "make it at the top of a module"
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
_PLAIN_COUNT = re.compile(r"count\([-\d., ]+\)")
_PLAIN_CACHES = ("Cache", "FIFOCache", "LFUCache", "LRUCache", "RRCache", "TTLCache")
CACHE_THE_DATA = "cache only the data that is fetched, and build this object from it in the decision"
_LOCKS = {type(threading.Lock()): "Lock", type(threading.RLock()): "RLock"}
Node = list[Any] | None  # A list that starts with the node's kind, or None for a value that is not recorded.
_NO_ITEM = ["absent"]


class Place(NamedTuple):
    """Where a part lies within a value, which decides how much of it may be recorded."""

    label: str
    """The name by which the code knows it. It is never a key that came from data, since a gap quotes it."""
    is_setting: bool = False  # Inside a settings object, every string may be recorded.
    is_own: bool = False
    """Whether it belongs to this decision, so that all of it may be recorded."""
    is_exposed: bool = False  # As for `HiddenPart`.
    is_changed: bool = False


class ValueContext(Protocol):
    """The facts about an application that decide how its values are recorded."""

    words: set[Any]  # The attribute names, strings and numbers in its code.
    assigned: set[str]
    """The globals, attributes and keys that its functions assign, and that may therefore hold a request's data."""
    rules: ChangeRules

    def is_stored(self, value: object, is_key: bool = False) -> bool:
        """Whether the stored code, files or variables contain a string or number, so that recording it reveals nothing."""

    def pinned_model(self, value: object) -> tuple[ModelKind, Pin] | None: ...

    def analyse(self, needs: set[tuple[str, str]], call: CallDetails) -> bool:
        """Have a replay provide these globals. Return whether that added code, and so may have added `words` and `rules`."""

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
    call: CallDetails
    value: Any
    label: str
    is_local: bool = False
    """True for the decision's function and its arguments, which no start-up statement builds."""
    is_own: bool = False  # As for `Place`.
    is_complete: bool = True  # Whether the record alone is enough to rebuild the value.
    is_private: bool = False
    """Whether the record has a value that is stored nowhere else. It then goes into each decision's erasable entry."""
    is_for_one_call: bool = False
    """Whether the next decision needs a new record even if nothing has changed, as when it reads other keys."""
    unrecorded: list[tuple[str, str]] = field(default_factory=list)
    """The label and class name of each part that was left out."""
    hidden: list[HiddenPart] = field(default_factory=list)
    changing: dict[str, list[Node]] = field(default_factory=dict)
    """By label, the records of the parts that the code reads and that may change."""
    keys: dict[str, list[Any]] = field(default_factory=dict)  # By label, for the tables that are read by key.
    container_labels: dict[int, str] = field(default_factory=dict)  # By id.
    needs: set[tuple[str, str]] = field(default_factory=set)
    """The globals, such as classes, that a replay needs in order to rebuild the value."""
    nested_functions: list[FunctionType] = field(default_factory=list)
    models: list[tuple[Any, ModelKind, Pin]] = field(default_factory=list)
    _gaps: list[CaptureGap] = field(default_factory=list)
    _copies: list[tuple[Any, Any]] = field(default_factory=list)
    _change_checks: list[Callable[[], bool]] = field(default_factory=list)
    _path: set[int] = field(default_factory=set)
    """The ids of the objects from the root down to the one that is being recorded."""
    _visited: set[int] = field(default_factory=set)
    _repeats: int = 0
    """The items that were met again through a shared reference. A few shared lists can make billions of them."""

    def __post_init__(self) -> None:
        self._rules, place = self.context.rules, Place(self.label, is_own=self.is_own)
        self.node = self._node(self.value, place) if self.value is not ABSENT else None
        self.data = objects.encode(self.node, [])
        self.is_private |= self.is_own

    def again(self, value: object, call: CallDetails) -> "RecordedValue":
        return RecordedValue(self.context, call, value, self.label, self.is_local, self.is_own)

    def has_changed(self) -> bool:
        if self._copies and any_differs(self._copies):
            return True
        return any(check() for check in self._change_checks) if self._change_checks else False

    def gaps(self) -> Iterator[CaptureGap]:
        """Name the parts that the code reads, and that a replay would lack or would have in another state."""
        yield from self._gaps
        yield from filter(None, (self._rules.gap_for(each, self.is_local) for each in self.hidden))
        if self.is_local and self.unrecorded:
            closure = {name for each in self.nested_functions for name in each.__code__.co_freevars}
            for label, cls in self.unrecorded:
                if label == self.label or label in self.context.words or label in closure:
                    what = f"the {cls} in {shorten(label, 40)}, which a replay cannot build"
                    yield self._rules.gap(label, what, _MAKE_AT_TOP)

    def _hide(self, value: object, place: Place, is_partial: bool = False) -> None:
        self.is_complete = False
        is_changed = place.is_changed or place.is_own
        self.hidden.append(HiddenPart(place.label, value, place.is_exposed, is_changed, is_partial))

    def _leave_out(self, value: object, place: Place) -> None:
        self._hide(value, place)
        self.unrecorded.append((place.label, type(value).__name__))

    def _need(self, definition: Any) -> None:
        self.needs.add((canonical_name(definition.__module__), definition.__qualname__.partition(".")[0]))

    def _node(self, value: Any, place: Place) -> Node:
        rules, label = self._rules, place.label
        if not rules.may_change(label) or isinstance(value, ModuleType):
            return self._plain_node(value, place)
        if place.is_exposed or (node := self._written_only(value, label)) is None:
            # Whoever changed it may have put a person's data there, even if that is a word which the code has too.
            first = len(self.hidden)
            node, self.is_private = self._plain_node(value, place), True
            if self.hidden[first:] and rules.is_written_whole(label, value):
                # The baseline is taken at the first decision, and so cannot show a change that came before it.
                self.hidden[first:] = [
                    each._replace(is_changed=True) if each.label != label and is_data(each.value) else each
                    for each in self.hidden[first:]
                ]
            is_read = not place.is_changed and (place.is_exposed or rules.is_read(label, value))
            if is_read and not rules.is_built_on_demand(label, value):
                # The parts that the code names, such as an object's fields, answer for themselves.
                is_one_value = (
                    isinstance(value, _SCALARS)
                    or label in self.keys
                    or (isinstance(value, CONTAINERS) and rules.is_read_whole(label, value))
                )
                self.changing.setdefault(label, []).append(node if is_one_value else ["id", id(value)])
        return node

    def _written_only(self, value: Any, label: str) -> Node:
        """A log or a tally that no decision reads is recorded as empty."""
        if not (isinstance(value, (*CONTAINERS, str)) and self._rules.is_write_only(label, value)):
            return None
        self.is_complete &= not self._rules.is_read_by_start_up(label)
        if type(value) in (dict, list, set, str):
            return ["made", f"builtins:{type(value).__name__}"]
        return self._collection(value, None)

    def _plain_node(self, value: Any, place: Place) -> Node:
        if value is None or isinstance(value, bool):
            return ["value", value]
        if isinstance(value, Enum):
            self._need(type(value))
            return ["value", value]
        if isinstance(value, str | PurePath | SecretStr | UUID):
            return self._text(value, place)
        if isinstance(value, _NUMBERS) or is_number(value):
            self.is_private |= not self.context.is_stored(value)
            return ["value", value]
        if id(value) in self._path or len(self._path) > _MAX_DEPTH or self._is_repeated_too_often(value):
            return self._reference(value, place)
        self._path.add(id(value))
        try:
            if _SETTINGS_OBJECT.search(place.label):
                place = place._replace(is_setting=True)
            return self._object(value, place) or self._reference(value, place)
        finally:
            self._path.discard(id(value))

    def _is_repeated_too_often(self, value: Any) -> bool:
        if id(value) not in self._visited:
            self._visited.add(id(value))
            return False
        self._repeats += min(len(value), MAX_ITEMS) if isinstance(value, (*CONTAINERS, tuple)) else 1
        return self._repeats > _MAX_REPEATS

    def _text(self, value: Any, place: Place) -> Node:
        label = place.label
        text = value.get_secret_value() if isinstance(value, SecretStr) else str(value)
        if isinstance(value, SecretStr) or is_secret(label, text) or known_secrets.mask_known(text) == MASK:
            known_secrets.remember(text)
            return ["value", MASK if isinstance(value, str) else value]
        if place.is_own:
            self.is_private = True
        elif not self.context.is_stored(text):
            # A direct field of an object that is made for one request, if it is never reassigned, belongs to that request.
            is_field = self.is_local and len(self._path) == 1 and objects.fields_of(self.value) is not None
            is_allowed = is_field or place.is_setting or _SETTING_NAME.search(label)
            if not (is_allowed or _PATH_OR_URL.fullmatch(text)) or label in self.context.assigned:
                self._leave_out(value, place)
                return None
            self.is_private = True
        return ["value", value]

    def _reference(self, value: Any, place: Place) -> Node:
        """Handle a value that cannot be recorded. A replay still has it if start-up builds it as a global."""
        if self.is_local and (name := global_name(value)):
            self.needs.add(name)
            return ["global", *name]
        is_definition = isinstance(value, ModuleType) or callable(value)
        if is_definition and not self.is_local and (not self._path or global_name(value)):
            self._hide(value, place)
        else:
            self._leave_out(value, place)
        return None

    def _object(self, value: Any, place: Place) -> Node:
        if isinstance(value, type | FunctionType | MethodType | ModuleType):
            if self.is_local or place.is_own:
                return self._definition(value)
            if isinstance(value, type):
                return self._class(value) if len(self._path) == 1 else None
            if node := self._function_state(value):
                self._hide(value, place)
            return node
        if pinned := self.context.pinned_model(value):
            return self._model(value, *pinned)
        stand_in = self.context.stand_in(value)
        if self.is_local and (stand_in or is_user_object(value)) and global_name(value):
            return None  # It becomes a reference, so that the argument and the global stay one object.
        if stand_in:
            return self._stand_in(*stand_in)
        if isinstance(value, (*CONTAINERS, tuple, frozenset)):
            return self._container(value, place)
        return self._library_object(value, place) or self._instance(value, place)

    def _stand_in(self, instrumentor: str, options: Mapping[str, Any]) -> Node:
        """A client's options are settings, but a dict that the job has filled may hold anyone's data."""
        first, parts = len(self.hidden), {}
        for key, each in options.items():
            parts[key] = self._plain_node(each, Place(key, is_setting=not isinstance(each, dict)))
        self.hidden[first:] = [each for each in self.hidden[first:] if each.label not in options]
        return ["stand_in", instrumentor, parts]

    def _library_object(self, value: Any, place: Place) -> Node:
        if isinstance(value, logging.Logger):
            return ["made", "logging:getLogger", value.name]
        if type(value) in _LOCKS:
            return ["made", f"threading:{_LOCKS[type(value)]}"]
        if (state := _random_state(value)) is not None:
            self.is_private, before = True, objects.encode(state)
            self._change_checks.append(lambda: objects.encode(_random_state(value)) != before)
            return ["generator", objects.name_of(type(value)), state]
        if type(value) is itertools.count and _PLAIN_COUNT.fullmatch(text := repr(value)):
            self.is_private, node = True, ["count", *ast.literal_eval(f"[{text[len('count(') : -1]}]")]
            self._change_checks.append(lambda: repr(value) != text)
            self.changing.setdefault(place.label, []).append(node)
            return node
        if self.is_local and is_watched_cache(value) and type(value).__name__ in _PLAIN_CACHES:
            sizes = (getattr(value, name) for name in ("maxsize", "ttl") if hasattr(value, name))
            return ["made", objects.name_of(type(value)), *sizes]
        if place.is_own and _is_storable_data(value):
            self.is_private = self.is_for_one_call = True
            return ["value", value]
        return None

    def _model(self, model: Any, kind: ModelKind, pin: Pin) -> Node:
        self._change_checks.append(lambda: (self.context.pinned_model(model) or (kind, pin))[1] is not pin)
        if not pin.part.tree:  # A model that could not be stored is a gap only if it is called.
            return None
        self.models.append((model, kind, pin))
        self.needs.update((module, DEFINITIONS) for module in (pin.code.modules if pin.code else ()))
        return ["model", pin.part.tree, pin.replayer, dict(pin.call)]

    def _container(self, value: Any, place: Place) -> Node:
        rules, label = self._rules, place.label
        if isinstance(value, CONTAINERS) and (label == self.label or label in self.context.words):
            self.container_labels[id(value)] = label
        is_shared_table = issubclass(type(value), dict | set) and not (place.is_own or place.is_exposed)
        is_argument = self.is_local and self.label != FUNCTION and not place.is_setting
        may_differ = is_shared_table and (
            is_argument or rules.may_change(label) or self._has_many_models(value)
        )
        if may_differ and (keys := rules.keys_read(label, value, self.call)) is not None:
            return self._items_read(value, keys, place)
        if len(value) > (_MAX_OWN_ITEMS if place.is_own else MAX_ITEMS):
            return None
        if isinstance(value, dict):
            return self._collection(value, self._dict(value, place))
        if type(value) in (list, set, tuple, frozenset, deque):
            node = self._sequence(value, place)
            return node and self._collection(value, node)
        return self._instance(value, place)

    def _has_many_models(self, table: Any) -> bool:
        """With one model for each customer, checking them all for changes at each decision would take quadratic time."""
        if not isinstance(table, dict) or len(table) <= MAX_SEPARATE_PARTS:
            return False
        return self.context.pinned_model(next(iter(dict.values(table)))) is not None

    def _collection(self, value: Any, contents: Node) -> Node:
        """Add to a record of items the way to make the `Counter`, `defaultdict`, `OrderedDict` or `deque` that has them."""
        cls, factory = type(value), getattr(value, "default_factory", None)
        if cls not in _COLLECTIONS or not isinstance(factory, type | FunctionType | None):
            if cls not in (dict, list, set, tuple, frozenset):
                self.is_complete = False
                if self.is_local:
                    self.unrecorded.append((self.container_labels.get(id(value), ""), cls.__name__))
            return contents
        if isinstance(value, deque):
            return ["collection", cls.__name__, [["value", []], ["value", value.maxlen]], contents]
        return ["collection", cls.__name__, [self._definition(factory)] if factory else [], contents]

    def _items_read(self, table: Any, keys: list[Any], place: Place) -> Node:
        """Record only the keys that this decision may look up. The other items may be other people's."""
        self.is_private, self.is_for_one_call, self.keys[place.label] = True, True, keys
        self.is_complete &= not self._rules.is_read_by_start_up(place.label)
        present = [key for key in keys if key in table]
        self._change_checks.append(lambda: [key for key in keys if key in table] != present)
        if isinstance(table, set):
            return self._collection(table, ["members", [[key, key in present] for key in keys]])
        items = {key: dict.get(table, key) for key in present}
        self._change_checks.append(lambda: any(dict.get(table, key) is not items[key] for key in present))
        nodes = dict.fromkeys(keys, _NO_ITEM)
        for key, item in items.items():
            inner = place._replace(is_own=self.call.is_own_key(key), is_exposed=True, is_changed=True)
            first = len(self.hidden)
            nodes[key] = self._keyed_by_data(key, item, inner) or _NO_ITEM
            if not is_data(item) and self._rules.is_built_on_demand(place.label, {key: item}):
                del self.hidden[first:]
        return self._collection(table, ["dict", nodes, False])

    def _inside(self, value: object, place: Place) -> Place:
        """Return the place of a value's parts."""
        if place.is_exposed or not self._rules.is_read_whole(place.label, value):
            return place
        return place._replace(is_exposed=True)

    def _dict(self, value: dict[Any, Any], place: Place) -> Node:
        """Outside settings, a key that the code does not mention may be a person's id, so its item is left out."""
        self._copies.append((value, items := dict(value)))
        stored = {key for key in items if self.context.is_stored(key, is_key=True)}
        keys = [key for key in items if place.is_setting or place.is_own or key in stored]
        self.is_private |= len(keys) > len(stored)
        inside = self._inside(value, place)
        if len(keys) < len(items):
            self.is_complete = False
            if inside.is_exposed:
                self._hide({key: items[key] for key in items if key not in stored}, inside, is_partial=True)
        nodes = {
            key: self._node(items[key], inside._replace(label=str(key)))
            if key in stored
            else self._keyed_by_data(key, items[key], inside)
            for key in keys
        }
        return ["dict", nodes, len(keys) == len(items)]

    def _keyed_by_data(self, key: object, item: object, place: Place) -> Node:
        """Record an item whose key says whether it is a secret, but must not become the label of a gap."""
        first_hidden, first_left_out = len(self.hidden), len(self.unrecorded)
        node = self._plain_node(item, place._replace(label=str(key)))
        self.hidden[first_hidden:] = [each._replace(label=place.label) for each in self.hidden[first_hidden:]]
        self.unrecorded[first_left_out:] = [(place.label, cls) for _, cls in self.unrecorded[first_left_out:]]
        return node

    def _sequence(self, value: Any, place: Place) -> Node:
        """Record all of the items or none. Outside settings, unknown numbers may be people's ids or amounts."""
        if isinstance(value, CONTAINERS):
            self._copies.append((value, copy_of(value)))
        kind = "list" if isinstance(value, deque) else type(value).__name__
        items = sorted(value, key=repr) if isinstance(value, set | frozenset) else list(value)
        was_private, self.is_private = self.is_private, False
        first_hidden, first_left_out = len(self.hidden), len(self.unrecorded)
        # An item has its sequence's label, so a table among the items must not be taken for the one that is read by key.
        exposed = place._replace(is_exposed=True)
        nodes = [self._plain_node(each, exposed if isinstance(each, CONTAINERS) else place) for each in items]
        if all(nodes) and (place.is_setting or place.is_own or not self.is_private):
            self.is_private |= was_private
            return [kind, nodes]
        self.is_private = was_private
        del self.hidden[first_hidden:]
        if self.is_local and all(isinstance(each, (str, dict, tuple, *_NUMBERS)) for each in items):
            # This is data that has built up, such as a history. A replay starts with an empty one.
            self._hide(value, place, is_partial=True)
            del self.unrecorded[first_left_out:]
            return [kind, []]
        return None

    def _instance(self, value: Any, place: Place) -> Node:
        """Record an object of one of the user's classes, or a namespace, by the fields that the code mentions."""
        cls = type(value)
        fields = vars(value) if cls is argparse.Namespace else objects.fields_of(value)
        if fields is None or "<locals>" in cls.__qualname__:
            return None
        if not is_user_object(value) and cls.__module__ not in ("types", "argparse"):
            return None
        self._need(cls)
        if cls is argparse.Namespace or _SETTINGS_OBJECT.search(
            re.sub(r"(?<=[a-z])(?=[A-Z])", "_", cls.__name__)
        ):
            place = place._replace(is_setting=True)
        self.is_private |= cls is argparse.Namespace
        if hasattr(value, "__dict__"):
            self._copies.append((vars(value), dict(vars(value))))
        self.is_complete &= not getattr(value, "__pydantic_private__", None) and _has_plain_bases(cls)
        is_record, words = objects.is_record(value), self.context.words
        inside = self._inside(value, place) if is_record else place._replace(is_exposed=False)
        cached = [name for name in _cached_properties(cls) if name in words]
        nodes = {
            name: self._node(each, inside._replace(label=name))
            for name, each in list(fields.items())
            if (is_record or name in words) and name not in cached and not _is_cached_method(each)
        }
        nodes |= {name: self._cached_property(fields.get(name, ABSENT), name) for name in cached}
        return ["object", objects.name_of(cls), nodes]

    def _cached_property(self, value: Any, name: str) -> Node:
        """Record a `cached_property`'s value, as a cache's hit would be. If it cannot be, a replay computes it again."""
        if value is ABSENT:
            return _NO_ITEM
        if self._rules.may_change(name):
            return self._node(value, Place(name))
        is_fetched = self._rules.fetches(name, or_file=is_data(value))
        before = self.is_complete, len(self.hidden), len(self.unrecorded)
        if is_fetched or not is_large(value):
            node, self.is_private = self._node(value, Place(name, is_own=True)), True
            if len(self.hidden) == before[1]:
                return node
        self.is_complete = before[0]
        del self.hidden[before[1] :], self.unrecorded[before[2] :]
        if is_fetched:
            what = f"the {type(value).__name__} that the property {name} has cached"
            self._gaps.append(self._rules.gap(name, what, CACHE_THE_DATA))
        return _NO_ITEM

    def _definition(self, value: Any) -> Node:
        """Record a module, class, method or function that the call itself holds."""
        if isinstance(value, ModuleType):
            self.needs.add((value.__name__, MODULE))
            return ["made", "importlib:import_module", value.__name__]
        if isinstance(value, MethodType):
            return ["method", self._node(value.__self__, Place("self")), value.__name__]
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
        closure, defaults = closure_of(function), {}
        self._change_checks.append(lambda: _is_rebound(closure_of(function), closure))
        for name, each in defaults_of(function).items():
            if isinstance(each, _SCALARS):
                defaults[name] = each
            elif isinstance(each, CONTAINERS):
                self._hide(each, Place(name), is_partial=True)
        nodes = {
            key: ["itself"] if cell is value else self._node(cell, Place(key))
            for key, cell in closure.items()
        }
        return ["function", *location, nodes, defaults]

    def _function_state(self, value: Any) -> Node:
        """Record the changing values that a function keeps, for a replay to put into the one that its start-up defines."""
        nodes: dict[str, dict[str, Node]] = {}
        for name, function in user_functions_behind(value).items():
            kept = {} if function.__code__ in StepFunctions.current().by_code else kept_by(function)
            kept = {key: each for key, each in kept.items() if not callable(each)}
            if changing := {key: each for key, each in kept.items() if self._rules.may_change(key)}:
                self._change_checks.append(partial(_keeps_others, function, changing))
                nodes[name] = {key: self._node(each, Place(key)) for key, each in changing.items()}
            for key in kept.keys() - changing.keys():
                if isinstance(kept[key], (*CONTAINERS, Iterator)):
                    self._hide(kept[key], Place(key))
        return ["functions", nodes] if nodes else None

    def _class(self, cls: type) -> Node:
        """Record the plain attributes of one of the user's classes, since the job may have set them after the import."""
        self.is_complete = False
        if issubclass(cls, Enum) or not user_module_file(inspect.getmodule(cls)):
            return ["class", {}]
        used = {name: each for name, each in vars(cls).items() if name in self.context.words}
        plain = {
            name: each
            for name, each in used.items()
            if not name.startswith("__")
            and (
                isinstance(each, (*_NUMBERS, str, *CONTAINERS, Iterator))
                or (self._rules.may_change(name) and not hasattr(type(each), "__get__"))
            )
        }
        if plain:
            self._change_checks.append(lambda: _is_rebound(plain, vars(cls)))
        methods = {name: node for name, each in used.items() if (node := self._function_state(each))}
        return ["class", methods | {name: self._node(each, Place(name)) for name, each in plain.items()}]


def _keeps_others(function: FunctionType, values: Mapping[str, Any]) -> bool:
    return _is_rebound(values, kept_by(function))


def _is_cached_method(value: object) -> bool:
    """cachetools leaves a bound wrapper on each instance, and a replay makes its own."""
    return type(value).__module__.startswith("cachetools._")


def _cached_properties(cls: type) -> list[str]:
    return [
        name for base in cls.__mro__ for name, each in vars(base).items() if type(each) is cached_property
    ]


def _is_storable_data(value: object) -> bool:
    """Whether a value is bytes, an array or a table that a payload can hold."""
    try:
        return bool((isinstance(value, bytes) or hasattr(type(value), "shape")) and objects.encode(value))
    except payloads.Unsupported:
        return False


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
