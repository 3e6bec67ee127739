"""Replays a run's capsules batch by batch, and signs the verdict."""

import math
import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, get_args

from tracebench.capsule.crypto import envelope, keys
from tracebench.capsule.format import verdicts
from tracebench.capsule.format.verdicts import (
    AskedServer,
    Finding,
    Isolation,
    Outcome,
    Reason,
    Sample,
    Trait,
    Verdict,
)
from tracebench.capsule.read import decisions
from tracebench.capsule.read.contents import Contents
from tracebench.capsule.read.entries import at_positions
from tracebench.capsule.read.integrity import BlobChecker, check_all
from tracebench.capsule.read.location import Location
from tracebench.capsule.read.proof import verdicts_of
from tracebench.capsule.read.verifier import capsule_notes
from tracebench.environment.recorded import EnvironmentSpec
from tracebench.errors import BadInput
from tracebench.replay.environments import wanted_by
from tracebench.replay.interface import ReplayOptions, Result
from tracebench.replay.probes import ProbingReplay, Thoroughness
from tracebench.replay.progress import Progress, Replayed
from tracebench.replay.server import ServerReplay
from tracebench.scoring.intervals import wilson_pct
from tracebench.store import instants
from tracebench.text.safe_text import counted, one_line
from tracebench.trackers.runs import TrackedRun

_FINDINGS_KEPT = 50
_WORST_LAST: tuple[Outcome, ...] = get_args(Outcome)
_WEAK_ISOLATION = {
    "python": "this system cannot confine the user's code, so only a Python-level guard applied. That guard cannot see or "
    "stop C code, so this verdict does not count as proof",
    "none": "the user's code ran with no isolation, so this verdict does not count as proof",
}


def verified_contents(locations: Sequence[Location], trust: keys.Trust | None = None) -> Contents:
    """Check every byte before a replay. Raise if anything is damaged or untrusted."""
    return merge_contents(check_all(locations, trust or keys.load_trust(), BlobChecker())[0])


def merge_contents(runs: Sequence[Contents]) -> Contents:
    """Merge the segments of several runs, to replay them as one. Raise unless all of them verified."""
    for contents in runs:
        decisions.require_intact(contents)
    segments = [each for contents in runs for each in contents.segments]
    unfinished = [each for contents in runs for each in contents.unfinished]
    signed = {key: each for contents in runs for key, each in contents.verdicts.items()}
    return replace(runs[0], segments=segments, unfinished=unfinished, verdicts=signed)


class Selection(NamedTuple):
    """Which decisions to replay: one, a random sample, or else all. Erased ones are left out."""

    decision: str | None = None
    sample: int | None = None
    among: Mapping[str, Sequence[int]] | None = None
    """The positions to choose from, by segment digest, if not all."""


def choose(contents: Contents, selection: Selection, seed: int) -> list[Sequence[int]]:
    """Return the positions to replay in each segment."""
    among = selection.among
    candidates = [
        each.positions() if among is None else among.get(each.digest, ()) for each in contents.segments
    ]
    for segment, available in zip(contents.segments, candidates, strict=True):
        if available and segment.is_encrypted:
            segment.keys()  # Learn which decisions are erased, and fail early without the key store.
    if decision := selection.decision:
        matches = [segment.manifest.position_of(decision) for segment in contents.segments]
        chosen: list[Sequence[int]] = [
            [at] if at is not None and at in available else []
            for at, available in zip(matches, candidates, strict=True)
        ]
        if not any(chosen):
            raise BadInput(f"{contents.location.run} has no sealed decision '{decision}'")
        return chosen
    kept = [
        [at for at in available if at not in each.erased] if each.erased else available
        for each, available in zip(contents.segments, candidates, strict=True)
    ]
    candidates = kept if any(kept) else candidates
    total = sum(map(len, candidates))
    if selection.sample is None or selection.sample >= total:
        return candidates
    drawn, start, chosen = sorted(random.Random(seed).sample(range(total), selection.sample)), 0, []
    for available in candidates:
        chosen.append([available[at - start] for at in drawn if start <= at < start + len(available)])
        start += len(available)
    return chosen


