"""Encodes an application's own objects as payloads, with the names of their classes and with secrets masked.

A reader gets only an object's data back. Only a replay, in the clean room, builds the object again.
"""

import dataclasses
import pkgutil
from collections import namedtuple
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from enum import Enum
from functools import cache
from pathlib import Path, PurePath
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from pydantic import BaseModel, SecretStr

from tracebench.capsule.format import moments, payloads
from tracebench.process import known_secrets
from tracebench.process.session import SessionState
from tracebench.source.ownership import is_user_module, is_user_object
from tracebench.text.safe_text import MASK, is_secret

_OS_ERROR_FIELDS = ("errno", "strerror", "filename")


class _Codec(NamedTuple):
    """Turns a library's object into data, and back. `build` gets the class and the data."""

    data: Callable[[Any], object]
    build: Callable[[Any, Any], Any]


class KnownClasses(SessionState):
    """The classes that have a codec, and the user's own classes that have been encoded."""

    def __init__(self) -> None:
        as_list = _Codec(lambda items: sorted(items, key=repr), lambda cls, items: cls(items))
        self.codecs: dict[type, _Codec] = {
            SecretStr: _Codec(lambda _: MASK, lambda cls, text: cls(text)),
            PurePath: _Codec(str, lambda _, text: Path(text)),
            Enum: _Codec(lambda each: each.value, lambda cls, value: cls(value)),
            set: as_list,
            frozenset: as_list,
        }
        self.own: dict[str, bytes] = {}
        """By class name, the bytes that show the class in a payload. A replay must define these classes."""


def set_codec(cls: type, to_data: Callable[[Any], object], from_data: Callable[[Any, Any], Any]) -> None:
    """Say how to store the objects of a library's class and its subclasses. `from_data` gets the class and the data."""
    KnownClasses.current().codecs[cls] = _Codec(to_data, from_data)


def name_of(cls: Any) -> str:
    return f"{cls.__module__}:{cls.__qualname__.partition('[')[0]}".replace("__mp_main__:", "__main__:")


def _codec(cls: type) -> _Codec | None:
    codecs = KnownClasses.current().codecs
    codec = next((codecs[each] for each in cls.__mro__ if each in codecs), None)
    if codec is None and moments.standard_class(cls) and is_user_module(cls.__module__):
        return _Codec(moments.to_data, moments.from_data)
    return codec


def keeps_class(value: object) -> bool:
    """Return False for a library's subclass of a builtin, which is stored as that builtin and loses its methods."""
    if type(value).__module__ == "builtins" or not isinstance(value, Mapping | list | tuple | str):
        return True
    return _codec(type(value)) is not None or fields_of(value) is not None


def is_record(value: object) -> bool:
    """Return whether the value's class declares its fields, as a dataclass, a named tuple and a pydantic model do."""
    return isinstance(value, BaseModel | tuple) or dataclasses.is_dataclass(value)


def fields_of(value: Any) -> dict[str, Any] | None:
    """Return the attributes of a record, an exception or an instance of the user's own class. Otherwise return None."""
    if isinstance(value, BaseModel):
        return {**_attributes(value), **(getattr(value, "__pydantic_extra__", None) or {})}
    if isinstance(value, type | FunctionType | ModuleType):
        return None
    if isinstance(value, tuple):
        return value._asdict() if hasattr(value, "_asdict") else None
    if dataclasses.is_dataclass(value):
        declared = (each.name for each in dataclasses.fields(value))
        return {**{name: getattr(value, name, None) for name in declared}, **getattr(value, "__dict__", {})}
    if isinstance(value, BaseException):
        names = _OS_ERROR_FIELDS if isinstance(value, OSError) else ()
        os_fields = {name: each for name in names if (each := getattr(value, name, None)) is not None}
        return {"args": value.args, **os_fields, **vars(value)}
    is_plain = not isinstance(value, Mapping | list | str | int | float) and hasattr(value, "__dict__")
    if is_plain and (isinstance(value, SimpleNamespace) or is_user_object(value)):
        return _attributes(value)
    return None


def _attributes(value: object) -> dict[str, Any]:
    """Return an object's attributes, without the state that SQLAlchemy keeps on a row."""
    return {name: each for name, each in vars(value).items() if name != "_sa_instance_state"}


