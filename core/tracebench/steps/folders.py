"""Folders as steps: their listings, the questions that a decision asks about a path, and the changes that it makes.

`glob`, `os.walk`, `os.path` and `pathlib` all come down to the `os` functions that are wrapped here.
"""

import glob
import os
import stat
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self

from tracebench.capsule.format.steps import Use
from tracebench.environment.files import is_model_file
from tracebench.environment.installed import is_below
from tracebench.process.bindings import rebind
from tracebench.process.mode import Mode
from tracebench.steps.callers import Caller
from tracebench.steps.context import current_tape, open_position, unrecorded
from tracebench.steps.files import file_request, file_user, is_outside_scratch, refuse, user_path
from tracebench.steps.interface import StepInstrumentor
from tracebench.steps.tape import PLAIN_RESULT, OpenStep, ResultCodec

_CHANGES = ("mkdir", "remove", "unlink", "rmdir", "rename", "replace")
_LISTINGS = ("listdir", "scandir")
_LINK_READERS = ("lstat", "readlink")
_RELATIVE_TO_DESCRIPTOR = ("dir_fd", "src_dir_fd", "dst_dir_fd")


def _struct_codec(cls: Any) -> ResultCodec:
    return ResultCodec(lambda status, _: (status, status.__reduce__()[1]), lambda fields, _: cls(*fields))


_STATUS = _struct_codec(os.stat_result)
_CODECS = {
    **dict.fromkeys(("listdir", "readlink", "access", *_CHANGES), PLAIN_RESULT),
    "stat": _STATUS,
    "lstat": _STATUS,
    "statvfs": _struct_codec(os.statvfs_result),
}


class FolderSteps(StepInstrumentor):
    """The `os` functions that list folders, ask about files, as `exists` does, or change folders."""

    def patch(self, library: Any) -> None:
        for name in ("scandir", *_CODECS):
            self.patches.wrap(os, name, partial(_use_path, name))
        self.patches.wrap(os.DirEntry, "stat", _stat_entry)
        for name in ("mkdtemp", "_mkstemp_inner"):
            self.patches.wrap(tempfile, name, _make_temporary)
        self.patches.wrap(tempfile, "_get_default_tempdir", _find_temporary_folder)
        rebind(
            glob, [self.patches]
        )  # From Python 3.13, a class there holds `scandir` and `lstat` for pathlib.


