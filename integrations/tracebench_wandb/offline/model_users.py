"""Find the users of an offline run's model: later runs in the same folder that use or name its artifact."""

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

_UNSEARCHED = "runs in other folders, and offline runs that do not name the artifact in their config"


class _Sibling(NamedTuple):
    """A run folder, with the project and collection of each artifact that it names."""

    folder: Path
    id: str
    name: str
    started: int
    artifacts: frozenset[tuple[str, str]]
    is_complete: bool


def users_beside(log: MergedLog, models: Collection[str]) -> Users:
    parent, wanted = log.folders[-1].parent, {(log.project, name) for name in models}
    others = (each for each in _siblings_in(parent) if each.folder not in log.folders)
    later = [each for each in others if each.started >= log.metadata.started]
    users = {each.id: User(str(each.folder), each.name) for each in later if each.artifacts & wanted}
    unsearched = _UNSEARCHED
    if unread := sum(not each.is_complete for each in later):
        unsearched += f"; the unreadable parts of {counted(unread, 'other log')}"
    return Users(list(users.values()), unsearched)


def _siblings_in(parent: Path) -> list[_Sibling]:
    dependencies.saw_path(parent)
    folders = sorted(each for each in parent.glob("*run-*") if not each.is_symlink())
    return [_read_sibling(location) for location in map(find_log, folders) if location]


def _read_sibling(location: LogLocation) -> _Sibling:
    try:
        log = read_log(location, [location])
    except (OSError, TraceBenchError):
        dependencies.saw_volatile()
        return _Sibling(location.folder, location.id, location.id, instants.now(), frozenset(), False)
    texts = [*(each.name for each in log.used), *(value for _, value in flattened(log.metadata.config))]
    paths = [[log.project, *name[1].split("/")] for name in map(ARTIFACT_NAME.fullmatch, texts) if name]
    artifacts = frozenset((path[-2], path[-1]) for path in paths)
    name, started = log.metadata.name or log.id, log.metadata.started
    return _Sibling(location.folder, log.id, name, started, artifacts, not log.metadata.gaps)
