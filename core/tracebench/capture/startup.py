"""Turns autologging on from the environment. `tracebench.pth` imports this as Python starts, and only if a variable asks.

Nothing heavy is imported until the job imports a tracker or a model library.
"""

import logging
import os
import sys
from collections.abc import Callable
from typing import Any

from tracebench.process.patches import Patches
from tracebench.process.plugins import plugins

_waiting, _clock = Patches(), Patches()


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "true", "yes", "on")


def autolog_if_asked(_: object = None) -> None:
    """A worker is asked by its parent. A fault here would break an import, so it only warns."""
    _waiting.undo()  # Once only: MLflow lists what loading a model imports among that model's requirements.
    try:
        if is_set("TRACEBENCH_AUTOLOG") or os.environ.get("TRACEBENCH_PARENTS"):
            from tracebench.capture.session import current_session

            current_session().autolog()
    except Exception as error:
        if is_set("TRACEBENCH_RAISE_ERRORS"):
            raise
        logging.getLogger("tracebench").warning("TraceBench autologging is off: %s", error)


def _reading_clock(run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    draws = sys.modules.get("tracebench.steps.draws")
    return (
        draws.read_now(run, None, args, kwargs)
        if draws and hasattr(draws, "read_now")
        else run(*args, **kwargs)
    )


def wait_for_libraries() -> None:
    # A class keeps `datetime.now` as a field's default from its definition on, which may come before any of these imports.
    _clock.when_imported("datetime", lambda module: _clock.wrap(module.datetime, "now", _reading_clock))
    _clock.when_imported("time_machine", lambda _: _clock.undo())
    for name in (*plugins("hooks"), *plugins("instrumentors"), *plugins("steps")):
        _waiting.when_imported(name, autolog_if_asked)
