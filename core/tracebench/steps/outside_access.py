"""Notices when a decision reaches out in a way that is no step, so that its audit shows a gap."""

import os
import random
import socket
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

from tracebench.steps.callers import Caller, caller, caller_of, frame_behind
from tracebench.steps.interface import StepInstrumentor, library_tape
from tracebench.steps.tape import current_tape

_PROBES = ("uname", "ldconfig", "file", "lscpu", "sysctl", "sw_vers", "git", "nvidia-smi")
"""Programs that libraries run to learn about the machine."""
_FROM_C = {
    "psycopg2.extensions": ("cursor.execute", "cursor.executemany", "cursor.callproc", "cursor.copy_expert"),
    "duckdb": tuple(
        f"{owner}{name}" for owner in ("", "DuckDBPyConnection.") for name in ("execute", "sql", "query")
    ),
    "grpc._channel": ("_deadline",),
    "grpc.aio._call": ("Call.__init__",),
}
"""By module, what each call of a client passes through, where Python's sockets see none of its traffic."""


class ReachingSteps(StepInstrumentor):
    """Sockets, other processes and the system's random bytes. A replay is still tried, since the clean room then names what was reached."""

    def patch(self, library: Any) -> None:
        if not self.is_replay:
            for name in ("connect", "connect_ex", "send", "sendall", "sendto"):
                self.patches.wrap(socket.socket, name, _sending)
            self.patches.when_imported("ssl", lambda ssl: self.patches.wrap(ssl.SSLSocket, "send", _sending))
            self.patches.wrap(subprocess.Popen, "__init__", _running)
            self.patches.wrap(os, "system", _running)
            for holder, name in ((os, "urandom"), (random, "_urandom"), (random.Random, "seed")):
                self.patches.wrap(holder, name, _drawing)
            for module in _FROM_C:
                self.patches.when_imported(module, self._watch_client)

    def _watch_client(self, module: Any) -> None:
        for path in _FROM_C[module.__name__]:
            owner, _, name = path.rpartition(".")
            if hasattr(holder := getattr(module, owner, module), name):
                self.patches.wrap(holder, name, partial(_calling, module.__name__.partition(".")[0]))


def _note(what: str, client: str = "") -> None:
    if tape := library_tape():
        tape.gap(f"{what} from {client or _package()}: put that call inside a @tracebench.step", blocks=False)


def _package() -> str:
    frame: FrameType | None = sys._getframe()
    while frame and caller_of(frame) is Caller.PASSING:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__") if frame else "asyncio").partition(".")[0]


def _calling(client: str, run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    _note("a connection", client)
    return run(*args, **kwargs)


def _drawing(run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    """The system's own random bytes are never recorded, since they become keys and tokens."""
    if (
        (tape := current_tape())
        and (run.__name__ == "urandom" or (args in ((), (None,)) and not kwargs))
        and caller_of(frame_behind(("random", "secrets", "wrapt.wrappers"))) is Caller.OWN
    ):
        tape.gap("random bytes from the system: draw them inside a @tracebench.step", blocks=False)
    return run(*args, **kwargs)


def _sending(run: Callable[..., Any], connection: socket.socket, args: Any, kwargs: Any) -> Any:
    # An event loop wakes itself through a pair of local sockets.
    if current_tape() and (connection.family != socket.AF_UNIX or run.__name__.startswith("connect")):
        _note("a connection")
    return run(*args, **kwargs)


def _running(run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    command = args[0] if args else kwargs.get("args", "")
    program = command[0] if isinstance(command, list | tuple) and command else command
    if current_tape() and (caller() is Caller.OWN or os.path.basename(str(program)) not in _PROBES):
        _note("a process that was started")
    return run(*args, **kwargs)
