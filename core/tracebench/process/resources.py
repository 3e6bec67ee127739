"""Reads from Linux how much memory this process has and may still take, and whether it uses a GPU."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_CGROUP_FILES = {
    "cgroup2": ("memory.max", "memory.current", "inactive_file"),
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}
"""By version: the files of the limit and the usage, and the statistic of the cached files that the kernel can drop."""
_GPU_DEVICES = ("/dev/nvidia-uvm", "/dev/kfd")


def _read(file: Path) -> str:
    with suppress(OSError):
        return file.read_text(errors="replace")
    return ""


def _number(text: str, name: str) -> int | None:
    match = re.search(rf"^{name}:?\s+(\d+)", text, re.MULTILINE)
    return int(match[1]) if match else None


def resident_memory(root: Path = Path("/")) -> int:
    return 1024 * (_number(_read(root / "proc/self/status"), "VmRSS") or 0)


def free_memory(root: Path = Path("/")) -> int | None:
    """Return the bytes that are left under the tightest limit, of the machine or of a cgroup. None if none is known."""
    available = _number(_read(root / "proc/meminfo"), "MemAvailable")
    rooms = [] if available is None else [1024 * available]
    for version, folder in _cgroups(root):
        limit_file, usage_file, cached = _CGROUP_FILES[version]
        with suppress(ValueError):  # The limit is `max`, or this cgroup has no such file.
            used = int(_read(folder / usage_file)) - (_number(_read(folder / "memory.stat"), cached) or 0)
            rooms.append(int(_read(folder / limit_file)) - used)
    return min(rooms, default=None)


def _cgroups(root: Path) -> Iterator[tuple[str, Path]]:
    """Yield the version and the folder of this process's memory cgroup, and of each one above it that is mounted."""
    memberships = re.findall(
        r"^\d+:((?:\w+,)*memory(?:,\w+)*)?:(.*)$", _read(root / "proc/self/cgroup"), re.MULTILINE
    )
    paths = {"cgroup" if controllers else "cgroup2": path for controllers, path in memberships}
    mounts = re.findall(
        r"^(?:\S+ ){3}(\S+) (\S+) .*- (cgroup2?) ", _read(root / "proc/self/mountinfo"), re.MULTILINE
    )
    for top, mounted_at, version in mounts:
        if version in paths:
            below = Path(os.path.relpath(paths[version], top))
            for part in (below, *below.parents):
                yield version, root / mounted_at.lstrip("/") / part


def uses_gpu(root: Path = Path("/")) -> bool:
    """Return whether this process has mapped a GPU's memory. Asking CUDA would initialise it."""
    maps = _read(root / "proc/self/maps")
    return any(device in maps for device in _GPU_DEVICES)
