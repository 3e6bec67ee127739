"""A seekable stream over anything that can be read by range."""

import io
from collections.abc import Callable
from typing import TYPE_CHECKING, BinaryIO

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


def seekable(fetch: Callable[[int, int], bytes], size: int, read_ahead: int) -> BinaryIO:
    return io.BufferedReader(_Ranges(fetch, size), min(size + 1, read_ahead))


class _Ranges(io.RawIOBase):
    """A raw stream that fetches a byte range for each read."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch, self._size, self._at = fetch, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readall(self) -> bytes:
        """Read the rest in one request. The default would make one for each 8 KiB."""
        return self.read(max(0, self._size - self._at)) or b""

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer)
        end = min(self._size, self._at + len(view))
        data = self._fetch(self._at, end) if end > self._at else b""
        view[: len(data)] = data
        self._at += len(data)
        return len(data)
