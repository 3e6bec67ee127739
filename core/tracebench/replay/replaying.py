"""Replays a run's capsules batch by batch, and signs the verdict."""

import json
import random
import tempfile
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import get_args

from tracebench import instants
from tracebench.capsule.crypto import envelope, keys
from tracebench.capsule.format import verdicts
from tracebench.capsule.format.entry import Entry
from tracebench.capsule.format.manifest import Context
from tracebench.capsule.format.verdicts import Finding, Outcome, Reason, Sample, Verdict
from tracebench.capsule.read import decisions
from tracebench.capsule.read.contents import Contents, Segment
from tracebench.capsule.read.entries import scan
from tracebench.capsule.read.location import Location
from tracebench.capsule.read.verifying import BlobChecker, check_contents, notes_on
from tracebench.errors import BadInput, Damaged
from tracebench.evidence.record import Component
from tracebench.evidence.runs import TrackedRun
from tracebench.replay.interface import (
    Member,
    NotReplayable,
    Options,
    Replayer,
    Result,
    load_replayer,
)
from tracebench.replay.progress import Progress, Replayed
from tracebench.safe_text import one_line
from tracebench.scoring.intervals import wilson_pct
from tracebench.store import blobs, strict_json

_FINDINGS_KEPT = 50
_WORST_LAST: tuple[Outcome, ...] = get_args(Outcome)


class Replay:
    """Replays the segments of verified capsules.

    Use it as a context manager, since it unpacks artifacts to disk.
    """

    def __init__(self, options: Options) -> None:
        self._options = options
        self._scratch = tempfile.TemporaryDirectory(prefix="tracebench-")
        self._replayers: dict[str, Replayer] = {}
        self._folders: dict[str, Path] = {}

    def __enter__(self) -> "Replay":
        return self

    def __exit__(self, *exception: object) -> None:
        self._scratch.cleanup()

    def run(self, segment: Segment, wanted: Sequence[int]) -> Iterator[list[Replayed]]:
        """Replay the decisions at the sorted positions `wanted`, each within its recorded batch."""
        if not wanted:
            return
        for _, members in groupby(
            scan(segment), lambda each: (each.record.batch or each.position, each.record.context)
        ):
            batch = list(members)
            asked = wanted[
                bisect_left(wanted, batch[0].position) : bisect_left(wanted, batch[-1].position + 1)
            ]
            if asked:
                results = dict(
                    zip((each.position for each in batch), self._batch(segment, batch), strict=True)
                )
                first = batch[0].position
                yield [Replayed(segment.digest, at, batch[at - first].record.id, results[at]) for at in asked]
            if batch[-1].position >= wanted[-1]:
                return

    def _batch(self, segment: Segment, batch: list[Entry]) -> list[Result]:
        context = segment.manifest.contexts[batch[0].record.context]
        try:
            replayer = self._replayer(context)
            return replayer.replay(
                lambda component: self._folder(segment, context, component), _members(batch)
            )
        except NotReplayable as error:
            return [Result("not_replayable", str(error), blocker=error.code)] * len(batch)

    def _replayer(self, context: Context) -> Replayer:
        if context.not_replayable:
            raise NotReplayable(Reason.NOT_CAPTURED, context.not_replayable)
        if not context.replayer:
            is_hosted = any(part.hosted for _, part in context.parts())
            general = "a hosted model can be reconstructed, not re-executed" if is_hosted else _NO_REPLAYER
            raise NotReplayable(Reason.NO_REPLAYER, general)
        if context.replayer not in self._replayers:
            self._replayers[context.replayer] = load_replayer(context.replayer, self._options)
        return self._replayers[context.replayer]

    def _folder(self, segment: Segment, context: Context, component: Component) -> Path:
        """Unpack a component's last part, which is the one that capture added, and return its folder."""
        parts = context.components.get(component)
        if not parts or not (tree := parts[-1].tree):
            raise NotReplayable(Reason.NOT_CAPTURED, f"its {component} was not kept")
        if tree not in self._folders:
            folder, place = Path(self._scratch.name, tree), segment.storage().blobs
            for name, blob in blobs.read_tree(place, tree).files.items():
                if (copied := self._folders.get(blob.sha256)) is None:
                    blobs.copy_out(place, blob.sha256, folder / name)
                    self._folders[blob.sha256] = folder / name
                else:  # Versions of a model share most of their files.
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (folder / name).hardlink_to(copied)
            self._folders[tree] = folder
        return self._folders[tree]


