"""What a replayer provides. Core finds them in the entry-point group `tracebench.replayers`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, NamedTuple

from tracebench.capsule.format.verdicts import Outcome
from tracebench.errors import TraceBenchError
from tracebench.evidence.record import Component


class NotReplayable(TraceBenchError):
    """The message is the reason. It goes into the attached verdict, so it quotes no payload."""


class Options(NamedTuple):
    device: str | None = None
    dtype: str | None = None
    trust_code: bool = False


class Member(NamedTuple):
    request: Any
    output: Any
    detail: Any


@dataclass(frozen=True)
class Result:
    outcome: Outcome
    reason: str | None = None
    position: int | None = None
    """Of the first differing token."""
    margin: float | None = None
    """How far apart the two candidates are there, in logits."""
    candidates: tuple[str, str] | None = None
    """Recorded and replayed. They are payload: shown to whoever replays, and never attached."""
    output: Any = None
    differences: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    """What was and was not checked."""


Artifacts = Callable[[Component], Path]
"""A folder with checked copies of a component's files. The same files always get the same folder."""


class Replayer(ABC):
    def __init__(self, options: Options) -> None:
        self.options = options

    @abstractmethod
    def replay(self, artifacts: Artifacts, batch: Sequence[Member]) -> list[Result]:
        """Run one whole batch, and give a result for each member. Raises NotReplayable."""


def load_replayer(name: str, options: Options) -> Replayer:
    for point in entry_points(group="tracebench.replayers", name=name):
        replayer: Replayer = point.load()(options)
        return replayer
    raise NotReplayable(f"no replayer called '{name}' is installed")
