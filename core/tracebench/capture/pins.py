"""The models and prompts that a job uses, each pinned to the bytes that it had at that moment."""

import mmap
import os
import shutil
import tempfile
import weakref
from bisect import bisect_right, insort
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tracebench.capsule.format.manifest import Context, Part
from tracebench.capsule.write.artifacts import list_files
from tracebench.capture.changes import state_of
from tracebench.evidence.findings import Findings
from tracebench.evidence.record import Component, Signal, State
from tracebench.source.model_code import ModelCode
from tracebench.store import blobs, instants, locks
from tracebench.store.folder import FolderObjects
from tracebench.store.ingest import Ingest
from tracebench.store.locations import local_store
from tracebench.text.safe_text import one_line, shorten

_SEARCHED_UP_TO = 256 << 20


def _has(file: Path, spellings: list[bytes]) -> bool:
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return any(data.find(each) >= 0 for each in spellings)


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
    """The key of the run that was active. What is loaded outside any run may serve every later one."""
    called: tuple[Part, ...] = ()
    """Other models that this one calls, and whose bytes it does not contain."""
    signals: frozenset[Signal] = frozenset()
    replayer: str = "model"
    call: Mapping[str, object] = field(default_factory=dict)
    """What its replayer needs to load it."""
    code: ModelCode | None = None
    code_part: Part | None = None
    """The user's own modules that it needs."""

    code_state: Hashable = None
    """The state of those modules' tables and texts when they were sealed."""
    _held: dict[str, bool] = field(default_factory=dict, init=False)

    def holds(self, text: str) -> bool:
        """Whether the model's sealed files have this text in them."""
        if text not in self._held:
            store, spellings = (
                local_store(),
                [text.encode(each, "replace") for each in ("utf-8", "utf-32-le")],
            )
            files = (
                blob
                for part in self.parts()
                if part.tree
                for blob in blobs.read_tree(store, part.tree).files.values()
            )
            self._held[text] = any(
                _has(store.path(blobs.blob_key(each.sha256)), spellings)
                for each in files
                if 0 < each.size < _SEARCHED_UP_TO
            )
        return self._held[text]

    def blockers(self) -> list[str]:
        """What keeps a call that is made now from being replayed."""
        if not self.code:
            return []
        is_changed = self.code.modules and _state_of_code(self.code) != self.code_state
        return [
            *self.code.blockers,
            *(["a top-level value of the job's own modules, which has changed"] if is_changed else []),
        ]

    def parts(self) -> tuple[Part, ...]:
        return (*self.called, *filter(None, [self.code_part]), self.part)

    def findings(self) -> Findings:
        found = Findings(signals=set(self.signals))
        found.need(self.component, self.part.as_evidence())
        if self.called:
            found.default(self.component, *map(Part.as_evidence, self.called))
        return found


class Pins:
    """What the job loaded from its tracker, and the pin of each model object that is watched."""

    def __init__(self) -> None:
        self.loaded: dict[tuple[Hashable, tuple[str, ...]], Pin] = {}
        """The pins of what was loaded, by run key and URIs."""
        self._times: dict[Hashable, tuple[int, int]] = {}
        self._models: dict[int, tuple[Pin, Hashable]] = {}  # By id, since not every model can be hashed.
        self._name = os.urandom(4).hex()

    def of_run(self, run: Hashable) -> list[Pin]:
        return [each for each in list(self.loaded.values()) if each.run in (None, run)]

    def load(self, pin: Pin) -> None:
        """Note that the job has loaded this from its tracker, perhaps not for the first time."""
        key, now = (pin.run, pin.uris), instants.now()
        self._times[key] = self._times.get(key, (now,))[0], now
        self.loaded.pop(key, None)  # The latest to be loaded comes last.
        self.loaded[key] = pin

    def periods(self, run: Hashable) -> dict[Pin, range]:
        """When each of a run's pins can have been in use: from its first load, until its alias gave another."""
        pins = {pin: self._times[pin.run, pin.uris] for pin in self.of_run(run)}
        firsts: dict[str, list[int]] = defaultdict(list)
        for pin, (first, _) in pins.items():
            insort(firsts[pin.uris[0]], first)

        def period(pin: Pin, first: int, last: int) -> range:
            # A model is an object that the job may go on calling.
            later = firsts[pin.uris[0]] if pin.component is Component.PROMPT else []
            return range(first, next(iter(later[bisect_right(later, last) :]), instants.NEVER))

        return {pin: period(pin, *times) for pin, times in pins.items()}

    def of_model(self, model: Any, state: Hashable) -> Pin | None:
        """A model object's pin, if the model is still in the state in which it was pinned."""
        pin, pinned_state = self._models.get(id(model), (None, None))
        return pin if pinned_state == state else None

    def has(self, model: Any) -> bool:
        return id(model) in self._models

    def latest(self, model: Any) -> Pin | None:
        return self._models.get(id(model), (None, None))[0]

    def attach(self, model: Any, pin: Pin, state: Hashable) -> Pin:
        if id(model) not in self._models:
            weakref.finalize(model, self._models.pop, id(model), None).atexit = False
        self._models[id(model)] = pin, state
        return pin

    def with_code(self, pin: Pin, model: Any) -> Pin:
        """Seal the user's own modules that the model needs."""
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
            held = {name: ingest.data(each) for name, each in files.items() if isinstance(each, bytes)}
            held |= ingest.files({name: each for name, each in files.items() if isinstance(each, Path)})
            part = Part(state=State.PRESERVED, source=one_line(source), tree=ingest.tree(held))
            data = Context(components={component: (part,)}).canonical()
            FolderObjects(self._notes()).put(f"contexts/{blobs.digest_of(data)}", data)
        return part

    def store_snapshot(self, model: Any, snapshot: Callable[[Any, Path], None]) -> Part:
        with tempfile.TemporaryDirectory() as folder:
            snapshot(model, Path(folder))
            source = f"{type(model).__name__} as it was in memory"
            return self.store(Component.MODEL, source, list_files(Path(folder)))

    def release(self) -> None:
        shutil.rmtree(self._notes(), ignore_errors=True)

    def _notes(self) -> Path:
        return local_store().path(f"spool/loaded-{os.getpid()}-{self._name}")
