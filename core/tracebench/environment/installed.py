"""Tells the Python environment from the user's own code. Sealing and the clean room must draw the same line."""

import os
import sys
import sysconfig
from functools import cache
from importlib.metadata import distribution
from importlib.util import find_spec
from pathlib import Path

PYTHON_DATA = (
    "share/zoneinfo",
    "share/locale",
    "ssl/cacert.pem",
    "ssl/cert.pem",
    "ssl/certs",
    "ssl/openssl.cnf",
)
"""What conda's Python keeps under its own prefix, where another uses the system's."""


@cache
def installed_paths() -> tuple[str, ...]:
    """The entries of `sys.path` that hold the standard library, installed packages, or TraceBench itself.

    A checkout is none of these, even if it is installed as editable.
    """
    packages = {point.module.partition(".")[0] for point in distribution("tracebench").entry_points}
    specs = filter(None, map(find_spec, packages))
    own = {os.path.realpath(Path(spec.origin).parents[1]) for spec in specs if spec.origin}
    standard = os.path.realpath(sysconfig.get_path("stdlib"))

    def is_installed(entry: str) -> bool:
        if entry in own or is_below(entry, [standard]) or entry.endswith(("site-packages", "dist-packages")):
            return True
        is_jobs_folder = entry in (os.getcwd(), os.path.realpath(sys.path[0]))
        return not is_jobs_folder and any(
            Path(entry).glob("*.dist-info")
        )  # As `pip install --target` leaves it.

    return tuple(dict.fromkeys([*filter(is_installed, map(os.path.realpath, sys.path)), *sorted(own)]))


def is_below(path: str, folders: "list[str] | tuple[str, ...]") -> bool:
    return any(path == each or path.startswith(f"{each}/") for each in folders)
