"""The step instrumentors of this process. Each is installed once its library is imported."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from tracebench.process.bindings import rebind
from tracebench.process.library_versions import require_versions
from tracebench.process.mode import Mode
from tracebench.process.patches import Patches
from tracebench.process.plugins import plugins
from tracebench.source.loaded_files import user_modules
from tracebench.steps import clocks, draws, files, folders, hand_offs, outside_access
from tracebench.steps.audit_hook import CoveredEvents
from tracebench.steps.callers import CallerIndex
from tracebench.steps.concurrency import follow_tasks, follow_threads
from tracebench.steps.interface import StepInstrumentor
from tracebench.steps.replaced_patches import PatchCheck
from tracebench.steps.tape import Tape
from tracebench.text.safe_text import shorten

_STANDARD_LIBRARY: dict[str, type[StepInstrumentor]] = {
    "io": files.OpenSteps,
    "os": folders.FolderSteps,
    "datetime": clocks.DatetimeSteps,
    "time": clocks.ClockSteps,
    "random": draws.RandomSteps,
    "uuid": draws.UuidSteps,
    "socket": outside_access.OutsideAccessSteps,
    "platform": outside_access.MachineSteps,
    "queue": hand_offs.HandOffSteps,
}
_RESTORE_PATCH = (
    "undo that replacement while the job decides, or make it with a wrapper that calls the original"
)


class StepInstrumentors:
    """Installs the early instrumentors when autologging begins, and the rest only if the job defines a decision."""

    def __init__(self, on_failure: Callable[[str, Exception], None]) -> None:
        self.installed: dict[str, StepInstrumentor] = {}
        self._on_failure, self._patches = on_failure, Patches()
        self._has_early = self._has_all = False
        self._unwatched_packages: set[str] = set()
        self._with_end_hook: list[StepInstrumentor] = []
        self._patch_check: tuple[object, PatchCheck] = None, PatchCheck(())

    def install_early(self) -> None:
        if not self._has_early:
            self._install_when_imported()

    def install_all(self) -> None:
        if self._has_all:
            return
        self._has_all = True
        self._install_when_imported()
        follow_tasks(self._patches)
        if not Mode.current().answers_steps:
            patches = [self.installed[name].patches for name in _STANDARD_LIBRARY if name in self.installed]
            for module in user_modules():
                rebind(module, patches)

    def _install_when_imported(self) -> None:
        if not self._has_early:
            self._has_early = True
            follow_threads(self._patches)
        for name in _STANDARD_LIBRARY:
            self._install(name, partial(_STANDARD_LIBRARY.get, name), sys.modules[name])
        for name, entry_point in plugins("steps").items():
            self._patches.when_imported(name, partial(self._install, name, entry_point.load))

    def _install(self, name: str, load_class: Callable[[], Any], library: Any) -> None:
        cls: Any = None
        try:
            if name in self.installed:
                return
            CallerIndex.current().ignore((cls := load_class()).ignored_modules)
            if not (cls.is_early or self._has_all):
                return
            if not (instrumentor := cls(name)).is_replay:
                require_versions(cls.versions)
            self.installed[name] = instrumentor
            instrumentor.patch(library)
            CoveredEvents.current().names.update(cls.covered_events)
            if cls.on_decision_end is not StepInstrumentor.on_decision_end:
                self._with_end_hook.append(instrumentor)
        except Exception as error:
            if not (cls and cls.uses_sockets):
                self._unwatched_packages.add(name.partition(".")[0])
            self._on_failure(name, error)

    def describe(self, value: object) -> tuple[str, dict[str, Any]] | None:
        """Return the name of the instrumentor that can make a stand-in for a value, and its description of the value."""
        for name, instrumentor in list(self.installed.items()):
            if (description := instrumentor.describe(value)) is not None:
                return name, description
        return None

    def report_replaced_patches(self, tape: Tape) -> None:
        """A call may have gone past a patch that another library replaced. Sockets would show that, so theirs are left out."""
        if self._patch_check[0] != (version := (len(sys.modules), len(self.installed))):
            unseen = (each for each in list(self.installed.values()) if not each.uses_sockets)
            self._patch_check = (
                version,
                PatchCheck(place for each in unseen for place in each.patches.wrapped()),
            )
        if names := self._patch_check[1].replaced():
            listed = shorten(", ".join(names), 100)
            tape.gap(
                f"any call of a function that other code has replaced: {listed}", _RESTORE_PATCH, blocks=False
            )

    def on_decision_end(self, tape: Tape) -> None:
        self.report_replaced_patches(tape)
        for package in sorted(self._unwatched_packages):
            tape.gap(
                f"any use of {package}, whose installed version is not supported",
                "install a version that the job's log names as supported",
                blocks=False,
            )
        for instrumentor in self._with_end_hook:
            instrumentor.on_decision_end(tape)

    def undo(self) -> None:
        for instrumentor in reversed(self.installed.values()):
            instrumentor.patches.undo()
        self._patches.undo()
