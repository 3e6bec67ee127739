"""Seals an application for one decision function, and says at each call what state it is in."""

import os
import re
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tracebench.application import modules, stored_parts
from tracebench.application.reads import StartUpFiles, names_any
from tracebench.application.requirements import ENTRY, Requirements, step_lines
from tracebench.application.state import ABSENT, DEFINITIONS, RecordedValue
from tracebench.application.stored_parts import StoredApplication
from tracebench.capsule.format import objects
from tracebench.capsule.format.state import Key, encode_values
from tracebench.capture.interface import ModelKind
from tracebench.capture.pins import Pin
from tracebench.capture.session import Session
from tracebench.environment import sources
from tracebench.environment.variables import variables_for
from tracebench.steps.functions import application_object_ids
from tracebench.steps.tape import unrecorded
from tracebench.text.safe_text import shorten

_MOST_PASSES = 5
_SHORT_TEXT = 24
_FILES_REMEMBERED = 256
_DRAWING = frozenset("random rand randn randint choice sample shuffle multinomial normal uniform".split())  # noqa: SIM905


class CallDetails(NamedTuple):
    """What sealing needs to know of one call."""

    object_arguments: Mapping[str, Any]
    """Its arguments that are not data, such as `self`."""
    subjects: Collection[str]


class ApplicationSnapshot(NamedTuple):
    """An application as a decision found it."""

    stored: StoredApplication
    values: Mapping[Key, bytes]
    entry_state: bytes
    """The values that go into the decision's entry."""
    pins: tuple[Pin, ...]
    blockers: tuple[str, ...]
    may_draw: bool
    model_ids: frozenset[int]
    """The ids of the models that `pins` are of."""
    object_ids: frozenset[int]


def _environment() -> dict[Any, Any]:
    """The dict behind `os.environ`, which is a hundred times quicker to compare."""
    return os.environ._data  # type: ignore[attr-defined, no-any-return]


def _own(values: Mapping[Key, bytes], sealed: StoredApplication) -> bytes:
    return encode_values({key: data for key, data in values.items() if sealed.shared.get(key) != data})


