"""Replaying with steps: prepares the clean room's worker, and turns a tape's report into a result."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from traceback import walk_tb
from typing import Any

from tracebench.capsule.format.steps import Trail
from tracebench.capsule.format.verdicts import Reason
from tracebench.process.mode import Mode
from tracebench.process.session import SessionState
from tracebench.replay.interface import NotReplayable, Result
from tracebench.steps.callers import Caller, CallerIndex, line_of
from tracebench.steps.installed import StepInstrumentors
from tracebench.steps.tape import UnrecordedStep
from tracebench.text.safe_text import shorten

_DIFFERENCES = {
    "unrecorded": "step {} differs: the code asked for something that was not recorded",
    "unasked": "step {} differs: it was recorded, and the code did not ask for it",
    "answer": "step {} differs: its model gave another answer",
}


def _cannot_watch(name: str, error: Exception) -> None:
    raise NotReplayable(
        Reason.OTHER_RUNTIME, f"the steps of the installed {name} cannot be answered", repr(error)
    )


class _ReplaySteps(SessionState):
    def __init__(self) -> None:
        self.instrumentors = StepInstrumentors(_cannot_watch)


def answer_steps(capsule_folder: Path) -> StepInstrumentors:
    """Patch this worker so that from now on no step runs live."""
    Mode.current().start_answering_steps(capsule_folder)
    (instrumentors := _ReplaySteps.current().instrumentors).install_all()
    return instrumentors


def set_variables(recorded: Mapping[str, str]) -> None:
    for name, value in recorded.items():
        os.environ[name] = mirrored(value)


def mirrored(text: str) -> str:
    """If a string is the path of a sealed file, return its path in the mirror, since C code cannot be redirected."""
    mirror = Mode.current().mirror_path(text)
    return mirror if text.startswith("/") and os.path.isfile(mirror) else text


def judged(answer: Result, report: Mapping[str, Any]) -> Result:
    """Combine the answer's result with the tape's report. A step that differs comes first, since it is the cause."""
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


def first_error(error: BaseException | None, trail: Trail, report: Mapping[str, Any]) -> list[str] | None:
    """Return the class and the details of an error that is the first cause of a divergence, if the code raised one.

    A step that differed before the error is the cause instead. A step that the error cut off is only a consequence, and
    so is one that its handler asked for.
    """
    difference = report["difference"]
    if isinstance(error, UnrecordedStep):
        is_new = difference and all(step.name != difference["step"]["name"] for step in trail.steps)
        # A recorded step's error was handled in the recorded run too.
        error = error.__context__ if is_new and not any(step.error for step in trail.steps) else None
    elif difference["why"] != "unasked" if difference else trail.ending == "raised":
        error = None
    if not isinstance(error, Exception | SystemExit):
        return None
    kind_of, details = CallerIndex.current().kind_of, shorten(repr(error), 200)
    for frame, number in reversed(list(walk_tb(error.__traceback__))):
        if kind_of(frame) is Caller.USER:
            return [type(error).__name__, f"{details} at {line_of(frame).file}:{number}"]
    return [type(error).__name__, details]


def raised(answer: Result, name: str, details: str) -> Result:
    """Blame a divergence on the error that `first_error` found. Its details may quote a payload."""
    return Result("diverged", f"the code raised {name}", differences=answer.differences, private=details)


def undetermined(report: Mapping[str, Any]) -> Result | None:
    """For `compare`, return the result of a decision whose new path needs a step that was never recorded."""
    if not (difference := report["difference"]) or difference["why"] != "unrecorded":
        return None
    why = "its new path needs a step that was never recorded"
    return Result("not_replayable", why, code=Reason.UNDETERMINED, step=difference["step"])
