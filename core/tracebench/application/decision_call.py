"""Records one call of a decision function: its request, its steps, its answer, and the application as it found it."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tracebench.application.arguments import PLAIN_TYPES, take_object_arguments
from tracebench.application.cache_reads import RecordedCacheReads
from tracebench.application.changes import CallDetails
from tracebench.application.loaded_parts import LoadedPins
from tracebench.application.overlaps import StateReader
from tracebench.application.snapshot import Application, ApplicationSnapshot
from tracebench.application.tracebacks import TRACEBACK_GAP, gives_out_traceback
from tracebench.capsule.format import objects, payloads, steps
from tracebench.capsule.format.entry import NOT_KEPT, EncodedDecision, Payload, origins, within_limit
from tracebench.capsule.format.ledger import Batch
from tracebench.capsule.format.manifest import Part
from tracebench.capsule.write.writer import RunWriter
from tracebench.capture import step_parts
from tracebench.capture.call_writer import CallWriter, Parts
from tracebench.capture.subjects import as_subject
from tracebench.capture.watched_call import WatchedCall
from tracebench.evidence.capture_gap import AS_PLAIN_DATA, CaptureGap
from tracebench.evidence.record import Component, State
from tracebench.replay.interface import APPLICATION
from tracebench.steps.recording_tape import RecordingTape, digest_trail, redact_trail, why_not_stored
from tracebench.steps.requests import describe_error
from tracebench.store import instants
from tracebench.store.ingest import Ingest

_SEED = "its draws are in its steps"
_SEE_LOG = "see the job's log for the fault"
_NO_APPLICATION: Parts = {
    Component.MODEL: (Part(state=State.MISSING, source="the application could not be sealed"),)
}


class DecisionInProgress(WatchedCall):
    """One call of a decision function. Anything about it that cannot be stored is a gap, and the rest is recorded."""

    may_stream = True
    failures = (Exception, SystemExit)
    tape: RecordingTape
    _snapshot: ApplicationSnapshot | None = None
    _state_reader: StateReader | None = None

    def __init__(
        self,
        writer: CallWriter | None,
        application_for: Callable[[Mapping[str, Any]], Application],
        arguments: dict[str, Any],
        keywords: int,
        subjects: Iterable[str],
    ) -> None:
        """`arguments` has the call's arguments by name. The last `keywords` of them were given by keyword."""
        super().__init__(writer)
        self._application_for, self._arguments = application_for, arguments
        self._positional = list(arguments)[: len(arguments) - keywords]
        self._time, self.tape = instants.now(), RecordingTape()
        self.tape.stores_model_files = True
        self.tape.subjects.update(dict.fromkeys(subjects))

    def prepare(self) -> None:
        tape = self.tape
        try:
            object_arguments = {}
            if not PLAIN_TYPES.issuperset(map(type, self._arguments.values())):
                self.capture.watch_decisions()
                object_arguments = take_object_arguments(self.capture, self._arguments)
            self._details = CallDetails(object_arguments, tape.subjects, self._arguments)
            self._application = self._application_for(object_arguments)
            self._snapshot = snapshot = self._application.snapshot(self._details)
            tape.code_words = snapshot.stored.words
            tape.pinned_ids, tape.application_ids = snapshot.model_ids, snapshot.object_ids
            tape.cache_reads = RecordedCacheReads(tape, self._application, self._details)
            if snapshot.reads:
                self._state_reader = StateReader(snapshot.reads)
            if snapshot.may_draw:
                self.watch_overlaps()
                self.watch_generators(of_python=False)  # Draws from Python's own generator are steps.
        except Exception as error:
            self.capture.faults.report("store the code and state of a decision", error, always=True)
            tape.gap(f"the application, since sealing it raised {type(error).__name__}", _SEE_LOG)
        self._request = self._encode(self._arguments, "its arguments")

    def _encode(self, value: object, label: str) -> Payload:
        unstored_types: list[str] = []
        try:
            data = within_limit(objects.encode(value, unstored_types))
        except Exception as error:
            self.tape.gap(f"{label}, since {why_not_stored(error)}", AS_PLAIN_DATA)
            return NOT_KEPT
        if unstored_types:
            self.tape.gap(f"a {unstored_types[0]} in {label}", AS_PLAIN_DATA)
        return "partial" if unstored_types else "full", data

    def copy_item(self, item: object) -> bytes:
        return self._encode(item, "its answer")[1] or payloads.encode(None)

    def stop_watching(self, error: BaseException | None) -> None:
        self.tape.cache_reads = (
            None  # It refers to the tape, and a cycle would keep the cached objects alive.
        )
        if self._state_reader:
            self.tape.gaps.update(dict.fromkeys(self._state_reader.end()))
        super().stop_watching(error)

    def has_decided(self, error: BaseException | None) -> bool:
        return not self.tape.is_superseded

    def _answer(self, result: Any, error: BaseException | None) -> Payload:
        if self.items is None:
            return self._encode(result if error is None else describe_error(error), "its answer")
        last = [objects.encode(describe_error(error))] if isinstance(error, self.failures) else []
        return "full", payloads.encode_list([*self.items, *last])

    def write(self, writer: CallWriter, result: Any, error: BaseException | None) -> None:
        tape, trail, run_writer = self.tape, self.trail, writer.run_writer
        request, answer = self._request, self._answer(result, error)
        trail.positional = self._positional
        if gives_out_traceback(request[1], answer[1], trail.steps):
            tape.gaps[TRACEBACK_GAP] = None
        if self.drawn:
            trail.generators = payloads.encode(self.drawn)
        if self._snapshot:
            if tape.unpickled or tape.imported_by_name:
                self._application.need_named_code(tape.unpickled, tape.imported_by_name)
            results = (data for step in trail.steps for data in (step.output, step.error, *step.items))
            self._snapshot = self._application.update_snapshot(
                self._snapshot, tape.model_pins, (request[1], *results), self._details
            )
            trail.state, self.pins = self._snapshot.entry_state, (*self._snapshot.pins, *tape.model_pins)
        if not writer.keeps_payloads or run_writer.redact:
            request, answer = _restricted(request, run_writer), _restricted(answer, run_writer)
            hook = run_writer.redact if writer.keeps_payloads else None
            trail = redact_trail(trail, hook) if hook else digest_trail(trail)
            if "redacted" in (request[0], answer[0]):
                trail.state = b""
            if trail.form == "redacted":
                tape.gap("its steps, which were redacted", "record them without redact=")
        origin, other_traces = origins(list(tape.traces))
        batch, detail = Batch(os.urandom(16).hex(), 1), within_limit(b"b" + steps.encode(trail))
        fields = (
            request,
            answer,
            _SEED,
            batch,
            as_subject(tape.subjects),
            detail,
            origin,
            0,
            None,
            other_traces,
        )
        run_writer.append([EncodedDecision(self._time, self._context_id(writer), *fields)])

    def _context_id(self, writer: CallWriter) -> str:
        snapshot, tape, pins = self._snapshot, self.tape, self.capture.pins
        gaps: list[CaptureGap | str] = [
            *tape.all_gaps(snapshot.stored.variables if snapshot else ()),
            *self.generator_blockers(self.drawn),
        ]
        if snapshot is None:
            return writer.context_id(APPLICATION, None, lambda _: _NO_APPLICATION, gaps)
        stored = snapshot.stored
        loaded = LoadedPins.of(self.capture, stored.words, tape.loaded_versions, self.pins)

        def store_parts(ingest: Ingest) -> Parts:
            parts = loaded.added_to(stored.parts, self.pins, pins, ingest)
            return step_parts.with_steps(parts, tape, writer.run_writer, ingest)

        state = stored, self.pins, loaded, step_parts.cache_key(tape)
        return writer.context_id(APPLICATION, state, store_parts, [*stored.blockers, *snapshot.gaps, *gaps])


def _restricted(payload: Payload, writer: RunWriter) -> Payload:
    """Apply the `payloads` and `redact` settings to a request or an answer."""
    if payload is NOT_KEPT:
        return payload
    if writer.settings.payloads == "digests":
        return "digest", payload[1]
    redacted = writer.payload(payloads.decode(payload[1]))
    return payload if redacted[0] in ("full", "partial") else redacted
