"""Chooses the run that a decision belongs to, and finishes each run when it ends.

A decision goes to the first of these that exists: the active run, the run of a parent process, a run that the job's
tracker opens for decisions outside any run, and a stand-in run in the local store.
"""

import logging
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress

from tracebench.capsule.crypto.envelope import RunName
from tracebench.capsule.format.manifest import run_folder
from tracebench.capsule.read.untracked import TRACKER, untracked_run
from tracebench.capsule.write.faults import Faults
from tracebench.capsule.write.losses import Loss, Losses
from tracebench.capsule.write.recorder import open_writers
from tracebench.capsule.write.registry import open_calls, seal_follow_ups, stop_open_calls
from tracebench.capture.call_writer import CallWriter
from tracebench.capture.interface import TrackerHooks
from tracebench.capture.pins import Pin, Pins
from tracebench.capture.proof_hooks import may_be_in_request
from tracebench.capture.traces import JobTraces
from tracebench.capture.watched_run import WatchedRun
from tracebench.capture.workers import Workers
from tracebench.errors import Unreachable
from tracebench.evidence.capture_gap import CaptureGap
from tracebench.process.termination import Termination
from tracebench.settings.config import Settings
from tracebench.store.locations import local_store
from tracebench.trackers.interface import run_arguments
from tracebench.trackers.runs import ActiveRun

_SEVERAL_RUNS = CaptureGap(
    what="several runs were open at once, so this run's decisions may be in another",
    fix="keep one run open at a time",
)


