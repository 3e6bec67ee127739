"""`FolderScope`: find and list the W&B runs below a folder."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tracebench.adapter.trackers import ListedRun, Scope, ScopeHandle
from tracebench.errors import BadInput, TraceBenchError, Unreachable
from tracebench.evidence.record import RunIdentity
from tracebench_wandb.locators import LogLocation, find_log
from tracebench_wandb.offline.files import attachments_in
from tracebench_wandb.offline.log import DEFAULT_PROJECT, read_log, read_records
from tracebench_wandb.offline.run import FolderRun

_MAX_RECORDS_BEFORE_START = 5
_SKIPPED_FOLDERS = (".git", ".venv", "node_modules", "site-packages", "mlruns", "mlartifacts", "latest-run")


def _runs_in(folder: Path) -> tuple[dict[str, list[LogLocation]], list[Path]]:
    """Split a folder's children into runs, by id and in order of their start, and folders or links to search."""
    runs, others = defaultdict(list), []
    try:
        with os.scandir(folder) as entries:
            is_link = {each.name: each.is_symlink() for each in entries if _may_hold_runs(each)}
    except OSError as error:
        raise Unreachable(f"cannot list {folder}: {error.strerror}") from None
    for name in sorted(is_link, key=lambda each: each.removeprefix("offline-")):
        location = None if is_link[name] or name == "files" else find_log(folder / name)
        if location:
            runs[location.id].append(location)
        if not (location and _is_named_for_run(location)):
            others.append(folder / name)
    return runs, others


def _may_hold_runs(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.name not in _SKIPPED_FOLDERS and entry.is_dir()
    except OSError:  # A link in a loop.
        return False


def _is_named_for_run(location: LogLocation) -> bool:
    """Return whether the folder has the SDK's name for the run.

    Any other folder may hold a stray log, with more runs below it.
    """
    return "run-" in location.folder.name and location.folder.name.endswith(f"-{location.id}")


class FolderScope(Scope):
    """The runs below one folder. A listed run's stamp is the paths of its folders, joined by NUL."""

    def __init__(self, root: Path) -> None:
        self._root = root.resolve()
        self.handle, self.title = ScopeHandle("wandb", str(self._root)), str(root)
        self._runs_in = cache(_runs_in)

    def runs(self, query: str | None) -> Iterator[ListedRun]:
        if query:
            raise BadInput(
                "--filter needs a server or a database: for folders use --tag, --name, --since and --until"
            )
        runs = self._walk()
        if (first := next(runs, None)) is None:
            raise BadInput(
                f"the folder {self.title} holds no W&B run: for MLflow, give its store, or mlflow:EXPERIMENT"
            )
        return chain([first], runs)

    def with_attachments(self) -> Iterator[ListedRun]:
        for listed in self._walk():
            if any(any(attachments_in(Path(folder)).walk()) for folder in _folders_of(listed)):
                yield listed

    def _walk(self) -> Iterator[ListedRun]:
        """Walk the tree. A link is followed only if it leads outside the folders that are already being walked."""
        pending, roots = [self._root], [self._root]
        while pending:
            folder = pending.pop()
            if folder.is_symlink():
                folder = folder.resolve()
                if self._root.is_relative_to(folder) or any(map(folder.is_relative_to, roots)):
                    continue
                roots.append(folder)
            if folder in roots and (location := find_log(folder)):
                same_id = self._runs_with_id(location)
                yield from (each for each in same_id if str(location.folder) in _folders_of(each))
                if _is_named_for_run(location):
                    continue
            runs, others = _runs_in(folder)
            pending += reversed(others)
            for locations in runs.values():
                yield from _list_runs(locations)

    def _runs_with_id(self, location: LogLocation) -> Iterator[ListedRun]:
        return _list_runs(self._runs_in(location.folder.parent)[0][location.id] or [location])

    def fetch(self, keys: Sequence[str]) -> Iterator[ListedRun]:
        for key in keys:
            if location := find_log(Path(key)):
                yield from (each for each in self._runs_with_id(location) if each.key == key)


def _folders_of(listed: ListedRun) -> list[str]:
    return (listed.stamp or "").split("\0")


def _without_copies(attempts: list[LogLocation]) -> list[list[LogLocation]]:
    """Group folders into runs.

    As in `audit-run`, only folders with the SDK's names are joined. Any other beside them is taken for a copy.
    """
    named = list(filter(_is_named_for_run, attempts))
    return [named] if named else [[each] for each in attempts]


def _list_runs(locations: list[LogLocation]) -> Iterator[ListedRun]:
    """List the runs in folders that share an id, one for each project. Only the start of each log is read."""
    start_records = {location: _start_record(location) for location in locations}
    by_project: dict[str | None, list[LogLocation]] = defaultdict(list)
    for location, start in start_records.items():
        by_project[start and (start.project or DEFAULT_PROJECT)].append(location)
    # A folder whose project is unknown is read with every project's run.
    unknown = by_project.pop(None, []) if len(by_project) > 1 else []
    for attempts in chain.from_iterable(map(_without_copies, by_project.values())):
        first, last = attempts[0], attempts[-1]
        starts = [start for each in attempts if (start := start_records[each])]
        to_read = [each for each in locations if each in attempts or each in unknown]
        name = next((start.display_name for start in reversed(starts) if start.display_name), first.id)
        yield ListedRun(
            str(first.folder),
            RunIdentity("wandb", first.id, name, str(to_read[-1].folder)),
            str(last.folder),
            starts[0].start_time.ToMicroseconds() if starts else _estimate_start(first),
            {tag: "" for start in starts for tag in start.tags},
            partial(FolderRun.open, last, to_read),
            "\0".join(str(each.folder) for each in to_read),
            is_unlabelled=not starts,
        )


def _start_record(location: LogLocation) -> Any:
    """Return the log's first run record, which has the name, project and tags, or None."""
    try:
        records = islice(read_records(location.log, []), _MAX_RECORDS_BEFORE_START)
        return next((record.run for record, _ in records if record.HasField("run")), None)
    except (OSError, TraceBenchError):
        return None  # Opening the run will say why.


def _estimate_start(location: LogLocation) -> int:
    try:
        return read_log(location, [location]).metadata.started
    except (OSError, TraceBenchError):
        return int(location.folder.stat().st_mtime * 1e6)
