"""Runs recorded batches again: whole or in part, in this process or in the clean room."""

import json
import tempfile
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from tracebench.capsule.format.entry import Entry
from tracebench.capsule.format.manifest import Context
from tracebench.capsule.format.verdicts import PASSING, Isolation, Reason
from tracebench.capsule.read.contents import Segment
from tracebench.capsule.read.entries import scan
from tracebench.capsule.read.proof import can_replay
from tracebench.environment import builder, code
from tracebench.environment.recorded import RUNTIME_FILE, Runtime
from tracebench.environment.runtime import VARIABLES
from tracebench.errors import Damaged
from tracebench.evidence.record import Component
from tracebench.replay.environments import wanted_by
from tracebench.replay.interface import (
    APPLICATION,
    LOADED,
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
from tracebench.store import blobs, strict_json

_ROOMS_KEPT = 3
_MOST_RESTARTS = 3
_ONLY_DATA = (".safetensors", ".json", ".skops", ".ubj", ".txt", ".cbm", ".onnx")
_UNPACKED = (Component.MODEL, Component.CONFIG, Component.RUNTIME, Component.SEED)
_FROM_ABSENT_ROWS = (None, Reason.ANSWER_DIFFERS, Reason.STEP_DIFFERS, Reason.RAISED, Reason.PARTIAL_BATCH)
_NO_REPLAYER = (
    "nothing that can run its model was recorded with it: capture the model's calls with tracebench.autolog()"
)
_IN_PART = (
    "some decisions were run without the rest of their batch, which is erased, not kept or not in this file"
)
_BLIND = "a refused use of a file by C code could not be seen on this machine"


class _Worker(NamedTuple):
    """What a context needs of a worker. Contexts with the same `key` share one."""

    key: Hashable
    sealed: Path | None
    variables: dict[str, str]
    paths: Paths
    notes: tuple[str, ...]


class Replay:
    """Replays the segments of verified capsules. Use it as a context manager, since it unpacks files and starts workers."""

    def __init__(self, options: ReplayOptions) -> None:
        self._options = options
        self._scratch = tempfile.TemporaryDirectory(prefix="tracebench-")
        self._replayers: dict[str, Replayer] = {}
        self._copies: dict[str, Path] = {}
        self._files: dict[str, dict[str, blobs.Blob]] = {}
        self._rooms: dict[Hashable, Room] = {}
        self._starts: Counter[Hashable] = Counter()
        self._stopped: dict[Hashable, NotReplayable] = {}
        """Why a model, or a whole set of code, is not tried again."""
        self._contexts: dict[Hashable, Context] = {}
        self._planned: dict[int, dict[str, str]] = {}
        self._workers: dict[Hashable, _Worker] = {}
        self._warm: set[Hashable] = set()
        self._isolation: Isolation = "no_code"
        self._environments: dict[bytes, tuple[Paths, tuple[str, ...]]] = {}

    def __enter__(self) -> "Replay":
        return self

    def __exit__(self, *exception: object) -> None:
        for room in self._rooms.values():
            room.close()
        self._scratch.cleanup()

    def rebuild(self, segments: Iterable[Segment]) -> None:
        """Build the environments of all that can be replayed, before any of it is."""
        contexts = [
            (each, context)
            for each in segments
            for context in each.manifest.contexts.values()
            if can_replay(context)
        ]
        for number, (install, wanted) in enumerate(wanted_by(contexts, self._needs).items()):
            environment = builder.rebuild(wanted)
            paths = rebuilt_paths(environment, Path(self._scratch.name, f"worker-{number}"))
            self._environments[install] = paths, environment.notes

    def _needs(self, segment: Segment, context: Context) -> Iterable[str]:
        return self._replayer(context).required_packages(
            artifact_folders(self._folders(segment, context, every_part=False))
        )

    def run(self, segment: Segment, wanted: Sequence[int]) -> Iterator[list[Replayed]]:
        """Replay the decisions at the sorted positions `wanted`, each within its recorded batch."""
        contexts = segment.manifest.contexts
        starts = {name: _start_up_of(each) for name, each in contexts.items()}
        kinds = list(dict.fromkeys(starts.values())) if wanted else []
        # Starting an application takes seconds. So take a few at a time, and not each decision in turn.
        for at in range(0, len(kinds), _ROOMS_KEPT):
            chosen = kinds[at : at + _ROOMS_KEPT]
            yield from self._run_contexts(
                segment, wanted, {name for name in starts if starts[name] in chosen}
            )

    def _run_contexts(
        self, segment: Segment, wanted: Sequence[int], contexts: set[str]
    ) -> Iterator[list[Replayed]]:
        for _, members in groupby(
            scan(segment), lambda each: (each.record.batch or each.position, each.record.context)
        ):
            batch = list(members)
            asked = wanted[
                bisect_left(wanted, batch[0].position) : bisect_left(wanted, batch[-1].position + 1)
            ]
            if asked and batch[0].record.context in contexts:
                results = dict(
                    zip((each.position for each in batch), self._batch(segment, batch), strict=True)
                )
                first = batch[0].position
                yield [Replayed(segment.digest, at, batch[at - first].record.id, results[at]) for at in asked]
            if batch[-1].position >= wanted[-1]:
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
                self._contexts[key] = self._as_run(segment, context)
            context = self._contexts[key]
            replayer = self._replayer(context)
            members = {row: replayer.read_decision(entry) for row, entry in rows.items()}
            run = partial(self._run, segment, context, replayer)
            results = (
                run(list(members.values()))
                if len(rows) == size
                else self._in_part(run, members, size)
                if rows
                else []
            )
        except NotReplayable as error:
            return [_blocked(error)] * len(batch)
        found = {entry.position: result for entry, result in zip(rows.values(), results, strict=True)}
        return [found.get(entry.position) or _absent(entry) for entry in batch]

    def _run(
        self, segment: Segment, context: Context, replayer: Replayer, batch: list[RecordedDecision]
    ) -> list[Result]:
        if id(context) not in self._planned:
            self._planned[id(context)] = self._folders(segment, context, replayer.needs_every_part)
        folders = self._planned[id(context)]
        artifacts, room = artifact_folders(folders), None
        try:
            if not self._options.trust_code:
                results = replayer.replay(artifacts, batch)
            else:
                room = self._room(segment, context, folders)
                ran = room.ask({"folders": folders, "batch": list(map(replayer.for_worker, batch))})
                if isinstance(ran, dict) and ran.get("is_spent"):  # The next decision needs a fresh start.
                    self._rooms = {key: each for key, each in self._rooms.items() if each is not room}
                    room.close()
                results = replayer.judge(artifacts, batch, ran)
        except NotReplayable as error:
            results = [_blocked(error)] * len(batch)
        notes: tuple[str, ...] = (_BLIND,) if room and room.is_blind else ()
        notes += self._workers[id(folders)].notes if id(folders) in self._workers else ()
        return [replace(each, isolation=self._isolation, notes=(*each.notes, *notes)) for each in results]

    def _as_run(self, segment: Segment, context: Context) -> Context:
        """The context under which a batch is run."""
        return context

    def _in_part(
        self,
        run: Callable[[list[RecordedDecision]], list[Result]],
        members: dict[int, RecordedDecision],
        size: int,
    ) -> list[Result]:
        return _filled(run, members, size)

    def _folders(self, segment: Segment, context: Context, every_part: bool) -> dict[str, str]:
        needed = (part.tree for _, part in context.parts() if every_part and not part.served)
        others = {tree: self._unpack(segment, tree) for tree in needed if tree}
        loaded = [(LOADED, str(folder)) for tree, folder in others.items() if LOADED in self._files[tree]]
        trees = {
            component: parts[-1].tree for component, parts in context.components.items() if parts
        }  # Capture adds its own last.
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
            general = "a hosted model can be reconstructed, not re-executed" if is_hosted else _NO_REPLAYER
            raise NotReplayable(Reason.NO_REPLAYER, general)
        if context.replayer not in self._replayers:
            self._replayers[context.replayer] = load_replayer(context.replayer, self._options)
        return self._replayers[context.replayer]

    def _worker(self, segment: Segment, context: Context, folders: dict[str, str]) -> _Worker:
        parts = (*context.components.get(Component.MODEL, ()), *context.components.get(Component.RUNTIME, ()))
        held = {
            part.tree: self._unpack(segment, part.tree) for part in parts if part.tree and not part.served
        }
        sealed = next((folder for tree, folder in held.items() if code.INDEX in self._files[tree]), None)
        runtime = next(
            (folder / RUNTIME_FILE for folder in held.values() if (folder / RUNTIME_FILE).exists()), None
        )
        install, (paths, notes) = None, (current_paths(self._options.isolated), tuple[str, ...]())
        if self._options.rebuilt:
            if runtime is None:
                raise NotReplayable(Reason.OTHER_RUNTIME, "its environment was not recorded")
            install = strict_json.parse(Runtime, runtime.read_bytes(), RUNTIME_FILE).install()
            paths, notes = self._environments[install]
        recorded = json.loads(runtime.read_bytes())["variables"] if runtime else {}
        variables = {
            name: str(recorded[name])
            for name in VARIABLES
            if name in recorded and name != "OPENBLAS_CORETYPE"
        }
        digests = (
            blob.sha256
            for tree in held
            for name, blob in self._files[tree].items()
            if not name.endswith(_ONLY_DATA)
        )
        if self._replayer(context).needs_every_part:  # An application starts once, from its config.
            key: Hashable = folders.get(Component.CONFIG)
            sealed = None
        else:
            key = frozenset(digests)
        return _Worker((context.replayer, key, install, *variables.items()), sealed, variables, paths, notes)

    def _room(self, segment: Segment, context: Context, folders: dict[str, str]) -> Room:
        """The worker for this context's code, with its model loaded."""
        if id(folders) not in self._workers:
            self._workers[id(folders)] = self._worker(segment, context, folders)
        key, sealed, variables, paths, _ = self._workers[id(folders)]
        model = (key, folders.get(Component.MODEL))
        if stopped := self._stopped.get(model) or self._stopped.get(key):
            raise stopped
        if (room := self._rooms.pop(key, None)) is None or not room.is_alive:
            self._starts[key] += room is not None
            if room and room.stopped_by and self._starts[key] >= _MOST_RESTARTS:
                self._stopped[key] = room.stopped_by
                raise room.stopped_by
            if len(self._rooms) >= _ROOMS_KEPT:
                self._rooms.pop(next(iter(self._rooms))).close()
            room = Room(
                str(context.replayer), self._options, Path(self._scratch.name), sealed, variables, paths
            )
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
        folder, place = Path(self._scratch.name, str(tree)), segment.storage().blobs
        if tree and tree not in self._files:
            files = blobs.read_tree(place, tree).files
            is_runtime = RUNTIME_FILE in files and all(
                name == RUNTIME_FILE or name.endswith(".zip") for name in files
            )
            self._files[tree] = (
                {RUNTIME_FILE: files[RUNTIME_FILE]} if is_runtime else files
            )  # Not its packages.
            for name, blob in self._files[tree].items():
                if (copy := self._copies.setdefault(blob.sha256, folder / name)) == folder / name:
                    blobs.copy_out(place, blob.sha256, copy)
                else:  # Versions of a model share most of their files.
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (folder / name).hardlink_to(copy)
        return folder


def _start_up_of(context: Context) -> str | None:
    return context.components[Component.CONFIG][-1].tree if context.replayer == APPLICATION else None


def _filled(
    run: Callable[[list[RecordedDecision]], list[Result]], members: dict[int, RecordedDecision], size: int
) -> list[Result]:
    """Rounding and sampling depend on a batch's shape, so absent rows are first filled with copies of one that is here.

    A model that cannot take copies gets only the rows that are here. A mismatch may come from the absent rows, so it
    is never a divergence.
    """
    why = "only part of its batch is here, and that part alone gives another answer"
    results = dict.fromkeys(members, Result("not_replayable", why, code=Reason.PARTIAL_BATCH))
    filler = next(iter(members.values()))
    for batch in ({row: members.get(row, filler) for row in range(size)}, members):
        for row, result in zip(batch, run(list(batch.values())), strict=True):
            is_telling = result.outcome in PASSING or result.code not in _FROM_ABSENT_ROWS
            if row in results and results[row].code is Reason.PARTIAL_BATCH and is_telling:
                results[row] = replace(result, notes=(*result.notes, _IN_PART))
        if all(each.code is not Reason.PARTIAL_BATCH for each in results.values()):
            break
    return list(results.values())


def _blocked(error: NotReplayable) -> Result:
    return Result("not_replayable", str(error), code=error.code, private=error.private)


def _absent(entry: Entry) -> Result:
    if entry.erased:
        return Result("not_replayable", "it was erased", code=Reason.ERASED)
    return Result(
        "not_replayable",
        "its request or its answer was redacted, or not kept whole",
        code=Reason.PAYLOAD_NOT_KEPT,
    )
