"""Two probes that follow a replay: other hash seeds, and rows that run alone. They find gaps that capture cannot see."""

import ast
import json
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

from tracebench.capsule.format import payloads
from tracebench.capsule.format.entry import Entry
from tracebench.capsule.format.manifest import Context
from tracebench.capsule.format.verdicts import PASSING, SAMPLE_SIZE, Reason, Trait
from tracebench.capsule.read.contents import Segment
from tracebench.capsule.read.entries import at_positions
from tracebench.capsule.read.proof import PROBED_GAPS
from tracebench.environment.recorded import RUNTIME_FILE
from tracebench.evidence.record import Component
from tracebench.replay.batches import Replay, has_hash_seed
from tracebench.replay.interface import (
    Batch,
    NotReplayable,
    Replayer,
    ReplayOptions,
    Result,
    artifact_folders,
)
from tracebench.replay.pairing_probe import pairing_trait
from tracebench.replay.predictions import PredictionReplayer
from tracebench.replay.progress import Replayed
from tracebench.replay.room.process import OutOfTime

_MAX_SEEDS = 10
"""A set of two items keeps its order under ten seeds once in 512 times."""
_SEEDS_FOR_SETS = 4
_SAMPLE_REPLAYS, _LEAST_SECONDS = 5, 10
"""In a job's own sample, all seeds together get five times the replay's time: four workers confirm a dependence."""
_CUT_SHORT = "the probe of other hash seeds ran out of time: a replay by hand has no limit"
_MAX_PROBED = 32
_MAX_ROWS_HELD = 100_000
_SET_NAMES = {"set", "frozenset", "hash"}
_PICKLES = (".pkl", ".pickle")


class Thoroughness(IntEnum):
    """How far a replay probes. Each hash seed costs the start of a worker."""

    DIVERGENCES = 0
    """Only find out whether the hash seed explains a divergence."""
    PROOF = 1
    """Also check the pairing, and try other seeds on code that builds a set."""
    SAMPLE = 2
    """Also try one other seed on any of the user's code, since a library may build the set."""


class _HeldBatch(NamedTuple):
    """A batch that replayed as recorded, kept to check its pairing."""

    segment: Segment
    context: Context
    replayer: PredictionReplayer
    rows: Batch