class Application:
    """The code, start-up and state that one function's decisions depend on. It is the `ValueContext` of their values."""

    _needs: Requirements
    _sealed: StoredApplication

    def __init__(self, function: Callable[..., Any], session: Session) -> None:
        self._function, self._session, self._lock = function, session, threading.RLock()
        self.words: set[Any] = set()
        self.written: set[str] = set()
        self._texts: set[Any] = set()
        self._files: list[str] = []
        """The sealed files' texts."""
        self._running = modules.running_lines()  # By a later call, a script has gone on into its batch.
        self._extra: set[Key] = set()
        self._classes: set[str] = set()
        self._stamp: object = None
        self._environment: dict[Any, Any] = {}
        self._variables: dict[str, str] = {}
        self._latest: tuple[ApplicationSnapshot, list[tuple[dict[str, Any], str, RecordedValue]]] | None = (
            None
        )
        """The last moment, and where each of its values is found."""

    def is_sealed(self, value: object, is_key: bool = False) -> bool:
        if not isinstance(value, str | int | float):
            return False
        if value in (self.words if is_key else self._texts) or value in ("", 0, 1):
            return True
        holders = (each for each in self._files if str(value) in each)
        word = rf"(?<![\w.]){re.escape(str(value))}(?!\w)"
        return any(len(str(value)) > _SHORT_TEXT or re.search(word, each) for each in holders)

    def model(self, value: object) -> tuple[ModelKind, Pin] | None:
        return self._session.models.pinned(value)

    def described(self, value: object) -> tuple[str, dict[str, Any]] | None:
        return self._session.steps.described(value)

    def _is_stale(self) -> bool:
        return self._stamp != (sources.revision[0], len(self._extra))

    def snapshot(self, call: CallDetails) -> ApplicationSnapshot:
        """The application as it is."""
        if (latest := self._latest) and not (
            call.object_arguments or self._is_stale() or self._environment != _environment()
        ):
            for namespace, name, root in latest[1]:
                if namespace.get(name, ABSENT) is not root.value or root.has_changed():
                    break
            else:
                return latest[0]
        with self._lock, unrecorded():
            if not (self._is_stale() or self._has_other_variables()):
                self._refresh(call.object_arguments)
            if self._is_stale():
                self._seal(call)
            return self._moment()

    def update_snapshot(
        self, moment: ApplicationSnapshot, called: Collection[Pin], values: Iterable[bytes], call: CallDetails
    ) -> ApplicationSnapshot:
        """The moment again, with the code that the decision imported, or turned out to need, as it ran."""
        for pin in called:
            self._extra.update((name, DEFINITIONS) for name in (pin.code.modules if pin.code else ()))
        if (
            unmet := objects.KnownClasses.current().own.keys() - self._classes
        ):  # Only a step's own code may mention its result's class.
            data = b"".join(values)
            for each in (each for each in unmet if objects.KnownClasses.current().own[each] in data):
                self._classes.add(each)
                module, _, name = each.partition(":")
                self._extra.update(
                    {(module, name.partition(".")[0])} - self._needs.code.needed.keys()
                    if "<" not in name
                    else ()
                )
        if not self._is_stale():
            return moment
        with self._lock, unrecorded():
            self._seal(call)
            state = {**self._moment().values, **moment.values}
            return moment._replace(stored=self._sealed, entry_state=_own(state, self._sealed))

    def _has_other_variables(self) -> bool:
        if self._environment != _environment():
            self._environment = dict(_environment())
            if self._variables != variables_for(self._needs.code.words, self._needs.packages()):
                self._stamp = None
        return self._stamp is None

    def _refresh(self, held: Mapping[str, Any]) -> None:
        roots = self._needs.roots
        for (module, name), root in list(roots.items()):
            value = (
                held.get(name, root.value) if module == ENTRY else vars(sys.modules[module]).get(name, ABSENT)
            )
            if value is not root.value or root.has_changed():
                roots[module, name] = RecordedValue(self, value, root.label, root.is_local)
                self._extra |= roots[module, name].needs - self._needs.asked

    def _moment(self) -> ApplicationSnapshot:
        roots = self._needs.roots
        values = {key: root.data for key, root in roots.items() if root.node}
        models = [each for root in roots.values() for each in root.models]
        moment = ApplicationSnapshot(
            self._sealed,
            values,
            _own(values, self._sealed),
            tuple(dict.fromkeys(pin for *_, pin in models)),
            tuple(
                f"the {kind} in {shorten(label, 40)}, which no start-up builds: make it at the top of a module"
                for root in roots.values()
                for label, kind in root.missing()
            ),
            not _DRAWING.isdisjoint(self.words) or any(kind.may_draw for _, kind, _ in models),
            frozenset(id(model) for model, *_ in models),
            application_object_ids(root.value for root in roots.values()),
        )
        places = [
            ({name: root.value} if module == ENTRY else vars(sys.modules[module]), name, root)
            for (module, name), root in roots.items()
        ]
        self._latest = moment, places
        return moment

    def _seal(self, call: CallDetails) -> None:
        """What is sealed decides which values may be kept, and those decide what start-up needs. So it takes a few passes."""
        self._environment, session = dict(_environment()), self._session
        load = modules.Loader(self._running, step_lines(list(session.steps.installed.values())))
        for _ in range(_MOST_PASSES):
            known = len(self.words), len(self._texts), len(self._files), len(self.written)
            needs = Requirements(self, load, self._function, call.object_arguments, list(self._extra))
            named = variables_for(needs.code.words, needs.packages())
            variables = {
                name: each for name, each in named.items() if not names_any(os.fsencode(each), call.subjects)
            }
            paths = [str(root.value) for root in needs.roots.values() if isinstance(root.value, str | Path)]
            reads = StartUpFiles(
                needs.code, [*paths, *variables.values()], session.settings.known_names(), call.subjects
            )
            self.words |= needs.code.words
            self.written |= needs.code.written
            self._texts |= {*reads.constants, *self.words, *variables.values()}
            self._files = list(dict.fromkeys([*self._files[-_FILES_REMEMBERED:], *reads.texts()]))
            if known == (len(self.words), len(self._texts), len(self._files), len(self.written)):
                break
        blockers = [*load.blockers, *needs.blockers()]
        self._sealed = stored_parts.store(session.pins, needs, reads, variables, blockers)
        self._needs, self._variables = needs, named
        self._stamp = sources.revision[0], len(self._extra)
