"""Records decisions that arrive after their recording has closed, in follow-up recordings of the same run."""

import os
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress

from tracebench.capsule.format.entry import EncodedDecision
from tracebench.capsule.format.manifest import Context
from tracebench.capsule.write import publisher
from tracebench.capsule.write.faults import Faults
from tracebench.capsule.write.losses import Loss
from tracebench.capsule.write.recording import Recording
from tracebench.capsule.write.registry import WriterRegistry
from tracebench.capsule.write.stamper import Stamper
from tracebench.settings.config import Settings
from tracebench.trackers.interface import run_arguments
from tracebench.trackers.runs import ActiveRun

FIRST_WAIT, _LONGEST_WAIT = 1.0, 600.0
"""Seconds until a follow-up is sealed. The wait doubles, so that a steady stream makes few recordings."""


class FollowUps:
    """One process's follow-up recordings of one run. Each is announced first, so it shows as a gap until sealed."""

    def __init__(self, run: ActiveRun, settings: Settings, faults: Faults) -> None:
        self._run, self._settings, self._faults = run, settings, faults
        self._write_lock, self._seal_lock = threading.RLock(), threading.RLock()
        self._recording: Recording | None = None
        self._announced: str | None = None
        """The name of the next recording, if it could not be started. It shows as a gap meanwhile."""
        self._has_timer = False
        self._wait = FIRST_WAIT

    def add(
        self,
        decisions: Sequence[EncodedDecision] = (),
        contexts: Mapping[str, Context] = {},
        loss: Loss = 0,
    ) -> list[str]:
        """Append decisions, or note a loss. Return the ids of those appended."""
        try:
            with self._write_lock:
                recording = self._recording or self._start()
                if loss:
                    recording.lose(loss)
                for digest in {each.context for each in decisions}:
                    if context := contexts.get(digest):
                        recording.bind(context)
                return recording.append(decisions) if decisions else []
        finally:
            if WriterRegistry.current().is_exiting or not self._has_timer:
                self.seal()

    def _start(self) -> Recording:
        if not (name := self._announced):
            self._announced = name = os.urandom(8).hex()
            with self._faults.guard("tell the tracker about late decisions", always=True):
                publisher.announce(self._run.open(), name)
        self._recording = recording = Recording(name, self._run.identity, self._settings.key_store)
        self._announced = None
        WriterRegistry.current().follow_ups.add(self)
        if workers := sys.modules.get("multiprocessing.util"):  # Its workers exit without running `atexit`.
            workers.Finalize(None, self.seal, exitpriority=0)
        timer = threading.Timer(self._wait, self.seal)
        timer.daemon = True
        self._has_timer, self._wait = False, min(2 * self._wait, _LONGEST_WAIT)
        with suppress(RuntimeError):  # From Python 3.12, no thread starts at exit.
            timer.start()
            self._has_timer = True
        return recording

    def seal(self) -> None:
        """Seal and attach the open follow-up, if there is one. If another thread is sealing, wait for it."""
        with self._seal_lock:
            with self._write_lock:
                recording, self._recording = self._recording, None
            if recording:
                self._seal_and_publish(recording)
            with self._write_lock:
                if not self._recording:
                    WriterRegistry.current().follow_ups.discard(self)

    def _seal_and_publish(self, recording: Recording) -> None:
        run, store, locator = self._run, self._settings.store, run_arguments(self._run)
        with self._faults.guard(
            "seal late decisions", always=True, advice=f"Run `tracebench seal {locator}` to do it"
        ):
            segments = recording.seal(True, lambda signed: publisher.publish(run.open(), signed, store))
            if url := self._settings.timestamp_url:
                Stamper(url, self._faults, locator).stamp(run.open(), segments)