def replay(
    contents: Contents,
    options: ReplayOptions,
    selection: Selection,
    advance: Callable[[int, int], None] = lambda *_: None,
    server: ServerReplay | None = None,
    thoroughness: Thoroughness = Thoroughness.DIVERGENCES,
    probes_end: float = math.inf,
) -> tuple[list[Replayed], Sample | None]:
    """Replay the selected decisions. With a `server`, replay only those whose calls are sent to it."""
    # Reject bad input before a progress file is made.
    choose(contents, Selection(selection.decision, among=selection.among), 0)
    progress = Progress(contents, *options, *selection, resumes=not server)
    wanted = choose(contents, selection, progress.seed)
    if server:
        wanted = server.resend(list(zip(contents.segments, wanted, strict=True)), advance)
    total, done = sum(map(len, wanted)), {each[:2] for each in progress.done}
    advance(len(done), total)
    chosen = list(zip(contents.segments, wanted, strict=True))
    with ProbingReplay(options, thoroughness, verdicts_of(contents).traits) as session:
        if options.rebuilt:
            session.rebuild(segment for segment, positions in chosen if positions)
        for segment, positions in chosen:
            for batch in session.run(segment, [at for at in positions if (segment.digest, at) not in done]):
                progress.add(list(map(server.merge, batch)) if server else batch)
                advance(len(progress.done), total)
        results = progress.done if server else session.probe(contents.segments, progress.done, probes_end)
    progress.finish()
    if selection.sample is None:  # Only a random sample gives an interval.
        return results, None
    counts = Counter(each.result.outcome for each in results)
    compared = total - counts["not_replayable"]
    interval = wilson_pct(counts["diverged"], compared) if compared else None
    return results, Sample(size=total, seed=progress.seed, compared=compared, diverged_pct=interval)


def findings_of(results: Sequence[Replayed]) -> list[Replayed]:
    inexact = [each for each in results if each.result.outcome != "exact"]
    return sorted(inexact, key=lambda each: -_WORST_LAST.index(each.result.outcome))[:_FINDINGS_KEPT]


def _code(result: Result) -> Reason | None:
    default_codes = {
        "within_tolerance": Reason.ROUNDING,
        "diverged": Reason.ANSWER_DIFFERS,
        "not_replayable": Reason.RAISED,
    }
    return Reason(result.code) if result.code else default_codes.get(result.outcome)


def _as_spans(table: dict[str, dict[Any, list[int]]]) -> dict[str, dict[Any, verdicts.Spans]]:
    return {
        capsule: {key: verdicts.spans_of(positions) for key, positions in each.items()}
        for capsule, each in table.items()
    }


def make_verdict(
    contents: Contents, results: Sequence[Replayed], sample: Sample | None, server: AskedServer | None = None
) -> Verdict:
    positions: dict[str, dict[Outcome, list[int]]] = {segment.digest: {} for segment in contents.segments}
    reasons: dict[str, dict[Reason, list[int]]] = {}
    traits: dict[Trait, set[str]] = {}
    for capsule, position, _, result in results:
        if result.trait:
            traits.setdefault(result.trait, set()).add(result.combination)
        positions[capsule].setdefault(result.outcome, []).append(position)
        if code := _code(result):
            reasons.setdefault(capsule, {}).setdefault(code, []).append(position)
    isolation: Isolation = max(
        (each.result.isolation for each in results), key=get_args(Isolation).index, default="no_code"
    )
    counts = Counter(each.result.outcome for each in results)
    steps = Counter[Any]()
    for each in results:
        steps.update(each.result.steps)
    notes = [note for each in results for note in each.result.notes] + _notes(contents, steps, server)
    if isolation in _WEAK_ISOLATION:
        notes.insert(0, _WEAK_ISOLATION[isolation])
    if not results:
        notes.insert(0, "there is no decision to replay")
    differences = (one_line(line) for each in results for line in each.result.differences)
    return Verdict(
        run=contents.location.run,
        signed_at=instants.now(),
        signer="0" * 64,  # Filled in if it is signed.
        verdict=max(counts, key=_WORST_LAST.index, default="not_replayable"),
        covered=len(results),
        decisions=sum(each.manifest.decisions + each.manifest.dropped for each in contents.segments),
        counts=counts,
        positions=_as_spans(positions),
        reasons=_as_spans(reasons),
        isolation=isolation,
        steps=+steps,
        server=server,
        traits={trait: sorted(combinations) for trait, combinations in traits.items()},
        follows=sorted(signed.digest for signed in contents.verdicts.values()),
        sample=sample,
        findings=[
            Finding(
                decision=decision,
                verdict=result.outcome,
                reason=result.reason and one_line(result.reason),
                position=result.position,
                margin=result.margin,
                code=_code(result),
                step=result.step and result.step["number"],
            )
            for _, _, decision, result in findings_of(results)
        ],
        runtime_differences=list(dict.fromkeys(differences)),
        notes=[one_line(note) for note in dict.fromkeys(notes)],
    )


