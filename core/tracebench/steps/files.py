"""Files. A decision's use of one is a step. What an application reads as it starts is noted, so that it can be sealed."""

import builtins
import io
import os
import re
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib.machinery import SourceFileLoader
from typing import Any

from tracebench.capsule.format.steps import STEP_LIMIT
from tracebench.environment.files import component_of, is_model_file, is_secret_file
from tracebench.environment.installed import PYTHON_DATA, installed_paths, is_below
from tracebench.evidence.names import Names
from tracebench.process import known_secrets
from tracebench.source.loaded_files import LoadedFiles
from tracebench.steps.callers import Caller, caller, own_frames
from tracebench.steps.interface import StepInstrumentor
from tracebench.steps.tape import (
    OpenStep,
    ResultCodec,
    StepRequest,
    Tape,
    current_tape,
    idle,
    open_position,
    unrecorded,
)
from tracebench.store.locations import home
from tracebench.text.safe_text import MASK

_SYSTEM = (
    "/proc",
    "/sys",
    "/dev",
    "/usr/share",
    "/usr/lib",
    "/etc/ssl",
    "/etc/pki",
    "/etc/httpd",
    "/etc/apache2",
)
_SYSTEM_FILE = re.compile(r"/etc/(?:localtime|timezone|hosts|mime\.types|passwd|\w+[-_]release|resolv\.conf)")
_CHANGES = ("mkdir", "remove", "unlink", "rmdir", "rename", "replace")
_LONGEST_SECRET = 4096
model_folders: list[str] = []
"""Folders that are sealed whole as models. A replay has their files, under another path."""


class Mirror:
    """In a replay, the folder under which the sealed files lie, each at its recorded path."""

    root = ""
    unpacked = ""
    """The folder of the capsule's own files."""

    @classmethod
    def of(cls, path: str) -> str:
        return path if not cls.root or is_below(path, [cls.root]) else cls.root + path

    @classmethod
    def recorded(cls, path: str) -> str:
        return (path.removeprefix(cls.root) or "/") if cls.root else path


@cache
def _not_the_jobs(store: str | None, user: str, unpacked: str) -> tuple[str, ...]:
    """It takes `store` only so that it is worked out again when that changes."""
    hidden = (os.path.join(user, each) for each in (".cache", ".config", ".aws", ".local"))
    pythons = (os.path.join(sys.base_prefix, each) for each in PYTHON_DATA)
    return *installed_paths(), *pythons, *_SYSTEM, str(home()), *hidden, *filter(None, [unpacked])


def user_path(named: object) -> str | None:
    """The absolute path, if it names one of the job's files, and not the system's or a library's."""
    if not isinstance(named, str | bytes | os.PathLike):
        return None
    try:
        path = os.path.abspath(os.fsdecode(named))
    except (OSError, TypeError):
        return None
    others = _not_the_jobs(os.environ.get("TRACEBENCH_HOME"), os.environ.get("HOME", "/"), Mirror.unpacked)
    return None if is_below(path, others) or _SYSTEM_FILE.fullmatch(path) else path


def _name(named: Any) -> str:
    """A file as the code names it, less the mirror's folder. A relative name then matches from any working folder."""
    return Mirror.recorded(os.fsdecode(named))


def _content(path: str, result: Any, step: OpenStep) -> tuple[Any, object]:
    found = os.fstat(result.fileno())
    if not stat.S_ISREG(found.st_mode):
        raise OSError("it is no regular file")
    if found.st_size > STEP_LIMIT:
        step.grow(found.st_size)
        return result, None
    data = os.pread(result.fileno(), found.st_size, 0)
    if is_secret_file(path):
        known_secrets.remember(data[:_LONGEST_SECRET].decode(errors="replace").strip())
        return result, "" if os.path.basename(path).startswith(".") else MASK
    data = known_secrets.masked_file(data, path, is_transient=True)
    return result, data if b"\0" in data else data.decode(errors="surrogateescape")


def _copy(reopen: Callable[[str], Any], content: Any, _: Iterator[Any]) -> Any:
    """Open a scratch copy of what the file held, so that the code gets a real file, in the mode that it asked for."""
    with unrecorded(), tempfile.NamedTemporaryFile() as copy:
        copy.write(content.encode(errors="surrogateescape") if isinstance(content, str) else content or b"")
        copy.flush()
        return reopen(copy.name)


