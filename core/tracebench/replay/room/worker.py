"""The clean room's worker. It confines itself, and then runs the replay jobs that its parent sends."""

import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from tracebench.environment.code import load_sealed_code
from tracebench.errors import TraceBenchError
from tracebench.replay.interface import Member, NotReplayable, Options, Replayer, folders_of, load_replayer
from tracebench.replay.room.channel import receive, send
from tracebench.replay.room.guard import guard
from tracebench.replay.room.policy import Policy


def main(descriptor: int) -> None:
    parent = socket.socket(fileno=descriptor)
    order = receive(parent)
    isolation = _confine(Policy(*order["policy"]), parent) if order["policy"] else "none"
    if isolation != "os":
        parent.sendall(b".")  # In place of the listener.
    send(parent, isolation)
    replayer = None
    with suppress(EOFError):
        while job := receive(parent):
            try:
                if replayer is None:
                    replayer = load_replayer(order["replayer"], Options(*order["options"]))
                    if order["code"]:
                        load_sealed_code(Path(order["code"]))
                send(parent, {"result": _run(replayer, job)})
            except TraceBenchError as error:
                blocker = [error.code, error.private] if isinstance(error, NotReplayable) else None
                send(parent, {"error": str(error), "blocker": blocker})


def _confine(policy: Policy, parent: socket.socket) -> str:
    with suppress(
        ImportError, OSError, RuntimeError
    ):  # No Landlock, no libseccomp, or a sandbox that forbids them.
        if sys.platform == "linux":
            from tracebench.replay.room.kernel import confine

            confine(policy, parent)
            return "os"
    guard(policy, lambda target: send(parent, {"attempt": target}))
    return "python"


def _run(replayer: Replayer, job: dict[str, Any]) -> Any:
    artifacts = folders_of(job["folders"])
    if job["batch"] is None:
        return replayer.warm_up(artifacts)
    return replayer.run(artifacts, [Member(*each) for each in job["batch"]])
