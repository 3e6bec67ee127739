"""The entry point that `import mlflow` loads. Unless it is enabled, it imports nothing and does nothing."""

import os
import sys
from typing import Any


def installed_hooks() -> Any:
    """Return MLflow's hooks if autologging is on. Until it is, their module is not imported."""
    find = getattr(sys.modules.get("tracebench_mlflow.autolog.hooks"), "installed_hooks", None)
    return find and find()


class ContextProvider:
    """An MLflow run context provider, which turns autologging on.

    It is the only kind of plugin that MLflow loads before any model.
    """

    def __init__(self) -> None:
        if os.environ.get("TRACEBENCH_AUTOLOG", "0") not in (
            "",
            "0",
        ):  # An install with no `.pth` file relies on this.
            from tracebench.adapter.trackers import autolog_if_asked

            autolog_if_asked()

    def in_context(self) -> bool:
        return installed_hooks() is not None

    def tags(self) -> dict[str, str]:
        return dict(installed_hooks().start_tags())
