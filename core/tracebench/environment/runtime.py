"""Describes the runtime of a job. It reads only a fixed list of facts, so that it cannot pick up a secret."""

import inspect
import os
import platform
import re
import subprocess
import sys
import sysconfig
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from tracebench.environment.distributions import installed
from tracebench.environment.installed import installed_paths, is_below
from tracebench.environment.local_settings import current_settings
from tracebench.store import versions

VARIABLES = (
    "CUBLAS_WORKSPACE_CONFIG",
    "MKL_NUM_THREADS",
    "NVIDIA_TF32_OVERRIDE",
    "OMP_NUM_THREADS",
    "OPENBLAS_CORETYPE",
    "OPENBLAS_NUM_THREADS",
    "PYTHONHASHSEED",
)
PYTHON_NAME = f"{platform.python_implementation()} {platform.python_version()}"
_GIT_STATUS = ("git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno")


def minor_version(version: str) -> str:
    """Drop the patch number, as from `CPython 3.11.7`."""
    return version.rpartition(".")[0]


def describe_runtime() -> dict[str, Any]:
    return {
        "schema": versions.newest(versions.RUNTIME),
        "python": PYTHON_NAME,
        "build": {
            "abi": sysconfig.get_config_var("SOABI"),
            "compiler": platform.python_compiler(),
            "built": " ".join(platform.python_build()),
            "libc": " ".join(platform.libc_ver()).strip(),
        },
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": processor(),
        "cores": os.cpu_count(),
        "gpus": gpu_names(),
        "packages": installed_packages(),
        "variables": _variables(),
        "local": current_settings().model_dump(),
        "source": _git_commit(),
    }


def _variables() -> dict[str, str]:
    variables = {name: os.environ.get(name) for name in VARIABLES} | {"PYTHONHASHSEED": _hash_seed()}
    return {name: value for name, value in variables.items() if value is not None}


@cache
def _hash_seed() -> str | None:
    """Return the hash seed in force, if it was chosen. Many jobs set the variable as they run, which has no effect."""
    if not sys.flags.hash_randomization:
        return "0"
    seeds = [os.environ.get("PYTHONHASHSEED", "")]
    with suppress(OSError):  # The variables with which this process began.
        seeds += re.findall(r"(?:^|\0)PYTHONHASHSEED=(\d+)", Path("/proc/self/environ").read_text("latin-1"))
    for seed in dict.fromkeys(filter(str.isdecimal, seeds)):
        command = [sys.executable, "-S", "-c", "print(hash('seed'))"]
        with suppress(OSError, subprocess.SubprocessError):
            if int(
                subprocess.check_output(
                    command, env=os.environ | {"PYTHONHASHSEED": seed}, stderr=subprocess.DEVNULL
                )
            ) == hash("seed"):
                return seed
    return None


@cache
def installed_packages() -> dict[str, str]:
    return {name: each.version for name, each in installed().items()}


@cache
def processor() -> str:
    with suppress(OSError):
        if name := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return name[1]
    return platform.processor()


def gpu_names() -> list[str]:
    """Read the GPU names from the driver's files. Asking CUDA would initialise it and break the job's later forks."""
    cards = sorted(Path("/proc/driver/nvidia/gpus").glob("*/information"))
    return [name for card in cards for name in re.findall(r"Model:\s*(.*)", card.read_text())]


def _application_folders() -> list[Path]:
    """Return the folder of the user's script and the working folder. Under a launcher such as uvicorn, that of their module."""

    def own_file(module: object) -> Path | None:
        file = inspect.getattr_static(module, "__file__", None)
        if not isinstance(file, str) or is_below(file, libraries):  # Resolving every module's path is slow.
            return None
        return None if is_below(path := os.path.realpath(file), libraries) else Path(path)

    libraries = (*installed_paths(), os.path.realpath(sysconfig.get_path("scripts")))
    if script := own_file(sys.modules.get("__main__")):
        return [script.parent, Path.cwd()]
    # A launcher puts the application's folder first on the path.
    roots = [os.path.realpath(each) for each in (*sys.path[:1], ".")]
    files = list(filter(None, map(own_file, list(sys.modules.values()))))
    return [file.parent for root in roots for file in files if file.is_relative_to(root)][:1] or [Path.cwd()]


def _git_commit() -> dict[str, Any] | None:
    """Describe the checkout that holds the application."""
    for folder in dict.fromkeys(_application_folders()):
        with suppress(OSError, subprocess.SubprocessError):
            git = subprocess.run(_GIT_STATUS, cwd=folder, capture_output=True, check=True, timeout=3)
            lines = git.stdout.splitlines()
            return {"commit": lines[0].split()[-1].decode(), "clean": all(line[:1] == b"#" for line in lines)}
    return None
