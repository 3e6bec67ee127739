"""Find the runs beside an offline run that name a model which it logged."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from tracebench.errors import TraceBenchError
from tracebench.evidence.record import User, Users
from tracebench.store import dependencies, instants
from tracebench.text.safe_text import counted
from tracebench_wandb.evidence.config import ARTIFACT_NAME, flattened
from tracebench_wandb.locators import LogLocation, find_log
from tracebench_wandb.offline.log import MergedLog, read_log

_UNSEEN = "runs in other folders, and offline runs that do not name the artifact in their config"


class _Sibling(NamedTuple):
    """A run folder, with the project and collection of each artifact that it names."""

    folder: Path
    id: str
    name: str
    started: int
    artifacts: frozenset[tuple[str, str]]
    is_whole: bool


def users_beside(log: MergedLog, models: Collection[str]) -> Users:
    parent, wanted = log.folders[-1].parent, {(log.project, name) for name in models}
    siblings = _siblings_in(parent)
    later = [
        each for each in siblings if each.folder not in log.folders and each.started >= log.metadata.started
    ]
    found = {each.id: User(str(each.folder), each.name) for each in later if each.artifacts & wanted}
    unread = sum(not each.is_whole for each in later)
    return Users(
        list(found.values()),
        _UNSEEN + (f"; what could not be read of {counted(unread, 'other log')}" if unread else ""),
    )


def _siblings_in(parent: Path) -> list[_Sibling]:
    dependencies.saw_path(parent)
    folders = sorted(each for each in parent.glob("*run-*") if not each.is_symlink())
    return [_sibling(place) for place in map(find_log, folders) if place]


def _sibling(place: LogLocation) -> _Sibling:
    try:
        log = read_log(place, [place])
    except (OSError, TraceBenchError):
        dependencies.saw_volatile()
        return _Sibling(place.folder, place.id, place.id, instants.now(), frozenset(), False)
    texts = [*(each.name for each in log.used), *(value for _, value in flattened(log.metadata.config))]
    paths = [[log.project, *name[1].split("/")] for name in map(ARTIFACT_NAME.fullmatch, texts) if name]
    artifacts = frozenset((path[-2], path[-1]) for path in paths)
    metadata = log.metadata
    return _Sibling(
        place.folder, log.id, metadata.name or log.id, metadata.started, artifacts, not metadata.gaps
    )
