"""The fallback for systems that cannot confine a process: an audit hook, which sees Python's calls but not C code's."""

import os
import sys
from collections.abc import Callable
from typing import Any

from tracebench.replay.room.policy import Access, Policy

_SOCKET_EVENTS = ("socket.connect", "socket.sendto", "socket.sendmsg")
_PROCESS_EVENTS = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.kill")
_WRITE_EVENTS = {
    **dict.fromkeys(("os.mkdir", "os.remove", "os.rmdir", "os.truncate", "sqlite3.connect"), 1),
    **dict.fromkeys(("os.chmod", "os.chown", "os.utime"), 1),
    **dict.fromkeys(("os.rename", "os.link", "os.symlink"), 2),
}
"""Audit events that change files, and how many of their first arguments are paths."""
_PROBING_PROGRAMS = ("uname", "ldconfig", "file", "lscpu", "sysctl", "sw_vers")


def guard(policy: Policy, report: Callable[[str], None]) -> None:
    """From now on, refuse every access that the policy forbids, and report each attempt."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _SOCKET_EVENTS or event in _PROCESS_EVENTS or event == "socket.getaddrinfo":
            target = arguments[1 if event in _SOCKET_EVENTS else 0]
            if not (event == "subprocess.Popen" and os.path.basename(target) in _PROBING_PROGRAMS):
                report(":".join(map(str, target[:2])) if isinstance(target, tuple) else str(target))
            raise PermissionError("the clean room refuses this")
        if event == "open" or event in _WRITE_EVENTS:
            writes = event != "open" or bool(arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT))
            for argument in arguments[: _WRITE_EVENTS.get(event, 1)]:
                if isinstance(argument, int):  # An open file descriptor.
                    continue
                path = os.path.abspath(os.fsdecode(argument))
                if (access := policy.judge(path, writes)) is Access.ATTEMPT:
                    report(path)
                if access is not Access.ALLOWED:
                    raise PermissionError("the clean room refuses this")

    sys.addaudithook(hook)
