"""Finds a traceback that a decision gave out, and that a replay cannot repeat.

A replay repeats the frames of the user's own files. A library's frames name the folder where it is installed, and
TraceBench's own frames differ between recording and replaying.
"""

import os
import re
from collections.abc import Iterable, Sequence

from tracebench.capsule.format.steps import Step
from tracebench.evidence.capture_gap import CaptureGap
from tracebench.source.ownership import is_user_file

_LINE = b", line "
_FRAME = re.compile(rb'File \\*"(/[^"\\]+)\\*", line (\d+)')  # JSON escapes the quotes, once or more.
TRACEBACK_GAP = CaptureGap(
    what="the frames of libraries in a traceback that the decision returns or sends",
    fix="return or send str(error), and log the traceback with logging.exception",
    blocks=True,
)


def _frames(payloads: Iterable[bytes]) -> set[tuple[bytes, bytes]]:
    return {frame for data in payloads if _LINE in data for frame in _FRAME.findall(data)}


def gives_out_traceback(request: bytes, answer: bytes, steps: Sequence[Step]) -> bool:
    """A traceback that came in with the request or from a step is only data."""
    sent = (
        [step.request for step in steps if _LINE in step.request and step.use == "answered"] if steps else ()
    )
    if not sent and _LINE not in answer:
        return False
    received = (data for step in steps for data in (step.output, step.error, *step.items))
    paths = (os.fsdecode(path) for path, _ in _frames([answer, *sent]) - _frames([request, *received]))
    return any(
        os.path.isfile(path) and not (is_user_file(path) and path == os.path.realpath(path)) for path in paths
    )
