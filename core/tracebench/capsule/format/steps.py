"""The trail of a decision: its steps, and all else that a replay needs. It is stored in the decision's own entry."""

from typing import Any, Literal

import msgspec

from tracebench.errors import Damaged

STEP_LIMIT = 16 << 20
TRAIL_LIMIT = 128 << 20
MOST_STEPS = 100_000

Kind = Literal[
    "step", "http", "sql", "file", "tool", "retrieval", "memory", "model", "clock", "random", "uuid", "span"
]
DRAWS = ("clock", "random", "uuid")
Ending = Literal["returned", "raised", "stopped"]
"""`stopped` is a step that was cancelled or left running, or a generator that was not read to its end."""
Use = Literal["answered", "optional", "rerun", "shown"]
"""What a replay does with a step: it must ask for it, may ask for it, runs it again, or never sees it."""


class Step(msgspec.Struct, omit_defaults=True, gc=False):
    """One thing that a decision did. `request`, `output`, `error` and each of `items` are payloads."""

    number: int
    kind: Kind
    name: str
    request: bytes = b""
    output: bytes = b""
    items: list[bytes] = []
    """What it gave bit by bit: a generator's values, a query's rows."""
    error: bytes = b""
    """What it raised, at once or after its items."""
    ending: Ending = "returned"
    use: Use = "answered"
    where: str = ""
    """The server that answered. It is shown, and never matched."""
    branch: str = ""
    """The task, or the work given to a thread, that made it."""
    after: int = 0
    rank: int = 0
    """It began when `after` steps had ended, and ended when `rank` had."""
    gap: str = ""
    """Why it is not kept whole."""
    parent: int = 0
    settings: bytes = b""
    details: bytes = b""
    """For a trace's span: its parent's number, and as payloads a model call's settings and all else that it had."""


class Trail(msgspec.Struct, omit_defaults=True, gc=False):
    """A decision's steps, in the order in which they began."""

    steps: list[Step] = []
    draws: dict[str, dict[str, bytes]] = {}
    """The times, ids and random numbers that libraries drew, by function and module, and then by branch."""
    generators: bytes = b""
    """The states of NumPy's and torch's global generators, if it drew from them."""
    state: bytes = b""
    """The application's values that are not sealed with its code."""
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
    """For a batch: a trail of the steps that are about nobody, which every row repeats."""
    share: bytes = b""
    shared: bytes = b""
    """For a batch: this row's share of a key, and in its first row the steps of no one row, encrypted with that key."""


encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Trail).decode


def decode(data: bytes) -> Trail:
    try:
        return _decode(data)
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise Damaged(f"a decision's steps cannot be decoded: {error}") from None


def trail_in(detail: Any) -> Trail | None:
    """The trail that an entry's detail holds, if it holds one."""
    data = detail.get("trail") if isinstance(detail, dict) else detail
    return decode(data) if isinstance(data, bytes) else None
