"""Replaying with steps: how the worker is prepared, and what the parent makes of a tape's report."""

import os
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from tracebench.capsule.format.verdicts import Reason
from tracebench.replay.interface import NotReplayable, Result
from tracebench.steps.files import Mirror
from tracebench.steps.installed import Steps
from tracebench.steps.replaying_tape import StartUpTape
from tracebench.steps.tape import idle

_DIFFERENCES = {
    "unrecorded": "step {} differs: the code asked for something that was not recorded",
    "unasked": "step {} differs: it was recorded, and the code did not ask for it",
    "answer": "step {} differs: its model gave another answer",
}


def _cannot_watch(name: str, error: Exception) -> None:
    raise NotReplayable(
        Reason.OTHER_RUNTIME, f"the steps of the installed {name} cannot be answered", repr(error)
    )


@cache
def answering(trees: Path) -> Steps:
    """From now on nothing in this worker runs a step live. `trees` is the folder of the capsule's files."""
    Mirror.root, Mirror.unpacked = os.path.join(tempfile.gettempdir(), "root"), str(trees)
    idle.append(StartUpTape())
    steps = Steps(_cannot_watch, is_replay=True)
    steps.watch_all()
    return steps


def set_variables(recorded: Mapping[str, str]) -> None:
    for name, value in recorded.items():
        os.environ[name] = mirrored(value)


def mirrored(text: str) -> str:
    """A library that reads a sealed file from C needs its real path."""
    return Mirror.of(text) if text.startswith("/") and os.path.isfile(Mirror.of(text)) else text


def judged(answer: Result, report: Mapping[str, Any]) -> Result:
    """A decision's result, given that of its answer. A step that differs comes first, since it is the cause."""
    if difference := report["difference"]:
        step = difference["step"]
        return Result(
            "diverged",
            _DIFFERENCES[difference["why"]].format(int(step["number"])),
            candidates=tuple(difference["texts"]),
            differences=answer.differences,
            code=Reason.STEP_DIFFERS,
            step=step,
        )
    if report["is_rounded"] and answer.outcome == "exact":
        reason = "a model's numbers differ by rounding"
        code = Reason.ROUNDING if answer.differences else Reason.THREADS
        return replace(answer, outcome="within_tolerance", reason=reason, code=code)
    return answer


def undetermined(report: Mapping[str, Any]) -> Result | None:
    """For a comparison: the result of a decision whose new path needs a step that was never recorded."""
    if not (difference := report["difference"]) or difference["why"] != "unrecorded":
        return None
    why = "its new path needs a step that was never recorded"
    return Result("not_replayable", why, code=Reason.UNDETERMINED, step=difference["step"])
