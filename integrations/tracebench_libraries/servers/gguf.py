"""Reads the header of a GGUF file, llama.cpp's format for weights."""

import math
import os
import struct
from collections.abc import Sequence
from pathlib import Path

_SIZES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
"""The size in bytes of each fixed-size value type."""
_STRING = 8
"""The string type. The only other variable-size type is the array."""
_MAX_PADDING = 64


def have_size(files: Sequence[Path], parameters: int, size: int) -> bool:
    """Return whether the files' tensors add up to this many parameters and bytes, allowing for alignment padding."""
    tensors, actual_parameters, padded_size = map(sum, zip(*map(_measure, files), strict=True))
    return actual_parameters == parameters and 0 <= padded_size - size <= _MAX_PADDING * (tensors + 1)


def _measure(file: Path) -> tuple[int, int, int]:
    """Return the number of tensors, of parameters, and of bytes after the header. May raise ValueError."""
    with file.open("rb") as stream:
        end = os.fstat(stream.fileno()).st_size

        def read_int(layout: str = "<Q") -> int:
            return int(struct.unpack(layout, stream.read(struct.calcsize(layout)))[0])

        def skip(kind: int, count: int = 1) -> None:
            if kind in _SIZES:
                stream.seek(_SIZES[kind] * count, os.SEEK_CUR)
                return
            for _ in range(count):
                if kind == _STRING:
                    stream.seek(read_int(), os.SEEK_CUR)
                else:
                    skip(read_int("<I"), read_int())

        if stream.read(8)[:4] != b"GGUF":
            raise ValueError("the bound file is not a GGUF file")
        try:
            count, parameters = read_int(), 0
            for _ in range(read_int()):
                skip(_STRING)
                skip(read_int("<I"))
            for _ in range(count):
                skip(_STRING)
                parameters += math.prod(read_int() for _ in range(read_int("<I")))
                stream.seek(12, os.SEEK_CUR)  # The tensor's type and offset.
        except (struct.error, OSError, OverflowError, RecursionError):
            raise ValueError("the bound file's GGUF header is damaged") from None
        return count, parameters, end - stream.tell()