class _ObjectWriter(payloads.Writer):
    """Writes an object as the name of its class and the data in it."""

    fields_of = staticmethod(fields_of)

    def tagged(self, value: Any, child: Callable[[object], Any]) -> Any:
        if (cls := type(value)) in (tuple, dict, bytes):
            return super().tagged(value, child)
        if isinstance(value, set | frozenset) and not {str, int}.issuperset(map(type, value)):
            self.check_sharing()  # Sorting the items writes each of them out.
        codec = _codec(cls)
        data = codec.data(value) if codec else fields_of(value)
        if data is None and not codec:
            return super().tagged(value, child)
        node: dict[str, Any] = {"$": "object", "class": name_of(cls), "v": child(data)}
        if isinstance(value, BaseModel):
            node["unset"] = sorted(_attributes(value).keys() - value.model_fields_set)
        if is_user_object(value):
            KnownClasses.current().own[node["class"]] = f'"class":"{node["class"]}"'.encode()
        return node


class _MaskingWriter(_ObjectWriter):
    """Also masks each secret, which it recognises by its shape, its value or its key."""

    def __init__(self, lost: list[str] | None, removed: str = "") -> None:
        super().__init__(lost)
        self._removed = removed
        self._masked: dict[str, str] = {}
        """A text is met in its container and again as a node, and is searched only once."""

    def node(self, value: Any, depth: int) -> Any:
        if isinstance(value, Mapping) and not _codec(type(value)) and fields_of(value) is None:
            value = {self.mask(key): self.mask(item, key) for key, item in value.items()}
        elif type(value) is list:
            value = list(map(self.mask, value))
        return super().node(self.mask(value), depth)

    def mask(self, value: Any, key: object = "") -> Any:
        if type(value) is bytes:
            return self.mask(value.decode("latin-1"), key).encode("latin-1")
        if type(value) is not str:
            return value
        if type(key) is str and key and is_secret(key, value):
            return MASK
        if (masked := self._masked.get(value)) is None:
            masked = known_secrets.masked(value.replace(self._removed, "") if self._removed else value)
            self._masked[value] = self._masked[masked] = masked
        return masked


def encode(value: object, lost: list[str] | None = None) -> bytes:
    """Encode a value with its class names, masking secrets. `lost` is as for `payloads.encode`."""
    data = payloads.encode(value, writer=_ObjectWriter(lost))
    if not known_secrets.may_hold_secret(data):
        return data
    writer = _MaskingWriter(None if lost is None else [])
    return payloads.encode(writer.mask(value), writer=writer)


def encode_without(value: object, text: str) -> bytes:
    """Encode as `encode` does, with `text` removed from every string. A replay removes the path of its mirror."""
    if text.encode() not in (data := encode(value, [])) or not text:
        return data
    writer = _MaskingWriter([], text)
    return payloads.encode(writer.mask(value), writer=writer)


def rebuild(data: bytes) -> Any:
    """Decode a payload with its objects. It imports their classes, so only the clean room's worker may call it."""
    return payloads.decode(data, build)


@cache
def _stand_in_class(name: str, fields: tuple[str, ...]) -> type:
    """Make a named tuple in place of a class that cannot be imported, such as one defined inside a function."""
    module, _, qualified = name.partition(":")
    cls = namedtuple("Row", fields, rename=True, module=module)  # type: ignore[misc]
    cls.__qualname__ = qualified
    return cls


def build(name: str, data: Any, unset: Collection[str] = ()) -> Any:
    """Build an object from the name of its class and its data. `unset` lists the pydantic fields left at their defaults."""
    cls: Any = None
    with suppress(AttributeError, ValueError):
        cls = pkgutil.resolve_name(name)
    if not isinstance(cls, type) or getattr(cls, "_is_protocol", False):
        return _stand_in_class(name, tuple(data))(*data.values()) if isinstance(data, dict) else data
    if codec := _codec(cls):
        return codec.build(cls, data)
    if issubclass(cls, tuple) or hasattr(cls, "__mapper__"):
        return cls(**data)
    if issubclass(cls, BaseModel):  # Its validators have run once, and may not be safe to run twice.
        return vars(BaseModel)["model_construct"].__func__(cls, data.keys() - set(unset), **data)
    instance = cls.__new__(cls)
    for field, value in data.items():
        object.__setattr__(instance, field, value)
    return instance
