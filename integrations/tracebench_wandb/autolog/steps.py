"""Keeps W&B's own traffic out of a decision's steps, and stops a replay from logging."""

import os
from typing import Any

from tracebench.adapter.steps import StepInstrumentor
from tracebench_wandb.supported import WANDB


class WandbSteps(StepInstrumentor):
    """Of a W&B run object, only its id, name and config are recorded."""

    versions = WANDB
    uses_sockets = True
    ignored_modules = ("wandb", "weave", "tracebench_wandb")

    def patch(self, library: Any) -> None:
        self._library = library
        if self.is_replay:
            os.environ["WANDB_MODE"] = "disabled"
            self.patches.wrap(library, "log", lambda *_: None)

    def describe(self, value: Any) -> dict[str, Any] | None:
        kind = type(value).__name__ if type(value).__module__.startswith("wandb.") else None
        if kind == "Run":
            return {"id": value.id, "name": value.name, "config": value.config}
        return {"config": tuple(value.as_dict().items())} if kind == "Config" else None

    def stand_in(self, description: dict[str, Any]) -> Any:
        if "id" in description:
            return self._library.init(mode="disabled", **description)
        (config := self._library.Config()).update(dict(description.get("config", ())))
        return config
