"""Files as steps. A file that a decision opens is a step. One that start-up reads is noted, so that it can be stored."""

import builtins
import importlib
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
from tracebench.process.early_reads import EarlyRead, EarlyReads
from tracebench.process.mode import Mode
from tracebench.process.session import SessionState
from tracebench.source.loaded_files import LoadedFiles
from tracebench.steps.callers import Caller, CallerIndex, find_caller, user_frames
from tracebench.steps.context import current_tape, open_position, unrecorded
from tracebench.steps.file_parts import (
    LONGEST_SECRET,
    ReadRecorder,
    RecordedParts,
    as_bytes,
    raw_file,
    text_or_bytes,
)
from tracebench.steps.interface import StepInstrumentor
from tracebench.steps.named_code import import_by_name, note_loading
from tracebench.steps.tape import OpenStep, ResultCodec, StepRequest, Tape, UnrecordedStep
from tracebench.store.locations import home
from tracebench.text.safe_text import MASK

_SYSTEM_FOLDERS = "/proc /sys /dev /usr/share /usr/lib /etc/ssl /etc/pki /etc/httpd /etc/apache2".split()  # noqa: SIM905
_SYSTEM_FILE = re.compile(r"/etc/(?:localtime|timezone|hosts|mime\.types|passwd|\w+[-_]release|resolv\.conf)")
_STORED_WHOLE_UP_TO = 32 << 10
_UTF_16_MARKS = (b"\xff\xfe", b"\xfe\xff")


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


def file_request(name: Any, action: str, use: Use) -> StepRequest:
    """The step has the name that the code gave, so a relative name matches from any working folder."""
    return StepRequest(Mode.current().recorded_path(os.fsdecode(name)), action, use=use)


def refuse(name: Any, action: str) -> None:
    """In a replay, stop code that wants more of a file or a folder than was recorded. It shows as an unrecorded step."""
    if tape := current_tape():
        tape.call("file", partial(file_request, name, action, "answered"), list)
    raise UnrecordedStep


def file_user(tape: Tape, path: str) -> Caller:
    if is_below(path, tape.temporary_paths) or is_below(path, ModelFolders.current().paths):
        return Caller.IGNORED
    return find_caller()


def is_outside_scratch(path: str) -> bool:
    """In a replay, whether a path is one from the recorded machine. Always False while recording."""
    root = Mode.current().mirror_root
    return bool(root) and not is_below(path, [os.path.dirname(root)])


def _may_be_stored(path: str) -> bool:
    return not is_secret_file(path) and component_of(path, Names()) is not None


def _record_content(path: str, mode: str, file: Any, step: OpenStep) -> tuple[Any, object]:
    """Of a large file only the parts that are read are stored, unless it may change, or is masked only as a whole."""
    status = os.fstat(descriptor := file.fileno())
    if not stat.S_ISREG(status.st_mode):
        raise OSError("it is not a regular file")
    is_large = status.st_size > _STORED_WHOLE_UP_TO and type(raw_file(file)) is io.FileIO
    if is_large and not ("+" in mode or is_secret_file(path) or os.pread(descriptor, 2, 0) in _UTF_16_MARKS):
        ReadRecorder(file, status.st_size, step, partial(_whole_content, path))
        return file, None
    if status.st_size > STEP_LIMIT:
        step.count_bytes(status.st_size)
        return file, None
    return file, _whole_content(path, os.pread(descriptor, status.st_size, 0))


def _whole_content(path: str, data: bytes) -> str | bytes:
    if is_secret_file(path):
        known_secrets.remember(data[:LONGEST_SECRET].decode(errors="replace").strip())
        return "" if os.path.basename(path).startswith(".") else MASK
    return text_or_bytes(known_secrets.masked_file(data, path, is_transient=True))


def _open_copy(name: Any, open_path: Callable[[str], Any], content: Any, _: Iterator[Any]) -> Any:
    """In a replay, give the code a real file with the recorded content, under the name that it asked for."""
    parts = None
    if isinstance(content, dict):
        parts = RecordedParts(content, lambda offset: refuse(name, f"read at byte {offset}"))
    with unrecorded(), tempfile.NamedTemporaryFile() as copy:
        if parts:
            parts.write_to(copy)
        else:
            copy.write(as_bytes(content or b""))
        copy.flush()
        file = open_path(copy.name)
    raw_file(file).name = os.fspath(name)
    if parts:
        parts.guard(file)
    return file


