"""The process's capture session.

It connects instrumentors, which see calls, to trackers, which know the runs.
"""

import atexit
import os
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, partial
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from packaging.requirements import Requirement

from tracebench import versions
from tracebench.capsule.write.faults import Faults
from tracebench.capture.calls import CallWriter, is_inside_call, outermost_call
from tracebench.capture.interface import Instrumentor, JobRun, ModelInstrumentor, TrackerHooks
from tracebench.capture.patching import Patches
from tracebench.capture.pins import Pin, Pins
from tracebench.capture.predictions import Prediction
from tracebench.capture.runs import WatchedRun, within
from tracebench.config import Settings, load_settings
from tracebench.errors import BadInput
from tracebench.evidence.record import Component
from tracebench.parallel import wait_for_workers
from tracebench.plugins import plugins, tensor_libraries

_for_child: ContextVar[WatchedRun | None] = ContextVar("tracebench_for_child", default=None)


class Session:
    """All the capture state of this process. Get it from `current_session()`."""

    def __init__(self) -> None:
        self.faults, self.pins = Faults(False), Pins()
        self.seeds: dict[str, str] = {}
        """The last seed that the job gave to each seeding function."""
        self._settings: Settings | None = None
        self.patches, self._lock = Patches(), threading.RLock()
        self._hooks: dict[str, TrackerHooks] = {}
        self._instrumentors: dict[str, Instrumentor] = {}
        self._runs: dict[Hashable, WatchedRun] = {}
        self._last_tracker: str | None = None
        self._outside: WatchedRun | None = None
        """Takes the decisions that are made outside any run. In a forked worker it is the parent's run."""
        self._unseen: set[Hashable] = set()
        """Runs with calls that we cannot count. `None` marks such calls outside a run: all later runs are then incomplete."""
        with suppress(BadInput):  # It is reported when a run needs the settings.
            self.faults.raise_errors = self.settings.raise_errors

    @property
    def settings(self) -> Settings:
        """The settings from when autologging began, or the current ones if it has not."""
        return self._settings or load_settings()

    def autolog(self) -> None:
        """Install every tracker's hooks now, and each instrumentor once its library is imported."""
        if self._settings:
            return
        hooks = {name: point.load()(name) for name, point in plugins("hooks").items()}
        if any(each.is_trackers_process() for each in hooks.values()):
            return
        self._settings, self._hooks = load_settings(), hooks
        atexit.register(self._exiting)
        for each in hooks.values():
            each.install(self)
        seeders = {name: library.SEEDER for name, library in tensor_libraries().items()}
        for module, name in {"random": "seed", "numpy.random": "seed", **seeders}.items():
            self.patches.when_imported(module, partial(self._watch_seeder, name))
        for name in plugins("instrumentors"):
            self.patches.when_imported(name, partial(self._imported, name))

    def stop(self) -> None:
        """Finish as the process's exit would, and undo every patch."""
        atexit.unregister(self._exiting)
        self._end_runs()
        self.patches.undo()
        for each in (*self._hooks.values(), *self._instrumentors.values()):
            each.uninstall()
        current_session.cache_clear()

    def instrumentor(self, name: str) -> Any:
        """A library's instrumentor, installed now if it was not."""
        if name not in self._instrumentors:
            found = plugins("instrumentors")[name].load()(name)
            _require_version(found.versions)
            self._instrumentors[name] = found
            found.install(self)
        return self._instrumentors[name]

    def _imported(self, name: str, module: object) -> None:
        try:
            self.instrumentor(name)
        except Exception as error:
            self._unseen.add(None)
            self.faults.report(f"watch {name.partition('.')[0]}", error, always=True)

    def _watch_seeder(self, name: str, module: Any) -> None:
        def seeding(original: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            seed, function = next(iter((*args, *kwargs.values())), None), f"{module.__name__}.{name}"
            if hasattr(seed, "__index__") and getattr(seed, "ndim", 0) == 0:
                self.seeds[function] = str(seed)
            else:
                self.seeds.pop(function, None)
            return result

        self.patches.wrap(module, name, seeding)

    def _active(self) -> JobRun | None:
        return next(filter(None, (each.active_run() for each in self._hooks.values())), None)

    def active_key(self) -> Hashable:
        """The key of the run that this thread logs to, or None."""
        return job.key if (job := self._active()) else None

    def watch(self, job: JobRun) -> WatchedRun:
        """Return the run's `WatchedRun`, starting its recording if needed."""
        with self._lock:
            self._last_tracker = job.tracker
            if self._outside and self._outside.job and self._outside.job.key == job.key:
                return self._outside
            if job.key not in self._runs:
                self._runs[job.key] = WatchedRun(job, self.settings, self.faults)
            return self._runs[job.key]

    def is_watching(self, job: JobRun) -> bool:
        """Whether this process has yet to finish the run."""
        return job.key in self._runs

    def _current(self) -> WatchedRun:
        if job := self._active():
            return self.watch(job)
        with self._lock:
            if self._outside is None:
                asked = (each for name, each in self._hooks.items() if self._last_tracker in (None, name))
                with self.faults.guard("open a run for these decisions, so they stay in the local store"):
                    job = next(filter(None, (each.open_run() for each in asked)), None)
                self._outside = self._runs[job.key if job else None] = WatchedRun(
                    job, self.settings, self.faults
                )
            return self._outside

    def writer(self) -> CallWriter:
        """Return the writer for a call made now: the active run's, or else that of a run that we open."""
        return self._current().calls

    def predict(
        self,
        model: Any,
        method: str,
        run: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        library: ModelInstrumentor | None = None,
    ) -> Any:
        """Run a model's call, and record a decision for each row. Without a `library`, only a pinned model is recorded."""
        with outermost_call() as is_outermost:
            if not is_outermost or not (library or self.pins.of_model(model)):
                return run(*args, **kwargs)
            prediction: Prediction | Exception
            try:
                prediction = Prediction(self._pin(model, library), method, args, kwargs)
            except Exception as error:
                prediction = error
            result = run(*args, **kwargs)
        with self.faults.guard("record a prediction"):
            writer = self.writer()
            try:
                if isinstance(prediction, Exception):
                    raise prediction
                prompts = [
                    each for each in self.pins.of_run(self.active_key()) if each.component is Component.PROMPT
                ]
                prediction.record(writer, result, prompts, self.settings.subject_column)
            except Exception as error:
                writer.run.drop(1 if isinstance(prediction, Exception) else prediction.size, error)
        return result

    def _pin(self, model: Any, library: ModelInstrumentor | None) -> Pin:
        state = library.state(model) if library else None
        if pin := self.pins.of_model(model, state):
            return pin
        assert library
        call = {"schema": versions.newest(versions.MODEL_CALL), "library": library.name}
        part = self.pins.store_snapshot(model, library.snapshot)
        return self.pins.attach(model, Pin(Component.MODEL, part, signals=library.signals, call=call), state)

    def count_unseen(self, why: str) -> None:
        """Show a gap in the active run, for calls that happen and that we cannot count."""
        with self.faults.guard("count a call that is not recorded"):
            if not is_inside_call():
                self._unseen.add(self.active_key())
                self.faults.report("count every decision", why)

    def finish(self, job: JobRun) -> None:
        """Seal, audit and attach a run that has ended. The job waits no longer than the settings allow."""

        def work() -> None:
            with self._lock:
                watched = self._runs.pop(job.key, None) or WatchedRun(job, self.settings, self.faults)
                self._outside = None if watched is self._outside else self._outside
                pins, has_unseen_calls = (
                    self.pins.of_run(job.key),
                    not self._unseen.isdisjoint((job.key, None)),
                )
                self._unseen.discard(job.key)
                self.pins.loaded = {
                    key: each for key, each in self.pins.loaded.items() if each.run != job.key
                }
            watched.finish(job, pins, dict(self.seeds), has_unseen_calls)

        with self.faults.guard("seal and audit the run"):
            run = job.describe()
            within(self.settings.finish_seconds, work, run.locator or run.identity.id)

    def _exiting(self) -> None:
        wait_for_workers()
        self._end_runs()

    def _end_runs(self) -> None:
        for hooks in self._hooks.values():
            with self.faults.guard("seal and audit the run"):
                hooks.exiting()
        for watched in list(self._runs.values()):
            with self.faults.guard("seal and audit the run"):
                if watched.job:
                    watched.job.end() if watched is self._outside else self.finish(watched.job)
        for watched in list(self._runs.values()):
            watched.writer.close()
        self.pins.release()

    def before_fork(self) -> None:
        """Choose the recording for a forked worker.

        Workers exit without running hooks, so this process seals it.
        """
        _for_child.set(None)
        with self.faults.guard("prepare for a forked worker"):
            expects_calls = any(
                each.expects_calls for each in (*self._hooks.values(), *self._instrumentors.values())
            )
            _for_child.set(self._current() if expects_calls else self._runs.get(self.active_key()))

    def after_fork(self) -> None:
        self._lock, self._runs, self._outside = threading.RLock(), {}, _for_child.get()


def _require_version(requirement: str) -> None:
    with suppress(PackageNotFoundError):  # A build under another name, or a copy that is not installed.
        if requirement and not (wanted := Requirement(requirement)).specifier.contains(
            found := version(wanted.name), True
        ):
            raise BadInput(f"it is version {found}, and {wanted} is supported")


@cache
def current_session() -> Session:
    return Session()


os.register_at_fork(
    before=lambda: current_session().before_fork(), after_in_child=lambda: current_session().after_fork()
)
