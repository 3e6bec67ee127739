"""Strict JSON. It rejects the input that parsers disagree on: duplicate keys, non-finite numbers, deep nesting."""

import json
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from tracebench.errors import Damaged
from tracebench.store.versions import why_unreadable

SIZE_LIMIT = 128 << 20
DEPTH_LIMIT = 64

_Model = TypeVar("_Model", bound=BaseModel)


class Document(BaseModel):
    """The base of stored JSON records, which are immutable and refuse unknown fields."""

    model_config = ConfigDict(extra="forbid", frozen=True, serialize_by_alias=True, validate_by_name=True)

    def canonical(self) -> bytes:
        return canonical(self.model_dump(mode="json"))


def canonical(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()


def _reject_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("it has a duplicate key")
    return fields


def _finite_float(literal: str) -> float:
    if abs(number := float(literal)) < float("inf"):
        return number
    raise ValueError(f"it has {literal}, which JSON does not allow")


def _require_shallow(value: object) -> None:
    level = [value]
    for _ in range(DEPTH_LIMIT + 1):
        level = [
            child
            for each in level
            if isinstance(each, dict | list)
            for child in (each.values() if isinstance(each, dict) else each)
        ]
        if not level:
            return
    raise RecursionError


def loads(data: bytes | str, place: str) -> Any:
    try:
        text = data.decode() if isinstance(data, bytes) else data
        value = json.loads(
            text,
            object_pairs_hook=_reject_duplicates,
            parse_constant=_finite_float,
            parse_float=_finite_float,
        )
        _require_shallow(value)
    except RecursionError:
        raise Damaged(f"{place}: malformed: it is nested past the limit of {DEPTH_LIMIT}") from None
    except ValueError as error:
        raise Damaged(f"{place}: malformed: {error}") from None
    return value


def validate(model: type[_Model], value: object, place: str) -> _Model:
    schema = model.model_fields.get("format")
    if schema and (why := why_unreadable(value, schema.annotation)):
        raise Damaged(f"{place}: {why}")
    try:
        return model.model_validate(value)
    except ValidationError as error:
        first = error.errors()[0]
        raise Damaged(f"{place}: malformed: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def parse(model: type[_Model], data: bytes | str, place: str) -> _Model:
    return validate(model, loads(data, place), place)
