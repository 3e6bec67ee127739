"""The payload encoding `r`: one row of a batch, with its numbers in binary. Each row can be decoded alone."""

import math
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import islice
from typing import Annotated, Any, Literal, get_args

import msgspec

from tracebench.capsule.format.table import Shape

Code = Literal["?", "b", "B", "h", "H", "i", "I", "q", "Q", "e", "f", "d"]
_NUMPY_TYPES = ("b1", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8")
CODES: dict[str, Code] = dict(zip(_NUMPY_TYPES, get_args(Code), strict=True))
"""The `struct` code of each NumPy dtype of numbers."""
Format = tuple[Code, list[Annotated[int, msgspec.Meta(ge=1)]]] | None
"""The code and the shape of a cell of numbers. None is for any other cell."""
_Layout = tuple[Shape, list[Any], list[Format]]
_LAYOUT_LIMIT = 64 << 20
_LENGTH = struct.Struct("<I")


def head(shape: Shape, names: Sequence[Any], formats: Sequence[Format]) -> bytes:
    """Return the prefix of each row of a batch. The row's numbers follow it, and then its other cells as a JSON list."""
    layout = zlib.compress(msgspec.json.encode([shape, names, formats]), 9)
    return b"r" + _LENGTH.pack(len(layout)) + layout


@lru_cache(16)
def _layout(data: bytes) -> tuple[_Layout, struct.Struct]:
    layout = msgspec.json.decode(zlib.decompressobj().decompress(data, _LAYOUT_LIMIT), type=_Layout)
    codes = "".join(f"{math.prod(shape)}{code}" for code, shape in filter(None, layout[2]))
    return layout, struct.Struct(f"<{codes}")


def decode(data: bytes, decode_node: Callable[[Any], Any]) -> Any:
    """Decode one row. `decode_node` decodes a JSON tree."""
    start = 1 + _LENGTH.size + _LENGTH.unpack_from(data, 1)[0]
    (shape, names, formats), fixed = _layout(data[1 + _LENGTH.size : start])
    numbers = iter(fixed.unpack_from(data, start))
    others = iter(decode_node(msgspec.json.decode(data[start + fixed.size :] or b"[]")))
    cells = [_take_cell(numbers, each[1]) if each else next(others) for each in formats]
    if shape == "dict":
        return dict(zip(decode_node(names), cells, strict=True))
    return cells if shape == "list" else cells[0]


def _take_cell(numbers: Iterator[Any], shape: Sequence[int]) -> Any:
    if len(shape) > 1:
        return [_take_cell(numbers, shape[1:]) for _ in range(shape[0])]
    return list(islice(numbers, shape[0])) if shape else next(numbers)
