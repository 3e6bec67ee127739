"""Payloads of an application's own values: they keep the names of their classes, and their secrets are masked.

Any reader gets an object back as the data in it. Only a replay, in the clean room, builds the object again.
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

from tracebench.capsule.format import payloads
from tracebench.environment.code import is_own
from tracebench.process import known_secrets
from tracebench.process.session import SessionState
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
    return next((codecs[each] for each in cls.__mro__ if each in codecs), None)


def is_record(value: object) -> bool:
    """Whether its class declares its fields, as a dataclass, a named tuple and a pydantic model do."""
    return isinstance(value, BaseModel | tuple) or dataclasses.is_dataclass(value)


def fields_of(value: Any) -> dict[str, Any] | None:
    """The attributes of a record, such as a dataclass or an instance of the user's own class. None for anything else."""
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
        hidden = {name: each for name in _OS_ERROR_FIELDS if (each := getattr(value, name, None)) is not None}
        return {"args": value.args, **(hidden if isinstance(value, OSError) else {}), **vars(value)}
    is_plain = not isinstance(value, Mapping | list | str | int | float) and hasattr(value, "__dict__")
    if is_plain and (isinstance(value, SimpleNamespace) or is_own(value)):
        return _attributes(value)
    return None


def _attributes(value: object) -> dict[str, Any]:
    """SQLAlchemy keeps its own state on a row."""
    return {name: each for name, each in vars(value).items() if name != "_sa_instance_state"}


class _Typed(payloads.Writer):
    """Writes an object as the name of its class and the data in it."""

    def tagged(self, value: Any, child: Callable[[object], Any]) -> Any:
        if (cls := type(value)) in (tuple, dict, bytes):
            return super().tagged(value, child)
        codec = _codec(cls)
        data = codec.data(value) if codec else fields_of(value)
        if data is None and not codec:
            return super().tagged(value, child)
        node: dict[str, Any] = {"$": "object", "class": name_of(cls), "v": child(data)}
        if isinstance(value, BaseModel):
            node["unset"] = sorted(_attributes(value).keys() - value.model_fields_set)
        if is_own(value):
            KnownClasses.current().own[node["class"]] = f'"class":"{node["class"]}"'.encode()
        return node


class _Masking(_Typed):
    """Masks each secret, by its shape, its value or its key."""

    def node(self, value: Any, depth: int) -> Any:
        if isinstance(value, Mapping) and fields_of(value) is None:
            value = {_masked(key): _masked(item, key) for key, item in value.items()}
        elif type(value) is list:
            value = list(map(_masked, value))
        return super().node(_masked(value), depth)


def _masked(value: Any, key: object = "") -> Any:
    if type(value) is bytes:
        return _masked(value.decode("latin-1"), key).encode("latin-1")
    if type(value) is not str:
        return value
    return MASK if type(key) is str and is_secret(key, value) else known_secrets.masked(value)


def encode(value: object, lost: list[str] | None = None) -> bytes:
    """`lost` is as for `payloads.encode`."""
    data = payloads.encode(value, writer=_Typed(lost))
    if not known_secrets.may_hold_secret(data):
        return data
    return payloads.encode(_masked(value), writer=_Masking(None if lost is None else []))


def rebuild(data: bytes) -> Any:
    """Decode a payload with its objects. It imports their classes, so only the clean room's worker may call it."""
    return payloads.decode(data, build)


@cache
def _stand_in(name: str, fields: tuple[str, ...]) -> type:
    """A class that was made inside a function cannot be imported. One with its name and its fields takes its place."""
    module, _, qualified = name.partition(":")
    made = namedtuple("Row", fields, rename=True, module=module)  # type: ignore[misc]
    made.__qualname__ = qualified
    return made


def build(name: str, data: Any, unset: Collection[str] = ()) -> Any:
    cls: Any = None
    with suppress(AttributeError, ValueError):
        cls = pkgutil.resolve_name(name)
    if not isinstance(cls, type) or getattr(cls, "_is_protocol", False):
        return _stand_in(name, tuple(data))(*data.values()) if isinstance(data, dict) else data
    if codec := _codec(cls):
        return codec.build(cls, data)
    if issubclass(cls, tuple) or hasattr(cls, "__mapper__"):
        return cls(**data)
    if issubclass(cls, BaseModel):  # Its validators have run once, and may not be safe to run twice.
        return vars(BaseModel)["model_construct"].__func__(cls, data.keys() - set(unset), **data)
    made = cls.__new__(cls)
    for field, value in data.items():
        object.__setattr__(made, field, value)
    return made
