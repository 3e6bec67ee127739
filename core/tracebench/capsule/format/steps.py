"""The stored format of a decision's trail: its steps, and all else that a replay needs. It is part of the entry."""

from typing import Any, Literal

import msgspec

from tracebench.errors import Damaged

STEP_LIMIT = 16 << 20
TRAIL_LIMIT = 128 << 20
MAX_STEPS = 100_000

Kind = Literal[
    "step", "http", "sql", "file", "tool", "retrieval", "memory", "model", "clock", "random", "uuid", "span"
]
DRAWS = ("clock", "random", "uuid")
Ending = Literal["returned", "raised", "stopped"]
"""`stopped` is a step that was cancelled or left running, or a generator that was not read to its end."""
Use = Literal["answered", "optional", "rerun", "shown"]
"""How a replay treats a step, in this order: the code must request it, may request it, runs it again, or never sees it."""


class Step(msgspec.Struct, omit_defaults=True, gc=False):
    """One thing that a decision did, such as a query. `request`, `output`, `error` and each of `items` are payloads."""

    number: int
    kind: Kind
    name: str
    request: bytes = b""
    output: bytes = b""
    items: list[bytes] = []
    """Results that came one at a time, such as a generator's values or a query's rows."""
    error: bytes = b""
    """The exception that the step raised, at once or after its items."""
    ending: Ending = "returned"
    use: Use = "answered"
    where: str = ""
    """The server that answered. Reports show it, and a replay does not compare it."""
    branch: str = ""
    """The asyncio task or thread's job in which the step ran."""
    after: int = 0
    rank: int = 0
    """The step began when `after` steps had ended, and ended when `rank` steps had."""
    gap: str = ""
    """Why the step is not stored in full."""
    parent: int = 0
    settings: bytes = b""
    details: bytes = b""
    """For a trace's span: its parent's number, and payloads of a model call's settings and of its other attributes."""


class Trail(msgspec.Struct, omit_defaults=True, gc=False):
    """A decision's steps, in the order in which they began, and the other inputs that a replay needs."""

    steps: list[Step] = []
    draws: dict[str, dict[str, bytes]] = {}
    """The times, ids and random numbers that libraries drew, by function and module, and then by branch."""
    generators: bytes = b""
    """The states of NumPy's and torch's global generators, if the decision drew from them."""
    state: bytes = b""
    """The application's variables that are not stored once with its code."""
    positional: list[str] = []
    """The arguments that were given by position."""
    ending: Ending = "returned"
    yielded: int | None = None
    seconds: float = 0
    session: str | None = None
    form: Literal["full", "redacted", "digest"] = "full"
    columns: bytes = b""
    """For a table's row: its other cells, as a payload."""
    common: bytes = b""
    """For a batch: a trail of the steps that are about no subject, which every row repeats."""
    share: bytes = b""
    shared: bytes = b""
    """For a batch: this row's share of a key. The first row also has the steps of no single row, encrypted with it."""


encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Trail).decode


def decode(data: bytes) -> Trail:
    try:
        return _decode(data)
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise Damaged(f"a decision's steps cannot be decoded: {error}") from None


def trail_in(detail: Any) -> Trail | None:
    """Return the trail in an entry's detail, or None if it has none."""
    data = detail.get("trail") if isinstance(detail, dict) else detail
    return decode(data) if isinstance(data, bytes) else None
