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


def in_units(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.{0 if unit == 'B' else 1}f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def problem_lines(problems: Sequence[ProblemReport], notes: Sequence[str] = ()) -> Iterator[str]:
    yield from (f"{problem.kind}: {problem.message}" for problem in problems)
    yield from (f"note: {note}" for note in notes)


def _but_failed(proof: Proof | None) -> str:
    """A signature says that the record is unchanged, not that it is right."""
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
    yield headline + _but_failed(result.proof)
    for each in result.recordings[:_RECORDINGS_SHOWN]:
        yield f"  capsule {each.digest}, {counted(each.segments, 'segment')}"
        yield f"  signed by key {each.key[:16]}, at {each.signed_at:%Y-%m-%d %H:%M} UTC by the signer's own clock"
        if each.stamped_at:
            yield f"  {_stamp(each.stamped_at, each.timestamped)}"
    if more := result.recordings[_RECORDINGS_SHOWN:]:
        yield f"  {counted(len(more), 'more recording')} are listed by --format json"
    if result.proof:
        yield result.proof.sentence()
    yield from problem_lines(result.problems, result.notes)


def _payload(payload: PayloadReport) -> str:
    if payload.form not in WITH_VALUE:
        return f"({payload.form})"
    return json.dumps(payload.value, ensure_ascii=False) + (
        "" if payload.form == "full" else f" ({payload.form})"
    )


def _step(step: StepReport) -> str:
    asked, got = (
        shorten(json.dumps(gist(step, each), ensure_ascii=False), _STEP_TEXT)
        for each in (step.request, step.error or step.output)
    )
    what = f"{step.kind} {shorten(' '.join(step.name.split()), _STEP_TEXT)}" + (
        "" if step.request in (None, {}, []) else f" {asked}"
    )
    return f"{what} -> " + (
        f"(not kept: {step.gap})" if step.gap else "(stopped)" if step.ending == "stopped" else got
    )


def _dossier_lines(dossier: Dossier) -> Iterator[str]:
    yield f"Decision {dossier.id}, made {dossier.time:%Y-%m-%d %H:%M:%S} UTC by the recorder's clock"
    rows = [("asked", _payload(dossier.request))]
    rows += ((f"step {step.number}", _step(step)) for step in dossier.steps[:_STEPS_SHOWN])
    if len(dossier.steps) > _STEPS_SHOWN:
        rows.append(("", f"{len(dossier.steps) - _STEPS_SHOWN:,} more steps are listed by --format json"))
    rows.append(("raised" if dossier.ending == "raised" else "answered", _payload(dossier.output)))
    rows += [("other cells", json.dumps(dossier.columns, ensure_ascii=False))] if dossier.columns else []
    rows += [("session", dossier.session)] if dossier.session else []
    for component, parts in dossier.components.items():
        for part in parts:
            rows.append(
                (
                    component,
                    f"{part.state}: {part.source}" + (f", tree {part.tree[:16]}" if part.tree else ""),
                )
            )
            rows += (
                [("", json.dumps(shorten(part.text, _LONGEST_TEXT), ensure_ascii=False))] if part.text else []
            )
    rows += [("seed", dossier.seed)] if dossier.seed else []
    rows += [("batch", f"{dossier.batch}, of {dossier.batch_size}")] if dossier.batch else []
    rows += [("taken from", dossier.origin)] if dossier.origin else []
    if dossier.subjects > 1:
        rows.append(("about", f"{dossier.subjects:,} people: which answer is whose could not be told"))
    if dossier.replay:
        rows.append(("replay", dossier.replay))
    if proof := dossier.proof:
        key = f"{'trusted' if proof.trusted else 'UNTRUSTED'} key {proof.key[:16]}"
        rows.append(
            (
                "proof",
                f"record {proof.position + 1:,} of {proof.of:,} in capsule {proof.capsule[:16]}, signed by {key}",
            )
        )
        rows += [("", _stamp(proof.stamped_at, proof.timestamped))] if proof.stamped_at else []
    rows += [("run", str(dossier.run))] if dossier.run else []
    yield from (f"  {name:<18}{value}" for name, value in rows)
    yield ""


def dossiers_lines(result: Dossiers) -> Iterator[str]:
    for dossier in result.decisions:
        yield from _dossier_lines(dossier)
    yield from closing_lines(result)


def closing_lines(result: Dossiers) -> Iterator[str]:
    yield (
        f"{_HEADLINES[result.verdict]}: {len(result.decisions):,} shown of {counted(result.matches, 'match')}"
        + ("; there may be MORE, as the notes say" if result.incomplete else "")
        + _but_failed(result.proof)
    )
    if result.searched:
        yield f"Searched {counted(result.runs_searched, 'run')} with capsules in {'; '.join(result.searched)}"
    if result.proof:
        yield result.proof.sentence()
    yield from problem_lines(result.problems, result.notes)


def seal_lines(result: SealReport) -> Iterator[str]:
    def did(verb: str, past: str) -> str:
        return f"Would {verb}" if result.dry_run else past

    yield from (
        f"{did('recover', 'Recovered')} recording {each} from its journal" for each in result.recovered
    )
    yield from (
        f"{did('attach', 'Attached')} recording {each} from the local store" for each in result.attached
    )
    if result.components or result.decisions:
        capsule = f", in capsule {result.capsule[:16]}" if result.capsule else ""
        yield f"{did('seal', 'Sealed')} {counted(result.decisions, 'decision')} of {result.run} after the fact{capsule}"
    elif not (result.recovered or result.attached or result.stamped):
        yield f"Nothing more of {result.run} can be sealed"
    if result.stamped:
        yield f"Stamped {counted(result.stamped, 'record')}"
    for each in result.components:
        change = each.before if each.before == each.after else f"{each.before} -> {each.after}"
        yield f"  {each.component:<18}{change:<23}{in_units(each.bytes):>10}  {each.source}"
    yield from problem_lines(result.problems, result.notes)
