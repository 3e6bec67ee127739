"""Formats a comparison with another model for the user who ran it."""

import json
from collections.abc import Iterator
from typing import Any

from tracebench.capsule.crypto.envelope import RunName
from tracebench.replay.comparison import Comparison
from tracebench.text.safe_text import counted, shorten

_CHANGES_SHOWN, _REASONS_SHOWN = 20, 5


def _notes(comparison: Comparison) -> list[str]:
    unsealed = "a recording is still open, so the run may have more decisions: `tracebench seal` adds them"
    return [unsealed, *comparison.notes] if comparison.has_unsealed else comparison.notes


def comparison_json(comparison: Comparison, run: RunName, model: str) -> dict[str, Any]:
    return {
        "schema": "tracebench/compare/v1",
        "run": run.model_dump(mode="json"),
        "model": model,
        "decisions": comparison.decisions,
        "changed": len(comparison.changes),
        "unchanged": comparison.unchanged,
        "not_compared": comparison.skipped.total(),
        "changes": [each._asdict() for each in comparison.changes],
        "undetermined": [{"decision": each, "step": step} for each, step in comparison.undetermined.items()],
        "reasons": [{**why._asdict(), "decisions": count} for why, count in comparison.skipped.most_common()],
        "notes": _notes(comparison),
    }


def comparison_lines(comparison: Comparison, run: RunName, model: str) -> Iterator[str]:
    changed, skipped = len(comparison.changes), comparison.skipped.total()
    rest = f"; {skipped:,} more could not be compared" if skipped else ""
    if compared := changed + comparison.unchanged:
        yield f"{model} would change {changed:,} of {counted(compared, 'decision')} of {run}{rest}"
    else:
        yield f"None of the {counted(skipped, 'decision')} of {run} could be compared"
    for decision, recorded, new in comparison.changes[:_CHANGES_SHOWN]:
        yield f"  {decision}  {shorten(json.dumps(recorded))} -> {shorten(json.dumps(new))}"
    for decision, step in list(comparison.undetermined.items())[:_CHANGES_SHOWN]:
        yield f"  {decision}  undetermined: the code would now need the unrecorded step {shorten(str(step and step['name']))}"
    for why, count in comparison.skipped.most_common(_REASONS_SHOWN):
        yield f"  {count:,} not compared: {why.reason}"
    if changed > _CHANGES_SHOWN or len(comparison.skipped) > _REASONS_SHOWN:
        yield "  More are listed by --format json"
    yield from (f"note: {note}" for note in _notes(comparison))
