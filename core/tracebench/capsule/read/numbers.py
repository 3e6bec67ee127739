"""Extract numbers, such as a threshold, from a decision's module state (see docs/format.md)."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any

from tracebench.capsule.format import arrays, payloads
from tracebench.capsule.format.state import decode_values
from tracebench.errors import Damaged


def numbers_in(shared: bytes, own: bytes) -> dict[str, Any]:
    """Return the numbers by their names in the code. `own` values override `shared` ones."""
    numbers: dict[str, Any] = {}
    try:
        nodes = decode_values(shared) | decode_values(own)
        uses = Counter(name for _, name in nodes)
        for (module, name), data in nodes.items():
            with suppress(arrays.MissingLibrary):
                path = f"{module}.{name}" if uses[name] > 1 else name
                numbers.update(_numbers(path, payloads.decode(data)))
    except (ValueError, TypeError) as error:
        raise Damaged(f"an application's state cannot be decoded: {error}") from None
    return numbers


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
        case ["collection", _, _, contents]:
            yield from _numbers(path, contents)
        case ["method", owner, _]:
            yield from _numbers("self", owner)
