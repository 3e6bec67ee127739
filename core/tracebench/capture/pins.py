"""Pins: each model or prompt that a job uses, tied to a stored copy of the bytes that it had at that moment."""

import mmap
import os
import shutil
import tempfile
import weakref
from bisect import bisect_right, insort
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tracebench.capsule.format import payloads
from tracebench.capsule.format.manifest import Context, Part
from tracebench.capsule.write.artifacts import list_files
from tracebench.capsule.write.faults import Faults
from tracebench.capture.changes import state_of
from tracebench.capture.interface import ModelKind
from tracebench.errors import BadInput
from tracebench.evidence.findings import Findings, mark_doubted
from tracebench.evidence.record import Component, Signal, State
from tracebench.source.model_code import ModelCode
from tracebench.steps.files import ModelFolders
from tracebench.store import blobs, instants, locks, versions
from tracebench.store.folder import FolderObjects
from tracebench.store.ingest import Ingest
from tracebench.store.locations import local_store
from tracebench.text.safe_text import one_line, shorten

MAX_SEPARATE_PARTS = 16
"""More files or models than this share one part. Each context lists its parts, and each customer's model has a context."""
_SEARCHED_UP_TO = 256 << 20
_MAX_LABELS = 1000
_LABEL_ATTRIBUTES = {
    "features": ("feature_names_in_", "feature_names", "feature_names_"),
    "classes": ("classes_",),
}


def _file_contains(file: Path, spellings: list[bytes]) -> bool:
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return any(data.find(each) >= 0 for each in spellings)


def _read_labels(model: Any, key: str) -> list[Any] | None:
    for attribute in _LABEL_ATTRIBUTES[key]:
        with suppress(Exception):  # A property may raise anything if the model has no such names.
            if 0 < len(names := getattr(model, attribute)) <= _MAX_LABELS:
                return list(payloads.plain(list(names)))
    return None


def _state_of_code(code: ModelCode) -> Hashable:
    return state_of(SimpleNamespace(values=code.tables()), lambda _: False)


@dataclass(frozen=True, eq=False)
class Pin:
    """A model or a prompt whose bytes are in the local store."""

    component: Component
    part: Part
    uris: tuple[str, ...] = ()
    """The tracker's names for it: as it was asked for, and by version."""
    run: Hashable = None
    """The key of the run that was active. A pin from outside any run may serve every later run."""
    called: tuple[Part, ...] = ()
    """Other models that this one calls, and whose bytes it does not contain."""
    signals: frozenset[Signal] = frozenset()
    replayer: str = "model"
    call: Mapping[str, object] = field(default_factory=dict)
    """The fields of `call.json` that the replayer needs to load the model."""
    code: ModelCode | None = None
    code_part: Part | None = None
    """The user's own modules that the model needs."""
    code_state: Hashable = None
    """The state of those modules' top-level values when they were stored."""
    _searches: dict[str, bool] = field(default_factory=dict, init=False)
    _labels: dict[str, list[Any] | None] = field(default_factory=dict, init=False)

    def labels(self, model: Any, rows: object) -> dict[str, list[Any]]:
        """Return the model's names for its classes and features, so that a reader is not shown bare numbers."""
        if not self._labels:
            self._labels.update({key: _read_labels(model, key) for key in _LABEL_ATTRIBUTES})
        wanted = (
            ("classes",) if hasattr(rows, "columns") else _LABEL_ATTRIBUTES
        )  # A frame names its features.
        return {key: names for key in wanted if (names := self._labels[key])}

    def contains_text(self, text: str) -> bool:
        """Return whether the model's stored files contain this text."""
        if text not in self._searches:
            store = local_store()
            spellings = [text.encode(encoding, "replace") for encoding in ("utf-8", "utf-32-le")]
            files = (
                blob
                for part in self.parts()
                if part.tree
                for blob in blobs.read_tree(store, part.tree).files.values()
            )
            self._searches[text] = any(
                _file_contains(store.path(blobs.blob_key(each.sha256)), spellings)
                for each in files
                if 0 < each.size < _SEARCHED_UP_TO
            )
        return self._searches[text]

    def blockers(self) -> list[str]:
        """List the reasons why a call that is made now could not be replayed."""
        if not self.code:
            return []
        if self.code.modules and _state_of_code(self.code) != self.code_state:
            return [*self.code.blockers, "a top-level value of the job's own modules, which has changed"]
        return list(self.code.blockers)

    @cached_property
    def doubted(self) -> "Pin":
        """This prompt, as it is listed for a decision that may have used another version."""
        evidence = mark_doubted(self.part.as_evidence())
        part = self.part.model_copy(update={"source": evidence.source, "warning": evidence.warning})
        return replace(self, part=part)

    def parts(self) -> tuple[Part, ...]:
        return (*self.called, *filter(None, [self.code_part]), self.part)

    def findings(self) -> Findings:
        found = Findings(signals=set(self.signals))
        found.need(self.component, self.part.as_evidence())
        if self.called:
            found.default(self.component, *map(Part.as_evidence, self.called))
        return found


