"""Runs recorded batches again: whole or in part, in this process or in the clean room."""

import json
import math
import tempfile
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, Self

from tracebench.capsule.format.combinations import can_replay, combination
from tracebench.capsule.format.entry import Entry
from tracebench.capsule.format.manifest import Context
from tracebench.capsule.format.verdicts import PASSING, Isolation, Reason
from tracebench.capsule.read.contents import Segment
from tracebench.capsule.read.entries import scan
from tracebench.environment import builder
from tracebench.environment.local_settings import LocalSettings
from tracebench.environment.recorded import RUNTIME_FILE, Runtime
from tracebench.environment.runtime import VARIABLES
from tracebench.errors import Damaged
from tracebench.evidence.record import Component
from tracebench.replay.environments import wanted_by
from tracebench.replay.interface import (
    APPLICATION,
    LOADED,
    Batch,
    NotReplayable,
    RecordedDecision,
    Replayer,
    ReplayOptions,
    Result,
    artifact_folders,
    load_replayer,
)
from tracebench.replay.progress import Replayed
from tracebench.replay.room.paths import Paths, current_paths, rebuilt_paths
from tracebench.replay.room.process import Room
from tracebench.source.model_code import CODE_INDEX
from tracebench.store import blobs, strict_json

_ROOMS_KEPT = 3
_MAX_RESTARTS = 3
_DATA_SUFFIXES = (".safetensors", ".json", ".skops", ".ubj", ".txt", ".cbm", ".onnx", ".statsmodels")
_UNPACKED = (Component.MODEL, Component.CONFIG, Component.RUNTIME, Component.SEED)
_FROM_ABSENT_ROWS = (None, Reason.ANSWER_DIFFERS, Reason.STEP_DIFFERS, Reason.RAISED, Reason.PARTIAL_BATCH)
_NO_REPLAYER = "no runnable model was recorded: capture the model's calls with tracebench.autolog()"
_IN_PART = "some decisions ran without the rest of their batch, which is erased, not kept or not in this file"
_UNDETECTED = "on this machine, file accesses that the clean room refused to C code could not be detected"
RunBatch = Callable[[Batch], list[Result]]


class _WorkerSpec(NamedTuple):
    """The settings of the clean room's worker for one context. Contexts with the same `key` share a worker."""

    key: Hashable
    code_folder: Path | None
    variables: dict[str, str]
    paths: Paths
    notes: tuple[str, ...]


