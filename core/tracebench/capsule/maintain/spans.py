"""Turn a trace's spans, or a table row's other cells, into the steps that are sealed with a decision."""

from tracebench.capsule.format import objects, payloads
from tracebench.capsule.format.steps import MAX_STEPS, STEP_LIMIT, TRAIL_LIMIT, Step, Trail
from tracebench.evidence.record import Decision, Span
from tracebench.process import known_secrets


def trail_of(decision: Decision) -> tuple[Trail | None, str | None]:
    """Return the decision's steps, and a description of anything that had to be left out."""
    if not (decision.spans or decision.columns):
        return None, None
    spans = decision.spans() if decision.spans else ()
    trail, room = Trail(session=decision.session), TRAIL_LIMIT
    gap = f"its spans past the limit of {MAX_STEPS:,}" if len(spans) > MAX_STEPS else None
    for number, span in enumerate(spans[:MAX_STEPS], 1):
        name = known_secrets.masked(span.name)
        step = Step(number, span.kind, name, use="shown", parent=span.parent)
        try:
            room -= _fill(step, span, min(room, STEP_LIMIT))
        except payloads.Unsupported as error:
            step.gap, gap = str(error), f"one of its spans, since {error}"
        trail.steps.append(step)
    try:
        trail.columns = objects.encode(decision.columns, []) if decision.columns else b""
    except payloads.Unsupported as error:
        gap = f"the other cells of its row, since {error}"
    return trail, gap


def _fill(step: Step, span: Span, room: int) -> int:
    """Encode a span's values into a step, and return their size. Raise if that is over `room` bytes."""
    values = (span.request, span.output, span.error, span.settings or None, span.details)
    encoded = [b"" if each is None else objects.encode(each, []) for each in values]
    if (size := sum(map(len, encoded))) > room:
        raise payloads.Unsupported(
            f"it is over the limit of {STEP_LIMIT:,} bytes for a span, or {TRAIL_LIMIT:,} for a trace"
        )
    step.request, step.output, step.error, step.settings, step.details = encoded
    step.ending = "raised" if span.error else "returned"
    return size
