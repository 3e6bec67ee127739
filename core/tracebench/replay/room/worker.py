"""The clean room's worker. Once it is confined, it runs the replay jobs that its parent sends."""

import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

from tracebench.environment.local_settings import restore_settings
from tracebench.errors import TraceBenchError
from tracebench.replay.interface import (
    NotReplayable,
    RecordedDecision,
    Replayer,
    ReplayOptions,
    artifact_folders,
    load_replayer,
)
from tracebench.replay.room.channel import receive, send
from tracebench.source.model_code import install_model_code


def serve(parent: socket.socket) -> None:
    order = receive(parent)
    replayer = None
    with suppress(EOFError):
        while job := receive(parent):
            try:
                restore_settings()
                if replayer is None:
                    replayer = load_replayer(order["replayer"], ReplayOptions(*order["options"]))
                    if order["code"]:
                        install_model_code(Path(order["code"]))
                send(parent, {"result": _run(replayer, job)})
            except TraceBenchError as error:
                blocker = [error.code, error.private] if isinstance(error, NotReplayable) else None
                send(parent, {"error": str(error), "blocker": blocker})


def _run(replayer: Replayer, job: dict[str, Any]) -> Any:
    artifacts = artifact_folders(job["folders"])
    if job["batch"] is None:
        return replayer.warm_up(artifacts)
    return replayer.run(artifacts, [RecordedDecision(*each) for each in job["batch"]])
