"""Reads the stack to tell who made a call: the user's code, a library working for it, or code that we ignore."""

import os
import sys
from collections.abc import Container, Iterator
from enum import Enum, auto
from types import FrameType
from typing import NamedTuple

from tracebench.process.session import SessionState
from tracebench.source.ownership import SCRIPT, canonical_name, is_user_file


class Caller(Enum):
    """The kind of module that a stack frame belongs to."""

    USER = auto()
    LIBRARY = auto()
    IGNORED = auto()
    """Logging, a tracker or TraceBench's storage. Their traffic is never a step."""
    IMPORT = auto()
    PASS_THROUGH = auto()
    """The standard library or one of our wrappers, which act for whoever called them."""
    DECISION = auto()
    """The wrapper that started the decision. Frames above it do not count."""


class SourceLine(NamedTuple):
    """A line of the user's code."""

    file: str
    """The file's path within the application, such as `rules/limits.py`."""
    line: int


_IGNORED = [
    "logging",
    "linecache",
    "warnings",
    "traceback",
    "inspect",
    "zoneinfo",
    "mimetypes",
    "platform",
    "netrc",
    "opentelemetry.exporter",
    "opentelemetry.sdk",
    "langsmith",
    "sentry_sdk",
    "prometheus_client",
    "statsd",
    "datadog.dogstatsd",
    "dotenv",
    "tracebench.store",
    "tracebench.capsule",
    "tracebench.environment",
    "tracebench.source",
    "tracebench.evidence",
    "tracebench.discovery",
    "tracebench.trackers",
    "tracebench.settings",
]
_CACHE_WRAPPERS = ("tracebench.application.caches", "tracebench.application.cache_reads")
_DECISION_WRAPPERS = (
    "tracebench.application",
    "tracebench.capture.models",
    "tracebench.capture.watched_call",
    "tracebench.replay",
)
CALL_BOUNDARIES = (
    "tracebench.capture.watched_call",
    "tracebench.capture.open_calls",
    "tracebench.steps.streams",
)
"""The modules that start or resume a watched call. The frames above them belong to its caller."""


class CallerIndex(SessionState):
    """Remembers the kind of each module."""

    def __init__(self) -> None:
        self._ignored_prefixes = {f"{module}." for module in _IGNORED}
        self._kinds: dict[object, Caller] = {}

    def ignore(self, modules: tuple[str, ...]) -> None:
        self._ignored_prefixes |= {f"{module}." for module in modules}
        self._kinds.clear()

    def ignored_packages(self) -> set[str]:
        return {prefix.partition(".")[0] for prefix in self._ignored_prefixes}

    def kind_of(self, frame: FrameType) -> Caller:
        if (kind := self._kinds.get(module := frame.f_globals.get("__name__"))) is None:
            kind = self.kind_of_module(str(module), str(frame.f_globals.get("__file__") or "<"))
            self._kinds[module] = kind
        return kind

    def kind_of_module(self, module: str, file: str) -> Caller:
        package = module.partition(".")[0]
        if package in ("importlib", "_frozen_importlib", "_frozen_importlib_external", "zipimport"):
            return Caller.IMPORT
        if f"{module}.".startswith(tuple(self._ignored_prefixes)):
            return Caller.IGNORED
        if module.startswith(_DECISION_WRAPPERS) and not module.startswith(_CACHE_WRAPPERS):
            return Caller.DECISION
        if module == "__main__" or (not file.startswith("<") and is_user_file(file)):
            return Caller.USER
        if package in sys.stdlib_module_names or package.startswith(("tracebench", "wrapt")):
            return Caller.PASS_THROUGH
        return Caller.LIBRARY


def walk_stack() -> Iterator[tuple[FrameType, Caller]]:
    """Yield each frame with its kind, innermost first."""
    kind_of = CallerIndex.current().kind_of
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame, kind_of(frame)
        frame = frame.f_back


def find_caller() -> Caller:
    """Return USER if the user's code made this call itself, LIBRARY if a library did, and otherwise IGNORED."""
    nearest, has_met_user = None, False
    for _, kind in walk_stack():
        if kind is Caller.DECISION:
            break
        if kind is Caller.IMPORT or (kind is Caller.IGNORED and not has_met_user):
            return Caller.IGNORED
        if kind is Caller.USER or kind is Caller.LIBRARY:
            nearest, has_met_user = nearest or kind, has_met_user or kind is Caller.USER
    return nearest or Caller.LIBRARY


def direct_caller(skipped_modules: Container[str], depth: int = 2) -> tuple[FrameType, Caller]:
    """Return the frame that called the running wrapper, and its kind, passing over frames in `skipped_modules`."""
    frame = sys._getframe(depth)
    while frame.f_globals.get("__name__") in skipped_modules and frame.f_back:
        frame = frame.f_back
    return frame, CallerIndex.current().kind_of(frame)


def frames_in_call() -> list[FrameType]:
    """Return the frames of the user's code that are running within the watched call, innermost first."""
    frames = []
    for frame, kind in walk_stack():
        if kind is Caller.USER:
            frames.append(frame)
        elif frame.f_globals.get("__name__") in CALL_BOUNDARIES:
            break
    return frames


def source_line(module: object, file: str, line: int) -> SourceLine:
    """Name a line by its module's path. The folders above the application may name a person, and are left out."""
    name, base = canonical_name(module), os.path.basename(file)
    packages = [] if name == SCRIPT else name.split(".")
    return SourceLine("/".join([*(packages if base == "__init__.py" else packages[:-1]), base]), line)


def line_of(frame: FrameType) -> SourceLine:
    return source_line(frame.f_globals.get("__name__"), frame.f_code.co_filename, frame.f_lineno)


def user_frames() -> list[FrameType]:
    """Return the frames of the user's code on whose behalf this call is made, innermost first."""
    frames: list[FrameType] = []
    for frame, kind in walk_stack():
        if kind is Caller.USER:
            frames.append(frame)
        elif not frames and kind in (Caller.IGNORED, Caller.IMPORT):
            break
    return frames
