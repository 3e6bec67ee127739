"""Writes one run's decisions, for `record()` and for captured calls. A failure here warns, and never fails the job."""

import os
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tracebench.capsule.crypto.envelope import Signed
from tracebench.capsule.format import packed, payloads
from tracebench.capsule.format.entry import (
    NOT_KEPT,
    EncodedDecision,
    Payload,
    Subject,
    encode_payload,
    origins,
    within_limit,
)
from tracebench.capsule.format.ledger import Record
from tracebench.capsule.format.manifest import Context, Manifest, Part, run_folder
from tracebench.capsule.read.untracked import untracked_run
from tracebench.capsule.write import publisher
from tracebench.capsule.write.faults import Faults
from tracebench.capsule.write.follow_ups import FollowUps
from tracebench.capsule.write.losses import Loss, Losses
from tracebench.capsule.write.packages import runtime_part
from tracebench.capsule.write.recording import Closed, Recording
from tracebench.capsule.write.registry import WriterRegistry, open_calls
from tracebench.capsule.write.sealer import count_sealed
from tracebench.capsule.write.stamper import Stamper
from tracebench.environment import local_settings
from tracebench.environment.distributions import InstalledPackage, packages_in_use
from tracebench.errors import BadInput
from tracebench.evidence.capture_gap import CaptureGap
from tracebench.evidence.record import Component, State
from tracebench.process.activity import note_call
from tracebench.process.exit_notice import ExitNotice
from tracebench.settings.config import Settings
from tracebench.store import instants
from tracebench.store.blobs import digest_of
from tracebench.store.ingest import Ingest
from tracebench.trackers.interface import run_arguments
from tracebench.trackers.runs import ActiveRun

_MAX_CONTEXTS = 2048
_MAX_UNCOUNTED = 16
_MIN_PACKED_ROWS = 8
_QUICK_RETRIES = 8
_UNREDACTED = frozenset({"full", "partial"})


@dataclass(frozen=True)
class Capsule:
    """A summary of a recording's sealed segments. As a path it is the local copy, which commands take as TARGET."""

    run_id: str
    digest: str
    """The last segment's digest, which covers all earlier ones. Keep it elsewhere to use as a checkpoint."""
    decisions: int
    attached: bool
    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    __str__ = __fspath__


