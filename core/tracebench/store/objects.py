"""The interface to any storage of bytes: a folder, a bucket or a run's artifacts."""

import re
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from tracebench.errors import BadInput

Change = Callable[[BinaryIO], None]
"""A function that edits an object through a readable, writable and seekable stream."""


class Objects(ABC):
    """A collection of byte strings, addressed by slash-separated keys.

    A missing object gives None or FileNotFoundError. Any other failure to read raises Unreachable.
    """

    location: str

    @abstractmethod
    def walk(self, folder: str = "") -> Iterator[tuple[str, int]]:
        """Yield the key and size of each object below a folder, lazily."""

    @abstractmethod
    def size(self, key: str) -> int | None: ...

    @abstractmethod
    def open(self, key: str) -> BinaryIO:
        """Return a seekable stream."""

    @abstractmethod
    def put_file(self, key: str, source: Path) -> None: ...

    @abstractmethod
    def delete(self, key: str) -> None:
        """Remove an object, if it is there."""

    def put(self, key: str, data: bytes) -> None:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "object")
            source.write_bytes(data)
            self.put_file(key, source)

    def read(self, key: str, limit: int) -> bytes:
        with self.open(key) as stream:
            size = stream.seek(0, 2)
            if size > limit:
                raise BadInput(f"{self.place(key)} is over the limit of {limit:,} bytes")
            stream.seek(0)
            return stream.read(size)

    def part(self, key: str, start: int, length: int) -> bytes:
        """Read up to `length` bytes from `start`. Remote storage fetches only that range, if it can."""
        with self.open(key) as stream:
            stream.seek(start)
            return stream.read(length)

    def edit(self, key: str, change: Change, scratch: Path) -> bool:
        """Change part of an object. `scratch` is a file that may hold a copy of it meanwhile.

        Return False if the whole object was replaced unconditionally, which may have undone another process's edit.
        """
        scratch.parent.mkdir(parents=True, exist_ok=True)
        try:
            with self.open(key) as source, scratch.open("w+b") as copy:
                shutil.copyfileobj(source, copy, 1 << 20)
                change(copy)
            self.put_file(key, scratch)
        finally:
            scratch.unlink(missing_ok=True)
        return False

    def remove_leftovers(self, folder: str) -> None:  # noqa: B027
        """Remove the temporary files that interrupted writes left in a folder."""

    def is_versioned(self, key: str) -> bool:
        """Return whether the storage may keep an object's earlier versions."""
        return False

    def refresh(self) -> None:  # noqa: B027
        """Forget any cached listing, so that other processes' writes become visible."""

    def place(self, key: str) -> str:
        """Return an object's path or URL, for messages."""
        return f"{self.location}/{key}"

    def below(self, folder: str) -> "Objects":
        return _Subfolder(self, checked_key(folder)) if folder else self


def is_safe_key(key: str) -> bool:
    # No file can have these surrogates in its name.
    if not key.isascii() and re.search("[\ud800-\udc7f\udd00-\udfff]", key):
        return False
    parts = key.replace("\\", "/").split("/")
    return "\0" not in key and key[1:2] != ":" and not {"", ".", ".."}.intersection(parts)


def checked_key(key: str) -> str:
    if not is_safe_key(key):
        raise BadInput(f"'{key}' is not a plain relative path")
    return key


class _Subfolder(Objects):
    """A view of the objects under one folder of another collection."""

    def __init__(self, parent: Objects, folder: str) -> None:
        self._parent = parent
        self._prefix = folder + "/"
        self.location = parent.place(folder)

    def walk(self, folder: str = "") -> Iterator[tuple[str, int]]:
        for key, size in self._parent.walk((self._prefix + folder).rstrip("/")):
            yield key.removeprefix(self._prefix), size

    def size(self, key: str) -> int | None:
        return self._parent.size(self._prefix + key)

    def open(self, key: str) -> BinaryIO:
        return self._parent.open(self._prefix + key)

    def part(self, key: str, start: int, length: int) -> bytes:
        return self._parent.part(self._prefix + key, start, length)

    def put_file(self, key: str, source: Path) -> None:
        self._parent.put_file(self._prefix + key, source)

    def put(self, key: str, data: bytes) -> None:
        self._parent.put(self._prefix + key, data)

    def delete(self, key: str) -> None:
        self._parent.delete(self._prefix + key)

    def edit(self, key: str, change: Change, scratch: Path) -> bool:
        return self._parent.edit(self._prefix + key, change, scratch)

    def remove_leftovers(self, folder: str) -> None:
        self._parent.remove_leftovers(self._prefix + folder)

    def is_versioned(self, key: str) -> bool:
        return self._parent.is_versioned(self._prefix + key)

    def refresh(self) -> None:
        self._parent.refresh()
