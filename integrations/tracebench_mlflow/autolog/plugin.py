"""The entry point that `import mlflow` loads. Unless it is enabled, it imports nothing and does nothing."""

import logging
import os
from typing import Any

hooks: Any = None
"""Set once autologging is on."""


class ContextProvider:
    """An MLflow run context provider, which turns autologging on.

    It is the only kind of plugin that MLflow loads before any model.
    """

    def __init__(self) -> None:
        if _is_set("TRACEBENCH_AUTOLOG"):
            try:
                import tracebench

                tracebench.autolog()
            except Exception as error:  # It would break `import mlflow`.
                if _is_set("TRACEBENCH_RAISE_ERRORS"):
                    raise
                logging.getLogger("tracebench").warning("TraceBench autologging is off: %s", error)

    def in_context(self) -> bool:
        return hooks is not None

    def tags(self) -> dict[str, str]:
        return dict(hooks.start_tags())


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "true", "yes", "on")
