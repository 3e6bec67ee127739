"""Formats a replay's verdict for the user who ran it."""

from collections.abc import Iterator, Sequence
from typing import Any

from tracebench.capsule.crypto.envelope import RunName
from tracebench.capsule.format.verdicts import PASSING, Reason, Verdict
from tracebench.replay.progress import Replayed
from tracebench.replay.runner import findings_of
from tracebench.text.safe_text import counted

_SHOWN = 5


def verdict_json(
    verdict: Verdict, results: Sequence[Replayed], attached: bool, runs: Sequence[RunName]
) -> dict[str, Any]:
    """Return the verdict as JSON, adding the differing values that an attached verdict leaves out."""
    fields = verdict.model_dump(
        mode="json", exclude={"signer", "signed_at", "follows", "positions", "reasons", "drawn", "traits"}
    )
    for finding, replayed in zip(fields["findings"], findings_of(results), strict=True):
        finding["recorded"], finding["replayed"] = replayed.result.candidates or (None, None)
        finding["detail"], finding["step"] = replayed.result.private, replayed.result.step
    rerun, resent = verdict.steps.get("model", 0), verdict.server.calls if verdict.server else 0
    return {
        **fields,
        "schema": "tracebench/replay/v1",
        "capsules": list(verdict.positions),
        "attached": attached,
        "run": fields["run"] if len(runs) == 1 else None,
        "runs": [each.model_dump() for each in runs],
        "steps": {"rerun": rerun + resent, "from_record": sum(verdict.steps.values()) - rerun},
        "steps_by_kind": verdict.steps,
    }


def failed_on_other_runtime(results: Sequence[Replayed]) -> bool:
    """Return whether any decision failed on a runtime that differs from the recorded one."""
    failed = (each.result for each in results if each.result.outcome not in PASSING)
    return any(each.differences or each.code == Reason.OTHER_RUNTIME for each in failed)


def verdict_lines(
    verdict: Verdict, results: Sequence[Replayed], runs: Sequence[RunName], again: str | None
) -> Iterator[str]:
    """`again` is the command that replays in the recorded environment."""
    counts = ", ".join(f"{count:,} {outcome}" for outcome, count in verdict.counts.items())
    source = runs[0] if len(runs) == 1 else counted(len(runs), "run")
    covered = f"{verdict.covered:,} of {counted(verdict.decisions, 'decision')} of {source}"
    if len(verdict.counts) > 1:
        worst = f"{verdict.counts[verdict.verdict]:,} of {verdict.covered:,} {verdict.verdict}"
        yield f"{verdict.verdict}: {worst} ({counts}); replayed {covered}"
    else:
        yield f"{verdict.verdict}: {covered}"
    if (sample := verdict.sample) and sample.diverged_pct:
        low, high = sample.diverged_pct
        yield f"  From a random sample of {sample.size:,}: {low:g}% to {high:g}% would diverge (95% Wilson interval)"
    if server := verdict.server:
        build = f" (build {server.build})" if server.build else ""
        yield f"  Sent again: {counted(server.calls, 'call')} to {server.address}{build}"
    if verdict.steps or (server and verdict.isolation != "no_code"):
        kinds = sorted(verdict.steps.keys() - {"model"})
        recorded = ", ".join(f"{verdict.steps[kind]:,} {kind}" for kind in kinds) or "none"
        rerun = counted(verdict.steps.get("model", 0), "local model call")
        yield f"  Ran the code again, with {rerun}. Steps answered from the record: {recorded}"
    reasons: dict[str, list[str]] = {}
    for _, _, decision, result in findings_of(results):
        reason = f"{result.outcome}: {result.reason}"
        if result.private:
            reason += f"; {result.private}"
        if result.position is not None:
            reason += f"; token {result.position + 1} is the first to differ"
        if result.candidates:
            label = "nearest recorded" if result.step and not verdict.server else "recorded"
            reason += f"; {label} {result.candidates[0]}, replayed {result.candidates[1]}"
        if result.margin is not None:
            reason += f", {result.margin:.3g} logits apart"
        reasons.setdefault(reason, []).append(decision)
    for reason, ids in list(reasons.items())[:_SHOWN]:
        yield f"  {ids[0]}{' and others' if ids[1:] else ''} {reason}"
    if len(reasons) > _SHOWN:
        yield "  More are listed by --format json"
    if verdict.runtime_differences:
        yield f"  The runtime differs: {'; '.join(verdict.runtime_differences)}"
    if again:
        yield f"  To replay in the recorded environment: {again}"
    yield from (f"note: {note}" for note in verdict.notes)
