"""Finds the folder that an artifact URI means, in a store that may have come from another machine."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from tracebench.errors import Unreachable
from tracebench_mlflow.backends.interface import HOLDER

_ID = "[0-9a-f]{32}"
_LAYOUT = re.compile(
    rf"(?P<root>.*?)/(?P<inside>(?P<experiment>\d+/|{HOLDER}/)?(?:{_ID}|models/m-{_ID}|traces/(?:tr-)?{_ID})/artifacts)"
    r"(?P<rest>/.*)?"
)


def local_path(uri: str) -> str | None:
    """The path in a `file:` URI or a plain path, with forward slashes; None for any other scheme."""
    if uri.startswith("file:"):
        path = unquote(re.sub(r"^file:(?://(?:localhost)?(?=/|\.|[A-Za-z]:))?", "", uri))
        return re.sub(r"^/(?=[A-Za-z]:)", "", path).replace("\\", "/")
    return None if re.match(r"[A-Za-z][\w+.-]+:|databricks(?:-uc)?$", uri) else uri.replace("\\", "/")


def artifact_root(uri: str) -> str:
    layout = _LAYOUT.fullmatch(uri.rstrip("/"))
    return layout["root"] if layout else uri.rstrip("/").rpartition("/")[0]


def _has_entries(folder: Path) -> bool:
    return os.path.isdir(folder) and bool(os.listdir(folder))


def find_folder(path: str, *, store: Path | None = None, beside: Path | None = None) -> Path:
    """`store` is an mlruns folder; `beside` is the folder of a SQLite file.

    The folder returned may not exist. That proves its files gone only if we are on the right machine,
    so any other absent path is Unreachable.
    """
    layout = _LAYOUT.fullmatch(path.rstrip("/"))
    recorded = Path(path)
    root = Path(layout["root"]) if layout else recorded.parent
    if layout:
        rest = (layout["rest"] or "").lstrip("/")
        for home in (store, store and store / ".trash", beside and beside / root.name):
            moved = home / layout["inside"] if home else None
            # A file store makes an empty artifacts folder even for a run that keeps its files elsewhere.
            if moved and (_has_entries(moved) or (layout["experiment"] and store and moved.is_dir())):
                return moved / rest
    # MLflow makes the root only when the first artifact is logged. Shallow folders, such as /mnt/data,
    # exist on many machines, and show nothing.
    is_unmade = root.parent == Path.cwd() or (len(root.parent.parts) > 3 and os.path.isdir(root.parent))
    is_here = (os.path.isdir(root) and root != root.parent) or is_unmade
    is_beside = beside is not None and beside != beside.parent and root.is_relative_to(beside)
    if os.path.exists(recorded) or is_here or is_beside:
        return recorded
    raise Unreachable(f"{path} is not on this machine")
