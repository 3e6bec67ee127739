"""Encodes the values of an application's global variables, for its config and each trail. See docs/format.md."""

from collections.abc import Mapping

from tracebench.capsule.format import payloads

STATE = "state.bin"
Key = tuple[str, str]
"""A module's name and a variable's name."""


def encode_values(values: Mapping[Key, bytes]) -> bytes:
    return payloads.encode([[*key, data] for key, data in values.items()]) if values else b""


def decode_values(data: bytes) -> dict[Key, bytes]:
    return {(module, name): value for module, name, value in (payloads.decode(data) if data else ())}