class OpenSteps(StepInstrumentor):
    """`open`, and the import of the user's modules. Both are watched from the first, to see what start-up reads."""

    is_early = True

    def patch(self, library: Any) -> None:
        installed_paths()  # It opens files the first time.
        for module in (builtins, io):
            self.patches.wrap(module, "open", self._opening)
        if not self.is_replay:
            LoadedFiles.current().note_earlier_imports()
            self.patches.wrap(SourceFileLoader, "get_code", _importing)

    def _opening(self, run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
        named = args[0] if args else kwargs.get("file")
        here, tape = open_position(), current_tape()
        if (here and not tape) or kwargs.get("opener") or (path := user_path(named)) is None:
            return run(*args, **kwargs)
        mode = str(args[1] if len(args) > 1 else kwargs.get("mode", "r"))
        options = {name: value for name, value in kwargs.items() if name not in ("file", "mode")}
        live = partial(self._live, run, path, mode, args, kwargs)
        if (
            not tape
            or tape.is_start_up
            or (who := _who(tape, path)) is Caller.IGNORED
            or is_model_file(Mirror.of(path))
        ):
            opened = live()
            if not self.is_replay and "r" in mode and (frames := own_frames()):
                is_lazy = here and is_model_file(path)
                LoadedFiles.current().note_read(path, [] if is_lazy else frames, self._is_sealable(path))
            return opened
        reopen = lambda name: run(name, mode.replace("x", "w"), *args[2:], **options)  # noqa: E731
        reads = "r" in mode or "+" in mode
        form = ResultCodec(
            partial(_content, path) if reads else lambda result, _: (result, None), partial(_copy, reopen)
        )
        if (
            "r" in mode
            and not self.is_replay
            and os.path.basename(path) in tape.words
            and self._is_sealable(path)
        ):
            LoadedFiles.current().note_read(path, [], True)
        # A sealed file may be read by whichever decision first needs it, and a library probes files as it pleases.
        is_needed = who is Caller.OWN and not (self.is_replay and reads and os.path.isfile(Mirror.of(path)))
        action = "read" if "r" in mode else "write"
        return tape.call(
            "file",
            lambda: StepRequest(_name(named), action, use="answered" if is_needed else "optional"),
            live,
            form,
        )

    def _is_sealable(self, path: str) -> bool:
        return not is_secret_file(path) and component_of(path, Names()) is not None

    def _live(self, run: Callable[..., Any], path: str, mode: str, args: Any, kwargs: Any) -> Any:
        if not Mirror.root or is_below(path, [os.path.dirname(Mirror.root)]):
            return run(*args, **kwargs)
        if "r" not in mode:
            os.makedirs(os.path.dirname(Mirror.of(path)), exist_ok=True)
        elif not os.path.exists(Mirror.of(path)):
            return run(*args, **kwargs)  # The clean room refuses it, and names it.
        return run(
            Mirror.of(path), *args[1:], **{name: each for name, each in kwargs.items() if name != "file"}
        )


def _who(tape: Tape, path: str) -> Caller:
    return Caller.IGNORED if is_below(path, tape.scratch) or is_below(path, model_folders) else caller()


def _importing(run: Callable[..., Any], loader: Any, args: Any, kwargs: Any) -> Any:
    LoadedFiles.current().note_import(loader.path)
    return run(*args, **kwargs)


class FolderSteps(StepInstrumentor):
    """What the user's code asks about files, such as whether one exists, and the changes that it makes to folders."""

    def patch(self, library: Any) -> None:
        stats = ResultCodec(
            lambda found, _: (found, found.__reduce__()[1]), lambda fields, _: os.stat_result(*fields)
        )
        for name, form in {"stat": stats, **dict.fromkeys(("listdir", *_CHANGES), ResultCodec())}.items():
            self.patches.wrap(os, name, partial(self._using, name, form))
        for name in ("mkdtemp", "_mkstemp_inner"):
            self.patches.wrap(tempfile, name, _making_scratch)
        if self.is_replay:
            self.patches.wrap(os, "scandir", partial(self._using, "scandir", None))

    def _using(
        self, name: str, form: ResultCodec | None, run: Callable[..., Any], _: object, args: Any, kwargs: Any
    ) -> Any:
        here, tape = open_position(), current_tape()
        if not (args and (here or idle)) or kwargs.get("dir_fd") or (path := user_path(args[0])) is None:
            return run(*args, **kwargs)
        is_elsewhere = Mirror.root and not is_below(path, [os.path.dirname(Mirror.root)])
        is_mirrored = is_elsewhere and not is_below(Mirror.root, [path]) and name not in ("rename", "replace")
        live = partial(run, Mirror.of(path) if is_mirrored else args[0], *args[1:], **kwargs)
        if not (form and tape and not tape.is_start_up and _who(tape, path) is Caller.OWN) or is_model_file(
            path
        ):
            return live()
        use: Any = "answered" if name in _CHANGES else "optional"
        return tape.call("file", lambda: StepRequest(_name(args[0]), name, use=use), live, form)


def _making_scratch(run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    """A temporary file has another name in a replay, and holds only what the decision put there."""
    if (here := open_position()) is None:
        return run(*args, **kwargs)
    with unrecorded():
        made = run(*args, **kwargs)
    here.tape.scratch.append(os.fsdecode(made[1] if isinstance(made, tuple) else made))
    return made
