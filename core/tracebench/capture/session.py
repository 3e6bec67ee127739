"""The process's capture session.

It connects instrumentors, which see calls, to trackers, which know the runs.
"""

import atexit
import os
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from typing import Any

from tracebench.capsule.write.faults import Faults
from tracebench.capsule.write.recorder import open_writers
from tracebench.capsule.write.registry import seal_follow_ups
from tracebench.capture.calls import (
    CallWriter,
    is_called_from,
    is_inside_call,
    starting,
    submitting,
)
from tracebench.capture.interface import Instrumentor, JobRun, TrackerHooks
from tracebench.capture.models import Models
from tracebench.capture.pins import Pin, Pins
from tracebench.capture.runs import WatchedRun, within
from tracebench.capture.traces import JobTraces, seen_by
from tracebench.capture.untracked import UntrackedJob
from tracebench.capture.workers import Workers
from tracebench.errors import BadInput
from tracebench.process.library_versions import Unsupported, require_versions
from tracebench.process.parallel import wait_for_workers
from tracebench.process.patches import Patches
from tracebench.process.plugins import plugins, tensor_libraries
from tracebench.settings.config import Settings, load_settings
from tracebench.steps.installed import Steps
from tracebench.steps.tape import open_position
from tracebench.trackers.runs import ActiveRun

_CLUSTERS = {"pyspark", "dask", "distributed", "ray"}