class ProbingReplay(Replay):
    """A replay that can probe its results afterwards. `known` has the traits that earlier replays found."""

    def __init__(
        self, options: ReplayOptions, thoroughness: Thoroughness, known: Mapping[Trait, set[str]]
    ) -> None:
        super().__init__(options)
        self._thoroughness, self._known = thoroughness, known
        self._held: dict[str, list[_HeldBatch]] = {}
        self._rows_held, self._began = 0, time.monotonic()

    def _batch(self, segment: Segment, batch: list[Entry]) -> list[Result]:
        results = super()._batch(segment, batch)
        if len(batch) > 1 and results[0].combination in self._known[Trait.MISPAIRED]:
            return [_as_gap(each, Trait.MISPAIRED) if each.outcome in PASSING else each for each in results]
        return results

    def _run(self, segment: Segment, context: Context, replayer: Replayer, batch: Batch) -> list[Result]:
        results = super()._run(segment, context, replayer, batch)
        is_wanted = self._thoroughness and len(batch) > 1 and all(each.outcome in PASSING for each in results)
        if is_wanted and isinstance(replayer, PredictionReplayer):
            held = self._held.setdefault(results[0].combination, [])
            if not held or (len(held) < SAMPLE_SIZE and self._rows_held < _MAX_ROWS_HELD):
                held.append(_HeldBatch(segment, context, replayer, batch))
                self._rows_held += len(batch)
        return results

    def probe(self, segments: Sequence[Segment], results: list[Replayed], end: float) -> list[Replayed]:
        """Return the results with the traits that were found. A harmful trait replaces a decision's outcome.

        Other hash seeds are tried until the monotonic time `end`. The results that they have not explained then stand.
        """
        if self._thoroughness is Thoroughness.SAMPLE:
            now = time.monotonic()
            end = min(end, now + max(_LEAST_SECONDS, _SAMPLE_REPLAYS * (now - self._began)))
        by_digest = {each.digest: each for each in segments}
        groups: dict[str, list[Replayed]] = {}
        for each in results:
            if each.result.outcome != "not_replayable":
                groups.setdefault(each.result.combination, []).append(each)
        changed: dict[tuple[str, int], Result] = {}
        diverged = {each.result.combination for each in results if each.result.outcome == "diverged"}
        for name in sorted(groups, key=lambda each: each not in diverged):  # Divergences get the time first.
            group, is_by_seed = groups[name], name in self._known[Trait.HASH_ORDER]
            try:
                is_by_seed = is_by_seed or self._depends_on_hash_seed(by_digest, group, end)
            except OutOfTime:
                first = changed[group[0][:2]] = replace(
                    group[0].result, notes=(*group[0].result.notes, _CUT_SHORT)
                )
                group[0] = group[0]._replace(result=first)
            if is_by_seed:
                changed |= {each[:2]: _as_gap(each.result, Trait.HASH_ORDER) for each in group}
            elif (trait := self._pairing(self._held.get(name, ()))) is Trait.MISPAIRED:
                changed |= {each[:2]: _as_gap(each.result, trait) for each in group}
            elif trait:
                changed[group[0][:2]] = replace(group[0].result, trait=trait)
        return [each._replace(result=changed[each[:2]]) if each[:2] in changed else each for each in results]

    def _pairing(self, batches: Iterable[_HeldBatch]) -> Trait | None:
        traits = set(map(self._pairing_of, batches))
        if Trait.MISPAIRED in traits:
            return Trait.MISPAIRED
        return traits.pop() if len(traits) == 1 else None

    def _pairing_of(self, held: _HeldBatch) -> Trait | None:
        segment, context, replayer, rows = held
        folders = self._unpacked[id(context)]
        artifacts = artifact_folders(folders)

        def answer(positions: Sequence[int]) -> list[Any]:
            batch = [rows[at] for at in positions]
            # Only the first row is sure to hold the arguments that all rows share.
            batch[0] = batch[0]._replace(detail={**(rows[0].detail or {}), **(batch[0].detail or {})})
            if self._options.trust_code:
                job = {"folders": folders, "batch": list(map(replayer.for_worker, batch))}
                ran = self._room(segment, context, folders).ask(job)
            else:
                ran = replayer.run(artifacts, batch)
            if ran["tape"]["difference"] or not (pairs := replayer.new_answers(artifacts, batch, ran)):
                raise NotReplayable(Reason.PARTIAL_BATCH, "these rows cannot run without the others")
            return [payloads.plain(new) for _, new in pairs]

        with suppress(NotReplayable):
            recorded = [payloads.plain(each.output) for each in rows]
            return pairing_trait(recorded, answer, may_reorder=not replayer.keeps_order(artifacts))
        return None

    def _depends_on_hash_seed(
        self, segments: Mapping[str, Segment], group: list[Replayed], end: float
    ) -> bool:
        diverged = [each for each in group if each.result.outcome == "diverged"]
        if not (self._options.trust_code and (diverged or self._thoroughness)):
            return False
        # Start as the replay did, so that a model which keeps state meets the same calls.
        probed = {each[:2]: each.result for each in (*group[:_MAX_PROBED], *diverged[:_MAX_PROBED])}
        capsule, position = (diverged or group)[0][:2]
        seeds = self._seeds_to_try(segments[capsule], position, diverged)

        def run_with(seed: int) -> list[Result]:
            if time.monotonic() > end:
                raise OutOfTime
            found: dict[tuple[str, int], Result] = {}
            with Replay(self._options._replace(hash_seed=seed), end) as session:
                session._environments = self._environments
                for digest, segment in segments.items():
                    for batch in session.run(segment, sorted(at for each, at in probed if each == digest)):
                        found |= {each[:2]: each.result for each in batch}
            return [found[each] for each in probed]

        return _varies_with_seed(list(probed.values()), run_with, seeds)

    def _seeds_to_try(self, segment: Segment, position: int, diverged: list[Replayed]) -> int:
        context = segment.manifest.contexts[next(at_positions(segment, {position})).record.context]

        def files(component: Component) -> list[Path]:
            trees = (part.tree for part in context.components.get(component, ()) if not part.served)
            return [file for tree in trees if tree for file in self._unpack(segment, tree).rglob("*")]

        runtimes = (
            json.loads(each.read_bytes()) for each in files(Component.RUNTIME) if each.name == RUNTIME_FILE
        )
        code = [each for each in files(Component.MODEL) if each.suffix in (".py", *_PICKLES)]
        if not code or any(has_hash_seed(each["variables"]) for each in runtimes):
            return 0
        may_use_sets = any(_builds_a_set(each) for each in code if each.suffix == ".py")
        if diverged:
            return _MAX_SEEDS if may_use_sets or any(_is_reordered(each.result) for each in diverged) else 2
        return _SEEDS_FOR_SETS if may_use_sets else int(self._thoroughness is Thoroughness.SAMPLE)


def _varies_with_seed(first: list[Result], run_with: Callable[[int], list[Result]], seeds: int) -> bool:
    """Return whether two seeds give different results, while one seed always gives the same.

    `first` had a random seed, and may have followed other decisions, so a difference from it only calls for more seeds.
    """
    reference = None
    for seed in range(1, _MAX_SEEDS + 1):
        if seed > seeds and not (reference and _differ(first, reference)):
            break
        results = run_with(seed)
        if reference and _differ(reference, results):
            # A C clock or a random device would also differ from one worker to the next.
            return not (_differ(results, run_with(seed)) or _differ(reference, run_with(1)))
        reference = reference or results
    return False


def _differ(first: Sequence[Result], second: Sequence[Result]) -> bool:
    """A resumed result has lost its values, so only its outcome is compared."""
    return any(
        (a.outcome in PASSING) != (b.outcome in PASSING) or (a.candidates and a.candidates != b.candidates)
        for a, b in zip(first, second, strict=True)
    )


def _is_reordered(result: Result) -> bool:
    return bool(result.candidates and sorted(result.candidates[0]) == sorted(result.candidates[1]))


def _builds_a_set(source: Path) -> bool:
    with suppress(SyntaxError, ValueError):
        nodes = list(ast.walk(ast.parse(source.read_bytes())))
        # A set that is only asked for its members, as in `x in {1, 2}`, has no order to leak.
        asked = {id(each) for node in nodes if isinstance(node, ast.Compare) for each in node.comparators}
        return any(
            isinstance(node, ast.Set | ast.SetComp) or (isinstance(node, ast.Name) and node.id in _SET_NAMES)
            for node in nodes
            if id(node) not in asked
        )
    return False


def _as_gap(result: Result, trait: Trait) -> Result:
    gap = PROBED_GAPS[trait]
    return Result(
        "not_replayable",
        f"not recorded: {gap.what}. To fix it, {gap.fix}",
        code=Reason(trait),
        differences=result.differences,
        isolation=result.isolation,
        steps=result.steps,
        combination=result.combination,
        trait=trait,
    )
