"""Reports a gap when a decision uses a socket, a subprocess or the system's random bytes outside any step.

These gaps do not block a replay: it is still tried, since the clean room then names what the code reached for.
"""

import os
import random
import socket
import subprocess
from collections.abc import Callable
from functools import partial
from typing import Any

from tracebench.steps.callers import Caller, direct_caller, find_caller, walk_stack
from tracebench.steps.context import current_tape
from tracebench.steps.interface import StepInstrumentor, library_tape

_MACHINE_PROBES = ("uname", "ldconfig", "file", "lscpu", "sysctl", "sw_vers", "git", "nvidia-smi")
"""Programs that libraries run to learn about the machine."""
_C_CLIENTS = {
    "psycopg2.extensions": ("cursor.execute", "cursor.executemany", "cursor.callproc", "cursor.copy_expert"),
    "duckdb": tuple(
        f"{owner}{name}" for owner in ("", "DuckDBPyConnection.") for name in ("execute", "sql", "query")
    ),
    "grpc._channel": ("_deadline",),
    "grpc.aio._call": ("Call.__init__",),
}
"""Clients whose traffic bypasses Python's sockets, each with the functions that all its calls pass through."""


class OutsideAccessSteps(StepInstrumentor):
    """Patches sockets, subprocesses and `os.urandom` while recording."""

    def patch(self, library: Any) -> None:
        if self.is_replay:
            return
        for name in ("connect", "connect_ex", "send", "sendall", "sendto"):
            self.patches.wrap(socket.socket, name, _use_socket)
        self.patches.when_imported("ssl", lambda ssl: self.patches.wrap(ssl.SSLSocket, "send", _use_socket))
        self.patches.wrap(subprocess.Popen, "__init__", _start_process)
        self.patches.wrap(os, "system", _start_process)
        for owner, name in ((os, "urandom"), (random, "_urandom"), (random.Random, "seed")):
            self.patches.wrap(owner, name, _draw_system_bytes)
        for module in _C_CLIENTS:
            self.patches.when_imported(module, self._patch_c_client)

    def _patch_c_client(self, module: Any) -> None:
        for path in _C_CLIENTS[module.__name__]:
            class_name, _, name = path.rpartition(".")
            if hasattr(owner := getattr(module, class_name, module), name):
                self.patches.wrap(owner, name, partial(_use_c_client, module.__name__.partition(".")[0]))


def _report_gap(access: str, package: str = "") -> None:
    if tape := library_tape():
        callers = (frame for frame, kind in walk_stack() if kind is not Caller.PASS_THROUGH)
        module = package or next((str(frame.f_globals.get("__name__")) for frame in callers), "asyncio")
        tape.gap(f"{access} from {module.partition('.')[0]}", blocks=False)


def _use_c_client(package: str, run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    _report_gap("a connection", package)
    return run(*args, **kwargs)


def _draw_system_bytes(run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    """The system's random bytes are never recorded, since they become keys and tokens."""
    if (
        (tape := current_tape())
        and (run.__name__ == "urandom" or (args in ((), (None,)) and not kwargs))
        and direct_caller(("random", "secrets", "wrapt.wrappers"))[1] is Caller.USER
    ):
        tape.gap("random bytes from the system", blocks=False)
    return run(*args, **kwargs)


def _use_socket(run: Callable[..., Any], connection: socket.socket, args: Any, kwargs: Any) -> Any:
    # An event loop wakes itself by sending on a pair of Unix sockets, which is no outside access.
    if current_tape() and (connection.family != socket.AF_UNIX or run.__name__.startswith("connect")):
        _report_gap("a connection")
    return run(*args, **kwargs)


def _start_process(run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    command = args[0] if args else kwargs.get("args", "")
    program = command[0] if isinstance(command, list | tuple) and command else command
    is_probe = os.path.basename(str(program)) in _MACHINE_PROBES
    if current_tape() and (find_caller() is Caller.USER or not is_probe):
        _report_gap("a process that was started")
    return run(*args, **kwargs)