class Replay:
    """Replays the segments of verified capsules. Use it as a context manager, since it unpacks files and starts workers."""

    def __init__(self, options: ReplayOptions, answer_by: float = math.inf) -> None:
        self._options, self._answer_by = options, answer_by
        self._scratch = tempfile.TemporaryDirectory(prefix="tracebench-")
        self._folder = Path(self._scratch.name)
        self._replayers: dict[str, Replayer] = {}
        self._copies: dict[str, Path] = {}
        self._files: dict[str, dict[str, blobs.Blob]] = {}
        self._rooms: dict[Hashable, Room] = {}
        self._starts: Counter[Hashable] = Counter()
        self._stopped: dict[Hashable, NotReplayable] = {}
        """The models and workers that are not tried again, each with its blocker."""
        self._contexts: dict[Hashable, Context] = {}
        self._combinations: dict[int, str] = {}
        self._unpacked: dict[int, dict[str, str]] = {}
        self._workers: dict[Hashable, _WorkerSpec] = {}
        self._warm: set[Hashable] = set()
        self._isolation: Isolation = "no_code"
        self._environments: dict[bytes, tuple[Paths, tuple[str, ...]]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for room in self._rooms.values():
            room.close()
        self._scratch.cleanup()

    def rebuild(self, segments: Iterable[Segment]) -> None:
        """Build the recorded environment of every replayable context. Call this before `run`."""
        contexts = [
            (each, context)
            for each in segments
            for context in each.manifest.contexts.values()
            if can_replay(context)
        ]
        for number, (install, wanted) in enumerate(wanted_by(contexts, self._needs).items()):
            environment = builder.rebuild(wanted)
            paths = rebuilt_paths(environment, self._folder / f"worker-{number}")
            self._environments[install] = paths, environment.notes

    def _needs(self, segment: Segment, context: Context) -> Iterable[str]:
        artifacts = artifact_folders(self._folders(segment, context, every_part=False))
        return self._replayer(context).required_packages(artifacts)

    def run(self, segment: Segment, wanted: Sequence[int]) -> Iterator[list[Replayed]]:
        """Replay the decisions at the sorted positions `wanted`, each within its recorded batch."""
        contexts = segment.manifest.contexts
        applications = {name: _application_of(each) for name, each in contexts.items()}
        distinct = list(dict.fromkeys(applications.values())) if wanted else []
        # Starting an application takes seconds. So group the decisions by application, a few at a time.
        for at in range(0, len(distinct), _ROOMS_KEPT):
            names = {name for name in applications if applications[name] in distinct[at : at + _ROOMS_KEPT]}
            yield from self._run_contexts(segment, wanted, names)

    def _run_contexts(
        self, segment: Segment, wanted: Sequence[int], contexts: set[str]
    ) -> Iterator[list[Replayed]]:
        groups = groupby(
            scan(segment), lambda each: (each.record.batch or each.position, each.record.context)
        )
        for batch in (list(entries) for _, entries in groups):
            first, last = batch[0].position, batch[-1].position
            chosen = wanted[bisect_left(wanted, first) : bisect_left(wanted, last + 1)]
            if chosen and batch[0].record.context in contexts:
                results = self._batch(segment, batch)
                rows = ((at, batch[at - first].record.id, results[at - first]) for at in chosen)
                yield [Replayed(segment.digest, *row) for row in rows]
            if last >= wanted[-1]:
                return

    def _batch(self, segment: Segment, batch: list[Entry]) -> list[Result]:
        if faults := [entry.fault for entry in batch if entry.fault]:
            raise Damaged(faults[0])
        context, first = segment.manifest.contexts[batch[0].record.context], batch[0].record
        size = first.batch.size if first.batch else 1
        rows = {
            at if len(batch) == size else entry.record.row or at: entry
            for at, entry in enumerate(batch)
            if not entry.erased and entry.record.request[0] == entry.record.output[0] == "full"
        }
        try:
            if (key := (segment.digest, first.context)) not in self._contexts:
                self._contexts[key] = self._context_to_run(segment, context)
            context = self._contexts[key]
            replayer = self._replayer(context)
            members = {row: replayer.read_decision(entry) for row, entry in rows.items()}
            run = partial(self._run, segment, context, replayer)
            if len(rows) == size:
                results = run(list(members.values()))
            else:
                results = self._in_part(run, members, size) if rows else []
        except NotReplayable as error:
            return [_blocked(error)] * len(batch)
        by_position = {entry.position: result for entry, result in zip(rows.values(), results, strict=True)}
        return [by_position.get(entry.position) or _absent(entry) for entry in batch]

    def _run(self, segment: Segment, context: Context, replayer: Replayer, batch: Batch) -> list[Result]:
        if id(context) not in self._unpacked:
            self._unpacked[id(context)] = self._folders(segment, context, replayer.needs_every_part)
            self._combinations[id(context)] = combination(context)
        folders = self._unpacked[id(context)]
        artifacts, room = artifact_folders(folders), None
        try:
            if not self._options.trust_code:
                results = replayer.replay(artifacts, batch)
            else:
                room = self._room(segment, context, folders)
                ran = room.ask({"folders": folders, "batch": list(map(replayer.for_worker, batch))})
                if isinstance(ran, dict) and ran.get("needs_new_worker"):
                    self._rooms = {key: each for key, each in self._rooms.items() if each is not room}
                    room.close()
                results = replayer.judge(artifacts, batch, ran)
        except NotReplayable as error:
            results = [_blocked(error)] * len(batch)
        notes: tuple[str, ...] = (_UNDETECTED,) if room and room.is_blind else ()
        notes += self._workers[id(folders)].notes if id(folders) in self._workers else ()
        facts: dict[str, Any] = {"isolation": self._isolation, "combination": self._combinations[id(context)]}
        return [replace(each, notes=(*each.notes, *notes), **facts) for each in results]

    def _context_to_run(self, segment: Segment, context: Context) -> Context:
        """Return the context under which a batch runs. A comparison swaps its model."""
        return context

    def _in_part(self, run: RunBatch, members: dict[int, RecordedDecision], size: int) -> list[Result]:
        return _run_padded(run, members, size)

    def _folders(self, segment: Segment, context: Context, every_part: bool) -> dict[str, str]:
        needed = (part.tree for _, part in context.parts() if every_part and not part.served)
        others = {tree: self._unpack(segment, tree) for tree in needed if tree}
        loaded = [(LOADED, str(folder)) for tree, folder in others.items() if LOADED in self._files[tree]]
        # Capture adds its own part last.
        trees = {component: parts[-1].tree for component, parts in context.components.items() if parts}
        return {
            str(component): str(self._unpack(segment, trees[component]))
            for component in _UNPACKED
            if trees.get(component)
        } | dict(loaded)

    def _replayer(self, context: Context) -> Replayer:
        if context.not_replayable:
            raise NotReplayable(Reason.NOT_CAPTURED, context.not_replayable)
        if not context.replayer:
            is_hosted = any(part.hosted for _, part in context.parts())
            why = "a hosted model can be reconstructed, not re-executed" if is_hosted else _NO_REPLAYER
            raise NotReplayable(Reason.NO_REPLAYER, why)
        if context.replayer not in self._replayers:
            self._replayers[context.replayer] = load_replayer(context.replayer, self._options)
        return self._replayers[context.replayer]

    def _worker_spec(self, segment: Segment, context: Context, folders: dict[str, str]) -> _WorkerSpec:
        parts = (*context.components.get(Component.MODEL, ()), *context.components.get(Component.RUNTIME, ()))
        wanted = (part.tree for part in parts if not part.served)
        trees = {tree: self._unpack(segment, tree) for tree in wanted if tree}
        code_folder = next((trees[tree] for tree in trees if CODE_INDEX in self._files[tree]), None)
        runtime = next(filter(Path.exists, (folder / RUNTIME_FILE for folder in trees.values())), None)
        install, (paths, notes) = None, (current_paths(self._options.isolated), tuple[str, ...]())
        if self._options.rebuilt:
            if runtime is None:
                raise NotReplayable(Reason.OTHER_RUNTIME, "the decision's environment was not recorded")
            install = strict_json.parse(Runtime, runtime.read_bytes(), RUNTIME_FILE).environment_key()
            paths, notes = self._environments[install]
        described = json.loads(runtime.read_bytes()) if runtime else {}
        recorded = described.get("variables", {})
        variables = {name: str(recorded[name]) for name in VARIABLES if name in recorded}
        variables.pop("OPENBLAS_CORETYPE", None)
        if self._options.hash_seed is not None and not has_hash_seed(variables):
            variables["PYTHONHASHSEED"] = str(self._options.hash_seed)
        if "local" in described:
            variables |= LocalSettings.model_validate(described["local"]).start_variables()
        if self._replayer(context).needs_every_part:  # An application starts once, from its config.
            key: Hashable = folders.get(Component.CONFIG)
            code_folder = None
        else:  # Models with the same code share a worker.
            files = (each for tree in trees for each in self._files[tree].items())
            key = frozenset(blob.sha256 for name, blob in files if not name.endswith(_DATA_SUFFIXES))
        key = context.replayer, key, install, *variables.items()
        return _WorkerSpec(key, code_folder, variables, paths, notes)

    def _room(self, segment: Segment, context: Context, folders: dict[str, str]) -> Room:
        """Return the worker for this context's code, with its model loaded."""
        if id(folders) not in self._workers:
            self._workers[id(folders)] = self._worker_spec(segment, context, folders)
        key, code_folder, variables, paths, _ = self._workers[id(folders)]
        model = (key, folders.get(Component.MODEL))
        if stopped := self._stopped.get(model) or self._stopped.get(key):
            raise stopped
        if (room := self._rooms.pop(key, None)) is None or not room.is_alive:
            self._starts[key] += room is not None
            if room and room.stopped_by and self._starts[key] >= _MAX_RESTARTS:
                self._stopped[key] = room.stopped_by
                raise room.stopped_by
            if len(self._rooms) >= _ROOMS_KEPT:
                self._rooms.pop(next(iter(self._rooms))).close()
            room = Room(str(context.replayer), self._options, self._folder, code_folder, variables, paths)
            room.answer_by = self._answer_by
        self._rooms[key], self._isolation = room, room.isolation
        if (room, model) not in self._warm:
            self._warm.add((room, model))
            try:
                room.ask({"folders": folders, "batch": None})
            except NotReplayable as error:
                self._stopped[model] = error
                raise
        return room

    def _unpack(self, segment: Segment, tree: str | None) -> Path:
        folder, store = self._folder / str(tree), segment.storage().blobs
        if tree and tree not in self._files:
            files = blobs.read_tree(store, tree).files
            if RUNTIME_FILE in files and all(name == RUNTIME_FILE or name.endswith(".zip") for name in files):
                files = {RUNTIME_FILE: files[RUNTIME_FILE]}  # Do not unpack a runtime's packages.
            self._files[tree] = files
            for name, blob in files.items():
                if (copy := self._copies.setdefault(blob.sha256, folder / name)) == folder / name:
                    blobs.copy_out(store, blob.sha256, copy)
                else:  # Versions of a model share most of their files.
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (folder / name).hardlink_to(copy)
        return folder


def has_hash_seed(variables: Mapping[str, str]) -> bool:
    """Return whether these recorded variables fix the hash seed. The value `random` does not."""
    return variables.get("PYTHONHASHSEED", "").isdecimal()


def _application_of(context: Context) -> str | None:
    return context.components[Component.CONFIG][-1].tree if context.replayer == APPLICATION else None


def _run_padded(run: RunBatch, members: dict[int, RecordedDecision], size: int) -> list[Result]:
    """Run a batch of which some rows are absent.

    Rounding and sampling depend on a batch's shape, so first fill the gaps with copies of a present row. If that
    fails, run the present rows alone. A mismatch may come from the absent rows, so it never counts as a divergence.
    """
    why = "only part of the batch is available, and that part alone gives a different answer"
    results = dict.fromkeys(members, Result("not_replayable", why, code=Reason.PARTIAL_BATCH))
    filler = next(iter(members.values()))
    for batch in ({row: members.get(row, filler) for row in range(size)}, members):
        for row, result in zip(batch, run(list(batch.values())), strict=True):
            is_conclusive = result.outcome in PASSING or result.code not in _FROM_ABSENT_ROWS
            if row in results and results[row].code is Reason.PARTIAL_BATCH and is_conclusive:
                results[row] = replace(result, notes=(*result.notes, _IN_PART))
        if all(each.code is not Reason.PARTIAL_BATCH for each in results.values()):
            break
    return list(results.values())


def _blocked(error: NotReplayable) -> Result:
    return Result("not_replayable", str(error), code=error.code, private=error.private)


def _absent(entry: Entry) -> Result:
    if entry.erased:
        return Result("not_replayable", "the decision was erased", code=Reason.ERASED)
    why = "the request or the answer was redacted, or not kept in full"
    return Result("not_replayable", why, code=Reason.PAYLOAD_NOT_KEPT)
