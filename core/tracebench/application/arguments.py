"""Tells a call's data from the arguments that are part of the application, such as `self`, a model or a connection.

The difference matters: data is copied whole into the decision's entry, and a service may hold everyone's.
"""

from typing import Any

from tracebench.application.state import global_name
from tracebench.capsule.format import objects, payloads
from tracebench.capture.job import JobCapture
from tracebench.source.ownership import SCRIPT, is_user_object

PLAIN_TYPES = {str, int, float, bool, bytes, type(None), list, tuple, dict}


def _is_table(value: Any) -> bool:
    if isinstance(value, list):
        return len(value) > 1 and not isinstance(value[0], str | int | float)
    return (isinstance(value, dict) or hasattr(value, "iloc")) and len(value) > 1


def _is_service(value: object, is_self: bool) -> bool:
    """Whether one of the user's objects holds more than one request's data."""
    is_record = objects.is_record(value)
    if is_self and not is_record:
        return True
    if any(map(_is_table, (objects.fields_of(value) or {}).values())):
        named = global_name(value)  # In a script, a record with a name is as likely the loop's own variable.
        if not is_record or (named and (is_self or named[0] != SCRIPT)):
            return True
    lost: list[str] = []
    try:
        objects.encode(value, lost)
    except payloads.Unsupported:
        return True
    return bool(lost)


def take_object_arguments(capture: JobCapture, named: dict[str, Any]) -> dict[str, Any]:
    """Take the arguments that are not data out of `named`, and return them."""
    taken = {}
    for name, value in list(named.items()):
        if type(value) not in PLAIN_TYPES and (
            callable(value)
            or capture.kind_of(value)
            or capture.steps.describe(value)
            or (is_user_object(value) and _is_service(value, name == "self"))
        ):
            taken[name] = named.pop(name)
    return taken
