"""Describes the runtime of a job. It reads only a fixed list of facts, so that it cannot pick up a secret."""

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
_GIT_SECONDS = 3


def describe_runtime() -> dict[str, Any]:
    return {
        "schema": versions.newest(versions.RUNTIME),
        "python": f"{platform.python_implementation()} {platform.python_version()}",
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
        "variables": {name: os.environ[name] for name in VARIABLES if name in os.environ},
        "source": _source(),
    }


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
    """Read the GPU names from the driver's files.

    Asking CUDA would initialise it and break the job's later forks.
    """
    cards = sorted(Path("/proc/driver/nvidia/gpus").glob("*/information"))
    return [name for card in cards for name in re.findall(r"Model:\s*(.*)", card.read_text())]


def _source() -> dict[str, Any] | None:
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    is_own = script and not Path(script).is_relative_to(sys.prefix)
    for folder in dict.fromkeys([Path(script).parent if script and is_own else Path.cwd(), Path.cwd()]):
        command = [
            "git",
            "--no-optional-locks",
            "-C",
            str(folder),
            "status",
            "--porcelain=v2",
            "--branch",
            "-uno",
        ]
        with suppress(OSError, subprocess.SubprocessError):
            lines = subprocess.run(
                command, capture_output=True, check=True, timeout=_GIT_SECONDS
            ).stdout.splitlines()
            return {"commit": lines[0].split()[-1].decode(), "clean": all(line[:1] == b"#" for line in lines)}
    return None
