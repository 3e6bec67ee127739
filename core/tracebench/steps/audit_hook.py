"""The audit hook. Inside a watched call, each of Python's audit events is known to be harmless, or is a gap."""

import os
import sys
import zoneinfo
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

from tracebench.environment.files import is_model_file
from tracebench.environment.installed import installed_paths, is_below
from tracebench.process.audit_events import listen
from tracebench.process.session import SessionState
from tracebench.steps.blame import Blame, notice, watching_tape
from tracebench.steps.files import ModelFolders, user_path
from tracebench.steps.gap_tape import GapTape
from tracebench.steps.named_code import note_unpickled

CONNECTION, PROCESS, STANDARD_INPUT = "a network connection", "a process that was started", "standard input"

_Arguments = tuple[Any, ...]
_Judge = Callable[[GapTape, _Arguments], None]

_HARMLESS = (  # noqa: SIM905
    # The interpreter's own workings.
    "_thread array builtins code compile cpython exec function gc import marshal object pdb pickle resource "
    "setopencodehook signal sys time "
    # Memory, locks and logs.
    "ctypes fcntl mmap msvcrt os.lockf os.unsetenv sqlite3 syslog "
    # A lower-level event follows if these reach outside.
    "ftplib glob http imaplib nntplib os.fwalk os.walk pathlib poplib shutil smtplib socket.__new__ "
    "socket.getservbyname socket.getservbyport telnetlib urllib"
).split()
"""Events, and families of events, that are no gap unless `_JUDGES` lists them."""
_MACHINE_PROBES = ("uname", "ldconfig", "file", "lscpu", "sysctl", "sw_vers", "git", "nvidia-smi")
"""Programs that libraries run to learn about the machine."""
_OUTPUT_DEVICES = ("/dev/null", "/dev/stdout", "/dev/stderr", "/dev/fd/1", "/dev/fd/2")


class CoveredEvents(SessionState):
    """The audit events whose effects an installed instrumentor records as steps."""

    def __init__(self) -> None:
        self.names: set[str] = set()


def _use_path(what: str, blame: Blame, tape: GapTape, arguments: _Arguments) -> None:
    if isinstance(name := "." if arguments[0] is None else arguments[0], int):
        return  # Opening the descriptor was an event of its own.
    path = os.path.abspath(os.fsdecode(name))
    harmless = (*tape.temporary_paths, *ModelFolders.current().paths, *installed_paths(), *_OUTPUT_DEVICES)
    harmless += tuple(zoneinfo.TZPATH)  # `ZoneInfo` opens its file from C, so the user seems to.
    if not (is_below(path, harmless) or (tape.stores_model_files and is_model_file(path))):
        notice(what, blame if user_path(path) else Blame.USER)


def _open(tape: GapTape, arguments: _Arguments) -> None:
    if arguments[0] == 0:
        notice(STANDARD_INPUT)
    _use_path("a file that was opened", Blame.ANYONE, tape, arguments)


def _map_file(tape: GapTape, arguments: _Arguments) -> None:
    if (descriptor := arguments[0]) != -1:
        path = "file"
        with suppress(OSError):
            path = os.readlink(f"/proc/self/fd/{descriptor}")
        if not tape.has_read(path):
            _use_path("a file that was mapped into memory", Blame.ANYONE, tape, (path,))


def _open_database(tape: GapTape, arguments: _Arguments) -> None:
    if os.fsdecode(arguments[0]) not in ("", ":memory:"):
        _use_path("a sqlite3 database", Blame.ANYONE, tape, arguments)


def _start_program(_: GapTape, arguments: _Arguments) -> None:
    is_probe = os.path.basename(os.fsdecode(arguments[0])) in _MACHINE_PROBES
    notice(PROCESS, Blame.USER if is_probe else Blame.ANYONE)


def _make_temporary(tape: GapTape, arguments: _Arguments) -> None:
    tape.temporary_paths.append(os.path.abspath(os.fsdecode(arguments[0])))


def _set_variable(tape: GapTape, arguments: _Arguments) -> None:
    tape.variables.setdefault(os.fsdecode(arguments[0]), None)


def _always(what: str, blame: Blame = Blame.ANYONE) -> _Judge:
    return lambda *_: notice(what, blame)


_JUDGES_BY_GROUP: dict[str, _Judge] = {
    "open": _open,
    "mmap.__new__": _map_file,
    "sqlite3.connect": _open_database,
    "os.listdir os.scandir": partial(_use_path, "a folder's listing", Blame.ANYONE),
    "os.mkdir os.rmdir os.remove os.rename os.link os.symlink os.truncate os.chmod os.chown os.utime "
    "shutil.rmtree": partial(_use_path, "a change to a file or a folder", Blame.USER),
    "tempfile.mkstemp tempfile.mkdtemp": _make_temporary,
    "os.putenv": _set_variable,
    "subprocess.Popen os.posix_spawn os.exec": _start_program,
    "os.system os.fork os.forkpty os.spawn pty.spawn": _always(PROCESS),
    "_posixsubprocess.fork_exec": lambda *_: None,  # Its callers are judged, and know the program.
    "socket.connect socket.sendto socket.sendmsg socket.getaddrinfo socket.gethostbyname "
    "socket.gethostbyaddr socket.getnameinfo": _always(CONNECTION),
    "socket.bind": _always(CONNECTION, Blame.USER),
    "socket.gethostname": _always("the machine's name", Blame.USER),
    "os.kill os.killpg": _always("a signal to a process", Blame.USER),
    "ctypes.dlopen ctypes.dlsym ctypes.call_function": _always("a call into C, by ctypes", Blame.USER),
    "builtins.input": _always(STANDARD_INPUT),
}
_JUDGES = {event: judge for events, judge in _JUDGES_BY_GROUP.items() for event in events.split()}


@cache
def _judge_of(event: str) -> _Judge | None:
    """An event of the standard library that is not known to be harmless is a gap. Other code's events are its logs."""
    family = event.partition(".")[0]
    if event in _JUDGES or event in _HARMLESS or family in _HARMLESS or family not in sys.stdlib_module_names:
        return _JUDGES.get(event)
    return _always(f"a call of {event}")


def _on_event(event: str, arguments: _Arguments) -> None:
    """Python calls this for every event in the process, for ever. An error here would be raised in the job."""
    tape = None
    try:
        tape = watching_tape()
        if event == "pickle.find_class":  # Start-up's pickles count too, since a replay loads them again.
            note_unpickled(*arguments)
        if tape and (judge := _judge_of(event)) and event not in CoveredEvents.current().names:
            judge(tape, arguments)
    except Exception:
        if tape:  # The event could not be shown to be harmless.
            with suppress(Exception):
                notice(f"a call of {event}")


@cache
def add_audit_hook() -> None:
    """Add the hook once. It cannot be removed, so it outlives the session, and finds no gap outside a watched call."""
    installed_paths()  # Its first call opens files.
    listen(_on_event)
