"""Converts an instance of a subclass of `date`, `time`, `datetime` or `timedelta` to the standard class, and back.

The standard class is found among the bases, and not by its name here, which freezegun replaces with a subclass.
"""

from typing import Any


def standard_class(cls: type) -> Any:
    """Return the class in the `datetime` module that `cls` is or derives from. Return None if there is none."""
    found = next((each for each in cls.__mro__ if each.__module__ == "datetime"), None)
    return found if found and found.__name__ in ("date", "time", "datetime", "timedelta") else None


def is_standard(cls: type) -> bool:
    """Return whether a class is one of the four, or is freezegun's stand-in for one, which a replay will not have."""
    return cls.__module__ in ("datetime", "freezegun.api") and standard_class(cls) is not None


def as_class(cls: type, moment: Any) -> Any:
    """Return the same moment as an instance of `cls`, without running that class's constructor."""
    standard = standard_class(type(moment))
    # Only the pickle protocols above 3 keep `fold`.
    state = standard.__reduce_ex__(moment, 4) if hasattr(standard, "fold") else standard.__reduce__(moment)
    return standard.__new__(cls, *state[1])


def as_standard(moment: Any) -> Any:
    standard = standard_class(type(moment))
    return moment if type(moment) is standard else as_class(standard, moment)


def to_data(moment: Any) -> Any:
    """Return an instance of a subclass as its standard value, paired with its attributes if it has any."""
    attributes = getattr(moment, "__dict__", None)
    return (as_standard(moment), attributes) if attributes else as_standard(moment)


def from_data(cls: type, data: Any) -> Any:
    value, attributes = data if isinstance(data, tuple) else (data, {})
    moment = as_class(cls, value)
    getattr(moment, "__dict__", {}).update(attributes)
    return moment
