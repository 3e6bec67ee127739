"""The step instrumentors of this process. Each is installed once its library is imported."""

import asyncio
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from tracebench.process.library_versions import require_versions
from tracebench.process.patches import Patches
from tracebench.process.plugins import plugins
from tracebench.source.loaded_files import user_modules
from tracebench.steps import callers, draws, files, outside_access, tape
from tracebench.steps.interface import StepInstrumentor

_STANDARD: dict[str, type[StepInstrumentor]] = {
    "io": files.OpenSteps,
    "os": files.FolderSteps,
    "datetime": draws.DatetimeSteps,
    "time": draws.ClockSteps,
    "random": draws.RandomSteps,
    "uuid": draws.UuidSteps,
    "socket": outside_access.ReachingSteps,
}
_GATHERING = "_ensure_future" if sys.version_info < (3, 12) else "ensure_future"


class Steps:
    """Installs step instrumentors in two stages, so that a job with no decision of its own pays for few of them."""

    def __init__(self, failed: Callable[[str, Exception], None], is_replay: bool = False) -> None:
        self.installed: dict[str, StepInstrumentor] = {}
        self._failed, self._is_replay, self._patches = failed, is_replay, Patches()
        self._stage, self._enders = 0, list[StepInstrumentor]()

    def watch_start_up(self) -> None:
        self._advance(1)

    def watch_all(self) -> None:
        if self._stage < 2:
            self._advance(2)
            self._patches.wrap(ThreadPoolExecutor, "submit", tape.submitting)
            self._patches.wrap(threading.Thread, "start", tape.starting)
            for holder, name in (
                (asyncio, "create_task"),
                (asyncio.tasks, _GATHERING),
                (asyncio.TaskGroup, "create_task"),
            ):
                self._patches.wrap(holder, name, tape.spawning)
            for module in () if self._is_replay else user_modules():
                for name in _STANDARD.keys() & self.installed.keys():
                    self.installed[name].patches.rebind(module)

    def _advance(self, stage: int) -> None:
        if self._stage < stage:
            self._stage = stage
            for name, kind in _STANDARD.items():
                self._install(name, lambda kind=kind: kind, sys.modules[name])  # type: ignore[misc]
            for name, point in plugins("steps").items():
                self._patches.when_imported(name, partial(self._install, name, point.load))

    def _install(self, name: str, load: Callable[[], Any], library: Any) -> None:
        try:
            if name not in self.installed and ((kind := load()).is_early or self._stage > 1):
                callers.ignore(kind.traffic)
                if not self._is_replay:
                    require_versions(kind.versions)
                found = self.installed[name] = kind(name, self._is_replay)
                found.patch(library)
                if kind.ending is not StepInstrumentor.ending:
                    self._enders.append(found)
        except Exception as error:
            self._failed(name, error)

    def described(self, value: object) -> tuple[str, dict[str, Any]] | None:
        """The instrumentor that can make a stand-in for a value, and its description of it."""
        for name, each in list(self.installed.items()):
            if (description := each.describe(value)) is not None:
                return name, description
        return None

    def ending(self, ended: tape.Tape) -> None:
        for each in self._enders:
            each.ending(ended)

    def undo(self) -> None:
        for each in reversed(self.installed.values()):
            each.patches.undo()
        self._patches.undo()