_NO_REPLAYER = (
    "nothing that can run its model was recorded with it: capture the model's calls with tracebench.autolog()"
)


def _members(batch: list[Entry]) -> list[Member]:
    members = []
    for entry in batch:
        if entry.fault:
            raise Damaged(entry.fault)
        if entry.erased:
            raise NotReplayable(Reason.ERASED, "it, or a member of its batch, was erased")
        if (entry.record.request[0], entry.record.output[0]) != ("full", "full"):
            raise NotReplayable(Reason.PAYLOAD_NOT_KEPT, "a payload in its batch was redacted, or not kept")
        members.append(Member._make([*entry.values(), entry.detail()]))
    if batch[0].record.batch and batch[0].record.batch.size != len(batch):
        raise NotReplayable(Reason.PARTIAL_BATCH, "only part of its batch is here")
    return members


def verified_contents(location: Location, key_files: Iterable[Path] = ()) -> Contents:
    """Check every byte before a replay. Raises if anything is damaged or untrusted."""
    contents, _ = check_contents(location, keys.load_trust(key_files), BlobChecker())
    decisions.require_sound(contents)
    return contents


def _positions(segment: Segment) -> Sequence[int]:
    excerpt = segment.location.excerpt
    return [excerpt.position] if excerpt else range(segment.manifest.decisions)


def choose(contents: Contents, decision: str | None, sample: int | None, seed: int) -> list[Sequence[int]]:
    """For each segment, the positions to replay."""
    every = [_positions(segment) for segment in contents.segments]
    if decision:
        found = [segment.manifest.position_of(decision) for segment in contents.segments]
        chosen: list[Sequence[int]] = [
            [at] if at is not None and at in held else [] for at, held in zip(found, every, strict=True)
        ]
        if not any(chosen):
            raise BadInput(f"{contents.location.run} has no sealed decision '{decision}'")
        return chosen
    total = sum(map(len, every))
    if sample is None or sample >= total:
        return every
    drawn, start, chosen = sorted(random.Random(seed).sample(range(total), sample)), 0, []
    for held in every:
        chosen.append([held[at - start] for at in drawn if start <= at < start + len(held)])
        start += len(held)
    return chosen


def replay(
    contents: Contents,
    options: Options,
    decision: str | None,
    sample: int | None,
    advance: Callable[[int, int], None],
) -> tuple[list[Replayed], Sample | None]:
    choose(contents, decision, None, 0)  # Reject bad input before a progress file is made.
    progress = Progress(contents, *options, decision, sample)
    wanted = choose(contents, decision, sample, progress.seed)
    total, done = sum(map(len, wanted)), {each[:2] for each in progress.done}
    advance(len(done), total)
    with Replay(options) as session:
        for segment, positions in zip(contents.segments, wanted, strict=True):
            for batch in session.run(segment, [at for at in positions if (segment.digest, at) not in done]):
                progress.add(batch)
                advance(len(progress.done), total)
    progress.finish()
    if sample is None:
        return progress.done, None
    counts = Counter(each.result.outcome for each in progress.done)
    compared = total - counts["not_replayable"]
    interval = wilson_pct(counts["diverged"], compared) if compared else None
    return progress.done, Sample(size=total, seed=progress.seed, compared=compared, diverged_pct=interval)


def findings_of(results: Sequence[Replayed]) -> list[Replayed]:
    inexact = [each for each in results if each.result.outcome != "exact"]
    return sorted(inexact, key=lambda each: -_WORST_LAST.index(each.result.outcome))[:_FINDINGS_KEPT]