class Pins:
    """The pins of everything that the job loaded from its tracker, and of each watched model object."""

    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        self.loaded: dict[tuple[Hashable, tuple[str, ...]], Pin] = {}
        """The pins of what was loaded, by run key and URIs."""
        self._last_bundle: tuple[Sequence[Pin], Part] | None = None
        self._times: dict[Hashable, tuple[int, int]] = {}
        self._models: dict[int, tuple[Pin, Hashable]] = {}  # By id, since not every model can be hashed.
        self._calls_since_fault: dict[int, int] = {}
        self._name = os.urandom(4).hex()

    def of_run(self, run: Hashable) -> list[Pin]:
        return [each for each in list(self.loaded.values()) if each.run in (None, run)]

    def forget_run(self, run: Hashable) -> None:
        self.loaded = {key: pin for key, pin in self.loaded.items() if pin.run != run}

    def note_load(self, pin: Pin) -> None:
        """Note that the job has loaded this from its tracker, perhaps not for the first time."""
        key, now = (pin.run, pin.uris), instants.now()
        self._times[key] = self._times.get(key, (now,))[0], now
        self.loaded.pop(key, None)  # The latest to be loaded comes last.
        self.loaded[key] = pin

    def periods(self, run: Hashable) -> dict[Pin, range]:
        """Return when each of a run's pins can have been in use: from its first load until its alias gave another."""
        pins = {pin: self._times[pin.run, pin.uris] for pin in self.of_run(run)}
        firsts: dict[str, list[int]] = defaultdict(list)
        starts: dict[str, int] = {}  # By version, since one version may be loaded under several names.
        for pin, (first, _) in pins.items():
            insort(firsts[pin.uris[0]], first)
            starts[pin.uris[-1]] = min(first, starts.get(pin.uris[-1], first))

        def period(pin: Pin, last: int) -> range:
            # A model's period has no end, since the job may go on calling the old object.
            later = firsts[pin.uris[0]] if pin.component is Component.PROMPT else []
            return range(starts[pin.uris[-1]], next(iter(later[bisect_right(later, last) :]), instants.NEVER))

        return {pin: period(pin, last) for pin, (_, last) in pins.items()}

    def pin_model(self, model: Any, kind: ModelKind) -> Pin:
        """Return the pin of a model as it is now. The model is stored, unless it is already known in this state."""
        pin, pinned_state = self._models.get(id(model), (None, None))
        if pin and pinned_state == kind.state(model) and not self._is_retry_due(model):
            return pin
        call = {"schema": versions.newest(versions.MODEL_CALL), "library": kind.name}
        name = type(model).__name__
        pin = Pin(Component.MODEL, Part(state=State.MISSING, source=""), signals=kind.signals, call=call)
        try:
            pin = replace(pin, part=self.store_snapshot(model, kind))
            if kind.needs_code:
                pin = self.with_code(pin, model)
        except Exception as error:
            if isinstance(error, OSError):
                self._calls_since_fault.setdefault(id(model), 0)
            self._faults.report("store a model", error)
            why = error if isinstance(error, BadInput) else f"could not be stored ({type(error).__name__})"
            pin = replace(pin, part=Part(state=State.MISSING, source=f"{name} {why}"))
        else:
            self._calls_since_fault.pop(id(model), None)
        return self.attach(model, pin, kind.state(model))  # Saving a model can change its attributes.

    def _is_retry_due(self, model: Any) -> bool:
        """A full disk may have room again. Storing a model is slow, so it is tried ever less often."""
        if (calls := self._calls_since_fault.get(id(model))) is None:
            return False
        self._calls_since_fault[id(model)] = calls + 1
        return (calls + 1).bit_count() == 1

    def store_snapshot(self, model: Any, kind: ModelKind) -> Part:
        with tempfile.TemporaryDirectory() as folder:
            kind.snapshot(model, Path(folder))
            source = f"{type(model).__name__} as it was in memory"
            return self.store(Component.MODEL, source, list_files(Path(folder)))

    def latest(self, model: Any) -> Pin | None:
        return self._models.get(id(model), (None, None))[0]

    def attach(self, model: Any, pin: Pin, state: Hashable) -> Pin:
        if id(model) not in self._models:
            weakref.finalize(model, self._models.pop, id(model), None).atexit = False
        self._models[id(model)] = pin, state
        return pin

    def with_code(self, pin: Pin, model: Any) -> Pin:
        """Store the user's own modules that the model needs, and return the pin with them."""
        code, part = ModelCode(model), None
        if code.files:
            part = self.store(
                Component.MODEL,
                f"the job's own modules {shorten(', '.join(sorted(code.modules)))}",
                code.files,
            )
            part = part.model_copy(
                update={"warning": "secrets in its source were masked" if code.is_masked else None}
            )
        return replace(pin, code=code, code_part=part, code_state=_state_of_code(code))

    def store(self, component: Component, source: str, files: Mapping[str, Path | bytes]) -> Part:
        """Copy files into the local store.

        No recording refers to them yet, so a note is written that stops `store gc` from deleting them.
        """
        store = local_store(create=True)
        with locks.writing(store):
            ingest = Ingest(store)
            stored = {name: ingest.data(each) for name, each in files.items() if isinstance(each, bytes)}
            stored |= ingest.files({name: each for name, each in files.items() if isinstance(each, Path)})
            part = Part(state=State.PRESERVED, source=one_line(source), tree=ingest.tree(stored))
            data = Context(components={component: (part,)}).canonical()
            FolderObjects(self._notes_folder()).put(f"contexts/{blobs.digest_of(data)}", data)
        return part

    def bundle(self, models: Sequence[Pin], ingest: Ingest) -> Part:
        """Return one part that holds these models, each in a folder named by its position. No bytes are copied."""
        if not (last := self._last_bundle) or last[0] != models:
            files = {
                f"{at}/{name}": blob
                for at, pin in enumerate(models)
                for name, blob in blobs.read_tree(local_store(), str(pin.part.tree)).files.items()
            }
            source = f"{len(models):,} models that the job had loaded"
            last = models, Part(state=State.PRESERVED, source=source, tree=ingest.tree(files))
            self._last_bundle = last
        return last[1]

    def store_model_folder(self, source: str, folder: Path, without: str) -> Part:
        """Store a model that the job downloaded, except for one file. A decision that reads it then takes no step."""
        ModelFolders.current().paths.append(os.path.abspath(folder))
        files = {name: path for name, path in list_files(folder).items() if name != without}
        return self.store(Component.MODEL, source, files)

    def release(self) -> None:
        shutil.rmtree(self._notes_folder(), ignore_errors=True)

    def _notes_folder(self) -> Path:
        return local_store().path(f"spool/loaded-{os.getpid()}-{self._name}")
