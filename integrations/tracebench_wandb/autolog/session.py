"""One run's recording under `autolog()` or the callback, from its start to its attached audit."""

import atexit
import os
import sys
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

from tracebench.capsule.write.faults import Faults
from tracebench.capsule.write.recorder import Recorder
from tracebench.capture import autologging
from tracebench.capture.calls import CallWriter
from tracebench.capture.patching import patch, when_imported
from tracebench.config import load_settings
from tracebench.errors import BadInput
from tracebench.parallel import wait_for_workers

_lock = threading.RLock()
_sessions: dict[int, "Session"] = {}


@cache
def faults() -> Faults:
    return Faults(os.environ.get("TRACEBENCH_RAISE_ERRORS", "").strip().lower() in ("1", "true", "yes", "on"))


def live_run() -> Any:
    run = getattr(sys.modules.get("wandb"), "run", None)
    return None if run is None or run.disabled else run


class Session:
    def __init__(self, run: Any) -> None:
        from wandb.sdk.wandb_run import TeardownHook, TeardownStage

        from tracebench_wandb.autolog.job import job_run

        self._key, self._process, self._settings = id(run), os.getpid(), load_settings()
        self._sdk_run, self.run = run, job_run(run)
        self.before_sealing: list[Callable[[], None]] = []
        self.recorder = Recorder(self._settings, None, self._settings.segment_seconds, self.run, faults())
        run._teardown_hooks.insert(0, TeardownHook(self.finish, TeardownStage.EARLY))
        # A script that just ends runs no teardown hook. Registered after the SDK's own, this runs before it.
        atexit.register(self._exiting)

    def _exiting(self) -> None:
        if os.getpid() == self._process:
            wait_for_workers()
        self.finish()

    def finish(self) -> None:
        """The SDK catches nothing that a hook raises."""
        with _lock:
            if os.getpid() != self._process or _sessions.pop(self._key, None) is None:
                return
        atexit.unregister(self._exiting)
        with faults().guard("seal and audit the run", always=True):
            from tracebench.capture.finishing import within

            within(self._settings.finish_seconds, self._finish, self.run.locator or "")

    def _finish(self) -> None:
        from tracebench.audit.assessment import attach_audit, audit_run
        from tracebench.capture.finishing import backfill_logged
        from tracebench_wandb.autolog.job import commit_open_step
        from tracebench_wandb.run import WandbRun

        names, run = self._settings.known_names(), self.run.open()
        try:
            for step in self.before_sealing:
                step()
            with faults().guard("seal what the run logged"):
                assert isinstance(run, WandbRun)
                commit_open_step(self._sdk_run)
                writer = CallWriter(self.recorder, "torch")
                backfill_logged(
                    writer, lambda: run, lambda seen: run.evidence(names, seen), {}, self._settings
                )
        finally:
            self.recorder.close()
        if self._sdk_run.resumed and not self._sdk_run.offline:
            # A score of this attempt alone would pass for the run's.
            why = f"it was resumed: `tracebench audit-run {self.run.locator} --attach` covers every attempt"
            faults().report("audit the run", why, always=True)
        else:
            attach_audit(run, audit_run(run, self._settings))


def session_of(run: Any) -> Session:
    with _lock:
        if id(run) not in _sessions:
            _sessions[id(run)] = Session(run)
        return _sessions[id(run)]


def _current_recorder() -> Recorder | None:
    session = _sessions.get(id(live_run()))
    return session.recorder if session else None


def _watch(run: Any) -> None:
    with faults().guard("watch this W&B run"):
        if run is not None and not run.disabled:
            session_of(run)


def _starting(original: Callable[..., Any], run: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = original(run, *args, **kwargs)
    _watch(run)
    return result


def _patch_sdk(module: Any) -> None:
    with faults().guard("watch W&B runs, so autologging is off"):
        if not hasattr(module.Run, "_on_start"):
            raise BadInput("this wandb has no Run._on_start")
        patch(module.Run, "_on_start", _starting)


@cache
def install() -> None:
    autologging.watch("wandb", _current_recorder, faults())
    when_imported("wandb.sdk.wandb_run", _patch_sdk)
    _watch(live_run())
