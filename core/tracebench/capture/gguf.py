"""Reads the header of a GGUF file, llama.cpp's format for weights."""

import math
import os
import struct
from pathlib import Path
from typing import NamedTuple

_SIZES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_TEXT = 8
"""The only other type of value is an array."""
_MOST_PADDING = 64


class Tensors(NamedTuple):
    """What some GGUF files hold after their headers."""

    number: int
    parameters: int
    size: int
    """In bytes, with the padding before each tensor."""

    def fit(self, parameters: int, size: int) -> bool:
        return self.parameters == parameters and 0 <= self.size - size <= _MOST_PADDING * (self.number + 1)


def tensors_in(file: Path) -> Tensors:
    """Raises ValueError if it is not a GGUF file."""
    with file.open("rb") as stream:
        end = os.fstat(stream.fileno()).st_size

        def number(form: str = "<Q") -> int:
            return int(struct.unpack(form, stream.read(struct.calcsize(form)))[0])

        def skip(kind: int, count: int = 1) -> None:
            if kind in _SIZES:
                stream.seek(_SIZES[kind] * count, os.SEEK_CUR)
                return
            for _ in range(count):
                if kind == _TEXT:
                    stream.seek(number(), os.SEEK_CUR)
                else:
                    skip(number("<I"), number())

        if stream.read(8)[:4] != b"GGUF":
            raise ValueError("it is not a GGUF file")
        try:
            count, parameters = number(), 0
            for _ in range(number()):
                skip(_TEXT)
                skip(number("<I"))
            for _ in range(count):
                skip(_TEXT)
                parameters += math.prod(number() for _ in range(number("<I")))
                stream.seek(12, os.SEEK_CUR)  # Its type and its offset.
        except (struct.error, OSError, OverflowError, RecursionError):
            raise ValueError("its header is damaged") from None
        return Tensors(count, parameters, end - stream.tell())
