"""The entry point of the clean room's worker.

The worker confines itself before it imports any package but landlock and pyseccomp, since a recorded environment's
packages are as untrusted as the capsule's code.
"""

import gc
import json
import os
import site
import socket
import sys
from collections.abc import Callable
from contextlib import suppress

from tracebench.replay.room.guard import guard
from tracebench.replay.room.policy import Policy


def main(settings: str) -> None:
    gc.set_threshold(50_000)  # Importing a model's libraries makes many objects and little garbage.
    descriptor, rules, packages, spare = json.loads(settings)
    parent, attempts = socket.socket(fileno=descriptor), list[str]()
    report: list[Callable[[str], None]] = [attempts.append]
    isolation = _confine(Policy(*rules), parent, lambda target: report[0](target)) if rules else "none"
    if isolation != "os":
        parent.sendall(b".")  # The parent waits for this byte, which otherwise carries the seccomp listener.
    if packages:
        site.addsitedir(packages)
        sys.path.append(spare)
    from tracebench.replay.room.channel import send
    from tracebench.replay.room.worker import serve

    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # The parent reads stderr only after a failed start.
    report[0] = lambda target: send(parent, {"attempt": target})
    for each in attempts:
        report[0](each)
    send(parent, isolation)
    serve(parent)


def _confine(policy: Policy, parent: socket.socket, report: Callable[[str], None]) -> str:
    # Fall back to the guard if Landlock or libseccomp is absent, or if a sandbox forbids them.
    with suppress(ImportError, OSError, RuntimeError):
        if sys.platform == "linux":
            from tracebench.replay.room.kernel import confine

            confine(policy, parent)
            return "os"
    guard(policy, report)
    return "python"
