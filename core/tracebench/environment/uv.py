"""Runs `uv`, to find a Python and to fetch wheels. No package is built, and none of its code runs."""

import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tracebench.errors import Unreachable, import_extra
from tracebench.text.safe_text import mask_secrets, shorten

_FROM_PIP = {
    "PIP_INDEX_URL": "UV_DEFAULT_INDEX",
    "PIP_EXTRA_INDEX_URL": "UV_INDEX",
    "PIP_FIND_LINKS": "UV_FIND_LINKS",
}
_INDEXES = ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL")
_ABOUT = (
    "import json, platform as p, sys; "
    "print(json.dumps([sys.executable, sys.base_prefix, f'{p.python_implementation()} {p.python_version()}']))"
)
HOW_TO_NAME = "set UV_DEFAULT_INDEX to an index that you trust, or UV_FIND_LINKS to a folder of wheels"


class Python(NamedTuple):
    """An interpreter on this machine."""

    executable: str
    prefix: str
    name: str
    """As a runtime has it, such as `CPython 3.11.7`."""


OWN_PYTHON = Python(
    sys.executable, sys.base_prefix, f"{platform.python_implementation()} {platform.python_version()}"
)


def _variables() -> dict[str, str]:
    """pip's settings apply where uv has none. pyenv's shims run only the chosen Python, so its own folders are searched."""
    variables = dict(os.environ)
    for theirs, ours in _FROM_PIP.items():
        if (value := os.environ.get(theirs)) and not (theirs in _INDEXES and "UV_INDEX_URL" in variables):
            variables.setdefault(ours, ",".join(value.split()) if ours == "UV_FIND_LINKS" else value)
    pyenv = Path(os.environ.get("PYENV_ROOT") or "~/.pyenv").expanduser().glob("versions/*/bin")
    return {
        **variables,
        "PATH": os.pathsep.join([*map(str, sorted(pyenv, reverse=True)), os.environ.get("PATH", "")]),
    }


def run(*arguments: object, pins: Iterable[str] = ()) -> str:
    """`pins` are the lines of the file `pins.txt`."""
    program = shutil.which("uv") or import_extra("uv", "uv", "rebuilding an environment").find_uv_bin()
    with tempfile.TemporaryDirectory() as folder:  # So that no project's own settings apply.
        Path(folder, "pins.txt").write_text("".join(f"{each}\n" for each in pins))
        command = [program, "--color", "never", *map(str, arguments)]
        done = subprocess.run(
            command, cwd=folder, env=_absolute(_variables()), capture_output=True, text=True
        )
    if done.returncode:
        said = " ".join(
            line for line in done.stderr.splitlines() if not line.startswith(("Using ", "warning:"))
        )
        raise Unreachable(f"uv said: {shorten(mask_secrets(' '.join(said.split())), 700)}")
    return done.stdout


def _absolute(variables: Mapping[str, str]) -> dict[str, str]:
    links = (
        each if "://" in each else os.path.abspath(each)
        for each in variables.get("UV_FIND_LINKS", "").split(",")
        if each
    )
    return {**variables, "UV_FIND_LINKS": named} if (named := ",".join(links)) else dict(variables)


def sources(must_be_named: bool) -> list[str] | None:
    """The flags that keep uv to the places that may be used. None if one must be named, and none is."""
    is_named = any(map(os.environ.get, _INDEXES))
    if must_be_named and not (is_named or _variables().get("UV_FIND_LINKS")):
        return None
    is_off = any(
        os.environ.get(each, "").lower() in ("1", "true", "yes") for each in ("UV_NO_INDEX", "PIP_NO_INDEX")
    )
    return ["--only-binary", ":all:", *(["--no-index"] if is_off or (must_be_named and not is_named) else [])]


def find_python(recorded: str) -> Python:
    """The recorded Python, or else one of the same minor version."""
    if OWN_PYTHON.name == recorded:
        return OWN_PYTHON
    implementation, version = recorded.lower().split()
    for wanted in (version, minor := version.rpartition(".")[0]):
        with suppress(Unreachable, OSError, ValueError, subprocess.SubprocessError):
            found = run("python", "find", "--system", "--no-project", f"{implementation}@{wanted}").strip()
            return Python(
                *json.loads(
                    subprocess.run([found, "-I", "-c", _ABOUT], capture_output=True, check=True).stdout
                )
            )
    if OWN_PYTHON.name.lower().startswith(f"{implementation} {minor}."):
        return OWN_PYTHON
    raise Unreachable(
        f"the recorded Python, {recorded}, is not on this machine: `uv python install {version}` gets it"
    )
