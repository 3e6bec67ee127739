"""Tells who is calling: the user's own code, a library on its behalf, or something whose doings are no steps."""

import sys
from collections.abc import Container
from enum import Enum, auto
from types import FrameType

from tracebench.source.ownership import is_user_file


class Caller(Enum):
    """Who made a call."""

    OWN = auto()
    LIBRARY = auto()
    IGNORED = auto()
    IMPORT = auto()
    """The import system, or a module that it is running."""
    PASSING = auto()
    """The standard library or one of our wrappers, which only pass a call on."""
    DECISION = auto()
    """The wrapper that started the decision. What lies above it does not count."""


ignored = [
    *(
        "logging",
        "linecache",
        "warnings",
        "traceback",
        "inspect",
        "zoneinfo",
        "mimetypes",
        "platform",
        "netrc",
    ),
    *(
        "tracebench.store",
        "tracebench.capsule",
        "tracebench.environment",
        "tracebench.source",
        "tracebench.evidence",
        "tracebench.discovery",
        "tracebench.trackers",
        "tracebench.settings.config",
    ),
    *("opentelemetry.exporter", "opentelemetry.sdk", "langsmith", "sentry_sdk", "dotenv"),
]
"""Packages and modules whose own traffic is no step. Each tracker adds its own."""
_callers: dict[object, Caller] = {}
_DECIDING = ("tracebench.application", "tracebench.capture.models", "tracebench.replay")


def ignore(modules: tuple[str, ...]) -> None:
    ignored.extend(each for each in modules if each not in ignored)
    _callers.clear()


def _caller_in(module: str, file: str) -> Caller:
    package, dotted = module.partition(".")[0], f"{module}."
    if package in ("importlib", "_frozen_importlib", "_frozen_importlib_external", "zipimport"):
        return Caller.IMPORT
    if dotted.startswith(tuple(f"{each}." for each in ignored)):
        return Caller.IGNORED
    if module.startswith(_DECIDING):
        return Caller.DECISION
    if module == "__main__" or (not file.startswith("<") and is_user_file(file)):
        return Caller.OWN
    is_passing = package in sys.stdlib_module_names or package.startswith(("tracebench", "wrapt"))
    return Caller.PASSING if is_passing else Caller.LIBRARY


def caller_of(frame: FrameType) -> Caller:
    if (found := _callers.get(module := frame.f_globals.get("__name__"))) is None:
        found = _callers[module] = _caller_in(str(module), str(frame.f_globals.get("__file__") or "<"))
    return found


def caller() -> Caller:
    """OWN if the user's code made this call itself, LIBRARY if a library did, and otherwise IGNORED."""
    frame: FrameType | None = sys._getframe(1)
    found, has_met_own = None, False
    while frame and (each := caller_of(frame)) is not Caller.DECISION:
        if each is Caller.IMPORT or (each is Caller.IGNORED and not has_met_own):
            return Caller.IGNORED
        if each is Caller.OWN or each is Caller.LIBRARY:
            found, has_met_own = found or each, has_met_own or each is Caller.OWN
        frame = frame.f_back
    return found or Caller.LIBRARY


def frame_behind(passing: Container[str]) -> FrameType:
    """For a wrapper: the frame that called it, or the first above that is in none of these modules."""
    frame = sys._getframe(2)
    while frame.f_globals.get("__name__") in passing and frame.f_back:
        frame = frame.f_back
    return frame


def own_frames() -> list[FrameType]:
    """The frames of the user's code on whose behalf this call is made, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    found: list[FrameType] = []
    while frame:
        if (each := caller_of(frame)) is Caller.OWN:
            found.append(frame)
        elif not found and each in (Caller.IGNORED, Caller.IMPORT):
            break
        frame = frame.f_back
    return found
