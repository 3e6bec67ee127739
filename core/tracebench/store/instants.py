"""Converts times, which are whole microseconds since 1970 UTC so that comparing them with a horizon is exact."""

import time
from datetime import UTC, date, datetime, timedelta

from tracebench.errors import BadInput

DAY = 86_400_000_000
NEVER = 1 << 62
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_LAST = (datetime(9999, 12, 31, tzinfo=UTC) - _EPOCH) // _MICROSECOND


def now() -> int:
    return time.time_ns() // 1000


def from_date(moment: date) -> int:
    """Convert a date or datetime to microseconds. A date means its midnight, and no time zone means UTC."""
    if not isinstance(moment, datetime):
        moment = datetime(moment.year, moment.month, moment.day, tzinfo=UTC)
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // _MICROSECOND


def to_datetime(instant: int) -> datetime:
    return _EPOCH + max(0, min(instant, _LAST)) * _MICROSECOND


def day_of(instant: int) -> date:
    return to_datetime(instant).date()


def parse(text: str) -> int:
    try:
        return from_date(datetime.fromisoformat(text.strip()))
    except ValueError:
        raise BadInput(f"'{text}' is not a date: write it as 2027-03-25 or 2027-03-25T14:00") from None
