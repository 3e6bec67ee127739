"""The guard for systems that cannot confine a process. It sees what Python does, and nothing that a C library does."""

import os
import sys
from collections.abc import Callable
from typing import Any

from tracebench.replay.room.policy import Access, Policy

_REACHING = (
    "socket.connect",
    "socket.sendto",
    "socket.sendmsg",
    "subprocess.Popen",
    "os.system",
    "os.exec",
    "os.posix_spawn",
    "os.kill",
)
_CHANGING = {
    **dict.fromkeys(
        (
            "os.mkdir",
            "os.remove",
            "os.rmdir",
            "os.truncate",
            "os.chmod",
            "os.chown",
            "os.utime",
            "sqlite3.connect",
        ),
        1,
    ),
    **dict.fromkeys(("os.rename", "os.link", "os.symlink"), 2),
}
_PROBING_PROGRAMS = ("uname", "ldconfig", "file", "lscpu", "sysctl", "sw_vers")


def guard(policy: Policy, report: Callable[[str], None]) -> None:
    """From now on, refuse what the policy forbids, and report each attempt."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _REACHING or event == "socket.getaddrinfo":
            target = arguments[event in _REACHING[:3]]
            if not (event == "subprocess.Popen" and os.path.basename(target) in _PROBING_PROGRAMS):
                report(":".join(map(str, target[:2])) if isinstance(target, tuple) else str(target))
            raise PermissionError("the clean room refuses this")
        if event == "open" or event in _CHANGING:
            writes = event != "open" or bool(arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT))
            for named in arguments[: _CHANGING.get(event, 1)]:
                if (
                    not isinstance(named, int)
                    and (access := policy.judge(path := os.path.abspath(os.fsdecode(named)), writes))
                    is not Access.ALLOWED
                ):
                    if access is Access.ATTEMPT:
                        report(path)
                    raise PermissionError("the clean room refuses this")

    sys.addaudithook(hook)
