"""Capture in this job: turns autologging on, installs each instrumentor, and holds the objects that they share."""

import atexit
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from tracebench.capsule.write.faults import Faults
from tracebench.capture.interface import Instrumentor, ModelKind, TrackerHooks
from tracebench.capture.job_runs import JobRuns
from tracebench.capture.load_uses import LoadUses
from tracebench.capture.pins import Pins
from tracebench.capture.uncounted import AS_A_DECISION, at_users_line, tensor_rows, unwatched_library
from tracebench.errors import BadInput
from tracebench.process.activity import note_call
from tracebench.process.exit_notice import ExitNotice
from tracebench.process.library_versions import Unsupported, require_versions
from tracebench.process.mode import Mode
from tracebench.process.parallel import wait_for_workers
from tracebench.process.patches import Patches
from tracebench.process.plugins import plugins, tensor_libraries
from tracebench.process.session import SessionState
from tracebench.process.termination import Termination
from tracebench.settings.config import Settings, load_settings
from tracebench.steps.context import is_called_from, is_inside_call, open_position
from tracebench.steps.installed import StepInstrumentors

_CLUSTER_PACKAGES = {"pyspark", "dask", "distributed", "ray"}


class JobCapture(SessionState):
    """Connects instrumentors, which see calls, to `runs`, which knows the run that each call belongs to."""

    def __init__(self) -> None:
        self.faults, self.patches = Faults(False), Patches()
        self.pins = Pins(self.faults)
        self.loads = LoadUses(self.pins)
        self.runs = JobRuns(lambda: self.settings, self.faults, self.pins)
        self.steps = StepInstrumentors(self._warn_unwatched)
        self.has_decisions = False
        """Whether the job has defined a decision function, which a forked worker might call."""
        self._autolog_settings: Settings | None = None
        self._is_watching_models = False
        self._instrumentors: dict[str, Instrumentor] = {}
        with suppress(BadInput):  # Bad settings are reported when a run needs them.
            self.faults.raise_errors = self.settings.raise_errors

    @property
    def settings(self) -> Settings:
        """The settings from when autologging began, or the current ones if it has not."""
        return self._autolog_settings or load_settings()

    @property
    def is_autologging(self) -> bool:
        return self._autolog_settings is not None

    def autolog(self) -> None:
        """Install every tracker's hooks now, and each instrumentor once its library is imported."""
        if self.is_autologging or Mode.current().is_replay:
            return
        trackers = {name: entry_point.load()(name) for name, entry_point in plugins("hooks").items()}
        if any(hooks.is_trackers_process() for hooks in trackers.values()):
            ExitNotice.current().stop()
            return
        self._autolog_settings = load_settings()
        ExitNotice.current().expect_decisions()
        atexit.register(self._on_exit)
        if self._autolog_settings.prove:
            Termination.current().watch()
        self.runs.use_trackers(list(trackers), list(filter(self._is_supported, trackers.values())))
        self.steps.install_early()
        seeders = {name: library.SEEDER for name, library in tensor_libraries().items()}
        for module, name in {"random": "seed", "numpy.random": "seed", **seeders}.items():
            self.patches.when_imported(module, partial(self._watch_seeder, name))
        self.watch_models()

    def _is_supported(self, hooks: TrackerHooks) -> bool:
        """An unsupported version of a tracker is reported only if the job imports that tracker."""
        try:
            require_versions(hooks.versions)
        except Unsupported as error:
            self.patches.when_imported(hooks.name, partial(self._on_unsupported_tracker, hooks.name, error))
            return False
        return True

    def _on_unsupported_tracker(self, name: str, error: Unsupported, _: object) -> None:
        self.runs.note_tracker_import(name)
        self._stay_off(name, error)

    def watch_models(self) -> None:
        if not self._is_watching_models:
            self._is_watching_models = True
            for name in plugins("instrumentors"):
                self.patches.when_imported(name, partial(self._on_library_import, name))

    def watch_decisions(self) -> None:
        """Watch models and steps. Without autologging, nothing outside a decision is recorded."""
        self.watch_models()
        self.steps.install_all()

    def instrumentor(self, name: str) -> Any:
        """Return a library's instrumentor, installing it if needed."""
        if name not in self._instrumentors:
            instrumentor = plugins("instrumentors")[name].load()(name)
            require_versions(instrumentor.versions)
            self._instrumentors[name] = instrumentor
            instrumentor.patch()
        return self._instrumentors[name]

    def instrumentors(self) -> list[Instrumentor]:
        return [*self.runs.hooks.values(), *self._instrumentors.values()]

    def kind_of(self, value: object) -> ModelKind | None:
        """Return the value's kind, if it is a model of a watched library."""
        return next(filter(None, (each.kind_of(value) for each in self.instrumentors())), None)

    def _on_library_import(self, name: str, _: object) -> None:
        try:
            self.instrumentor(name)
        except Exception as error:
            self._stay_off(name, error)

    def _stay_off(self, name: str, error: Exception) -> None:
        """Warn that a library is not watched, and show a gap in every run from now on."""
        self.runs.lose_in_every_run(unwatched_library(name, error))
        self._warn_unwatched(name, error)

    def _warn_unwatched(self, name: str, error: Exception) -> None:
        library = error.library if isinstance(error, Unsupported) else name.partition(".")[0]
        self.faults.report(f"watch {library}", error, always=True)

    def _watch_seeder(self, name: str, module: Any) -> None:
        def set_seed(run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
            result = run(*args, **kwargs)
            seed, function = next(iter((*args, *kwargs.values())), None), f"{module.__name__}.{name}"
            if hasattr(seed, "__index__") and getattr(seed, "ndim", 0) == 0:
                self.runs.seeds[function] = str(seed)
            else:
                self.runs.seeds.pop(function, None)
            return result

        self.patches.wrap(module, name, set_seed)

    def is_training_or_explaining(self) -> bool:
        """Ask the stack, since a library's threads and worker processes would not inherit a context variable."""
        return is_called_from({name for each in self.instrumentors() for name in each.non_deciding_callers})

    def report_uncounted(self, why: str, fix: str = AS_A_DECISION) -> None:
        """Note model calls that we can neither record nor count, in the active run or, outside any, in every later one.

        Both texts are sealed, so they must quote nothing of a request.
        """
        with self.faults.guard("count a call that is not recorded"):
            if self.is_autologging and not (is_inside_call() or open_position()):
                note_call()
                lose = self.runs.lose_in_every_run if self.runs.active_key() is None else self.runs.lose
                lose(at_users_line(why, fix))
                self.faults.report("count every decision", why, advice=f"Fix: {fix}")

    @contextmanager
    def dropping_on_failure(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[None]:
        """Guard the code that finds a writer for a network's call. If that fails, the call's rows count as dropped."""
        try:
            yield
        except Exception as error:
            note_call()
            self.runs.lose(tensor_rows(args, kwargs))
            self.faults.report("record a decision", error)

    def on_pickle(self, run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
        """A wrapper for the method that pickles a model. Workers on this machine are watched, but a cluster's are not."""
        if is_called_from(_CLUSTER_PACKAGES):
            self.report_uncounted(
                "a model was sent to a cluster, where its calls are not seen",
                "call the model on this machine, or load it in each worker under TRACEBENCH_AUTOLOG=1",
            )
        return run(*args, **kwargs)

    def _on_exit(self) -> None:
        wait_for_workers()
        self.runs.close_all()

    def before_fork(self) -> None:
        """A service loads its model and then forks. Outside any run, its workers share one that this process seals."""
        with self.faults.guard("prepare for a forked worker"):
            expects_calls = self.has_decisions or any(each.expects_calls for each in self.instrumentors())
            if expects_calls and not is_called_from({"subprocess"}):
                self.runs.prepare_for_worker()

    def after_fork(self) -> None:
        self.runs.after_fork()

    def stop(self) -> None:
        atexit.unregister(self._on_exit)
        self.runs.close_all()
        self.steps.undo()
        self.patches.undo()
        for instrumentor in self.instrumentors():
            instrumentor.patches.undo()
