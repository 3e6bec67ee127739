"""The entry point that `import mlflow` loads. Unless it is enabled, it imports nothing and does nothing."""

import os
from typing import Any

hooks: Any = None
"""Set once autologging is on."""


class ContextProvider:
    """An MLflow run context provider, which turns autologging on.

    It is the only kind of plugin that MLflow loads before any model.
    """

    def __init__(self) -> None:
        if os.environ.get("TRACEBENCH_AUTOLOG", "0") not in (
            "",
            "0",
        ):  # An install with no `.pth` file relies on this.
            from tracebench.adapter.startup import autolog_if_asked

            autolog_if_asked()

    def in_context(self) -> bool:
        return hooks is not None

    def tags(self) -> dict[str, str]:
        return dict(hooks.start_tags())
