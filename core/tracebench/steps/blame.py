"""Decides whether an outside access is a gap, from who made it. Logging, imports and libraries' caches make none."""

from enum import Enum, auto
from types import FrameType

from tracebench.evidence.capture_gap import IN_A_STEP
from tracebench.steps.callers import CALL_BOUNDARIES, Caller, walk_stack
from tracebench.steps.context import position
from tracebench.steps.gap_tape import GapTape

_LOGGERS = ("logging.", "warnings.", "loguru.", "structlog.")
"""Nothing below these modules is a gap, not even a handler that the user wrote."""
_HOUSEKEEPERS = (
    "tempfile.",
    "filelock.",
    "threadpoolctl.",
    "ctypes.util.",
    "multiprocessing.resource_tracker.",
    "joblib.externals.",
    "joblib.executor.",
    "joblib.pool.",
    "joblib.disk.",
    "joblib._memmapping_reducer.",
    "matplotlib.font_manager.",
    "numba.core.",
    "triton.",
    "torch._dynamo.",
    "torch._inductor.",
)
"""Modules that keep scratch files, caches of compiled code, or workers of their own. No answer depends on those."""


class Blame(Enum):
    """Whose use of something is a gap."""

    ANYONE = auto()
    USER = auto()
    """Only the user's own code. Libraries use it all the time, for ends of their own."""


def watching_tape() -> GapTape | None:
    """Return the tape of the live call that is running, unless one of its steps is running."""
    here = position.get()
    if here and not here.inside_step and isinstance(tape := here.tape, GapTape) and tape.is_open:
        return tape
    return None


def _is_housekeeping(frame: FrameType, module: str) -> bool:
    # `rmtree` has an event for its whole tree. Its later events name files relative to a folder that they omit.
    is_in_rmtree = module == "shutil." and frame.f_code.co_name.startswith("_rmtree_safe_fd")
    return is_in_rmtree or module.startswith(_HOUSEKEEPERS)


def accessing_package(passed_over: tuple[str, ...] = ()) -> str | None:
    """Name the library that makes the running access: "" for the user's code, and None if the access is harmless.

    The libraries in `passed_over` act for their caller, as the standard library does.
    """
    nearest, has_met_user = None, False
    for frame, kind in walk_stack():
        name = str(frame.f_globals.get("__name__"))
        module = f"{name}."
        if kind is Caller.IMPORT or module.startswith(_LOGGERS):
            return None
        if kind is Caller.DECISION or name in CALL_BOUNDARIES:
            if nearest is None or name in CALL_BOUNDARIES:  # With no frame in between, the access is our own.
                return nearest
        elif kind is Caller.USER:
            nearest, has_met_user = nearest or "", True
        elif not (has_met_user or module.startswith(passed_over)):
            if kind is Caller.IGNORED or _is_housekeeping(frame, module):
                return None
            if kind is Caller.LIBRARY and nearest is None:
                nearest = name.partition(".")[0]
    return "the standard library" if nearest is None else nearest


def notice(
    what: str, blame: Blame = Blame.ANYONE, fix: str = IN_A_STEP, passed_over: tuple[str, ...] = ()
) -> None:
    """Report the running access as a gap, unless it is harmless.

    The gap does not block a replay: that is still tried, since the clean room then names what the code reached for.
    """
    if (tape := watching_tape()) is None or (package := accessing_package(passed_over)) is None:
        return
    if not package:
        tape.gap(what, fix, blocks=False)
    elif blame is Blame.ANYONE:
        tape.gap(f"{what}, through {package}", fix, blocks=False)
