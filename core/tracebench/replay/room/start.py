"""The start of the clean room's worker. It confines itself before it imports any package but the two that confine it.

A recorded environment's packages are as little trusted as the capsule's own code.
"""

import json
import os
import site
import socket
import sys
from collections.abc import Callable
from contextlib import suppress

from tracebench.replay.room.guard import guard
from tracebench.replay.room.policy import Policy


def main(order: str) -> None:
    descriptor, rules, packages, spare = json.loads(order)
    parent, attempts = socket.socket(fileno=descriptor), list[str]()
    report: list[Callable[[str], None]] = [attempts.append]
    isolation = _confine(Policy(*rules), parent, lambda target: report[0](target)) if rules else "none"
    if isolation != "os":
        parent.sendall(b".")  # In place of the listener.
    if packages:
        site.addsitedir(packages)
        sys.path.append(spare)
    from tracebench.replay.room.channel import send
    from tracebench.replay.room.worker import serve

    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # The parent reads only why a start failed.
    report[0] = lambda target: send(parent, {"attempt": target})
    for each in attempts:
        report[0](each)
    send(parent, isolation)
    serve(parent)


def _confine(policy: Policy, parent: socket.socket, report: Callable[[str], None]) -> str:
    # No Landlock, no libseccomp, or a sandbox that forbids them.
    with suppress(ImportError, OSError, RuntimeError):
        if sys.platform == "linux":
            from tracebench.replay.room.kernel import confine

            confine(policy, parent)
            return "os"
    guard(policy, report)
    return "python"
