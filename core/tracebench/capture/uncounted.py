"""Describes calls that were not recorded: by their number of decisions if that is known, and else by their cause."""

from collections.abc import Mapping, Sequence
from typing import Any

from tracebench.capsule.write.losses import Loss
from tracebench.evidence.capture_gap import CaptureGap
from tracebench.process.library_versions import Unsupported
from tracebench.steps.callers import Caller, line_of, walk_stack

AS_A_DECISION = (
    "make the call in a function with @tracebench.decision above it, "
    "or inside `with tracebench.exclude():` if it decides nothing"
)
SEE_THE_LOG = "see the job's log for the fault"
FAILED_CALL = CaptureGap(
    what="a call whose rows could not be counted, since recording it failed", fix=SEE_THE_LOG
)


def at_users_line(what: str, fix: str) -> CaptureGap:
    """Return a gap that names the line of the user's code that is running, if there is one."""
    frame = next((frame for frame, kind in walk_stack() if kind is Caller.USER), None)
    file, line = line_of(frame) if frame else (None, None)
    return CaptureGap(what=what, fix=fix, file=file, line=line or None)


def unwatched_library(name: str, error: Exception) -> CaptureGap:
    """Any other error's message might quote a path or a secret, so only its type is kept."""
    if isinstance(error, Unsupported):
        return CaptureGap(
            what=f"{error}, so its calls are not seen", fix=f'pip install "{error.requirement}"'
        )
    return CaptureGap(
        what=f"the calls of {name}, since watching it raised {type(error).__name__}", fix=SEE_THE_LOG
    )


def tensor_rows(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Loss:
    """Count the decisions of a network's call from its tensors. A vector alone is one row."""
    tensors: list[Any] = [
        each for each in (kwargs.get("input_ids"), *args, *kwargs.values()) if hasattr(each, "ndim")
    ]
    return next((len(each) for each in tensors if each.ndim > 1), 1) if tensors else FAILED_CALL
