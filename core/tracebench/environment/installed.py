"""Lists the folders of installed Python code. Storing source and the clean room must agree on which those are."""

import os
import sys
import sysconfig
from functools import cache
from importlib.metadata import distribution
from importlib.util import find_spec
from pathlib import Path

_SSL_DATA = ("ssl/cacert.pem", "ssl/cert.pem", "ssl/certs", "ssl/openssl.cnf")
PYTHON_DATA = ("share/zoneinfo", "share/locale", *_SSL_DATA)
"""The data that conda's Python keeps under its own prefix. Other builds use the system's copies."""


@cache
def installed_paths() -> tuple[str, ...]:
    """Return the entries of `sys.path` that hold the standard library, installed packages, or TraceBench itself.

    A checkout is none of these, even if it is installed as editable.
    """
    packages = {point.module.partition(".")[0] for point in distribution("tracebench").entry_points}
    specs = filter(None, map(find_spec, packages))
    ours = {os.path.realpath(Path(spec.origin).parents[1]) for spec in specs if spec.origin}
    standard = os.path.realpath(sysconfig.get_path("stdlib"))

    def is_installed(entry: str) -> bool:
        if entry in ours or is_below(entry, [standard]) or entry.endswith(("site-packages", "dist-packages")):
            return True
        # `pip install --target` leaves packages in a folder of any name.
        return entry not in (os.getcwd(), _script_folder()) and any(Path(entry).glob("*.dist-info"))

    return tuple(dict.fromkeys([*filter(is_installed, map(os.path.realpath, sys.path)), *sorted(ours)]))


def _script_folder() -> str:
    if not sys.flags.safe_path:
        return os.path.realpath(sys.path[0])
    # Under `-P`, as in the prover and its workers, the path starts with PYTHONPATH instead.
    return os.path.realpath(os.path.dirname(getattr(sys.modules.get("__main__"), "__file__", "")))


def is_below(path: str, folders: "list[str] | tuple[str, ...]") -> bool:
    return any(path == each or path.startswith(f"{each}/") for each in folders)
