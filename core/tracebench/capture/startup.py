"""Turns autologging on from the environment. `tracebench.pth` imports this as Python starts, if a variable asks for it.

Nothing heavy is imported until the job imports a tracker or a model library.
"""

import logging
import os
import sys
from collections.abc import Callable
from typing import Any

from tracebench.process.early_reads import EarlyReads
from tracebench.process.exit_notice import ExitNotice
from tracebench.process.patches import Patches
from tracebench.process.plugins import plugins
from tracebench.process.session import SessionState


class _StartUpPatches(SessionState):
    def __init__(self) -> None:
        self.imports, self.clock = Patches(), Patches()


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "true", "yes", "on")


def _is_asked() -> bool:
    return _is_set("TRACEBENCH_AUTOLOG") or bool(os.environ.get("TRACEBENCH_PARENTS"))


def autolog_if_asked(_: object = None) -> None:
    """Start autologging if the user or a parent process asked for it. A failure only warns, since we are in an import."""
    # Run only once, or MLflow would list our imports among the requirements of a model that it loads.
    _StartUpPatches.current().imports.undo()
    try:
        if _is_asked():
            from tracebench.capture.job import JobCapture

            JobCapture.current().autolog()
    except Exception as error:
        if _is_set("TRACEBENCH_RAISE_ERRORS"):
            raise
        logging.getLogger("tracebench").warning("TraceBench autologging is off: %s", error)


def _read_clock(run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    read_now = getattr(sys.modules.get("tracebench.steps.clocks"), "read_now", None)
    return read_now(run, None, args, kwargs) if read_now else run(*args, **kwargs)


def wait_for_libraries() -> None:
    """Call `autolog_if_asked` when the job first imports a library that we watch."""
    imports, clock = _StartUpPatches.current().imports, _StartUpPatches.current().clock
    # A class may take `datetime.now` as a field's default before any of those imports, so that is wrapped at once.
    clock.when_imported("datetime", lambda module: clock.wrap(module.datetime, "now", _read_clock))
    clock.hide_from_time_machine()
    if _is_set("TRACEBENCH_AUTOLOG"):
        ExitNotice.current().expect_decisions()
    for name in (*plugins("hooks"), *plugins("instrumentors"), *plugins("steps")):
        imports.when_imported(name, autolog_if_asked)
    if _is_asked() and "tracebench.capture.job" not in sys.modules:
        EarlyReads.current().watch()
