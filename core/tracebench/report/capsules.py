"""The results of the capsule commands, as lines for a terminal."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import TYPE_CHECKING

from tracebench.capsule.format.entry import WITH_VALUE
from tracebench.capsule.read.problems import ProblemReport
from tracebench.capsule.read.proof import Proof
from tracebench.capsule.read.verifier import Verification
from tracebench.report.steps import gist
from tracebench.text.safe_text import counted, shorten

if TYPE_CHECKING:  # `verify` would otherwise spend a tenth of its time loading these.
    from tracebench.capsule.maintain.recovery import SealReport
    from tracebench.capsule.read.dossier import Dossier, Dossiers, PayloadReport, StepReport

_HEADLINES = {
    "verified": "Verified",
    "untrusted": "Not trusted",
    "failed": "FAILED",
    "unknown": "Could not be checked",
}
_RECORDINGS_SHOWN = 20
_LONGEST_TEXT, _STEP_TEXT, _STEPS_SHOWN = 600, 160, 50


def format_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.{0 if unit == 'B' else 1}f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def problem_lines(problems: Sequence[ProblemReport], notes: Sequence[str] = ()) -> Iterator[str]:
    yield from (f"{problem.kind}: {problem.message}" for problem in problems)
    yield from (f"note: {note}" for note in notes)


def _failed_replay_warning(proof: Proof | None) -> str:
    """Warn of a failed replay, since a signature shows only that the record is unchanged."""
    return f"; but its replay FAILED: {proof.summary}" if proof and proof.state == "failed" else ""


def _stamp(time: datetime, is_checked: bool) -> str:
    how = "by a timestamp authority that you trust" if is_checked else "by a timestamp that is NOT CHECKED"
    return f"stamped {time:%Y-%m-%d %H:%M:%S} UTC {how}"


def verification_lines(result: Verification) -> Iterator[str]:
    if len(result.problems) == 1 and not result.has_capsule:
        yield f"Not verified: {result.problems[0].message}"
        return
    headline = _HEADLINES[result.verdict]
    if result.runs:
        erased = f" ({result.erased:,} erased)" if result.erased else ""
        headline += f": {counted(result.decisions, 'decision')}{erased} and {counted(result.blobs, 'file')}"
        headline += f" of {result.run or counted(result.runs, 'run')}"
    yield headline + _failed_replay_warning(result.proof)
    for each in result.recordings[:_RECORDINGS_SHOWN]:
        yield f"  capsule {each.digest}, {counted(each.segments, 'segment')}"
        yield f"  signed by key {each.key[:16]}, at {each.signed_at:%Y-%m-%d %H:%M} UTC by the signer's own clock"
        if each.stamped_at:
            yield f"  {_stamp(each.stamped_at, each.timestamped)}"
    if more := result.recordings[_RECORDINGS_SHOWN:]:
        yield f"  --format json lists {counted(len(more), 'more recording')}"
    if result.proof:
        yield result.proof.sentence()
    yield from problem_lines(result.problems, result.notes)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _payload(payload: PayloadReport) -> str:
    if payload.form not in WITH_VALUE:
        return f"({payload.form})"
    text = _json(payload.value)
    return text if payload.form == "full" else f"{text} ({payload.form})"


def _step(step: StepReport) -> str:
    request, result = (
        shorten(_json(gist(step, each)), _STEP_TEXT) for each in (step.request, step.error or step.output)
    )
    if step.gap:
        result = f"(not kept: {step.gap})"
    elif step.ending == "stopped":
        result = "(stopped)"
    name = f"{step.kind} {shorten(' '.join(step.name.split()), _STEP_TEXT)}"
    return f"{name} -> {result}" if step.request in (None, {}, []) else f"{name} {request} -> {result}"


def _dossier_rows(dossier: Dossier) -> Iterator[tuple[str, object]]:
    """Yield the label and the text of each line about a decision. A line with no text is not shown."""
    yield "asked", _payload(dossier.request)
    yield from ((f"step {step.number}", _step(step)) for step in dossier.steps[:_STEPS_SHOWN])
    if more := dossier.steps[_STEPS_SHOWN:]:
        yield "", f"--format json lists {counted(len(more), 'more step')}"
    yield (
        "numbers",
        shorten(
            ", ".join(f"{name} = {_json(each)}" for name, each in dossier.numbers.items()), _LONGEST_TEXT
        ),
    )
    for each in dossier.state[:_STEPS_SHOWN]:
        value = "had no value on record" if each.absent else f"= {shorten(_json(each.value), _STEP_TEXT)}"
        yield "in memory", f"{shorten(each.name, _STEP_TEXT)} {value}"
    if others := dossier.state[_STEPS_SHOWN:]:
        yield "", f"--format json lists {counted(len(others), 'more value')}"
    yield "raised" if dossier.ending == "raised" else "answered", _payload(dossier.output)
    yield "other columns", dossier.columns and _json(dossier.columns)
    yield "session", dossier.session
    for component, parts in dossier.components.items():
        for part in parts:
            tree = f", tree {part.tree[:16]}" if part.tree else ""
            yield component, f"{part.state}: {part.source}{tree}"
            yield "", part.text and _json(shorten(part.text, _LONGEST_TEXT))
    yield from (("not recorded", gap.sentence()) for gap in dossier.gaps)
    yield "seed", dossier.seed
    yield "batch", dossier.batch and f"{dossier.batch}, of {dossier.batch_size}"
    yield "taken from", dossier.origin
    if dossier.subjects > 1:
        yield "about", f"{dossier.subjects:,} people: the answers could not be matched to individuals"
    yield "replay", dossier.replay
    if proof := dossier.proof:
        key = f"{'trusted' if proof.trusted else 'UNTRUSTED'} key {proof.key[:16]}"
        record = f"record {proof.position + 1:,} of {proof.of:,} in capsule {proof.capsule[:16]}"
        yield "proof", f"{record}, signed by {key}"
        yield "", proof.stamped_at and _stamp(proof.stamped_at, proof.timestamped)
    yield "run", dossier.run


def dossiers_lines(result: Dossiers) -> Iterator[str]:
    for dossier in result.decisions:
        yield f"Decision {dossier.id}, made {dossier.time:%Y-%m-%d %H:%M:%S} UTC by the recorder's clock"
        yield from (f"  {label:<18}{text}" for label, text in _dossier_rows(dossier) if text)
        yield ""
    yield from closing_lines(result)


def closing_lines(result: Dossiers) -> Iterator[str]:
    yield (
        f"{_HEADLINES[result.verdict]}: {len(result.decisions):,} shown of {counted(result.matches, 'match')}"
        + ("; there may be MORE: see the notes" if result.incomplete else "")
        + _failed_replay_warning(result.proof)
    )
    if result.searched:
        yield f"Searched {counted(result.runs_searched, 'run')} with capsules in {'; '.join(result.searched)}"
    if result.proof:
        yield result.proof.sentence()
    yield from problem_lines(result.problems, result.notes)


def seal_lines(result: SealReport) -> Iterator[str]:
    def action(verb: str, past: str) -> str:
        return f"Would {verb}" if result.dry_run else past

    for recording in result.recovered:
        yield f"{action('recover', 'Recovered')} recording {recording} from its journal"
    for recording in result.attached:
        yield f"{action('attach', 'Attached')} recording {recording} from the local store"
    if result.components or result.decisions:
        capsule = f", in capsule {result.capsule[:16]}" if result.capsule else ""
        yield f"{action('seal', 'Sealed')} {counted(result.decisions, 'decision')} of {result.run} after the fact{capsule}"
    elif not (result.recovered or result.attached or result.stamped):
        yield f"Nothing more of {result.run} can be sealed"
    if result.stamped:
        yield f"Timestamped {counted(result.stamped, 'record')}"
    for each in result.components:
        change = each.before if each.before == each.after else f"{each.before} -> {each.after}"
        yield f"  {each.component:<18}{change:<23}{format_bytes(each.bytes):>10}  {each.source}"
    yield from problem_lines(result.problems, result.notes)
