"""Encodes and decodes requests and outputs exactly, without pickle. docs/format.md has the encoding."""

import dataclasses
import math
import struct
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import PurePath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec

from tracebench.capsule.format import arrays, compact, frames, moments, rows, sharing
from tracebench.errors import BadInput, Damaged, TraceBenchError

_ITEM_SIZE, _UNCHECKED_SIZE, _LONG_TEXT = 256, 1 << 19, 1 << 10
"""A writer checks a value's sharing once it has written 2,048 items or 512 KiB, so a small value pays nothing for it."""
_LAYOUT_LIMIT, _MIN_BULK_CHECK = 64 << 20, 8
_LENGTH = struct.Struct("<I")
_to_json = msgspec.json.Encoder().encode
_from_json = msgspec.json.Decoder().decode

_FROM_TEXT: Mapping[str, Callable[[str], object]] = {
    "int": lambda text: int(text, 16),
    "float": float,
    "complex": complex,
    "Decimal": Decimal,
    "UUID": UUID,
    "date": date.fromisoformat,
    "time": time.fromisoformat,
    "datetime": datetime.fromisoformat,
}
_BASES: Mapping[type, Callable[[Any], object]] = {
    str: str.__str__,
    int: int,
    float: float,
    list: list,
    UUID: lambda each: UUID(int=each.int),
}


class Unsupported(BadInput):
    """The error for a value that cannot be stored as a payload."""


class _PastLimit(Unsupported):
    """A value is nested too deeply or repeats too much. No part of it is stored."""


@dataclasses.dataclass(frozen=True)
class Unkept:
    """The placeholder for a value that could not be stored. `kind` names its class."""

    kind: str

    def __str__(self) -> str:
        return f"<a {self.kind} that was not kept>"


Build = Callable[[str, Any, Collection[str]], Any]
"""Makes an object from the name of its class, its data, and the fields that only hold their defaults."""


def encode(value: object, lost: list[str] | None = None, writer: "Writer | None" = None) -> bytes:
    """Encode a value, or raise Unsupported.

    With `lost`, an inner value that cannot be stored is left out instead, and its class's name is added to that list.
    """
    if type(value) is str:
        return b"s" + value.encode(errors="surrogatepass")
    if type(value) is bytes:
        return b"b" + value
    writer = writer or Writer(lost)
    writer.root = value.cells if type(value) is frames.Row else value
    tree = _to_json(writer.row(value) if type(value) is frames.Row else writer.node(value, 0))
    return b"".join((b"t", _LENGTH.pack(len(tree)), tree, *writer.buffers))


def encode_list(items: Iterable[bytes]) -> bytes:
    """Encode a list whose items are encoded already."""
    writer = Writer()
    tree = _to_json({"$": "payloads", "v": list(map(writer.buffer, items))})
    return b"".join((b"t", _LENGTH.pack(len(tree)), tree, *writer.buffers))


def deep_copies(values: list[Any]) -> list[Any]:
    """Copy values by encoding and decoding them. Anything that cannot be stored becomes an `Unkept`."""
    try:
        return list(decode(encode(values, [])))
    except TraceBenchError:
        if len(values) == 1:
            return [Unkept(type(values[0]).__qualname__)]
        return [deep_copies([each])[0] for each in values]


def to_nodes(values: Iterable[Any]) -> list[Any]:
    """Return each value's JSON tree, for `encode_nodes`. Raise Unsupported if one needs a binary buffer."""
    writer, nodes = Writer(), []
    writer.root = values = list(values)
    for each in values:
        nodes.append(writer.node(each, 1))
        if writer.buffers:
            raise Unsupported("the value needs a binary buffer")
    return nodes


def encode_nodes(nodes: Iterable[Any]) -> list[bytes]:
    """Encode JSON trees from `to_nodes`, giving the bytes that `encode` would."""
    length = _LENGTH.pack
    return [
        encode(each) if type(each) is str else b"t" + length(len(tree := _to_json(each))) + tree
        for each in nodes
    ]


def _compress_layout(layout: frames.Layout) -> bytes:
    """Compress a layout, since every row carries a copy, and hashing and writing it is most of a row's cost."""
    if len(data := encode(layout)) > _LAYOUT_LIMIT:
        raise Unsupported(f"the frame's description is over the limit of {_LAYOUT_LIMIT:,} bytes")
    return zlib.compress(data)