def _use_path(action: str, run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    mode, tape = Mode.current(), current_tape()
    is_in_decision = tape is not None and not tape.is_start_up
    if not (is_in_decision or (mode.answers_steps and action not in _LINK_READERS)):
        return run(*args, **kwargs)
    name = args[0] if args else kwargs.get("path")
    name = "." if name is None and action in _LISTINGS else name
    if any(map(kwargs.get, _RELATIVE_TO_DESCRIPTOR)):
        return run(*args, **kwargs)
    path, use = _path_and_use(name, action)
    run_live = partial(run, *args, **kwargs)
    if path and _is_mirrored(path, action, use):
        options = {key: value for key, value in kwargs.items() if key != "path"}
        run_live = partial(run, mode.mirror_path(path), *args[1:], **options)
    if not (tape and use):
        return run_live()
    codec = _CODECS.get(action) or ResultCodec(_record_listing, partial(_restore_listing, name))
    if action == "access":
        action = f"access {args[1] if args[1:] else kwargs.get('mode')}"
    return tape.call("file", partial(file_request, name, action, use), run_live, codec)


def _path_and_use(name: Any, action: str) -> tuple[str | None, Use | None]:
    """Return the absolute path if it is the user's, and how a replay uses the call's step if it is one.

    A question is optional, since a library may cache its answer. Only the user's own changes are steps.
    """
    tape = current_tape()
    with unrecorded():  # Finding the caller follows links.
        path = user_path(name)
        if not (path and tape) or tape.is_start_up or (caller := file_user(tape, path)) is Caller.IGNORED:
            return path, None
        if action not in _CHANGES:
            return path, None if caller is Caller.LIBRARY and _is_settings_file(path) else "optional"
        return path, "answered" if caller is Caller.USER and not is_model_file(path) else None


def _is_settings_file(path: str) -> bool:
    """Libraries look for their own hidden files, as requests does for `.netrc` and `_netrc` at every call."""
    in_home = path.removeprefix(os.path.expanduser("~"))
    return in_home.startswith("/.") or os.path.basename(path).startswith((".", "_netrc"))


def _is_mirrored(path: str, action: str, use: Use | None) -> bool:
    """Whether a replay makes a live call on the mirror. Its own `realpath` of a module must see the real links."""
    if action in ("rename", "replace") or (action in _LINK_READERS and not use):
        return False
    return is_outside_scratch(path) and not is_below(Mode.current().mirror_root, [path])


def _stat_entry(run: Callable[..., Any], entry: Any, args: Any, kwargs: Any) -> Any:
    """The entries of a folder that was given by its descriptor have only a name as their path, and are left alone."""
    action = "stat" if kwargs.get("follow_symlinks", True) else "lstat"
    tape = current_tape()
    if not (tape and entry) or entry.path == entry.name or not (use := _path_and_use(entry, action)[1]):
        return run(*args, **kwargs)
    return tape.call(
        "file", partial(file_request, entry, action, use), partial(run, *args, **kwargs), _STATUS
    )


def _type_of(entry: Any) -> str:
    """Return `file`, `folder` or `other`, after `link to` for a link. The entry's own cache of `stat` is not filled."""
    if not entry.is_symlink():
        return "folder" if entry.is_dir() else "file" if entry.is_file() else "other"
    try:
        with unrecorded():
            mode = os.stat(entry.path).st_mode
    except OSError:
        mode = 0
    return f"link to {'folder' if stat.S_ISDIR(mode) else 'file' if stat.S_ISREG(mode) else 'other'}"


class _Listing:
    """Takes the place of the iterator that `os.scandir` returns."""

    def __init__(self, entries: Iterator[Any], close: Callable[[], None]) -> None:
        self._entries, self._close = entries, close

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def close(self) -> None:
        self._entries = iter(())
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _record_listing(listing: Any, step: OpenStep) -> tuple[Any, object]:
    """The job gets the real entries, one at a time. Only those that it took are stored."""
    output: dict[str, Any] = {"entries": [], "is_whole": False}

    def next_entry() -> Any:
        try:
            entry = next(listing, None)
        except OSError as error:
            step.end(error)
            raise
        if entry is None:
            output["is_whole"] = True
        elif step.count_bytes(len(entry.name)):
            try:
                kind = _type_of(entry)
            except OSError:  # The job has not asked for the type, and must not get the error.
                kind = "other"
            output["entries"].append([entry.name, kind, entry.inode()])
        return entry

    step.defer_output(lambda: output)
    return _Listing(iter(next_entry, None), listing.close), None


def _restore_listing(folder: Any, output: Any, items: Iterator[Any]) -> _Listing:
    def entries() -> Iterator[Any]:
        for name, kind, inode in output["entries"]:
            yield _RecordedEntry(os.path.join(folder, name), name, kind, inode)
        yield from items  # There are none, but an error that ended the listing is raised here.
        if not output["is_whole"]:
            refuse(folder, f"list past entry {len(output['entries'])}")

    return _Listing(entries(), lambda: None)


class _RecordedEntry:
    """In a replay, an `os.DirEntry`, which Python code cannot create."""

    def __init__(self, path: Any, name: Any, kind: str, inode: int) -> None:
        self.path, self.name, self._type, self._inode = path, name, kind, inode

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return os.DirEntry

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def inode(self) -> int:
        return self._inode

    def is_symlink(self) -> bool:
        return self._type.startswith("link")

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._type.endswith("folder") if follow_symlinks else self._type == "folder"

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._type.endswith("file") if follow_symlinks else self._type == "file"

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path) if follow_symlinks else os.lstat(self.path)


def _make_temporary(run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    """A temporary file is not a step: it has another name in a replay, and holds only what the decision wrote."""
    if (here := open_position()) is None:
        return run(*args, **kwargs)
    with unrecorded():
        created = run(*args, **kwargs)
    here.tape.temporary_paths.append(os.fsdecode(created[1] if isinstance(created, tuple) else created))
    return created


def _find_temporary_folder(run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    """A process's first use of `tempfile` writes and removes a trial file. In a replay, that use came earlier."""
    with unrecorded():
        return run(*args, **kwargs)
