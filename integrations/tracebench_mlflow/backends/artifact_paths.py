"""Find the local folder for an artifact URI, in a store that may have been copied from another machine."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from tracebench.errors import Unreachable
from tracebench_mlflow.backends.interface import HOLDER_RUN_NAME

_ID = "[0-9a-f]{32}"
_LAYOUT = re.compile(
    rf"(?P<root>.*?)/(?P<inside>(?P<experiment>\d+/|{HOLDER_RUN_NAME}/)?(?:{_ID}|models/m-{_ID}|traces/(?:tr-)?{_ID})/artifacts)"
    r"(?P<rest>/.*)?"
)


def local_path(uri: str) -> str | None:
    """Return the path in a `file:` URI or a plain path, with forward slashes; None for any other scheme."""
    if uri.startswith("file:"):
        path = unquote(re.sub(r"^file:(?://(?:localhost)?(?=/|\.|[A-Za-z]:))?", "", uri))
        return re.sub(r"^/(?=[A-Za-z]:)", "", path).replace("\\", "/")
    return None if re.match(r"[A-Za-z][\w+.-]+:|databricks(?:-uc)?$", uri) else uri.replace("\\", "/")


def artifact_root(uri: str) -> str:
    layout = _LAYOUT.fullmatch(uri.rstrip("/"))
    return layout["root"] if layout else uri.rstrip("/").rpartition("/")[0]


def _has_entries(folder: Path) -> bool:
    return os.path.isdir(folder) and bool(os.listdir(folder))


def find_folder(path: str, *, mlruns: Path | None = None, db_folder: Path | None = None) -> Path:
    """Locate a recorded artifact path, given the store's `mlruns` folder or the folder of its SQLite file.

    The folder returned may not exist. That proves its files gone only on the machine that logged them,
    so on any other machine an absent path raises `Unreachable`.
    """
    layout = _LAYOUT.fullmatch(path.rstrip("/"))
    recorded = Path(path)
    root = Path(layout["root"]) if layout else recorded.parent
    if layout:
        rest = (layout["rest"] or "").lstrip("/")
        for home in (mlruns, mlruns and mlruns / ".trash", db_folder and db_folder / root.name):
            moved = home / layout["inside"] if home else None
            # A file store makes an empty artifacts folder even for a run that keeps its files elsewhere.
            if moved and (_has_entries(moved) or (layout["experiment"] and mlruns and moved.is_dir())):
                return moved / rest
    # MLflow makes the root only when the first artifact is logged. Shallow folders, such as /mnt/data,
    # exist on many machines, and do not identify this one.
    is_not_yet_made = root.parent == Path.cwd() or (len(root.parent.parts) > 3 and os.path.isdir(root.parent))
    is_this_machine = (os.path.isdir(root) and root != root.parent) or is_not_yet_made
    is_by_db = db_folder is not None and db_folder != db_folder.parent and root.is_relative_to(db_folder)
    if os.path.exists(recorded) or is_this_machine or is_by_db:
        return recorded
    raise Unreachable(f"{path} is not on this machine")
