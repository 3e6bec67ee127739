"""Reports a gap for each outside access that raises no audit event, such as a send on a socket that is already open."""

import os
import platform
import random
import socket
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from tracebench.process.patches import in_place_of
from tracebench.steps.audit_hook import CONNECTION, STANDARD_INPUT
from tracebench.steps.blame import accessing_package, notice, watching_tape
from tracebench.steps.callers import Caller, direct_caller, line_of
from tracebench.steps.gap_tape import VariableRead
from tracebench.steps.interface import StepInstrumentor

_QUERIES = ("execute", "executemany", "callproc")
_C_CLIENTS = {
    "psycopg2.extensions": tuple(f"cursor.{name}" for name in (*_QUERIES, "copy_expert")),
    "psycopg": ("Cursor._execute_send", "AsyncCursor._execute_send"),
    "pyodbc": ("Connection.execute", *(f"Cursor.{name}" for name in _QUERIES)),
    "pymssql": tuple(f"Cursor.{name}" for name in _QUERIES),
    "oracledb": tuple(f"Cursor.{name}" for name in _QUERIES),
    "MySQLdb.connections": ("Connection.query",),
    "duckdb": tuple(
        f"{owner}{name}" for owner in ("", "DuckDBPyConnection.") for name in ("execute", "sql", "query")
    ),
    "grpc._channel": ("_deadline",),
    "grpc.aio._call": ("Call.__init__",),
    "pycurl": ("Curl.perform",),
    "confluent_kafka": ("Producer.produce", "Consumer.poll", "Consumer.consume"),
    "shelve": ("open", "Shelf.__getitem__", "Shelf.__contains__", "Shelf.__setitem__", "Shelf.get"),
    "dbm": ("open",),
}
"""Clients whose traffic bypasses Python's sockets and files, each with the functions that all its calls pass through."""
_MACHINE_FACTS = {
    os: ("getpid", "getppid", "getuid", "getlogin", "uname", "getloadavg", "times"),
    platform: ("node", "uname", "platform"),
    uuid: ("getnode",),
}
_WRAPT = "wrapt.wrappers"
_VARIABLE_READERS = ("os", "collections.abc", "posixpath", "pathlib", "pathlib._local", "getpass", _WRAPT)


class OutsideAccessSteps(StepInstrumentor):
    """Sockets, and clients that are written in C. It is installed early, since any model may use them."""

    is_early = True

    def patch(self, library: Any) -> None:
        if self.is_replay:
            return
        for name in ("send", "sendall"):
            self.patches.wrap(socket.socket, name, _send)
        self.patches.when_imported("ssl", lambda ssl: self.patches.wrap(ssl.SSLSocket, "send", _send))
        for module in _C_CLIENTS:
            self.patches.when_imported(module, self._patch_c_client)

    def _patch_c_client(self, module: Any) -> None:
        for path in _C_CLIENTS[module.__name__]:
            class_name, _, name = path.rpartition(".")
            if hasattr(owner := getattr(module, class_name, module), name):
                self.patches.wrap(owner, name, partial(_use_c_client, module.__name__.partition(".")[0]))


def _is_socket_pair(connection: socket.socket) -> bool:
    """An event loop wakes itself through a pair of sockets, which is no outside access."""
    with suppress(OSError):
        return connection.family == socket.AF_UNIX and not (
            connection.getpeername() or connection.getsockname()
        )
    return False


def _send(run: Callable[..., Any], connection: socket.socket, args: Any, kwargs: Any) -> Any:
    if watching_tape() and not _is_socket_pair(connection):
        notice(CONNECTION)
    return run(*args, **kwargs)


def _use_c_client(package: str, run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    notice(f"a call of {package}", passed_over=(f"{package}.",))
    return run(*args, **kwargs)


class MachineSteps(StepInstrumentor):
    """The machine and the process as the user's own code reads them: variables, ids, standard input, random bytes."""

    def patch(self, library: Any) -> None:
        if self.is_replay:
            return
        for module, names in _MACHINE_FACTS.items():
            for name in filter(partial(hasattr, module), names):
                self.patches.wrap(module, name, partial(_read_fact, f"{module.__name__}.{name}"))
        for owner, name in ((os, "urandom"), (random, "_urandom"), (random.Random, "seed")):
            self.patches.wrap(owner, name, _draw_system_bytes)
        for name in ("recv", "recv_into", "recvfrom", "accept"):
            self.patches.wrap(socket.socket, name, _receive)
        self.patches.wrap(type(os.environ), "__getitem__", _read_variable)
        self.patches.wrap(type(os.environ), "__iter__", _list_variables)
        for stream in (sys.stdin, getattr(sys.stdin, "buffer", None)):
            for name in ("read", "readline", "readlines") if hasattr(stream, "__dict__") else ():
                if read := getattr(stream, name, None):
                    self.patches.replace(stream, name, in_place_of(read, partial(_read_input, read)))


def _read_fact(name: str, run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    if watching_tape() and direct_caller((_WRAPT,))[1] is Caller.USER:
        notice(f"the result of {name}", fix=f"replace that call with: tracebench.step({name})()")
    return run(*args, **kwargs)


def _draw_system_bytes(run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    """The system's random bytes are never recorded, since they become keys and tokens."""
    if (
        watching_tape()
        and (run.__name__ == "urandom" or (args in ((), (None,)) and not kwargs))
        and direct_caller(("random", "secrets", "uuid", _WRAPT))[1] is Caller.USER
    ):
        notice("random bytes from the system")
    return run(*args, **kwargs)


def _receive(run: Callable[..., Any], connection: socket.socket, args: Any, kwargs: Any) -> Any:
    """A library's reads are left out: it sends first, or is reading the body of a response that is a step."""
    if (
        watching_tape()
        and direct_caller(("socket", _WRAPT))[1] is Caller.USER
        and not _is_socket_pair(connection)
    ):
        notice(CONNECTION)
    return run(*args, **kwargs)


def _read_variable(run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    value = run(
        *args, **kwargs
    )  # This raises for a variable that is not set, and a replay does not set it either.
    if tape := watching_tape():
        frame, caller = direct_caller(_VARIABLE_READERS)
        name = os.fsdecode(args[0])
        if caller is Caller.USER and name not in tape.variables and accessing_package() is not None:
            is_named = name in frame.f_code.co_consts or name in tape.code_words or name in ("HOME", "USER")
            tape.variables[name] = VariableRead(line_of(frame), is_named)
    return value


def _list_variables(run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    if watching_tape() and direct_caller(_VARIABLE_READERS)[1] is Caller.USER:
        notice("the list of environment variables")
    return run(*args, **kwargs)


def _read_input(read: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    notice(STANDARD_INPUT)
    return read(*args, **kwargs)
