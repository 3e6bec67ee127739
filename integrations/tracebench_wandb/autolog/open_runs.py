"""The W&B runs that are being watched. With `reinit="create_new"` there are several, and `wandb.run` is none of them."""

from typing import Any

from tracebench.adapter.trackers import ActiveRun
from tracebench.process.session import SessionState


class OpenRuns(SessionState):
    """Maps each of the SDK's `Run` objects to our view of it, until the run ends."""

    def __init__(self) -> None:
        self.jobs: dict[Any, ActiveRun] = {}
