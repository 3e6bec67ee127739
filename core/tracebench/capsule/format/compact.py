"""The payload encoding `r`: one row of a batch, with its numbers in binary. A row needs no other to be read."""

import math
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import islice
from typing import Annotated, Any, Literal

import msgspec

from tracebench.capsule.format.table import Shape

Code = Literal["?", "b", "B", "h", "H", "i", "I", "q", "Q", "e", "f", "d"]
CODES: dict[str, Code] = {
    "b1": "?",
    "i1": "b",
    "u1": "B",
    "i2": "h",
    "u2": "H",
    "i4": "i",
    "u4": "I",
    "i8": "q",
    "u8": "Q",
    "f2": "e",
    "f4": "f",
    "f8": "d",
}
"""The `struct` code of each NumPy dtype of numbers."""
Format = tuple[Code, list[Annotated[int, msgspec.Meta(ge=1)]]] | None
"""The code and the shape of a cell of numbers. None is for any other cell."""
_Layout = tuple[Shape, list[Any], list[Format]]
_LAYOUT_LIMIT = 64 << 20
_LENGTH = struct.Struct("<I")


def head(shape: Shape, names: Sequence[Any], formats: Sequence[Format]) -> bytes:
    """What each row of a batch starts with. Its numbers follow, and then any other cells as a JSON list."""
    layout = zlib.compress(msgspec.json.encode([shape, names, formats]), 9)
    return b"r" + _LENGTH.pack(len(layout)) + layout


@lru_cache(16)
def _layout(data: bytes) -> tuple[_Layout, struct.Struct]:
    layout = msgspec.json.decode(zlib.decompressobj().decompress(data, _LAYOUT_LIMIT), type=_Layout)
    return layout, struct.Struct(
        "<" + "".join(f"{math.prod(each[1])}{each[0]}" for each in layout[2] if each)
    )


def decode(data: bytes, value_of: Callable[[Any], Any]) -> Any:
    """`value_of` decodes a JSON tree."""
    start = 1 + _LENGTH.size + _LENGTH.unpack_from(data, 1)[0]
    (shape, names, formats), fixed = _layout(data[1 + _LENGTH.size : start])
    numbers = iter(fixed.unpack_from(data, start))
    others = iter(value_of(msgspec.json.decode(data[start + fixed.size :] or b"[]")))
    cells = [_nested(numbers, each[1]) if each else next(others) for each in formats]
    if shape == "dict":
        return dict(zip(value_of(names), cells, strict=True))
    return cells if shape == "list" else cells[0]


def _nested(numbers: Iterator[Any], shape: Sequence[int]) -> Any:
    if len(shape) > 1:
        return [_nested(numbers, shape[1:]) for _ in range(shape[0])]
    return list(islice(numbers, shape[0])) if shape else next(numbers)