def _notes(contents: Contents, steps: Counter[Any], server: AskedServer | None) -> list[str]:
    """Return the notes on anything that the replay did not check."""
    notes = capsule_notes(contents)
    contexts = (context for segment in contents.segments for context in segment.manifest.contexts.values())
    parts = [part for context in contexts for _, part in context.parts()]
    if server:
        notes.append("a replay with --server does not change the run's proof state")
    elif steps and any(part.served for part in parts):
        notes.append("the model server was not called again: its recorded answers were used. See --server")
    if steps and not server and any(part.hosted for part in parts):
        notes.append("no hosted model was called again: the recorded answers were used")
    if steps["retrieval"]:
        notes.append("no index was searched again: the recorded passages were used")
    if erased := sum(len(segment.erased) for segment in contents.segments if not segment.excerpts):
        notes.append(f"{counted(erased, 'erased decision')} cannot be replayed")
    return notes


def attach_verdict(run: TrackedRun, verdict: Verdict, contents: Contents) -> str:
    """Sign a verdict, attach it to the run, and return the key of its file."""
    key = keys.signing_key()
    data = envelope.sign(verdict.model_copy(update={"signer": envelope.signer_of(key)}), key)
    signed = envelope.open_envelope(data, Verdict, "the new verdict")
    run.attachments().put(verdicts.verdict_key(signed.digest), data)
    # People read this label in the tracker's UI, so it must not hide a failure, or a partial replay.
    trusted, untrusted = contents.split_verdicts()
    part = "" if verdict.covered == verdict.decisions else f" on {verdict.covered} of {verdict.decisions}"
    summary = verdicts.summarise_verdicts([*trusted, signed], untrusted)
    shown = verdict.verdict + part
    if summary.diverged or summary.blocked:
        shown = "diverged" if summary.diverged else "not_replayable"
    labels = {f"verdict.{signed.digest[:32]}": verdict.verdict}
    run.set_labels(labels if verdict.server else {**labels, "replay": shown})
    return verdicts.verdict_key(signed.digest)


def requirements(contents: Contents, selection: Selection) -> EnvironmentSpec:
    """Return the packages that the chosen decisions need. They must share one recorded environment."""
    contexts = []
    for segment, positions in zip(contents.segments, choose(contents, selection, 0), strict=True):
        is_whole = not (selection.decision or selection.among or segment.excerpts)
        matches = () if is_whole else at_positions(segment, set(positions))
        names = segment.manifest.contexts.keys() if is_whole else {each.record.context for each in matches}
        contexts += [(segment, segment.manifest.contexts[name]) for name in names]
    if len(wanted := list(wanted_by(contexts).values())) != 1:
        advice = ": name one with --decision" if wanted else ""
        raise BadInput(f"these decisions have {len(wanted)} recorded runtimes{advice}")
    return wanted[0]
