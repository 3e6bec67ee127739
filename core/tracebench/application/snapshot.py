"""Stores the application behind a decision function, and takes a snapshot of its state at each call.

Analysing and storing an application is slow, so it is repeated only when the code, files or environment variables change.
Most calls only check that no recorded value has changed, and reuse the last snapshot.
"""

import inspect
import os
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tracebench.application.caches import UserCaches
from tracebench.application.changes import CallDetails, ChangeRules, is_data
from tracebench.application.fetches import (
    cache_info_gaps,
    numpy_clock_gaps,
    start_up_gaps,
    unrepeatable_value_gaps,
)
from tracebench.application.modules import Module, running_lines
from tracebench.application.overlaps import StateRead
from tracebench.application.requirements import ENTRY, Requirements, step_lines
from tracebench.application.start_up_files import StartUpFiles, mentions
from tracebench.application.state import ABSENT, DEFINITIONS, EVERY_GLOBAL, RecordedValue
from tracebench.application.stored_parts import StoredApplication, store_application
from tracebench.application.usage import Usage
from tracebench.application.watches import StartUpBaseline
from tracebench.capsule.format import objects
from tracebench.capsule.format.state import Key, encode_values
from tracebench.capture.interface import ModelKind
from tracebench.capture.job import JobCapture
from tracebench.capture.pins import Pin
from tracebench.environment.variables import variables_for
from tracebench.evidence.capture_gap import CaptureGap
from tracebench.source.loaded_files import LoadedFiles, user_modules
from tracebench.source.modules import ModuleReader
from tracebench.steps.context import unrecorded
from tracebench.steps.functions import application_object_ids
from tracebench.text.safe_text import shorten

_MAX_PASSES = 5
_SHORT_TEXT = 24
_FILES_REMEMBERED = 256
_RANDOM_CALLS = set("random rand randn randint choice sample shuffle multinomial normal uniform".split())  # noqa: SIM905
_IMPORT_EARLY = "import that module at the top of the file"
_Location = tuple[dict[str, Any], str, RecordedValue]
"""The namespace and name under which a recorded value is found."""


class ApplicationSnapshot(NamedTuple):
    """An application as it was when a decision began."""

    stored: StoredApplication
    values: Mapping[Key, bytes]
    undefined: frozenset[Key]  # The globals that did not exist yet.
    entry_state: bytes  # The values that `stored` does not have. They go into the decision's own entry.
    pins: tuple[Pin, ...]
    gaps: tuple[CaptureGap, ...]
    reads: tuple[StateRead, ...]
    may_draw: bool  # Whether the code or its models may draw random numbers.
    model_ids: frozenset[int]  # The ids of the models that `pins` describe.
    object_ids: frozenset[int]  # The ids of the application's own objects, as opposed to a request's data.
    locations: Mapping[Key, _Location]
    discovered: int  # How many globals had been discovered by running the function.


def _environ() -> dict[Any, Any]:
    """Return the dict behind `os.environ`, which is a hundred times quicker to compare."""
    return os.environ._data  # type: ignore[attr-defined, no-any-return]


def _entry_state(values: Mapping[Key, bytes], stored: StoredApplication) -> bytes:
    return encode_values({key: data for key, data in values.items() if stored.shared_values.get(key) != data})


def _is_as_before(location: _Location, now: RecordedValue) -> bool:
    """Whether a record made after a decision may replace the earlier one. It has the fields that late code reads."""
    namespace, name, before = location
    if any(each.changing or each.is_for_one_call for each in (before, now)):
        return False
    return namespace.get(name, ABSENT) is before.value is now.value and not before.has_changed()


