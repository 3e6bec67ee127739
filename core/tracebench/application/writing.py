"""Writes a decision that has ended: its context, and its entry."""

import json
import os
from functools import lru_cache, partial
from typing import NamedTuple

from tracebench.application.snapshot import ApplicationSnapshot
from tracebench.capsule.format import objects, payloads, steps
from tracebench.capsule.format.entry import NOT_KEPT, EncodedDecision, Payload, origins, within_limit
from tracebench.capsule.format.ledger import Batch
from tracebench.capsule.format.manifest import Part
from tracebench.capsule.format.steps import Trail
from tracebench.capsule.write.writer import RunWriter
from tracebench.capture import trails
from tracebench.capture.calls import CallWriter, Parts, held
from tracebench.capture.pins import Pin
from tracebench.capture.predictions import as_subject
from tracebench.capture.session import Session
from tracebench.evidence.record import Component, State
from tracebench.replay.interface import APPLICATION, LOADED
from tracebench.steps.recording_tape import RecordingTape, as_digests, redacted
from tracebench.store.ingest import Ingest

_SEED = "its draws are in its steps"
_UNSEALED: Parts = {
    Component.MODEL: (Part(state=State.MISSING, source="the application could not be sealed"),)
}
_calls_of = lru_cache(8)(CallWriter)


class Made(NamedTuple):
    """A decision that has ended. It has no `moment` if its application could not be sealed."""

    time: int
    request: Payload
    output: Payload
    trail: Trail
    tape: RecordingTape
    moment: ApplicationSnapshot | None


def encoded(value: object, tape: RecordingTape, what: str) -> Payload:
    """A request or an answer. What cannot be kept of it is a gap."""
    lost: list[str] = []
    try:
        data = within_limit(objects.encode(value, lost))
    except Exception as error:
        why = (
            error if isinstance(error, payloads.Unsupported) else f"keeping it raised {type(error).__name__}"
        )
        tape.gap(f"{what}, since {why}")
        return NOT_KEPT
    if lost:
        tape.gap(f"a {lost[0]} in {what}")
    return "partial" if lost else "full", data


def _as_set(payload: Payload, writer: RunWriter) -> Payload:
    """A payload as the `payloads` and `redact` settings ask."""
    if payload is NOT_KEPT:
        return payload
    if writer.settings.payloads == "digests":
        return "digest", payload[1]
    again = writer.payload(payloads.decode(payload[1]))
    return payload if again[0] in ("full", "partial") else again


def _parts(
    made: Made, pins: tuple[Pin, ...], loaded: tuple[Pin, ...], writer: RunWriter, ingest: Ingest
) -> Parts:
    if made.moment is None:
        return _UNSEALED
    parts = dict(made.moment.stored.parts)
    for pin in dict.fromkeys((*pins, *loaded)):
        parts[pin.component] = (*parts.get(pin.component, ()), *pin.called, pin.part)
    if loaded:
        names = {uri: pin.part.tree for pin in loaded for uri in pin.uris}
        part = held(ingest, "what each name gave when it was loaded", {LOADED: json.dumps(names).encode()})
        parts[Component.CONFIG] = (part, *parts[Component.CONFIG])
    return trails.with_steps(parts, made.tape, writer, ingest)


def write(session: Session, recorder: RunWriter | None, made: Made) -> None:
    """Write to the recorder that was open, if one was, and else to the job's run."""
    time, request, output, trail, tape, moment = made
    calls = _calls_of(recorder) if recorder else session.writer()
    writer = calls.run
    try:
        trail.state = moment.entry_state if moment else b""
        if not calls.keeps_payloads or writer.redact:
            request, output = _as_set(request, writer), _as_set(output, writer)
            trail = (
                redacted(trail, writer.redact)
                if writer.redact and calls.keeps_payloads
                else as_digests(trail)
            )
            if "redacted" in (request[0], output[0]):
                trail.state = b""
            tape.gaps.update({"its steps, which were redacted": True} if trail.form == "redacted" else {})
        pins, loaded = (*moment.pins, *tape.models) if moment else (), tuple[Pin, ...]()
        if session.pins.loaded and moment:
            may_load = "load_model" in moment.stored.words
            every = session.pins.of_run(session.active_key())
            loaded = tuple(each for each in every if each.component is Component.PROMPT or may_load)
        blockers = [*moment.stored.blockers, *moment.blockers] if moment else []
        blockers += trails.blockers_of(tape)
        shape = moment and moment.stored, pins, loaded, trails.shape_of(tape)
        context = calls.context(APPLICATION, shape, partial(_parts, made, pins, loaded, writer), blockers[:5])
        origin, others = origins(list(tape.traces))
        subject, batch = as_subject(tuple(tape.subjects)), Batch(os.urandom(16).hex(), 1)
        detail = within_limit(b"b" + steps.encode(trail))
        writer.append(
            [
                EncodedDecision(
                    time, context, request, output, _SEED, batch, subject, detail, origin, 0, None, others
                )
            ]
        )
    except Exception as error:
        return writer.drop(1, error)
    for pin in pins:
        if pin.uris:
            session.calling(writer.run, pin)
    return None
