"""Extract numbers, such as a threshold, and data in memory from a decision's module state (see docs/format.md)."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any

from tracebench.capsule.format import arrays, payloads
from tracebench.capsule.format.state import decode_values
from tracebench.capsule.read.dossier import StateReport
from tracebench.errors import Damaged


def state_in(shared: bytes, own: bytes) -> tuple[dict[str, Any], list[StateReport]]:
    """Return the numbers by their names in the code, and the decision's other state. `own` values override `shared` ones."""
    numbers: dict[str, Any] = {}
    state: list[StateReport] = []
    try:
        own_nodes = decode_values(own)
        nodes = decode_values(shared) | own_nodes
        uses = Counter(name for _, name in nodes)
        for (module, name), data in nodes.items():
            is_own = (module, name) in own_nodes
            with suppress(arrays.MissingLibrary):
                path = f"{module}.{name}" if uses[name] > 1 else name
                for part in _parts(path, payloads.decode(data), is_own):
                    if isinstance(part, tuple):
                        numbers[part[0]] = part[1]
                    elif is_own:
                        state.append(part)
    except (ValueError, TypeError) as error:
        raise Damaged(f"an application's state cannot be decoded: {error}") from None
    return numbers, state


def _parts(path: str, node: Any, is_own: bool) -> Iterator[tuple[str, Any] | StateReport]:
    match node:
        case ["value", value] if isinstance(value, int | float | Decimal) or hasattr(value, "dtype"):
            yield path, payloads.plain(value)
        case ["value", _] | ["set" | "frozenset" | "count", *_]:
            yield StateReport(name=path, value=_value(node))
        case ["dict", dict(items), False] if is_own:  # Only the keys that the decision looked up.
            yield from (_item(path, key, _value(each), each == ["absent"]) for key, each in items.items())
        case ["members", list(members)]:
            yield from (_item(path, key, is_member, not is_member) for key, is_member in members)
        case (
            ["dict", dict(items), _]
            | ["object", _, dict(items)]
            | ["class", dict(items)]
            | ["function", _, _, _, dict(items), _]
        ):
            for key, each in items.items():
                yield from _parts(f"{path}.{key}".lstrip("."), each, is_own)
        case ["functions", dict(functions)]:
            for items in functions.values():
                yield from _parts(path, ["class", items], is_own)
        case ["list" | "tuple", list(items)]:
            for at, each in enumerate(items):
                yield from _parts(f"{path}[{at}]", each, is_own)
        case ["collection", _, _, contents]:
            yield from _parts(path, contents, is_own)
        case ["method", owner, _]:
            yield from _parts("self", owner, is_own)


def _item(table: str, key: Any, value: Any, is_absent: bool) -> StateReport:
    key = payloads.plain(key)
    name = f"{table}[{json.dumps(key, ensure_ascii=False)}]"
    return StateReport(name=name, key=key, value=value, absent=is_absent)


def _value(node: Any) -> Any:
    """Return a node's data as plain JSON. A part that is not data, or was not recorded, is null."""
    match node:
        case ["value" | "count", value, *_]:
            return payloads.plain(value)
        case ["dict", dict(items), _] | ["object", _, dict(items)]:
            return {str(key): _value(each) for key, each in items.items()}
        case ["list" | "tuple" | "set" | "frozenset", list(items)]:
            return list(map(_value, items))
        case ["collection", _, _, contents]:
            return _value(contents)
    return None
