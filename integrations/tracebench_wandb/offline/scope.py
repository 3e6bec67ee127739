"""The runs below a folder."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tracebench.adapter import ListedRun, Scope, ScopeHandle, TrackedRun
from tracebench.errors import BadInput, TraceBenchError, Unreachable
from tracebench.evidence.record import RunIdentity
from tracebench_wandb.locators import LogLocation, find_log
from tracebench_wandb.offline.files import attachments_in
from tracebench_wandb.offline.log import read_log, read_records
from tracebench_wandb.offline.run import FolderRun

_RECORDS_BEFORE_THE_START = 5
_PASSED_OVER = (".git", ".venv", "node_modules", "site-packages", "mlruns", "mlartifacts", "latest-run")


def _runs_in(folder: Path) -> tuple[dict[str, list[LogLocation]], list[Path]]:
    """The run folders directly in a folder, by id and in order of their start; and its other folders and links."""
    runs, others = defaultdict(list), []
    try:
        with os.scandir(folder) as entries:
            is_link = {each.name: each.is_symlink() for each in entries if _may_hold_runs(each)}
    except OSError as error:
        raise Unreachable(f"cannot list {folder}: {error.strerror}") from None
    for name in sorted(is_link, key=lambda each: each.removeprefix("offline-")):
        place = None if is_link[name] or name == "files" else find_log(folder / name)
        if place:
            runs[place.id].append(place)
        if not (place and _is_named_for_run(place)):
            others.append(folder / name)
    return runs, others


def _may_hold_runs(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.name not in _PASSED_OVER and entry.is_dir()
    except OSError:  # A link in a loop.
        return False


def _is_named_for_run(place: LogLocation) -> bool:
    """Return whether the folder has the SDK's name for the run.

    Any other folder may hold a stray log, with more runs below it.
    """
    return "run-" in place.folder.name and place.folder.name.endswith(f"-{place.id}")


class FolderScope(Scope):
    """The runs in all the W&B run folders below one folder."""

    def __init__(self, root: Path) -> None:
        self._root = root.resolve()
        self.handle, self.title = ScopeHandle("wandb", str(self._root)), str(root)
        self._beside = cache(_runs_in)

    def runs(self, query: str | None) -> Iterator[ListedRun]:
        if query:
            raise BadInput(
                "--filter needs a server or a database: for folders use --tag, --name, --since and --until"
            )
        found = self._below()
        if (first := next(found, None)) is None:
            raise BadInput(
                f"the folder {self.title} holds no W&B run: for MLflow, give its store, or mlflow:EXPERIMENT"
            )
        return chain([first], found)

    def with_attachments(self) -> Iterator[ListedRun]:
        def has_our_files(listed: ListedRun) -> bool:
            return any(any(attachments_in(Path(folder)).walk()) for folder in _folders_of(listed))

        return filter(has_our_files, self._below())

    def _below(self) -> Iterator[ListedRun]:
        waiting, tops = [self._root], [self._root]
        while waiting:
            folder = waiting.pop()
            if folder.is_symlink():
                folder = folder.resolve()
                if self._root.is_relative_to(folder) or any(map(folder.is_relative_to, tops)):
                    continue
                tops.append(folder)
            if folder in tops and (place := find_log(folder)):
                yield from (each for each in self._with_id(place) if str(place.folder) in _folders_of(each))
                if _is_named_for_run(place):
                    continue
            runs, others = _runs_in(folder)
            waiting += reversed(others)
            for places in runs.values():
                yield from _listed(places)

    def _with_id(self, place: LogLocation) -> Iterator[ListedRun]:
        return _listed(self._beside(place.folder.parent)[0][place.id] or [place])

    def fetch(self, keys: Sequence[str]) -> Iterator[ListedRun]:
        for key in keys:
            if place := find_log(Path(key)):
                yield from (each for each in self._with_id(place) if each.key == key)


def _folders_of(listed: ListedRun) -> list[str]:
    return (listed.stamp or "").split("\0")


def _without_copies(attempts: list[tuple[LogLocation, Any]]) -> list[list[tuple[LogLocation, Any]]]:
    """Group folders into runs.

    As in `audit-run`, only folders with the SDK's names are joined, and any other folder beside them is taken
    for a copy.
    """
    named = [each for each in attempts if _is_named_for_run(each[0])]
    return [named] if named else [[each] for each in attempts]


def _listed(places: list[LogLocation]) -> Iterator[ListedRun]:
    """List the runs in folders that share an id, one for each project. Only the start of each log is read."""
    by_project: dict[str | None, list[tuple[LogLocation, Any]]] = defaultdict(list)
    for place in places:
        start = _start_of(place)
        by_project[start and (start.project or "uncategorized")].append((place, start))
    unknown = by_project.pop(None, []) if len(by_project) > 1 else []
    for attempts in chain.from_iterable(map(_without_copies, by_project.values())):
        starts, own = [start for _, start in attempts if start], [place for place, _ in attempts]
        every = [place for place in places if place in own or any(place == other for other, _ in unknown)]
        name = next((start.display_name for start in reversed(starts) if start.display_name), own[0].id)
        yield ListedRun(
            str(own[0].folder),
            RunIdentity("wandb", own[0].id, name, str(every[-1].folder)),
            str(own[-1].folder),
            starts[0].start_time.ToMicroseconds() if starts else _started_without_start(own[0]),
            {tag: "" for start in starts for tag in start.tags},
            partial(_open, own[-1], every),
            "\0".join(str(place.folder) for place in every),
            is_unlabelled=not starts,
        )


def _start_of(place: LogLocation) -> Any:
    try:
        records = islice(read_records(place.log, []), _RECORDS_BEFORE_THE_START)
        return next((record.run for record, _ in records if record.HasField("run")), None)
    except (OSError, TraceBenchError):
        return None  # Opening the run will say why.


def _started_without_start(place: LogLocation) -> int:
    try:
        return read_log(place, [place]).metadata.started
    except (OSError, TraceBenchError):
        return int(place.folder.stat().st_mtime * 1e6)


def _open(place: LogLocation, beside: list[LogLocation]) -> TrackedRun:
    return FolderRun(read_log(place, beside))