def make_verdict(contents: Contents, results: Sequence[Replayed], sample: Sample | None) -> Verdict:
    positions: dict[str, dict[Outcome, list[int]]] = {segment.digest: {} for segment in contents.segments}
    for capsule, position, _, result in results:
        positions[capsule].setdefault(result.outcome, []).append(position)
    counts = Counter(each.result.outcome for each in results)
    notes = [note for each in results for note in each.result.notes] + notes_on(contents)
    return Verdict(
        run=contents.location.run,
        signed_at=instants.now(),
        signer="0" * 64,  # Filled in if it is signed.
        verdict=max(counts, key=_WORST_LAST.index, default="not_replayable"),
        covered=len(results),
        decisions=sum(each.manifest.decisions + each.manifest.dropped for each in contents.segments),
        counts=counts,
        positions={
            capsule: {outcome: verdicts.spans_of(found) for outcome, found in each.items()}
            for capsule, each in positions.items()
        },
        follows=sorted(signed.digest for signed in contents.verdicts.values()),
        sample=sample,
        findings=[
            Finding(
                decision=decision,
                verdict=result.outcome,
                reason=result.reason and one_line(result.reason),
                position=result.position,
                margin=result.margin,
            )
            for _, _, decision, result in findings_of(results)
        ],
        runtime_differences=list(
            dict.fromkeys(one_line(line) for each in results for line in each.result.differences)
        ),
        notes=[
            one_line(note)
            for note in dict.fromkeys(notes if results else ["there is no decision to replay", *notes])
        ],
    )


def attach_verdict(run: TrackedRun, verdict: Verdict, contents: Contents) -> None:
    key = keys.signing_key()
    data = envelope.sign(verdict.model_copy(update={"signer": envelope.signer_of(key)}), key)
    signed = envelope.open_envelope(data, Verdict, "the new verdict")
    run.attachments().put(verdicts.verdict_key(signed.digest), data)
    # People read this label in the tracker's UI, so it must not hide a divergence, or a partial replay.
    trusted, untrusted = contents.split_verdicts()
    part = "" if verdict.covered == verdict.decisions else f" on {verdict.covered} of {verdict.decisions}"
    shown = (
        "diverged"
        if verdicts.summarise_verdicts([*trusted, signed], untrusted).diverged
        else verdict.verdict + part
    )
    run.set_labels({f"verdict.{signed.digest[:32]}": verdict.verdict, "replay": shown})


def requirements(contents: Contents, decision: str | None) -> str:
    """A requirements file that rebuilds the recorded runtime."""
    runtimes = {}
    for segment in contents.segments:
        entry = next(decisions.select(segment, decisions.Query(decision)), None) if decision else None
        for name, context in segment.manifest.contexts.items():
            is_wanted = not decision or (entry and entry.record.context == name)
            for part in context.components.get(Component.RUNTIME, ()) if is_wanted else ():
                place = segment.storage().blobs
                if part.tree and (file := blobs.read_tree(place, part.tree).files.get("runtime.json")):
                    runtime = json.loads(blobs.read_blob(place, file.sha256))
                    runtimes[strict_json.canonical([runtime["python"], runtime["packages"]])] = runtime
    if len(runtimes) != 1:
        advice = ": name one with --decision" if runtimes else ""
        raise BadInput(f"these decisions have {len(runtimes)} recorded runtimes{advice}")
    [runtime] = runtimes.values()
    lines = [f"# {runtime['python']} on {runtime['system']}, {runtime['cpu']}"]
    for name, version in runtime["packages"].items():
        public, _, build = version.partition("+")
        if name == "tracebench":  # On PyPI that name is another project's.
            lines.append(f"# tracebench {version}: install it from its repository")
        else:
            lines.append(f"{name}=={public}" + (f"  # the {build} build" if build else ""))
    return "".join(f"{one_line(line)}\n" for line in lines)