class Session:
    """All the capture state of this process. Get it from `current_session()`."""

    def __init__(self) -> None:
        self.faults, self.pins = Faults(False), Pins()
        self._workers = Workers()
        self._untracked = UntrackedJob(self._workers.untracked_name)
        self._is_untracked = False
        """Whether the trackers were asked for a run outside any, and none opened one."""
        self.seeds: dict[str, str] = {}
        """The last seed that the job gave to each seeding function."""
        self.traces = self._new_traces()
        self._settings: Settings | None = None
        self.patches, self._lock = Patches(), threading.RLock()
        self.steps = Steps(self._cannot_watch)
        self.models = Models(self)
        self.predict, self.stream, self.pin = self.models.predict, self.models.stream, self.models.pin
        self._is_watching_models = False
        self._hooks: dict[str, TrackerHooks] = {}
        self._trackers: tuple[str, ...] = ()
        """The names of all trackers, also those whose hooks stay off."""
        self._instrumentors: dict[str, Instrumentor] = {}
        self._runs: dict[Hashable, WatchedRun] = {}
        self._open: dict[Hashable, JobRun] = {}
        """The runs that have started and not ended."""
        self._called: set[Hashable] = set()
        """The runs and the URIs of which the trackers' `calling` has been told."""
        self._parents: set[Hashable] = set()
        """In a forked worker, the keys of the runs that its parent had open."""
        self._last_tracker: str | None = None
        self._outside: WatchedRun | None = None
        """Takes the decisions that are made outside any run."""
        self._unseen: set[Hashable] = set()
        """Runs with calls that we cannot count. `None` marks such calls outside a run: all later runs are then incomplete."""
        self._with_gap: set[CallWriter] = set()
        """The recordings in parents' runs that show the gap for those calls."""
        self._finalized: int | None = None
        self.has_decisions = False
        """Whether the job has defined a decision, which a forked worker might make."""
        with suppress(BadInput):  # It is reported when a run needs the settings.
            self.faults.raise_errors = self.settings.raise_errors

    def _new_traces(self) -> JobTraces:
        return JobTraces(
            self.pins, self.seeds, lambda: self.writer().run, lambda run: run not in self._parents
        )

    @property
    def settings(self) -> Settings:
        """The settings from when autologging began, or the current ones if it has not."""
        return self._settings or load_settings()

    def autolog(self) -> None:
        """Install every tracker's hooks now, and each instrumentor once its library is imported."""
        if self._settings or "TRACEBENCH_REPLAYING" in os.environ:  # A replay's own calls are no decisions.
            return
        hooks = {name: point.load()(name) for name, point in plugins("hooks").items()}
        if any(each.is_trackers_process() for each in hooks.values()):
            return
        self._settings, self._trackers = load_settings(), tuple(hooks)
        atexit.register(self._exiting)
        self._workers.announce()
        supported = {name: each for name, each in hooks.items() if self._is_supported(each)}
        self._hooks = supported
        for each in supported.values():
            each.install(self)
        self.steps.watch_start_up()
        seeders = {name: library.SEEDER for name, library in tensor_libraries().items()}
        for module, name in {"random": "seed", "numpy.random": "seed", **seeders}.items():
            self.patches.when_imported(module, partial(self._watch_seeder, name))
        self.watch_models()

    def _is_supported(self, hooks: TrackerHooks) -> bool:
        """A tracker of another version matters only once the job imports it."""
        try:
            require_versions(hooks.versions)
        except Unsupported as error:
            self.patches.when_imported(hooks.name, partial(self._tracker_imported, hooks.name, error))
            return False
        return True

    def _tracker_imported(self, name: str, error: Unsupported, module: object) -> None:
        self.imported(name)
        self._stay_off(name, error)

    @property
    def is_autologging(self) -> bool:
        return self._settings is not None

    def watch_models(self) -> None:
        if not self._is_watching_models:
            self._is_watching_models = True
            self.patches.wrap(ThreadPoolExecutor, "submit", submitting)
            self.patches.wrap(threading.Thread, "start", starting)
            for name in plugins("instrumentors"):
                self.patches.when_imported(name, partial(self._imported, name))

    def watch_decisions(self) -> None:
        """Watch all that a whole decision may do. Without autologging, nothing outside a decision is recorded."""
        self.watch_models()
        self.steps.watch_all()

    def watchers(self) -> list[Instrumentor]:
        return [*self._hooks.values(), *self._instrumentors.values()]

    def stop(self) -> None:
        """Finish as the process's exit would, and undo every patch."""
        atexit.unregister(self._exiting)
        self._end_runs()
        self.steps.undo()
        self.patches.undo()
        for each in self.watchers():
            each.uninstall()
        current_session.cache_clear()

    def instrumentor(self, name: str) -> Any:
        """A library's instrumentor, installed now if it was not."""
        if name not in self._instrumentors:
            found = plugins("instrumentors")[name].load()(name)
            require_versions(found.versions)
            self._instrumentors[name] = found
            found.install(self)
        return self._instrumentors[name]

    def _imported(self, name: str, module: object) -> None:
        try:
            self.instrumentor(name)
        except Exception as error:
            self._stay_off(name, error)

    def _stay_off(self, name: str, error: Exception) -> None:
        """Warn that a library is not watched, and show a gap in every run from now on."""
        self._unseen.add(None)
        self._cannot_watch(name, error)
        with self.faults.guard("show the gap in a parent's run"):
            self._guest()

    def _cannot_watch(self, name: str, error: Exception) -> None:
        library = error.library if isinstance(error, Unsupported) else name.partition(".")[0]
        self.faults.report(f"watch {library}", error, always=True)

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

    def started(self, job: JobRun) -> None:
        """A run has begun, and the job's workers record into it from now on."""
        with self.faults.guard("tell workers of the run"):
            self._open[job.key], self._last_tracker, self._is_untracked = job, job.tracker, False
            self._workers.started(job)

    def imported(self, tracker: str) -> None:
        """The job has imported a tracker's library, so no other tracker takes its decisions unasked."""
        with self.faults.guard("tell workers of the tracker"):
            self._workers.note_import(tracker)

    def watch(self, job: JobRun) -> WatchedRun:
        """Return the run's `WatchedRun`, starting its recording if needed."""
        with self._lock:
            if job.key not in self._runs:
                self._runs[job.key] = WatchedRun(job, self.settings, self.faults)
            return self._runs[job.key]

    def is_watching(self, job: JobRun) -> bool:
        """Whether this process has yet to finish the run."""
        return job.key in self._runs

    def _own_run(self) -> JobRun | None:
        """The active run, unless it is that of the parent that forked this process."""
        return job if (job := self._active()) and job.key not in self._parents else None

    def _open_outside(self) -> None:
        """Have the job's tracker open a run for the decisions that are made outside any."""
        with self._lock:
            if self._outside or self._is_untracked:
                return
            job, rivals = None, set(filter(self._workers.has_imported, self._trackers))
            asked = (each for name, each in self._hooks.items() if self._last_tracker in (None, name))
            with self.faults.guard("open a run for these decisions, so they stay in the local store"):
                job = next(filter(None, (each.open_run(bool(rivals - {each.name})) for each in asked)), None)
            self._is_untracked = job is None
            if job:
                self._outside = self.watch(job)
                self.started(job)

    def _guest(self) -> CallWriter | None:
        """This process's recording in a parent's run. It carries the gap for calls that cannot be counted here."""
        guest = self._workers.writer_for_parent(self.settings, self.faults, self._is_untracked)
        if guest and guest not in self._with_gap and not self._unseen.isdisjoint((None, *self._parents)):
            self._with_gap.add(guest)
            guest.run.recording().drop(1)
        return guest

    def writer(self) -> CallWriter:
        """Return the writer for a call made now: the active run's, a parent's, or else that of a run that we open."""
        if job := self._own_run():
            for rival in job.rivals():
                self._unseen.add(rival)
                self.faults.report(
                    "tell whose decisions these are", "several runs are open at once", always=True
                )
            return self.watch(job).calls
        self._end_with_worker()
        if guest := self._guest():
            return guest
        self._open_outside()
        if outside := self._outside:
            return outside.calls
        if guest := self._guest():
            return guest
        self._untracked.say_where()
        return self.watch(self._untracked).calls

    def _end_with_worker(self) -> None:
        """multiprocessing's workers run no `atexit` hook."""
        if self._finalized != os.getpid() and (workers := sys.modules.get("multiprocessing.util")):
            self._finalized = os.getpid()
            workers.Finalize(None, self._end_worker, exitpriority=0)

    def calling(self, run: ActiveRun, pin: Pin) -> None:
        """Tell a run's tracker, once, that a model which was loaded from it makes decisions there."""
        if (key := (run.identity.id, pin.uris)) not in self._called:
            self._called.add(key)
            if hooks := self._hooks.get(run.identity.tracker):
                hooks.calling(run, pin)

    def is_undeciding(self) -> bool:
        """Threads and workers do not inherit the context, so the stack tells whether a library is training or explaining."""
        return is_called_from({name for each in self.watchers() for name in each.undeciding})

    def copying(self) -> None:
        """A model is being pickled. Workers on this machine are watched, and those of a cluster are not."""
        if is_called_from(_CLUSTERS):
            self.count_unseen("a model was sent to a cluster, where its calls are not seen")

    def count_unseen(self, why: str) -> None:
        """Show a gap in the active run, for calls that happen and that we cannot count."""
        with self.faults.guard("count a call that is not recorded"):
            if self.is_autologging and not (is_inside_call() or open_position()):
                self._unseen.add(self.active_key())
                self.faults.report("count every decision", why)
                if self._workers.has_parent():
                    self.writer()  # The parent sees only what is in a worker's recording.

    def finish(self, job: JobRun) -> None:
        """Seal, audit and attach a run that has ended. The job waits no longer than the settings allow."""

        def work() -> None:
            with self._lock:
                watched = self._runs.pop(job.key, None) or WatchedRun(job, self.settings, self.faults)
                self._outside = None if watched is self._outside else self._outside
                pins, has_unseen_calls = (
                    self.pins.periods(job.key),
                    not self._unseen.isdisjoint((job.key, None)),
                )
                self._unseen.discard(job.key)
                self.pins.loaded = {
                    key: each for key, each in self.pins.loaded.items() if each.run != job.key
                }
            self._open.pop(job.key, None)
            with self.faults.guard("tell workers of the run"):
                self._workers.ended(job.key)
            watched.adopt(self._workers.take(watched.writer.run.identity))
            seen = partial(seen_by, watched.writer, self.pins, pins, dict(self.seeds))
            watched.finish(job, list(pins), seen, self.traces.take(job.key), has_unseen_calls)

        if job.key in self._parents:
            return
        with self.faults.guard("seal and audit the run"):
            run = job.describe()
            within(self.settings.finish_seconds, work, run.locator or run.identity.id)

    def _unfinished(self) -> list[JobRun]:
        """The runs that this process has yet to finish, with those in which only its workers have recorded."""
        jobs = {**self._open, **{key: each.job for key, each in list(self._runs.items())}}
        if self._workers.have_recorded(self._untracked.describe().identity):
            self._untracked.say_where()
            jobs[self._untracked.key] = self._untracked
        return list(jobs.values())

    def flush(self) -> None:
        """Seal and attach all that is open, and carry on. The job waits no longer than the settings allow."""
        self._flush(finished=())

    def _flush(self, finished: Sequence[JobRun]) -> None:
        def work() -> None:
            for job in (jobs := self._unfinished()):
                identity = job.describe().identity
                if self.is_watching(job) or self._workers.have_recorded(identity):
                    (watched := self.watch(job)).adopt(self._workers.take(identity))
                    watched.flush()
            self._workers.flush()
            for writer in open_writers():
                writer.seal()
            seal_follow_ups()
            for job in (*finished, *jobs):
                job.wait_for_uploads()

        with self.faults.guard("seal and attach all that is open", always=True):
            within(self.settings.finish_seconds, work, "RUN")

    def terminating(self) -> None:
        """A signal is about to end the process, and no exit hook will run. If it lives on, it records as before.

        The job's own runs are sealed and audited, and stay open in their tracker as they would without us.
        """
        for writer in open_writers():
            writer.close()
        jobs = self._unfinished()
        self._finish_runs()
        self._flush(finished=jobs)

    def _exiting(self) -> None:
        wait_for_workers()
        self._end_runs()

    def _end_worker(self) -> None:
        if sys.modules["multiprocessing"].parent_process():
            self._close()

    def _end_runs(self) -> None:
        for hooks in self._hooks.values():
            with self.faults.guard("seal and audit the run"):
                hooks.exiting()
        self._close()

    def _close(self) -> None:
        self._finish_runs()
        for watched in list(self._runs.values()):
            watched.writer.close()
        self.pins.release()
        self._workers.close()

    def _finish_runs(self) -> None:
        for job in self._unfinished():
            with self.faults.guard("seal and audit the run"):
                if self._outside and self._outside.job.key == job.key:
                    job.end()  # The tracker's hooks then finish it.
                else:
                    self.finish(job)
        with self.faults.guard("seal a worker's decisions"):
            self._workers.close_orphans()

    def before_fork(self) -> None:
        """A service loads its model and then forks. Outside any run, its workers share one that this process seals."""
        with self.faults.guard("prepare for a forked worker"):
            expects_calls = any(each.expects_calls for each in self.watchers()) or self.has_decisions
            is_worker_coming = expects_calls and not is_called_from({"subprocess"})
            if is_worker_coming and not (self._active() or self._workers.has_host()):
                self._open_outside()
                self._is_untracked = False  # The job may yet choose a tracker.

    def after_fork(self) -> None:
        self._lock, self._runs, self._outside = threading.RLock(), {}, None
        self._parents, self._workers, self._open = self._parents | self._open.keys(), Workers(), {}
        self._untracked, self._is_untracked = UntrackedJob(self._workers.untracked_name), False
        self.traces = self._new_traces()
        if self._settings:
            self._workers.announce()


@cache
def current_session() -> Session:
    return Session()


os.register_at_fork(
    before=lambda: current_session().before_fork(), after_in_child=lambda: current_session().after_fork()
)
