"""Legal holds. While a run or a whole store is under a hold, nothing in it is erased."""

from typing import Literal

from pydantic import Field

from tracebench.errors import TraceBenchError
from tracebench.store import instants, strict_json
from tracebench.store.objects import Objects

_KEY = "hold.json"


class OnHold(TraceBenchError):
    """The error for an erasure that a legal hold blocks."""

    exit_code = 1


class _Hold(strict_json.Document):
    """The stored record of a legal hold."""

    format: Literal["tracebench/hold/v1"] = Field("tracebench/hold/v1", alias="schema")
    reason: str
    since: int


def place_hold(place: Objects, reason: str) -> None:
    place.put(_KEY, _Hold(reason=reason, since=instants.now()).canonical())


def release_hold(place: Objects) -> None:
    place.delete(_KEY)


def require_no_hold(place: Objects) -> None:
    try:
        hold = strict_json.parse(_Hold, place.read(_KEY, 1 << 20), place.place(_KEY))
    except FileNotFoundError:
        return
    since = instants.day_of(hold.since)
    raise OnHold(f"{place.location} is under a legal hold since {since} ({hold.reason}): nothing was erased")