class OpenSteps(StepInstrumentor):
    """`open`, and the import of the user's modules. Both are patched early, to see the files that start-up reads."""

    is_early = True

    def patch(self, library: Any) -> None:
        early_reads = EarlyReads.current().take()
        installed_paths()  # Its first call opens files.
        for module in (builtins, io):
            self.patches.wrap(module, "open", self._open)
        if not self.is_replay:
            LoadedFiles.current().note_earlier_imports()
            _note_early_reads(early_reads)
            self.patches.wrap(SourceFileLoader, "get_code", _import_module)
            self.patches.wrap(importlib, "import_module", import_by_name)

    def _open(self, run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
        name = args[0] if args else kwargs.get("file")
        here, tape = open_position(), current_tape()
        if (here and not tape) or kwargs.get("opener") or (path := user_path(name)) is None:
            return run(*args, **kwargs)
        mode = str(args[1] if len(args) > 1 else kwargs.get("mode", "r"))
        mirror = Mode.current().mirror_path(path)
        open_live = partial(_open_live, run, path, mode, args, kwargs)
        caller = file_user(tape, path) if tape and not tape.is_start_up else Caller.IGNORED
        if not tape or caller is Caller.IGNORED or is_model_file(mirror):
            file = open_live()
            if not self.is_replay and "r" in mode and (frames := user_frames()):
                is_lazy_model = here and is_model_file(path)
                LoadedFiles.current().note_read(path, [] if is_lazy_model else frames, _may_be_stored(path))
            return file

        def open_path(copy: str) -> Any:
            options = {key: value for key, value in kwargs.items() if key not in ("file", "mode")}
            return run(copy, mode.replace("x", "w"), *args[2:], **options)

        reads = "r" in mode or "+" in mode
        is_named_in_code = os.path.basename(path) in tape.code_words
        if "r" in mode and not self.is_replay and is_named_in_code and _may_be_stored(path):
            LoadedFiles.current().note_read(path, [], True)
        # Any decision may be the first to read a stored file, and a library probes files as it pleases.
        is_required = caller is Caller.USER and not (self.is_replay and reads and os.path.isfile(mirror))
        action = "read" if "r" in mode else "write"
        request = partial(file_request, name, action, "answered" if is_required else "optional")
        record = partial(_record_content, path, mode) if reads else lambda file, _: (file, None)
        return tape.call(
            "file", request, open_live, ResultCodec(record, partial(_open_copy, name, open_path))
        )


def _open_live(run: Callable[..., Any], path: str, mode: str, args: Any, kwargs: Any) -> Any:
    """Open the real file or, in a replay, its copy in the mirror."""
    if not is_outside_scratch(path):
        return run(*args, **kwargs)
    mirror = Mode.current().mirror_path(path)
    if "r" not in mode:
        os.makedirs(os.path.dirname(mirror), exist_ok=True)
    elif not os.path.exists(mirror):
        return run(*args, **kwargs)  # The clean room refuses this, and reports the path.
    return run(mirror, *args[1:], **{key: value for key, value in kwargs.items() if key != "file"})


def _note_early_reads(reads: dict[EarlyRead, tuple[int, int]]) -> None:
    """Note the files that start-up read before `open` was patched, as `OpenSteps` would have."""
    kind_of = CallerIndex.current().kind_of_module
    for (path, stack), stamp in reads.items():
        callers = [(kind_of(module, file), file, function, line) for module, file, function, line in stack]
        first = next(
            (kind for kind, *_ in callers if kind in (Caller.USER, Caller.IGNORED, Caller.IMPORT)), None
        )
        if first is Caller.USER and user_path(path):
            top_level = (each for each in callers if each[0] is Caller.USER and each[2] == "<module>")
            read_by = {(os.path.abspath(file), line) for _, file, _, line in top_level}
            LoadedFiles.current().note_earlier_read(path, stamp, read_by, _may_be_stored(path))


def _import_module(run: Callable[..., Any], loader: Any, args: Any, kwargs: Any) -> Any:
    LoadedFiles.current().note_import(loader.path)
    note_loading(loader.name, loader.path)
    return run(*args, **kwargs)