class Application:
    """The code, start-up and state that one function's decisions depend on. It is also their values' `ValueContext`."""

    _requirements: Requirements
    _stored: StoredApplication

    def __init__(self, function: Callable[..., Any], capture: JobCapture) -> None:
        self._function, self._capture, self._lock = function, capture, threading.RLock()
        self.words: set[Any] = set()
        self.assigned: set[str] = set()
        self.rules, self._baseline = ChangeRules(), StartUpBaseline()
        self._constants: set[Any] = set()
        """The strings and numbers in the stored source and environment variables."""
        self._file_texts: list[str] = []
        self._running = running_lines()  # By a later call, a script has moved on into its batch.
        self._discovered: set[Key] = set()
        """The globals that only running the function has shown to be needed."""
        self._unpickled: set[Key] = set()  # The globals that decisions' pickles have asked for.
        self._known_classes: set[str] = set()
        self._stored_version: object = None
        self._environment: dict[Any, Any] = {}
        self._variables: dict[str, str] = {}
        self._latest: ApplicationSnapshot | None = None

    def is_stored(self, value: object, is_key: bool = False) -> bool:
        if not isinstance(value, str | int | float):
            return False
        if value in (self.words if is_key else self._constants) or value in ("", 0, 1):
            return True
        text = str(value)
        word = rf"(?<![\w.]){re.escape(text)}(?!\w)"  # A short text could be part of any word.
        files = (file for file in self._file_texts if text in file)
        return any(len(text) > _SHORT_TEXT or re.search(word, file) for file in files)

    def pinned_model(self, value: object) -> tuple[ModelKind, Pin] | None:
        kind = self._capture.kind_of(value)
        if not (kind and kind.is_sufficient(value, self.words)):
            return None
        with unrecorded():
            return kind, self._capture.pins.pin_model(value, kind)

    def stand_in(self, value: object) -> tuple[str, dict[str, Any]] | None:
        return self._capture.steps.describe(value)

    def _discoveries(self) -> int:
        return len(self._discovered) + len(self._unpickled)

    def _version(self) -> object:
        return LoadedFiles.current().revision, self._discoveries(), len(self.rules.changed)

    def _is_stale(self) -> bool:
        return self._stored_version != self._version()

    def snapshot(self, call: CallDetails) -> ApplicationSnapshot:
        """Take a snapshot as a decision begins."""
        latest = self._latest
        if latest and not (call.object_arguments or self._is_stale() or self._environment != _environ()):
            for namespace, name, recorded in latest.locations.values():
                if namespace.get(name, ABSENT) is not recorded.value or recorded.has_changed():
                    break
            else:
                if not self._baseline.has_changed():
                    return latest
        with self._lock, unrecorded():
            if not self._is_stale():
                self._refresh(call)
            self._store_if_stale(call)
            return self._take_snapshot()

    def update_snapshot(
        self,
        snapshot: ApplicationSnapshot,
        called: Iterable[Pin],
        payloads: Iterable[bytes],
        call: CallDetails,
    ) -> ApplicationSnapshot:
        """Add the code that a finished decision imported, or that its `called` models and encoded `payloads` need."""
        for pin in called:
            self._discovered.update((name, DEFINITIONS) for name in (pin.code.modules if pin.code else ()))
        # The class of a step's result may be mentioned only in the step's body, which the slice skips.
        classes = objects.KnownClasses.current().own
        if unknown := classes.keys() - self._known_classes:
            data = b"".join(payloads)
            for cls in unknown:
                if classes[cls] in data:
                    self._known_classes.add(cls)
                    module, _, name = cls.partition(":")
                    key = module, name.partition(".")[0]
                    if "<" not in name and key not in self._requirements.slice.needed:
                        self._discovered.add(key)
        if snapshot.discovered == self._discoveries() and not self._is_stale():
            return snapshot
        with self._lock, unrecorded():
            self._stored_version = None  # An overlapping decision may have stored it, with its own keys.
            self._store_if_stale(call)
            now = {
                key: data
                for key, data in self._take_snapshot().values.items()
                if key not in snapshot.undefined
            }
            recorded = self._requirements.values
            late = {
                key: data
                for key, data in now.items()
                if key not in snapshot.values or _is_as_before(snapshot.locations[key], recorded[key])
            }
            values = {**snapshot.values, **late}
            gaps = [
                self.rules.gap(label, f"{label} as it was before this decision imported it", _IMPORT_EARLY)
                for key in late
                for label in recorded[key].changing
                if self.rules.is_changed_by_decision(label)
            ]
            entry_state = _entry_state(values, self._stored)
            return snapshot._replace(
                stored=self._stored, entry_state=entry_state, gaps=(*snapshot.gaps, *gaps)
            )

    def need(self, keys: Iterable[Key]) -> None:
        """Have a replay provide these globals too."""
        self._discovered.update(set(keys) - self._requirements.requested)

    def need_named_code(self, unpickled: set[Key], modules: set[str]) -> None:
        """Have a replay provide the code that a decision found by a computed name."""
        self._unpickled |= unpickled
        self.need((module, EVERY_GLOBAL) for module in list(modules))

    def analyse(self, needs: set[Key], call: CallDetails) -> bool:
        if needs <= self._requirements.requested:
            return False
        with self._lock:
            self._discovered |= needs
            self._store(call)
            self._stored_version = None  # Its values are those of the middle of a decision.
        return True

    def _store_if_stale(self, call: CallDetails) -> None:
        """A hidden part that has changed makes the application stale, since it is then recorded in another way."""
        for _ in range(_MAX_PASSES):
            if self._is_stale():
                self._store(call)
                self._note_changes()

    def _note_changes(self) -> None:
        changed = self._baseline.changed_in_place()
        for key, recorded in self._requirements.values.items():
            if not recorded.is_local:
                changed.update(part.label for part in self._baseline.new_parts(key, recorded.hidden))
        self.rules.changed |= changed

    def _refresh(self, call: CallDetails) -> None:
        """Record the changed values again, or mark the application as stale if a variable that it reads has changed."""
        requirements = self._requirements
        if self._environment != _environ():
            self._environment = dict(_environ())
            if self._variables != variables_for(requirements.slice.words, requirements.libraries):
                self._stored_version = None
                return
        for (module, name), old in list(requirements.values.items()):
            if module == ENTRY:
                value = call.object_arguments.get(name, old.value)
            else:
                value = vars(sys.modules[module]).get(name, ABSENT)
            if value is not old.value or old.is_for_one_call or old.has_changed():
                new = requirements.values[module, name] = old.again(value, call)
                self.need(new.needs)
                if not (new.is_complete or requirements.slice.needed.get((module, name), True)):
                    self._stored_version = None  # Start-up must now build it.
        self._note_changes()

    def _take_snapshot(self) -> ApplicationSnapshot:
        recorded = self._requirements.values
        values = {key: each.data for key, each in recorded.items() if each.node}
        models = [model for each in recorded.values() for model in each.models]
        places = {
            (module, name): ({name: each.value} if module == ENTRY else vars(sys.modules[module]), name, each)
            for (module, name), each in recorded.items()
        }
        snapshot = ApplicationSnapshot(
            self._stored,
            values,
            frozenset(key for key, each in recorded.items() if each.value is ABSENT),
            _entry_state(values, self._stored),
            tuple(dict.fromkeys(pin for *_, pin in models)),
            tuple(
                dict.fromkeys([*(gap for each in recorded.values() for gap in each.gaps()), *self._twins()])
            ),
            tuple(self._read(place, label) for place in places.values() for label in place[2].changing),
            not _RANDOM_CALLS.isdisjoint(self.words) or any(kind.may_draw for _, kind, _ in models),
            frozenset(id(model) for model, *_ in models),
            application_object_ids(each.value for each in recorded.values()),
            places,
            self._discoveries(),
        )
        self._latest = None if any(each.is_for_one_call for each in recorded.values()) else snapshot
        return snapshot

    def _twins(self) -> Iterator[CaptureGap]:
        """A container that is recorded under two names is two in a replay, and a change to one misses the other."""
        labels: dict[int, str] = {}
        for recorded in self._requirements.values.values():
            is_rebuilt = recorded.is_complete or recorded.is_local
            for identity, label in recorded.container_labels.items() if is_rebuilt else ():
                if (other := labels.setdefault(identity, label)) != label and any(
                    map(self.rules.is_changed_by_decision, (label, other))
                ):
                    what = f"that {shorten(label, 40)} and {shorten(other, 40)} are one object"
                    yield self.rules.gap(label, what, "use only one of the two names")

    def _read(self, location: _Location, label: str) -> StateRead:
        namespace, name, before = location

        def gap_if_changed() -> CaptureGap | None:
            if (value := namespace.get(name, ABSENT)) is before.value and not before.has_changed():
                return None
            with unrecorded():
                nodes = (each.changing.get(label) for each in (before, before.again(value, before.call)))
                if len({objects.encode(each, []) for each in nodes}) == 1:
                    return None
            return self.rules.gap(label, f"a change that a step or another call made to {label} meanwhile")

        claims = frozenset((label, key) for key in before.keys.get(label, [None]))
        return StateRead(claims, self.rules.is_changed_from_outside(label), gap_if_changed)

    def _store(self, call: CallDetails) -> None:
        """Analyse and store the application.

        The stored code and files decide which values may be recorded, and those values decide which code and files are
        needed. So the analysis is repeated until it finds nothing new.
        """
        self._environment, capture = dict(_environ()), self._capture
        subjects, code_of_decision = call.subjects, getattr(inspect.unwrap(self._function), "__code__", None)
        for module in user_modules():
            UserCaches.current().watch(module)
        steps = step_lines(list(capture.steps.installed.values()))
        reader = ModuleReader(partial(Module, running=self._running, steps=steps))
        discovered, unpickled = list(self._discovered), set(self._unpickled)
        for _ in range(_MAX_PASSES):
            before = self._progress()
            requirements = Requirements(self, reader, self._function, call, discovered, unpickled)
            code = requirements.slice
            nested = (
                function.__code__
                for each in requirements.values.values()
                for function in each.nested_functions
            )
            usage = self.rules.usage = Usage(code, code_of_decision, nested, steps)
            variables = variables_for(code.words, requirements.libraries)
            safe = {key: text for key, text in variables.items() if not mentions(os.fsencode(text), subjects)}
            values = (each.value for each in requirements.values.values())
            paths = [str(each) for each in values if isinstance(each, str | Path)]
            files = StartUpFiles(code, [*paths, *safe.values()], capture.settings.known_names(), subjects)
            self.words |= code.words
            self.assigned |= code.assigned
            self._constants |= {*files.constants, *self.words, *safe.values()}
            self._file_texts = list(dict.fromkeys([*self._file_texts[-_FILES_REMEMBERED:], *files.texts()]))
            if self._progress() == before:
                break
        blockers: list[CaptureGap | str] = [*reader.blockers, *requirements.blockers]
        blockers += start_up_gaps(usage, requirements.unrecorded)
        blockers += numpy_clock_gaps(usage)
        blockers += cache_info_gaps(usage)
        for (owner, name), value in requirements.values.items():
            unrecorded_data = (each for each in value.hidden if is_data(each.value) and not value.is_local)
            if any(each.is_exposed or self.rules.is_read(each.label, each.value) for each in unrecorded_data):
                blockers += unrepeatable_value_gaps(usage, code.modules[owner], name)
        self._stored = store_application(capture.pins, requirements, files, safe, blockers)
        self._requirements, self._variables = requirements, variables
        is_current = len(discovered) + len(unpickled) == self._discoveries()  # Other threads add to them.
        self._stored_version = self._version() if is_current else None

    def _progress(self) -> tuple[int, ...]:
        return len(self.words), len(self._constants), len(self._file_texts), len(self.assigned)
