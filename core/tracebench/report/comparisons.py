"""Formats a comparison with another model for the user who ran it."""

import json
from collections.abc import Iterator
from typing import Any

from tracebench.capsule.crypto.envelope import RunName
from tracebench.replay.comparison import Comparison
from tracebench.text.safe_text import counted, shorten

_CHANGES_SHOWN, _REASONS_SHOWN = 20, 5


def _notes(found: Comparison) -> list[str]:
    unsealed = "a recording is still open, so the run may have more decisions: `tracebench seal` adds them"
    return [unsealed, *found.notes] if found.has_unsealed else found.notes


def comparison_json(found: Comparison, run: RunName, model: str) -> dict[str, Any]:
    return {
        "schema": "tracebench/compare/v1",
        "run": run.model_dump(mode="json"),
        "model": model,
        "decisions": found.decisions,
        "changed": len(found.changes),
        "unchanged": found.unchanged,
        "not_compared": found.skipped.total(),
        "changes": [each._asdict() for each in found.changes],
        "undetermined": [{"decision": each, "step": step} for each, step in found.undetermined.items()],
        "reasons": [{**why._asdict(), "decisions": count} for why, count in found.skipped.most_common()],
        "notes": _notes(found),
    }


def comparison_lines(found: Comparison, run: RunName, model: str) -> Iterator[str]:
    changed, skipped = len(found.changes), found.skipped.total()
    rest = f"; {skipped:,} more could not be compared" if skipped else ""
    if compared := changed + found.unchanged:
        yield f"{model} would change {changed:,} of {counted(compared, 'decision')} of {run}{rest}"
    else:
        yield f"None of the {counted(skipped, 'decision')} of {run} could be compared"
    for decision, recorded, new in found.changes[:_CHANGES_SHOWN]:
        yield f"  {decision}  {shorten(json.dumps(recorded))} -> {shorten(json.dumps(new))}"
    for decision, step in list(found.undetermined.items())[:_CHANGES_SHOWN]:
        yield f"  {decision}  undetermined: it would now ask for {shorten(str(step and step['name']))}"
    for why, count in found.skipped.most_common(_REASONS_SHOWN):
        yield f"  {count:,} not compared: {why.reason}"
    if changed > _CHANGES_SHOWN or len(found.skipped) > _REASONS_SHOWN:
        yield "  More are listed by --format json"
    yield from (f"note: {note}" for note in _notes(found))
