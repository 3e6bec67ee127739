"""The default proof in a service: samples of an open recording, taken in the background within a share of CPU."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from tracebench.audit.automatic_proof import CPU_SHARE, PROVING, attach_attempt
from tracebench.audit.prover import order_for, run_prover
from tracebench.capsule.crypto import keys
from tracebench.capsule.format.manifest import Manifest
from tracebench.capsule.read.contents import read_verdicts
from tracebench.capsule.read.location import tracker_location
from tracebench.capsule.write.writer import RunWriter
from tracebench.store.locations import home
from tracebench.store.locks import folder_lock

LONGEST_WAIT = 6 * 3600
"""A service takes a sample at least this often, in seconds, even if it is idle or forked workers do its work."""
_SEALS_BEFORE_SAMPLE = 4
"""Seals that pass after the first, so that a short job takes only the sample at its end."""
_NICENESS = 19
_PATIENCE = 5
"""A sample may take this many times `prove_seconds`, since it gets only spare CPU and nothing waits for it."""


class SampleSchedule:
    """Decides when a service takes its next sample. All times are in seconds.

    The first is due after `first_wait`, whatever it will cost. The wait then doubles, and the samples so far, with one
    more, must fit the share of CPU.
    """

    def __init__(self, now: float, first_wait: float) -> None:
        self._wait, self._last = first_wait, now
        self._spent = self._last_cost = 0.0

    def is_due(self, now: float, service_cpu: float) -> bool:
        is_paid_for = self._spent + self._last_cost <= CPU_SHARE * service_cpu
        return now - self._last >= (self._wait if is_paid_for else LONGEST_WAIT)

    def note_sample(self, now: float, cpu: float) -> None:
        self._wait, self._last = min(2 * self._wait, LONGEST_WAIT), now
        self._spent, self._last_cost = self._spent + cpu, cpu


class ServiceProof:
    """Takes samples from one open recording, each from the segments that were sealed since the last."""

    def __init__(self, writer: RunWriter) -> None:
        self._writer, self._segments_sampled = writer, 0
        self._schedule = SampleSchedule(
            time.monotonic(), _SEALS_BEFORE_SAMPLE * writer.settings.segment_seconds
        )
        self._thread: threading.Thread | None = None

    def on_seal(self, segments: Sequence[Manifest]) -> None:
        """Start a sample if one is due. It runs in a thread of its own, so that sealing goes on."""
        is_busy = self._thread and self._thread.is_alive()
        if not is_busy and self._schedule.is_due(time.monotonic(), time.process_time()):
            self._thread = threading.Thread(target=self._sample, args=(segments,), daemon=True)
            with suppress(RuntimeError):  # From Python 3.12, no thread starts at exit.
                self._thread.start()

    def _sample(self, segments: Sequence[Manifest]) -> None:
        writer, settings = self._writer, self._writer.settings
        if not (order := order_for(segments[self._segments_sampled :], settings)):
            self._segments_sampled = len(segments)
            return
        with writer.faults.guard(PROVING, always=True):
            (folder := home() / "replays").mkdir(exist_ok=True)
            with folder_lock(
                folder
            ):  # A server's workers take turns, so that memory holds one replay at a time.
                attempt = run_prover(order, _PATIENCE * settings.prove_seconds, _NICENESS)
            self._schedule.note_sample(time.monotonic(), attempt.cpu_seconds + time.thread_time())
            if writer.is_open:  # Otherwise the run's last sample covers these segments.
                run = writer.run.open()
                contents = read_verdicts(tracker_location(run), keys.load_trust(settings=settings))
                attach_attempt(run, attempt, contents, settings, writer.faults)
            if not attempt.obstacle:
                self._segments_sampled = len(segments)
