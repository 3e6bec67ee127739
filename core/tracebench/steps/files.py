"""Files as steps. A file that a decision opens is a step. One that start-up reads is noted, so that it can be stored."""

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

from tracebench.capsule.format.steps import STEP_LIMIT, Use
from tracebench.environment.files import component_of, is_model_file, is_secret_file
from tracebench.environment.installed import PYTHON_DATA, installed_paths, is_below
from tracebench.evidence.names import Names
from tracebench.process import known_secrets
from tracebench.process.mode import Mode
from tracebench.process.session import SessionState
from tracebench.source.loaded_files import LoadedFiles
from tracebench.steps.callers import Caller, find_caller, user_frames
from tracebench.steps.context import current_tape, open_position, unrecorded
from tracebench.steps.interface import StepInstrumentor
from tracebench.steps.tape import PLAIN_RESULT, OpenStep, ResultCodec, StepRequest, Tape
from tracebench.store.locations import home
from tracebench.text.safe_text import MASK

_SYSTEM_FOLDERS = "/proc /sys /dev /usr/share /usr/lib /etc/ssl /etc/pki /etc/httpd /etc/apache2".split()  # noqa: SIM905
_SYSTEM_FILE = re.compile(r"/etc/(?:localtime|timezone|hosts|mime\.types|passwd|\w+[-_]release|resolv\.conf)")
_FOLDER_CHANGES = ("mkdir", "remove", "unlink", "rmdir", "rename", "replace")
_LONGEST_SECRET = 4096


class ModelFolders(SessionState):
    """The folders that were stored whole as models. Reading their files is not a step, since a replay has them."""

    def __init__(self) -> None:
        self.paths: list[str] = []


@cache
def _other_folders(home_setting: str | None, user_home: str, capsule_folder: str) -> tuple[str, ...]:
    """List the folders of the system, Python and TraceBench. `home_setting` is only part of the cache's key."""
    hidden = (os.path.join(user_home, name) for name in (".cache", ".config", ".aws", ".local"))
    pythons = (os.path.join(sys.base_prefix, name) for name in PYTHON_DATA)
    ours = filter(None, [str(home()), capsule_folder])
    return *installed_paths(), *pythons, *_SYSTEM_FOLDERS, *hidden, *ours


def user_path(name: object) -> str | None:
    """Return a file's absolute path if the file is the user's, and None if it is the system's or a library's."""
    if not isinstance(name, str | bytes | os.PathLike):
        return None
    try:
        path = os.path.abspath(os.fsdecode(name))
    except (OSError, TypeError):
        return None
    homes = os.environ.get("TRACEBENCH_HOME"), os.environ.get("HOME", "/")
    others = _other_folders(*homes, Mode.current().capsule_folder)
    return None if is_below(path, others) or _SYSTEM_FILE.fullmatch(path) else path


def _file_request(name: Any, action: str, use: Use) -> StepRequest:
    """The step has the name that the code gave, so a relative name matches from any working folder."""
    return StepRequest(Mode.current().recorded_path(os.fsdecode(name)), action, use=use)


def _file_user(tape: Tape, path: str) -> Caller:
    if is_below(path, tape.temporary_paths) or is_below(path, ModelFolders.current().paths):
        return Caller.IGNORED
    return find_caller()


def _is_outside_scratch(path: str) -> bool:
    """In a replay, whether a path is one from the recorded machine. Always False while recording."""
    root = Mode.current().mirror_root
    return bool(root) and not is_below(path, [os.path.dirname(root)])


def _may_be_stored(path: str) -> bool:
    return not is_secret_file(path) and component_of(path, Names()) is not None


def _record_content(path: str, file: Any, step: OpenStep) -> tuple[Any, object]:
    status = os.fstat(file.fileno())
    if not stat.S_ISREG(status.st_mode):
        raise OSError("it is not a regular file")
    if status.st_size > STEP_LIMIT:
        step.count_bytes(status.st_size)
        return file, None
    data = os.pread(file.fileno(), status.st_size, 0)
    if is_secret_file(path):
        known_secrets.remember(data[:_LONGEST_SECRET].decode(errors="replace").strip())
        return file, "" if os.path.basename(path).startswith(".") else MASK
    data = known_secrets.masked_file(data, path, is_transient=True)
    return file, data if b"\0" in data else data.decode(errors="surrogateescape")


