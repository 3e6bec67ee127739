"""Reports when a W&B run starts and ends, under `autolog()` or the Trainer callback."""

import atexit
import sys
from collections.abc import Callable
from typing import Any

from tracebench.adapter.hooks import TrackerHooks, WatchedRun
from tracebench.adapter.models import JobCapture
from tracebench.adapter.trackers import ActiveRun
from tracebench.process.parallel import wait_for_workers
from tracebench_wandb.autolog.open_runs import OpenRuns
from tracebench_wandb.supported import WANDB


def current_sdk_run() -> Any:
    """Return the SDK's current run, unless it is disabled."""
    run = getattr(sys.modules.get("wandb"), "run", None)
    return None if run is None or run.disabled else run


def _job_of(sdk_run: Any) -> ActiveRun:
    if job := OpenRuns.current().jobs.get(sdk_run):
        return job
    from tracebench_wandb.autolog.live_run import WandbJob

    return WandbJob(sdk_run)


def watch_run(sdk_run: Any) -> WatchedRun:
    """Start recording into a run, and make sure that it is finished however it ends."""
    from wandb.sdk.wandb_run import TeardownHook, TeardownStage

    runs, job = JobCapture.current().runs, _job_of(sdk_run)

    def finish() -> None:
        atexit.unregister(on_exit)
        OpenRuns.current().jobs.pop(sdk_run, None)
        if runs.is_watching(job):
            runs.finish(job)

    def on_exit() -> None:
        if runs.is_watching(job):
            wait_for_workers()
            finish()

    if not runs.is_watching(job):
        sdk_run._teardown_hooks.insert(0, TeardownHook(finish, TeardownStage.EARLY))
        # A script that just ends runs no teardown hook. Registered after the SDK's own, this runs before it.
        atexit.register(on_exit)
        runs.start(job)
        OpenRuns.current().jobs[sdk_run] = job
    return runs.watch(job)


class WandbHooks(TrackerHooks):
    """Watches each W&B run that the job starts."""

    versions = WANDB

    def patch(self) -> None:
        self.capture = JobCapture.current()
        self.patches.when_imported("wandb.sdk.wandb_run", self._patch_sdk)
        self._watch(current_sdk_run())

    def active_run(self) -> ActiveRun | None:
        run = current_sdk_run() or next(reversed(list(OpenRuns.current().jobs)), None)
        return _job_of(run) if run and not run._is_finished else None

    def _patch_sdk(self, module: Any) -> None:
        self.capture.runs.note_tracker_import(self.name)
        with self.capture.faults.guard("watch W&B runs, so autologging is off"):
            self.patches.wrap(module.Run, "_on_start", self._on_start)

    def _on_start(self, original: Callable[..., Any], run: Any, args: Any, kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self._watch(run)
        return result

    def _watch(self, run: Any) -> None:
        with self.capture.faults.guard("watch this W&B run"):
            if run is not None and not run.disabled:
                watch_run(run)