class RunWriter:
    """One recording of one run: it holds the current context, appends decisions, and seals and attaches them.

    With no `run`, the recording stays in the local store. `announced` is the name of a recording that another process
    announces to the tracker and seals. Decisions that arrive after the recording has closed go to a follow-up recording.
    If the recording cannot be started, as on a full disk, each later decision tries again.
    """

    def __init__(
        self,
        settings: Settings,
        faults: Faults,
        run: ActiveRun | None,
        segment_seconds: float | None = None,
        redact: Callable[[Any], Any] | None = None,
        announced: str | None = None,
    ) -> None:
        name = announced or os.urandom(8).hex()
        self.settings, self.faults, self.run = settings, faults, run or untracked_run(name)
        self.capsule: Capsule | None = None
        self.context, self.context_id = Context(), digest_of(Context().canonical())
        self.process = os.getpid()
        self.after_close: Callable[[], None] | None = None
        self.after_periodic_seal: Callable[[Sequence[Manifest]], None] | None = None
        self._attached: list[Manifest] = []
        self._digests_only, self.redact = settings.payloads == "digests", redact
        self._context_lock = threading.RLock()
        self._closed = threading.Event()
        self._recording: Recording | None = None
        self._follow_ups = FollowUps(self.run, settings, faults)
        self._locator = run_arguments(self.run)
        self._stamper = Stamper(settings.timestamp_url, faults, self._locator)
        self._contexts: dict[str, Context] = {}
        """The latest contexts. Late decisions need them once the final seal has removed the spool's copies."""
        self.name, self._is_announced = name, bool(announced)
        self._losses, self._uncounted = Losses(), set[CaptureGap]()
        WriterRegistry.current().reset_on_fork.add(self)
        with faults.guard("start recording"):
            self._recording = Recording(name, self.run.identity, settings.key_store)
        self._announce()
        self._packages: tuple[InstalledPackage, ...] = ()
        self._runtime_key: tuple[int, Hashable] = (0, None)
        self._runtime_parts: dict[Hashable, Part] = {}
        self._runtime_tries = 0
        self.note_imports()
        if segment_seconds:
            with suppress(RuntimeError):  # From Python 3.12, no thread starts at exit.
                threading.Thread(target=self._seal_every, args=(segment_seconds,), daemon=True).start()

    def _announce(self) -> None:
        if not self._is_announced:
            with self.faults.guard("reach the tracker"):
                publisher.announce(self.run.open(), self.name)
                self._is_announced = True

    def after_fork(self) -> None:
        self._context_lock, self._losses = threading.RLock(), Losses()
        self._follow_ups = FollowUps(self.run, self.settings, self.faults)

    def note_imports(self) -> None:
        """Update the context's runtime if more modules have been imported, or the time zone or locale has changed.

        Call it before each decision, since a library may be imported as late as the model's first call.
        """
        if self._runtime_key != (key := (len(sys.modules), local_settings.fingerprint())):
            with self._context_lock, self.faults.guard(f"store the {Component.RUNTIME}"):
                # A fault may pass, so try again. One that stays is tried ever less often, since this is slow.
                self._runtime_tries += self._recording is not None
                if self._runtime_tries > _QUICK_RETRIES and self._runtime_tries.bit_count() > 1:
                    return
                is_same_local = self._runtime_key[1] == key[1]
                used = self._packages if self._runtime_key[0] == key[0] else packages_in_use()
                if used != self._packages:
                    self._packages, self._runtime_parts = used, {}
                is_current = is_same_local and self._runtime_parts
                if is_current or self.change(Component.RUNTIME, partial(self._runtime_part, key[1])):
                    self._runtime_key, self._runtime_tries = key, 0
                else:
                    self._runtime_key = (0, None)

    def _runtime_part(self, local: Hashable, ingest: Ingest) -> Part:
        """A service may switch to each user's time zone, so the part for each zone is stored only once."""
        if local not in self._runtime_parts:
            self._runtime_parts[local] = runtime_part(self._packages, self.settings.seal_packages, ingest)
        return self._runtime_parts[local]

    @property
    def is_open(self) -> bool:
        return not self._closed.is_set()

    @property
    def takes_decisions(self) -> bool:
        """False once any process has closed the recording."""
        return not self._recording.is_closed() if self._recording else self.is_open

    def seal(self) -> bool:
        """Seal and attach the decisions recorded so far, and keep recording. Return whether that succeeded."""
        self.count_losses()
        return self.is_open and self._seal(final=False)

    def close(self) -> None:
        """Seal and attach the remaining decisions. In a forked worker, do nothing: the parent seals for all."""
        if os.getpid() != self.process:
            return
        for call in open_calls():
            if call.owner is self:
                call.on_run_end()
        self.count_losses()
        with self._context_lock:
            if not self.is_open:
                return
            with self.faults.guard("start recording"):
                self.recording()
            self._closed.set()
        self._seal(final=True)
        if self.after_close:
            self.after_close()

    def add_batch(
        self,
        context: str,
        rows: Sequence[tuple[object, object, Subject]],
        seed: str | None,
        details: Sequence[object] = (),
        within: str | None = None,
        traces: Sequence[str] = (),
    ) -> list[str]:
        """Record rows of (request, output, subject). Return their ids, or [] if the batch was dropped."""
        try:
            recording = self.recording()
            batch, time, decisions = recording.batch(os.urandom(16), len(rows)), instants.now(), []
            for at, (request_value, output_value, subject) in enumerate(rows):
                request, output, detail = self.payload(request_value), self.payload(output_value), b""
                # A detail repeats the request and the output as tokens, so it is stored only if they are.
                if details and details[at] is not None and {request[0], output[0]} <= _UNREDACTED:
                    lost: list[str] = []
                    detail = within_limit(payloads.encode(details[at], lost))
                    if lost:  # The row's label and the call's arguments are part of the request.
                        request = "partial", request[1]
                        self._report_lost(lost)
                origin, others = origins(traces[at :: len(rows)])
                fields = time, context, request, output, seed, batch, subject, detail
                decisions.append(EncodedDecision(*fields, origin, at, within, others))
            return self.append(decisions)
        except Exception as error:
            self.drop(len(rows), error)
            return []

    def add_columns(
        self, context: str, batch: packed.Columns, seed: str, within: str | None, traces: Sequence[str] = ()
    ) -> None:
        """Record a batch in one write, to be split into rows when it is sealed. If it cannot be packed, split it now."""
        size = batch.requests.size
        try:
            if size >= _MIN_PACKED_ROWS and not (self._digests_only or self.redact or traces):
                members, time = self.recording().batch(os.urandom(16), size), instants.now()
                template = Record("", time, context, "", ("full", 0), ("full", 0), 0, seed, members)
                template.within = within
                if (data := packed.pack(template, batch)) and self._append_packed(data, size):
                    return
            rows = list(zip(batch.requests.rows(), batch.outputs.rows(), batch.subjects, strict=True))
            details = [batch.first_detail or None, *(each or None for each in batch.details.rows()[1:])]
        except Exception as error:
            self.drop(size, error)
        else:
            self.add_batch(context, rows, seed, details, within, traces)

    def _append_packed(self, data: bytes, size: int) -> bool:
        """Return False if the recording closed without the batch. A seal takes all of its rows or none."""
        recording = self.recording()
        try:
            recording.append_packed(data, size)
        except Closed as closed:
            return bool(closed.ids and count_sealed(recording.spool, closed.ids[:1]))
        except FileNotFoundError:
            if not recording.is_closed():
                raise
            return False
        return True

    def append(self, decisions: Sequence[EncodedDecision]) -> list[str]:
        """Write decisions, each exactly once, and return their ids."""
        note_call()
        recording = self.recording()
        ids: list[str] = []
        try:
            return recording.append(decisions)
        except Closed as closed:
            if closed.ids:
                ids += closed.ids[: count_sealed(recording.spool, closed.ids)]
        except FileNotFoundError:  # Another process's final seal removes the folder of the journals.
            if not recording.is_closed():
                raise
        if late := decisions[len(ids) :]:
            ids += self._follow_ups.add(late, self._contexts)
        return ids

    def bind(self, context: Context) -> str:
        """Register a context, and return the id by which decisions refer to it."""
        recording, digest = self.recording(), digest_of(context.canonical())
        with self._context_lock:
            self._contexts.pop(digest, None)
            self._contexts[digest] = context
            if len(self._contexts) > _MAX_CONTEXTS:
                del self._contexts[next(iter(self._contexts))]
        try:
            if not recording.is_closed():
                recording.bind(context)
        except FileNotFoundError:
            if not recording.is_closed():
                raise
        return digest

    def payload(self, value: object) -> Payload:
        """Encode a request or an output. If that fails, warn and return `NOT_KEPT`."""
        try:
            lost: list[str] = []
            payload = encode_payload(value, self._digests_only, self.redact, lost)
            if lost:
                self._report_lost(lost)
            return payload
        except Exception as error:
            # The message of a `redact` hook's error may quote the payload.
            may_show = isinstance(error, BadInput) or self.faults.raise_errors
            self.faults.report("store a request or an output", error if may_show else type(error).__name__)
            return NOT_KEPT

    def _report_lost(self, lost: list[str]) -> None:
        error = payloads.Unsupported(f"a {lost[0]} cannot be stored without pickle")
        self.faults.report("store a request or an output", error)

    def change(self, component: Component, store_part: Callable[[Ingest], Part]) -> bool:
        """Store a new version of a component, which later decisions bind. Return whether that succeeded."""
        changed = False
        with self.faults.guard(f"store the {component}"):
            try:
                with self.recording().ingesting() as ingest:
                    self._set_component(component, store_part(ingest))
                    changed = True
            finally:
                if not changed:  # Later decisions must not bind the version that this one replaced.
                    missing = Part(state=State.MISSING, source="the recorder could not store it")
                    self._set_component(component, missing)
        return changed

    def _set_component(self, component: Component, part: Part) -> None:
        with self._context_lock:
            self.context = self.context.with_components({component: (part,)})
            try:
                if self._recording:
                    self.bind(self.context)
            finally:
                self.context_id = digest_of(self.context.canonical())

    def _seal_every(self, seconds: float) -> None:
        while not self._closed.wait(seconds):
            if self.seal() and self.after_periodic_seal:
                self.after_periodic_seal(self._attached)

    def _seal(self, final: bool) -> bool:
        with self.faults.guard(
            "seal the recording", advice=f"Run `tracebench seal {self._locator}` to recover it"
        ):
            recording = self.recording()
            recording.seal(final, partial(self._attach, recording))
            return self.capsule is None or self.capsule.attached
        return False

    def _attach(self, recording: Recording, segments: list[Signed[Manifest]]) -> None:
        if self.capsule and self.capsule.attached and self.capsule.digest == segments[-1].digest:
            return
        decisions = sum(each.predicate.decisions for each in segments)
        capsule = partial(Capsule, self.run.identity.id, segments[-1].digest, decisions)
        path = recording.store.path(run_folder(recording.spool.run))
        self.capsule = capsule(False, path)
        with self.faults.guard(
            "attach the capsule", always=True, advice=f"Run `tracebench seal {self._locator}` to do it"
        ):
            publisher.publish(run := self.run.open(), segments, self.settings.store)
            self.capsule, self._attached = capsule(True, path), [each.predicate for each in segments]
            self._stamper.stamp(run, segments)

    def recording(self) -> Recording:
        if self._recording:
            return self._recording
        with self._context_lock:
            if not self._recording:
                if not self._may_start():
                    raise BadInput("the recording could not be started")
                self._recording = Recording(self.name, self.run.identity, self.settings.key_store)
                self._announce()
                self.count_losses()
                self.bind(self.context)
        return self._recording

    def _may_start(self) -> bool:
        return self.is_open and os.getpid() == self.process

    def drop(self, count: int, error: Exception) -> None:
        """Count decisions that `error` kept from being recorded, and warn."""
        self.lose(count)
        self.faults.report("record a decision", error)

    def lose(self, loss: Loss) -> None:
        """Note decisions that were made and not recorded. Only the first few kinds of uncounted call are kept."""
        if isinstance(loss, CaptureGap):
            if loss in self._uncounted or len(self._uncounted) >= _MAX_UNCOUNTED:
                return
            self._uncounted.add(loss)
        else:
            ExitNotice.current().note_recorded()  # The job has been warned of the fault instead.
        self._losses.add(loss)
        self.count_losses()

    def count_losses(self) -> None:
        """Put the losses into the recording. If that fails, it is tried again at each seal, and at exit."""
        if self._losses:
            waiting = WriterRegistry.current().with_losses
            waiting.add(self)
            with self.faults.guard("count a decision that was not recorded"):
                self._losses.hand_to(self._count)
                waiting.discard(self)

    def _count(self, loss: Loss) -> None:
        if self.takes_decisions and (self._recording or self._may_start()):
            self.recording().lose(loss)
            if self.takes_decisions:  # If it has just closed, its last seal may have missed the loss.
                return
        self._follow_ups.add(loss=loss)
