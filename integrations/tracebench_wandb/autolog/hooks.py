"""Tells the session when a W&B run starts and ends, under `autolog()` or the callback."""

import atexit
import sys
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any

from tracebench.adapter import ActiveRun
from tracebench.adapter.capture import JobRun, Pin, TrackerHooks, WatchedRun, current_session
from tracebench.evidence.findings import Findings
from tracebench.evidence.names import Names
from tracebench.evidence.record import RunEvidence
from tracebench.process.parallel import wait_for_workers
from tracebench_wandb.supported import WANDB

_live: dict[Hashable, Any] = {}
"""The watched runs that have not ended. With `reinit="create_new"`, `wandb.run` is none of them."""


def live_run() -> Any:
    """The SDK's current run, unless it is disabled."""
    run = getattr(sys.modules.get("wandb"), "run", None)
    return None if run is None or run.disabled else run


class WandbJob(JobRun):
    """A W&B run that this process logs to."""

    tracker, has_one_writer = "wandb", True

    def __init__(self, run: Any) -> None:
        self._run, self.key = run, id(run)

    def describe(self) -> ActiveRun:
        from tracebench_wandb.autolog.live_run import job_run

        return job_run(self._run)

    def rivals(self) -> Sequence[Hashable]:
        return list(_live) if len(_live) > 1 else ()

    def flush(self) -> None:
        from tracebench_wandb.autolog.live_run import commit_open_step

        commit_open_step(self._run)

    def wait_for_uploads(self) -> None:
        from tracebench_wandb.autolog.live_run import LiveRun

        if not self._run.offline and isinstance(run := self.describe().open(), LiveRun):
            run.wait_for_uploads()

    @cached_property
    def _opened(self) -> Any:
        return self.describe().open()

    def evidence(self, names: Names, seen: Findings, pins: Sequence[Pin]) -> RunEvidence:
        found: RunEvidence = self._opened.evidence(names, seen)
        return found

    def why_unaudited(self) -> str | None:
        # A score of this process's part alone would be mistaken for the whole run's.
        command = f"`tracebench audit-run {self.describe().locator} --attach`"
        if self._run.settings.mode == "shared":
            return f"other processes share it: {command} covers them all"
        if self._run.resumed and not self._run.offline:
            return f"it was resumed: {command} covers every attempt"
        if self._run.settings.resume_from:
            return f"it was rewound: {command} covers the attempts before this one"
        if self._run.settings.fork_from:
            return f"it was forked: {command} covers what it took from its parent"
        return None


def watch_run(run: Any) -> WatchedRun:
    """Start recording into a run, and see that it is finished however it ends."""
    from wandb.sdk.wandb_run import TeardownHook, TeardownStage

    session, job = current_session(), WandbJob(run)

    def finish() -> None:
        atexit.unregister(exiting)
        _live.pop(job.key, None)
        if session.is_watching(job):
            session.finish(job)

    def exiting() -> None:
        if session.is_watching(job):
            wait_for_workers()
            finish()

    if not session.is_watching(job):
        run._teardown_hooks.insert(0, TeardownHook(finish, TeardownStage.EARLY))
        # A script that just ends runs no teardown hook. Registered after the SDK's own, this runs before it.
        atexit.register(exiting)
        session.started(job)
        _live[job.key] = run
    return session.watch(job)


class WandbHooks(TrackerHooks):
    """The hooks that report each W&B run that the job starts to the session."""

    versions = WANDB

    def patch(self) -> None:
        self.patches.when_imported("wandb.sdk.wandb_run", self._patch_sdk)
        self._watch(live_run())

    def uninstall(self) -> None:
        _live.clear()
        super().uninstall()

    def active_run(self) -> WandbJob | None:
        run = live_run() or next(reversed(list(_live.values())), None)
        return WandbJob(run) if run and not run._is_finished else None

    def _patch_sdk(self, module: Any) -> None:
        self.session.imported(self.name)
        with self.session.faults.guard("watch W&B runs, so autologging is off"):
            self.patches.wrap(module.Run, "_on_start", self._starting)

    def _starting(self, original: Callable[..., Any], run: Any, args: Any, kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self._watch(run)
        return result

    def _watch(self, run: Any) -> None:
        with self.session.faults.guard("watch this W&B run"):
            if run is not None and not run.disabled:
                watch_run(run)