class JobRuns:
    """The runs that this process records into."""

    def __init__(self, settings: Callable[[], Settings], faults: Faults, pins: Pins) -> None:
        self._settings, self._faults, self._pins = settings, faults, pins
        self.hooks: dict[str, TrackerHooks] = {}
        self.seeds: dict[str, str] = {}
        """The last seed that the job gave to each seeding function."""
        self._tracker_names: Sequence[str] = ()
        """The names of all trackers, including those whose hooks stay off."""
        self._last_tracker: str | None = None
        self._parent_keys: set[Hashable] = set()
        """In a forked worker, the keys of the runs that its parent had open."""
        self._in_every_run: tuple[CaptureGap, ...] = ()
        """Uncounted calls that any run from now on may have."""
        self._reported_models: set[Hashable] = set()
        self._finalizer_pid: int | None = None
        self._start_process()

    def _start_process(self) -> None:
        """Create the state that a forked child must not share with its parent."""
        self._lock, self._workers = threading.RLock(), Workers()
        self._started: dict[Hashable, ActiveRun] = {}
        self._watched: dict[Hashable, WatchedRun] = {}
        self._losses: dict[Hashable, Losses] = defaultdict(Losses)
        """The losses that wait for a writer, by their run's key. Those under None go to the next writer."""
        self._fallback: WatchedRun | None = None
        """The run that a tracker opened for the decisions that are made outside any run."""
        self._has_no_tracker = False
        """Whether the trackers were asked for such a run, and none opened one."""
        self._local_run = untracked_run(self._workers.untracked_name)
        self._has_logged_local_path = False
        self.traces = JobTraces(
            self._pins,
            self.seeds,
            lambda: self.writer().run_writer,
            self.lose,
            lambda key: key not in self._parent_keys,
        )

    def after_fork(self) -> None:
        self._parent_keys |= self._started.keys()
        self._start_process()
        if self._tracker_names:
            self._workers.announce()

    def use_trackers(self, names: Sequence[str], supported: Sequence[TrackerHooks]) -> None:
        self._tracker_names, self.hooks = names, {hooks.name: hooks for hooks in supported}
        self._workers.announce()
        for hooks in supported:
            hooks.patch()

    def _active_run(self) -> ActiveRun | None:
        return next(filter(None, (hooks.active_run() for hooks in self.hooks.values())), None)

    def active_key(self) -> Hashable:
        """Return the key of the run that this thread logs to, or None."""
        return run.key if (run := self._active_run()) else None

    def start(self, run: ActiveRun) -> None:
        """Note that a run has begun. The job's workers record into it from now on."""
        Termination.current().is_interrupted = False
        with self._faults.guard("tell worker processes which run to record into"):
            self._started[run.key], self._has_no_tracker = run, False
            self._last_tracker = run.identity.tracker
            self._workers.add_run(run)

    def note_tracker_import(self, tracker: str) -> None:
        """Note that the job has imported a tracker's library, so that no other tracker takes its decisions unasked."""
        with self._faults.guard(f"tell worker processes that this job uses {tracker}"):
            self._workers.note_import(tracker)

    def note_model_use(self, run: ActiveRun, pin: Pin) -> None:
        """Tell a run's tracker, once, that a model which was loaded from it makes decisions in that run."""
        if (key := (run.identity.id, pin.uris)) not in self._reported_models:
            self._reported_models.add(key)
            if hooks := self.hooks.get(run.identity.tracker):
                hooks.on_model_use(run, pin.uris)

    def watch(self, run: ActiveRun) -> WatchedRun:
        """Return the run's `WatchedRun`, starting its recording if needed."""
        with self._lock:
            if run.key not in self._watched:
                self._watched[run.key] = WatchedRun(run, self._settings(), self._faults)
            return self._watched[run.key]

    def is_watching(self, run: ActiveRun) -> bool:
        """Return whether this process has yet to finish the run."""
        return run.key in self._watched

    def writer(self) -> CallWriter:
        """Return the writer for a decision that is made now."""
        writer = self._find_writer()
        if self._losses or self._in_every_run:
            self._hand_losses(self.active_key(), writer)
        return writer

    def _find_writer(self) -> CallWriter:
        if (run := self._active_run()) and run.key not in self._parent_keys:
            if rivals := run.rival_keys():
                for key in rivals:
                    self._losses[key].add(_SEVERAL_RUNS)
                why = "several runs are open at once"
                self._faults.report(
                    "tell which run a decision belongs to", why, True, "Keep one run open at a time"
                )
            return self.watch(run)
        self._close_when_worker_exits()
        if writer := self._parent_writer():
            return writer
        self._open_fallback()
        if writer := self._fallback or self._parent_writer():  # With no tracker, it is a parent's local run.
            return writer
        self._log_local_path()
        return self.watch(self._local_run)

    def _parent_writer(self) -> CallWriter | None:
        return self._workers.writer_for_parent(self._settings(), self._faults, self._has_no_tracker)

    def _open_fallback(self) -> None:
        with self._lock:
            if self._fallback or self._has_no_tracker:
                return
            run, imported = None, set(filter(self._workers.has_imported, self._tracker_names))
            trackers = (hooks for name, hooks in self.hooks.items() if self._last_tracker in (None, name))
            with self._faults.guard("open a tracker run", advice="The decisions stay in the local store"):
                opened = (hooks.open_run(has_rival=bool(imported - {hooks.name})) for hooks in trackers)
                run = next(filter(None, opened), None)
            self._has_no_tracker = run is None
            if run:
                self._fallback = self.watch(run)
                self.start(run)

    def _log_local_path(self) -> None:
        """No tracker's page shows the local run's capsule, so the user is told its path, once."""
        if not self._has_logged_local_path:
            self._has_logged_local_path = True
            path = local_store().path(run_folder(RunName(tracker=TRACKER, id=self._local_run.identity.id)))
            logging.getLogger("tracebench").warning(
                "TraceBench has no tracker's run for these decisions, so their capsule is %s", path
            )

    def prepare_for_worker(self) -> None:
        """Make sure that a worker which is about to be forked has a run to record into."""
        if not (self._active_run() or self._workers.has_parent_run()):
            self._open_fallback()
            self._has_no_tracker = False  # The job may yet choose a tracker.

    def lose(self, loss: Loss) -> None:
        """Note a loss in the run that a decision would go to now. If that has no writer yet, the loss waits for one."""
        key = None
        with suppress(Exception):  # The same fault stops `writer`, and is reported there.
            key = self.active_key()
        with self._lock:
            self._losses[key].add(loss)
        self._count_losses()

    def _count_losses(self) -> None:
        if self._losses and self._tracker_names:  # Without autologging, only `finish` knows the run.
            with self._faults.guard("count a decision that was not recorded"):
                self.writer()

    def lose_in_every_run(self, gap: CaptureGap) -> None:
        """Note uncounted calls in each run that is open, and in every later one."""
        if gap not in self._in_every_run:
            self._in_every_run += (gap,)
        with self._faults.guard("count a decision that was not recorded"):
            for watched in list(self._watched.values()):
                watched.run_writer.lose(gap)
            if self._workers.has_parent():
                self.writer()  # The parent learns of the gap only from this worker's recording.

    def _hand_losses(self, key: Hashable, writer: CallWriter) -> None:
        for gap in self._in_every_run:
            writer.run_writer.lose(gap)
        for each in (key, None):
            with self._lock:
                losses = self._losses.pop(each, None)
            if losses:
                losses.hand_to(writer.run_writer.lose)

    def have_workers_recorded(self, since: int) -> bool:
        return self._workers.have_written(since)

    def finish(self, run: ActiveRun) -> None:
        """Seal, audit and attach a run that has ended. The job waits at most `finish_seconds`."""
        is_in_request = may_be_in_request()

        def work() -> None:
            with self._lock:
                watched = self._watched.pop(run.key, None) or WatchedRun(run, self._settings(), self._faults)
                if watched is self._fallback:
                    self._fallback = None
                periods = self._pins.periods(run.key)
                self._pins.forget_run(run.key)
            self._hand_losses(run.key, watched)
            self._started.pop(run.key, None)
            with self._faults.guard("tell worker processes which run to record into"):
                self._workers.remove_run(run.key)
            watched.adopt(self._workers.take_recordings(watched.run.identity))
            watched.finish(self.traces, periods, is_in_request)

        if run.key not in self._parent_keys:
            with self._faults.guard("record the streams that are still open"):
                for call in open_calls():
                    if call.owner == run.key:
                        call.on_run_end(self.watch(run))
            with self._faults.guard("seal and audit the run"):
                _with_time_limit(self._settings().finish_seconds, work, [run])

    def _unfinished(self) -> list[ActiveRun]:
        """List the runs that this process must finish, including those in which only its workers have recorded."""
        runs = {**self._started, **{key: watched.run for key, watched in list(self._watched.items())}}
        if self._workers.have_recorded(self._local_run.identity):
            self._log_local_path()
            runs[self._local_run.key] = self._local_run
        return list(runs.values())

    def flush(self, finished: Sequence[ActiveRun] = ()) -> None:
        """Seal and attach all open recordings, and carry on. Also wait for the uploads of the `finished` runs."""

        def work() -> None:
            for run in (runs := self._unfinished()):
                if self.is_watching(run) or self._workers.have_recorded(run.identity):
                    (watched := self.watch(run)).adopt(self._workers.take_recordings(run.identity))
                    watched.flush()
            self._workers.flush()
            for writer in open_writers():
                writer.seal()
            seal_follow_ups()
            for run in (*finished, *runs):
                run.wait_for_uploads()

        with self._faults.guard("seal and attach the open recordings", always=True):
            _with_time_limit(self._settings().finish_seconds, work, [*finished, *self._unfinished()])

    def on_terminate(self) -> None:
        """Finish every run, since a signal is about to end the process and no exit hook will run.

        The job's own runs stay open in their tracker, as they would without us. If the process lives on, it records again.
        """
        Termination.current().has_begun = True
        stop_open_calls()
        self._count_losses()
        for writer in open_writers():
            writer.close()
        runs = self._unfinished()
        self._finish_all()
        self.flush(finished=runs)

    def _close_when_worker_exits(self) -> None:
        """multiprocessing's workers run no `atexit` hook, so they need a finalizer."""

        def on_exit() -> None:
            if sys.modules["multiprocessing"].parent_process():
                self._close()

        if self._finalizer_pid != os.getpid() and (util := sys.modules.get("multiprocessing.util")):
            self._finalizer_pid = os.getpid()
            util.Finalize(None, on_exit, exitpriority=0)

    def close_all(self) -> None:
        """End the runs that the job left open, and finish them all."""
        stop_open_calls()
        for hooks in self.hooks.values():
            with self._faults.guard("seal and audit the run"):
                hooks.on_exit()
        self._close()

    def _close(self) -> None:
        stop_open_calls()
        self._count_losses()
        self._finish_all()
        for watched in list(self._watched.values()):
            watched.run_writer.close()
        seal_follow_ups()
        self._pins.release()
        self._workers.close()

    def _finish_all(self) -> None:
        for run in self._unfinished():
            with self._faults.guard("seal and audit the run"):
                if self._fallback and self._fallback.run.key == run.key:
                    run.end()  # The tracker's hooks then call `finish`.
                else:
                    self.finish(run)
        with self._faults.guard("seal a worker's decisions"):
            self._workers.close_orphans()


def _with_time_limit(seconds: float, work: Callable[[], None], runs: Sequence[ActiveRun]) -> None:
    """Do the work in a thread, and raise if it fails or takes longer than `seconds`."""
    errors: list[Exception] = []

    def attempt() -> None:
        try:
            work()
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=attempt, daemon=True)
    try:
        thread.start()
    except RuntimeError:  # From Python 3.12, no thread starts at exit.
        attempt()
    else:
        thread.join(seconds)
    if thread.is_alive():
        commands = "; ".join(dict.fromkeys(f"tracebench seal {run_arguments(run)}" for run in runs))
        raise Unreachable(f"it took over {seconds:g} s: `{commands or 'tracebench seal RUN'}` finishes it")
    if errors:
        raise errors[0]
