"""An application's recorded values, as its config and each decision's trail hold them. docs/format.md lists the nodes."""

from collections.abc import Mapping

from tracebench.capsule.format import payloads

STATE = "state.bin"
Key = tuple[str, str]
"""A module, and a name in it."""


def encode_values(values: Mapping[Key, bytes]) -> bytes:
    return payloads.encode([[*key, data] for key, data in values.items()]) if values else b""


def decode_values(data: bytes) -> dict[Key, bytes]:
    return {(module, name): value for module, name, value in (payloads.decode(data) if data else ())}
