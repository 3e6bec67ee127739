"""Parse the texts with which users name a W&B run or project: a folder, a URL, or ENTITY/PROJECT/ID."""

import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

_PART = r"([^/\\\s?#:]+)"
_RUN_PATH = re.compile(rf"{_PART}/([^/\\?#:]+)/(?:runs/)?{_PART}")
_PROJECT = rf"(https?://[^/?#]+|wandb\.ai)/{_PART}/{_PART}"
_PROJECT_URL = re.compile(rf"{_PROJECT}(?:/workspace|/table|/runs)?/?(?:[?#].*)?")
_RUN_URL = re.compile(rf"{_PROJECT}/runs/{_PART}(?:[/?#].*)?")
_FOLDER = re.compile(r"(?:offline-|dry)?run-\d{8}_\d{6}-(.+)")
_HOSTED = re.compile(r"(?:https?://)?(?:www\.|app\.)?wandb\.ai")
_FILE_SUFFIXES = (".tar", ".wandb", ".json", ".log", ".db")


class LogLocation(NamedTuple):
    """Where a run's `.wandb` log is on disk. The log itself may be missing."""

    folder: Path
    id: str
    renamed_log: str | None = None
    """The log's file name, if it is not the one that the SDK gives."""

    @property
    def log(self) -> Path:
        return self.folder / (self.renamed_log or f"run-{self.id}.wandb")


class RunPath(NamedTuple):
    """The entity, project and id that identify a run on a server."""

    entity: str
    project: str
    id: str

    def variables(self) -> dict[str, str]:
        return {"entity": self.entity, "project": self.project, "run": self.id}


def find_log(path: Path) -> LogLocation | None:
    """Locate a run's log from the path of its folder, its `files` folder, or a `.wandb` file in it."""
    if not os.path.exists(path):
        return None
    path = path.resolve()
    if path.suffix == ".wandb" and path.is_file():
        name = re.sub(r"^(?:run|tracebench)-", "", path.stem)
        has_usual_name = (path.parent / f"run-{name}.wandb").is_file()
        return LogLocation(path.parent, name, None if has_usual_name else path.name)
    for folder in (path, path.parent) if path.name == "files" else (path,):
        if log := next(folder.glob("run-*.wandb"), None):
            return LogLocation(folder, log.stem.removeprefix("run-"))
        if (match := _FOLDER.fullmatch(folder.name)) and (folder / "files").is_dir():
            return LogLocation(folder, match[1])
    return None


def was_online(folder: Path) -> bool:
    """Tell from the folder's name whether the run was online, as `wandb sync` does."""
    return folder.name.startswith("run-") and folder.name[4:12].isdecimal()


def api_address(site: str) -> str:
    return "https://api.wandb.ai" if _HOSTED.fullmatch(site) else site


def is_mistyped_path(locator: str) -> bool:
    """Return whether a locator such as a/b/c was probably meant as a file or folder."""
    top = locator.split("/")[0]
    return os.path.exists(top) or locator.startswith("~") or locator.endswith(_FILE_SUFFIXES)


def parse_run_locator(locator: str) -> tuple[str | None, RunPath] | None:
    """Parse a run's URL or ENTITY/PROJECT/ID into its server (None for the configured one) and its path."""
    if (url := _RUN_URL.fullmatch(locator)) and "#/" not in locator:
        return api_address(url[1]), RunPath(*map(unquote, url.groups()[1:]))
    path = _RUN_PATH.fullmatch(locator.rstrip("/"))
    return (None, RunPath(*path.groups())) if path and not is_mistyped_path(locator) else None


def parse_project_locator(locator: str) -> tuple[str | None, str, str] | None:
    """Parse a project's URL or ENTITY/PROJECT into its server (None for the configured one), entity and name."""
    if url := _PROJECT_URL.fullmatch(locator):
        return api_address(url[1]), unquote(url[2]), unquote(url[3])
    path = re.fullmatch(rf"{_PART}/([^/\\?#:]+)/?", locator)
    return (None, path[1], path[2]) if path and not locator.startswith((".", "~")) else None