class OpenSteps(StepInstrumentor):
    """`open`, and the import of the user's modules. Both are patched early, to see the files that start-up reads."""

    is_early = True

    def patch(self, library: Any) -> None:
        installed_paths()  # Its first call opens files.
        for module in (builtins, io):
            self.patches.wrap(module, "open", self._open)
        if not self.is_replay:
            LoadedFiles.current().note_earlier_imports()
            self.patches.wrap(SourceFileLoader, "get_code", _import_module)

    def _open(self, run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
        name = args[0] if args else kwargs.get("file")
        here, tape = open_position(), current_tape()
        if (here and not tape) or kwargs.get("opener") or (path := user_path(name)) is None:
            return run(*args, **kwargs)
        mode = str(args[1] if len(args) > 1 else kwargs.get("mode", "r"))
        mirror = Mode.current().mirror_path(path)
        open_live = partial(_open_live, run, path, mode, args, kwargs)
        caller = _file_user(tape, path) if tape and not tape.is_start_up else Caller.IGNORED
        if not tape or caller is Caller.IGNORED or is_model_file(mirror):
            file = open_live()
            if not self.is_replay and "r" in mode and (frames := user_frames()):
                is_lazy_model = here and is_model_file(path)
                LoadedFiles.current().note_read(path, [] if is_lazy_model else frames, _may_be_stored(path))
            return file

        def open_copy(content: Any, _: Iterator[Any]) -> Any:
            """Give the code a real file with the recorded content, in the mode that it asked for."""
            options = {key: value for key, value in kwargs.items() if key not in ("file", "mode")}
            data = content.encode(errors="surrogateescape") if isinstance(content, str) else content
            with unrecorded(), tempfile.NamedTemporaryFile() as copy:
                copy.write(data or b"")
                copy.flush()
                return run(copy.name, mode.replace("x", "w"), *args[2:], **options)

        reads = "r" in mode or "+" in mode
        is_named_in_code = os.path.basename(path) in tape.code_words
        if "r" in mode and not self.is_replay and is_named_in_code and _may_be_stored(path):
            LoadedFiles.current().note_read(path, [], True)
        # Any decision may be the first to read a stored file, and a library probes files as it pleases.
        is_required = caller is Caller.USER and not (self.is_replay and reads and os.path.isfile(mirror))
        action = "read" if "r" in mode else "write"
        request = partial(_file_request, name, action, "answered" if is_required else "optional")
        record = partial(_record_content, path) if reads else lambda file, _: (file, None)
        return tape.call("file", request, open_live, ResultCodec(record, open_copy))


def _open_live(run: Callable[..., Any], path: str, mode: str, args: Any, kwargs: Any) -> Any:
    """Open the real file or, in a replay, its copy in the mirror."""
    if not _is_outside_scratch(path):
        return run(*args, **kwargs)
    mirror = Mode.current().mirror_path(path)
    if "r" not in mode:
        os.makedirs(os.path.dirname(mirror), exist_ok=True)
    elif not os.path.exists(mirror):
        return run(*args, **kwargs)  # The clean room refuses this, and reports the path.
    return run(mirror, *args[1:], **{key: value for key, value in kwargs.items() if key != "file"})


def _import_module(run: Callable[..., Any], loader: Any, args: Any, kwargs: Any) -> Any:
    LoadedFiles.current().note_import(loader.path)
    return run(*args, **kwargs)


class FolderSteps(StepInstrumentor):
    """The `os` functions that ask about files, as `exists` does, or that change folders."""

    def patch(self, library: Any) -> None:
        stat_codec = ResultCodec(
            lambda status, _: (status, status.__reduce__()[1]), lambda fields, _: os.stat_result(*fields)
        )
        self.patches.wrap(os, "stat", partial(_use_path, "stat", stat_codec))
        for name in ("listdir", *_FOLDER_CHANGES):
            self.patches.wrap(os, name, partial(_use_path, name, PLAIN_RESULT))
        for name in ("mkdtemp", "_mkstemp_inner"):
            self.patches.wrap(tempfile, name, _make_temporary)
        if self.is_replay:
            self.patches.wrap(os, "scandir", partial(_use_path, "scandir", None))


def _use_path(
    action: str, codec: ResultCodec | None, run: Callable[..., Any], _: object, args: Any, kwargs: Any
) -> Any:
    """With no `codec`, the call is not a step, and is only redirected to the mirror."""
    mode, tape = Mode.current(), current_tape()
    is_watched = args and (open_position() or mode.answers_steps) and not kwargs.get("dir_fd")
    if not is_watched or (path := user_path(args[0])) is None:
        return run(*args, **kwargs)
    is_mirrored = _is_outside_scratch(path) and not is_below(mode.mirror_root, [path])
    target = mode.mirror_path(path) if is_mirrored and action not in ("rename", "replace") else args[0]
    run_live = partial(run, target, *args[1:], **kwargs)
    if not (codec and tape) or tape.is_start_up or _file_user(tape, path) is not Caller.USER:
        return run_live()
    if is_model_file(path):
        return run_live()
    request = partial(_file_request, args[0], action, "answered" if action in _FOLDER_CHANGES else "optional")
    return tape.call("file", request, run_live, codec)


def _make_temporary(run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    """A temporary file is not a step: it has another name in a replay, and holds only what the decision wrote."""
    if (here := open_position()) is None:
        return run(*args, **kwargs)
    with unrecorded():
        created = run(*args, **kwargs)
    here.tape.temporary_paths.append(os.fsdecode(created[1] if isinstance(created, tuple) else created))
    return created