def split_batch(batch: Any) -> list[Any]:
    """Split a batch into one value for each decision, ready for `encode`."""
    return rows.split_as_given(batch, _compress_layout)


def _is_ascii(values: Collection[Any]) -> bool:
    return set(map(type, values)) <= {str} and all(map(str.isascii, values))


def _moment_node(value: Any) -> dict[str, Any]:
    tag = type(value).__name__
    if tag == "timedelta":
        return {"$": tag, "v": [value.days, value.seconds, value.microseconds]}
    if tag == "datetime" and (value.fold or isinstance(value.tzinfo, ZoneInfo)):
        zone = getattr(value.tzinfo, "key", None)
        return {"$": "zoned", "v": [str(value.replace(tzinfo=None) if zone else value), zone, value.fold]}
    return {"$": tag, "v": str(value)}


class Writer:
    """Builds a payload's JSON tree, and collects the binary buffers that the tree points to."""

    root: object = None
    """The whole value that is being written."""
    fields_of = staticmethod(sharing.declared_fields)
    _unchecked: float = _UNCHECKED_SIZE

    def __init__(self, lost: list[str] | None = None) -> None:
        self.lost = lost
        self.buffers: list[bytes] = []
        self._size = 0

    def _count(self, size: int) -> None:
        self._unchecked -= size
        if self._unchecked < 0:
            self.check_sharing()

    def check_sharing(self) -> None:
        """Refuse the root if writing it would cost far more than its data. It is checked at most once."""
        if self._unchecked < math.inf:
            self._unchecked = math.inf
            if why := sharing.why_too_large(self.root, self.fields_of):
                raise _PastLimit(why)

    def buffer(self, data: bytes) -> list[int]:
        self._count(len(data))
        self.buffers.append(data)
        self._size += len(data)
        return [self._size - len(data), len(data)]

    def node(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is str:
            if len(value) > _LONG_TEXT:
                self._count(len(value))
            return value if value.isascii() else self._text(value)
        if value is None or kind is bool:
            return value
        if kind is int:
            return value if -(1 << 53) < value < 1 << 53 else {"$": "int", "v": self.node(hex(value), depth)}
        if kind is float:
            return value if math.isfinite(value) else {"$": "float", "v": repr(value)}
        if depth >= sharing.DEPTH_LIMIT:
            raise _PastLimit(sharing.TOO_DEEP)
        if kind is list:
            self._count(_ITEM_SIZE * len(value))
            return value if self._is_plain(value) else [self.node(item, depth + 1) for item in value]
        if kind is dict and "$" not in value and _is_ascii(value):
            if depth:
                self._count(_ITEM_SIZE * len(value) + sum(map(len, value)))
            if self._is_plain(value.values()):
                return value
            return {key: self.node(item, depth + 1) for key, item in value.items()}
        try:
            self._count(
                _ITEM_SIZE * (len(value) if kind in (tuple, dict) else 1) + sharing.broadcast_size(value)
            )
            return self.tagged(value, lambda inner: self.node(inner, depth + 1))
        except Exception as error:
            if self.lost is None or not depth or isinstance(error, _PastLimit | MemoryError):
                raise
        self.lost.append(name := value.kind if kind is Unkept else f"{kind.__module__}.{kind.__qualname__}")
        return {"$": "unkept", "v": name}

    def _is_plain(self, values: Collection[Any]) -> bool:
        """Return whether the values are all ASCII strings or all finite floats, which need no conversion."""
        if len(values) < _MIN_BULK_CHECK:
            return False
        if set(map(type, values)) == {float}:
            return math.isfinite(sum(values))
        if is_text := _is_ascii(values):
            self._count(sum(map(len, values)))
        return is_text

    def row(self, row: frames.Row) -> object:
        layout, fixed = self.buffer(row.layout), self.buffer(row.fixed)
        return {"$": "row", "layout": layout, "fixed": fixed, "v": [self.node(cell, 1) for cell in row.cells]}

    def _text(self, text: str) -> object:
        try:
            text.encode()
        except UnicodeEncodeError:
            return {"$": "str", "v": self.buffer(text.encode(errors="surrogatepass"))}
        return text

    def tagged(self, value: Any, child: Callable[[object], Any]) -> Any:
        """Encode a value that JSON lacks as a node with the key `$`. `child` encodes the values inside it."""
        kind = type(value)
        if (node := arrays.to_node(value, child, self.buffer)) is not None:
            return node
        if kind is Unkept:
            raise Unsupported(f"a {value.kind} cannot be stored without pickle")
        if isinstance(value, bytes | bytearray | memoryview):
            return {"$": "bytes", "v": self.buffer(bytes(value))}
        if isinstance(value, Mapping):
            return {"$": "dict", "v": [[child(key), child(item)] for key, item in value.items()]}
        if isinstance(value, tuple):
            return {"$": "tuple", "v": [child(item) for item in value]}
        if isinstance(value, PurePath):
            return child(str(value))
        if kind in (complex, Decimal, UUID):
            return {"$": kind.__name__, "v": str(value)}
        if moments.is_standard(kind):
            return _moment_node(moments.as_standard(value))
        # Classes are not rebuilt, as that would run their code: these come back as plain data.
        for base, convert in _BASES.items():
            if isinstance(value, base):
                return child(convert(value))
        if dataclasses.is_dataclass(value):
            return child({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
        if hasattr(kind, "model_dump"):
            self.check_sharing()  # pydantic writes the whole tree before we see any of it.
            return child(value.model_dump())
        if table := rows.split_container(value):
            return {"$": "rows", "v": child(table.rows()), "form": child(table.form)}
        raise Unsupported(f"a {kind.__module__}.{kind.__qualname__} cannot be stored without pickle")


def decode(data: bytes, build: Build | None = None) -> Any:
    """Decode a payload. An object comes back as its data, unless `build` is given."""
    try:
        if data[:1] == b"s":
            return data[1:].decode(errors="surrogatepass")
        if data[:1] == b"b":
            return data[1:]
        if data[:1] == b"r":
            return compact.decode(data, lambda node: _from_node(node, memoryview(b"")))
        if data[:1] != b"t":
            raise ValueError("unknown encoding")
        end = 5 + _LENGTH.unpack_from(data, 1)[0]
        return _from_node(_from_json(data[5:end]), memoryview(data)[end:], build)
    except TraceBenchError:
        raise
    except Exception as error:
        raise Damaged(f"a payload cannot be decoded: {error!r}") from error


def _from_node(node: Any, buffers: memoryview, build: Build | None = None) -> Any:
    if type(node) is list:
        return [_from_node(item, buffers, build) for item in node]
    if type(node) is not dict:
        return node
    if "$" not in node:
        return {key: _from_node(item, buffers, build) for key, item in node.items()}

    def buffer(span: list[int]) -> bytes:
        return bytes(buffers[span[0] : span[0] + span[1]])

    match node["$"]:
        case "tuple":
            return tuple(_from_node(node["v"], buffers, build))
        case "dict":
            return dict(_from_node(node["v"], buffers, build))
        case "bytes":
            return buffer(node["v"])
        case "str":
            return buffer(node["v"]).decode(errors="surrogatepass")
        case "zoned":
            instant, zone = datetime.fromisoformat(node["v"][0]), node["v"][1]
            return instant.replace(tzinfo=ZoneInfo(zone) if zone else instant.tzinfo, fold=node["v"][2])
        case "row":
            layout = decode(zlib.decompressobj().decompress(buffer(node["layout"]), _LAYOUT_LIMIT))
            return frames.to_frame(layout, buffer(node["fixed"]), _from_node(node["v"], buffers, build))
        case "rows":
            return rows.from_rows(_from_node(node["v"], buffers, build), _from_node(node["form"], buffers))
        case "object":
            data = _from_node(node["v"], buffers, build)
            return build(node["class"], data, node.get("unset", ())) if build else data
        case "payloads":
            return [decode(buffer(span), build) for span in node["v"]]
        case "unkept":
            return Unkept(node["v"])
        case "timedelta":
            return timedelta(*node["v"])
        case tag if tag in _FROM_TEXT:
            return _FROM_TEXT[tag](node["v"])
        case _:
            return arrays.from_node(node, lambda inner: _from_node(inner, buffers), buffer)


def plain(value: Any) -> Any:
    """Convert a decoded payload to plain JSON, for people and other tools. Types are not kept."""
    if value is None or isinstance(value, bool | int):
        return value
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else repr(float(value))
    if isinstance(value, bytes):
        return {"hex": value.hex()}
    if isinstance(value, Mapping):
        return {str(plain(key)): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if hasattr(value, "iloc") and hasattr(value, "columns") and value.columns.is_unique:
        return plain(value.to_dict("records"))
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    return plain(table.rows()) if (table := rows.split_container(value)) else str(value)
