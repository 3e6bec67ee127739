"""Runs `uv`, to find a Python and to fetch wheels. No package is built, and none of its code runs."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from os.path import abspath
from pathlib import Path
from typing import NamedTuple

from tracebench.environment.runtime import PYTHON_NAME, minor_version
from tracebench.errors import Unreachable, import_extra
from tracebench.text.safe_text import mask_secrets, shorten

_FROM_PIP = {
    "PIP_INDEX_URL": "UV_DEFAULT_INDEX",
    "PIP_EXTRA_INDEX_URL": "UV_INDEX",
    "PIP_FIND_LINKS": "UV_FIND_LINKS",
}
_INDEX_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL")
_DESCRIBE_PYTHON = (
    "import json, platform as p, sys; "
    "print(json.dumps([sys.executable, sys.base_prefix, f'{p.python_implementation()} {p.python_version()}']))"
)
INDEX_ADVICE = "set UV_DEFAULT_INDEX to an index that you trust, or UV_FIND_LINKS to a folder of wheels"


class Python(NamedTuple):
    """An interpreter on this machine."""

    executable: str
    prefix: str
    name: str  # Such as `CPython 3.11.7`.


THIS_PYTHON = Python(sys.executable, sys.base_prefix, PYTHON_NAME)


def _variables() -> dict[str, str]:
    """Return uv's environment variables, with pip's settings wherever uv has none of its own."""
    variables = dict(os.environ)
    for pip_name, uv_name in _FROM_PIP.items():
        is_overridden = pip_name in _INDEX_VARIABLES and "UV_INDEX_URL" in variables
        if (value := os.environ.get(pip_name)) and not is_overridden:
            variables.setdefault(uv_name, ",".join(value.split()) if uv_name == "UV_FIND_LINKS" else value)
    # uv runs in another folder, so relative paths would break.
    if links := [each for each in variables.get("UV_FIND_LINKS", "").split(",") if each]:
        variables["UV_FIND_LINKS"] = ",".join(each if "://" in each else abspath(each) for each in links)
    # pyenv's shims run only the selected Python, so the folders of all its versions are searched.
    pyenv = Path(os.environ.get("PYENV_ROOT") or "~/.pyenv").expanduser().glob("versions/*/bin")
    variables["PATH"] = os.pathsep.join([*map(str, sorted(pyenv, reverse=True)), os.environ.get("PATH", "")])
    return variables


def run(*arguments: object, pins: Iterable[str] = ()) -> str:
    """Return uv's output. `pins` become the lines of a file `pins.txt`, which the arguments may name."""
    program = shutil.which("uv") or import_extra("uv", "uv", "rebuilding an environment").find_uv_bin()
    with tempfile.TemporaryDirectory() as folder:  # So that no project's own settings apply.
        Path(folder, "pins.txt").write_text("".join(f"{each}\n" for each in pins))
        command = [program, "--color", "never", *map(str, arguments)]
        result = subprocess.run(command, cwd=folder, env=_variables(), capture_output=True, text=True)
    if result.returncode:
        lines = (line for line in result.stderr.splitlines() if not line.startswith(("Using ", "warning:")))
        error = " ".join(lines)
        raise Unreachable(f"uv said: {shorten(mask_secrets(' '.join(error.split())), 700)}")
    return result.stdout


def index_flags(needs_trusted_index: bool) -> list[str] | None:
    """Return the flags that limit where uv looks for wheels. None if a trusted index is needed and the user set none."""
    must_avoid_index = needs_trusted_index and not any(map(os.environ.get, _INDEX_VARIABLES))
    if must_avoid_index and not _variables().get("UV_FIND_LINKS"):
        return None
    switches = {os.environ.get(name, "").lower() for name in ("UV_NO_INDEX", "PIP_NO_INDEX")}
    if must_avoid_index or switches & {"1", "true", "yes"}:
        return ["--only-binary", ":all:", "--no-index"]
    return ["--only-binary", ":all:"]


def find_python(recorded: str) -> Python:
    """Find the recorded Python, or else one of the same minor version."""
    if THIS_PYTHON.name == recorded:
        return THIS_PYTHON
    implementation, version = recorded.lower().split()
    for wanted in (version, minor_version(version)):
        with suppress(Unreachable, OSError, ValueError, subprocess.SubprocessError):
            path = run("python", "find", "--system", "--no-project", f"{implementation}@{wanted}").strip()
            result = subprocess.run([path, "-I", "-c", _DESCRIBE_PYTHON], capture_output=True, check=True)
            return Python(*json.loads(result.stdout))
    if minor_version(THIS_PYTHON.name).lower() == minor_version(recorded).lower():
        return THIS_PYTHON
    raise Unreachable(f"the recorded Python, {recorded}, is not here: run `uv python install {version}`")
