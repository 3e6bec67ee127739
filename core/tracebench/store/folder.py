"""Objects in a folder on this machine."""

import os
import shutil
import stat
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from tracebench.errors import Unreachable
from tracebench.store import dependencies, durable
from tracebench.store.objects import Change, Objects, checked_key

_ABSENT = (FileNotFoundError, NotADirectoryError)


def is_absent(path: str | Path) -> bool:
    """Return whether the path is known not to exist. If access is denied, that is not known."""
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


class FolderObjects(Objects):
    """Objects stored as files below a local folder."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.location = str(root)

    def path(self, key: str) -> Path:
        return self.root / checked_key(key)

    def _path_string(self, key: str) -> str:
        """Return the path as a string. In an audit, making a `Path` costs more than the system call."""
        return f"{self.location}/{checked_key(key)}"

    def walk(self, folder: str = "") -> Iterator[tuple[str, int]]:
        waiting = deque([folder])
        while waiting:
            current = waiting.popleft()
            dependencies.saw_path(path := self._path_string(current) if current else self.location)
            with self._translated_errors(current):
                try:
                    with os.scandir(path) as scan:
                        entries = sorted(scan, key=lambda entry: entry.name)
                except _ABSENT:
                    continue
            for entry in entries:
                key = f"{current}/{entry.name}" if current else entry.name
                if entry.name.startswith(durable.TEMPORARY_PREFIX):
                    continue
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(key)
                elif (size := self._size(key, entry.path)) is not None:
                    yield key, size

    def size(self, key: str) -> int | None:
        return self._size(key, self._path_string(key))

    def _size(self, key: str, path: str | Path) -> int | None:
        dependencies.saw_path(path)
        with self._translated_errors(key):
            try:
                status = os.stat(path)
            except _ABSENT:
                return None
        return status.st_size if stat.S_ISREG(status.st_mode) else None

    def open(self, key: str) -> BinaryIO:
        if self.size(key) is None:  # Also keeps us from blocking on a pipe.
            raise FileNotFoundError(self.place(key))
        with self._translated_errors(key):
            return open(self._path_string(key), "rb")

    def put(self, key: str, data: bytes) -> None:
        durable.write(self.path(key), data)

    def put_file(self, key: str, source: Path) -> None:
        with source.open("rb") as stream, durable.replacing(self.path(key)) as target:
            shutil.copyfileobj(stream, target, 1 << 20)

    def delete(self, key: str) -> None:
        try:
            self.path(key).unlink()
        except FileNotFoundError:
            return
        durable.sync_folder(self.path(key).parent)

    def edit(self, key: str, change: Change, scratch: Path) -> bool:
        """Edit the file in place, so that its hard links change too."""
        with self.path(key).open("r+b") as stream:
            change(stream)
            stream.flush()
            os.fsync(stream.fileno())
        return True

    def remove_leftovers(self, folder: str) -> None:
        for leftover in self.path(folder).glob(f"{durable.TEMPORARY_PREFIX}*"):
            leftover.unlink(missing_ok=True)

    def below(self, folder: str) -> "FolderObjects":
        return FolderObjects(self.path(folder)) if folder else self

    @contextmanager
    def _translated_errors(self, key: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise
        except OSError as error:
            dependencies.saw_volatile()
            raise Unreachable(f"cannot read {self.place(key)}: {error.strerror}") from error
