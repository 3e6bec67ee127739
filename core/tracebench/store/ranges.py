"""A seekable stream over any source that can be read by byte range."""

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
        self._fetch, self._size, self._position = fetch, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readall(self) -> bytes:
        """Read the rest in one request. The default would make one for each 8 KiB."""
        return self.read(max(0, self._size - self._position)) or b""

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer)
        end = min(self._size, self._position + len(view))
        data = self._fetch(self._position, end) if end > self._position else b""
        view[: len(data)] = data
        self._position += len(data)
        return len(data)
