"""The numbers that a decision's code could read from its modules, such as a threshold. docs/format.md lists the nodes."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any

from tracebench.capsule.format import arrays, payloads
from tracebench.capsule.format.state import decode_values
from tracebench.errors import Damaged


def numbers_in(shared: bytes, own: bytes) -> dict[str, Any]:
    """By their names in the code. The decision's `own` values take the place of the `shared` ones."""
    found: dict[str, Any] = {}
    try:
        nodes = decode_values(shared) | decode_values(own)
        uses = Counter(name for _, name in nodes)
        for (module, name), data in nodes.items():
            with suppress(arrays.MissingLibrary):
                found.update(_numbers(f"{module}.{name}" if uses[name] > 1 else name, payloads.decode(data)))
    except (ValueError, TypeError) as error:
        raise Damaged(f"an application's state cannot be decoded: {error}") from None
    return found


def _numbers(path: str, node: Any) -> Iterator[tuple[str, Any]]:
    match node:
        case ["value", value] if isinstance(value, int | float | Decimal) or hasattr(value, "dtype"):
            yield path, payloads.plain(value)
        case (
            ["dict", dict(items), _]
            | ["object", _, dict(items)]
            | ["class", dict(items)]
            | ["function", _, _, _, dict(items), _]
        ):
            for key, each in items.items():
                yield from _numbers(f"{path}.{key}".lstrip("."), each)
        case ["list" | "tuple", list(items)]:
            for at, each in enumerate(items):
                yield from _numbers(f"{path}[{at}]", each)
        case ["method", owner, _]:
            yield from _numbers("self", owner)
