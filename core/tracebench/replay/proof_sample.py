"""Draws the sample that stands for a run's decisions, and replays it."""

import math
import random
from collections.abc import Mapping, Sequence
from itertools import takewhile

from tracebench.capsule.format.combinations import can_prove, combination
from tracebench.capsule.format.verdicts import PASSING, SAMPLE_SIZE, Verdict
from tracebench.capsule.read.contents import Contents, Segment
from tracebench.capsule.read.entries import at_positions, scan
from tracebench.replay import runner
from tracebench.replay.interface import APPLICATION, ReplayOptions
from tracebench.replay.probes import Thoroughness
from tracebench.replay.progress import Replayed

_Drawn = tuple[int, str, int]
"""A decision's time, its segment's digest, and its position."""


def draw(segments: Sequence[Segment], source: random.Random) -> dict[str, list[int]]:
    """Choose the first decision, the last, random ones, and the first of each combination both alone and in a batch.

    Return their positions by segment digest. Only decisions that can prove are drawn.
    """
    firsts: dict[tuple[str, bool], _Drawn] = {}
    reservoir: list[_Drawn] = []
    ends: list[_Drawn] = []
    seen = 0
    for segment in segments:
        contexts = segment.manifest.contexts.items()
        combinations = {name: combination(each) for name, each in contexts if can_prove(each)}
        for entry in scan(segment, decrypt=False) if combinations else ():
            record = entry.record
            if entry.erased or record.context not in combinations:
                continue
            seen, decision = seen + 1, (record.time, segment.digest, entry.position)
            firsts.setdefault(
                (combinations[record.context], bool(record.batch and record.batch.size > 1)), decision
            )
            ends = [min(ends[0], decision), max(ends[1], decision)] if ends else [decision, decision]
            if seen <= SAMPLE_SIZE:
                reservoir.append(decision)
            elif (slot := int(source.random() * seen)) < SAMPLE_SIZE:
                reservoir[slot] = decision
    chosen: dict[str, set[int]] = {}
    for _, digest, position in (*ends, *firsts.values(), *reservoir):
        chosen.setdefault(digest, set()).add(position)
    return {digest: sorted(positions) for digest, positions in chosen.items()}


def replay_sample(contents: Contents, options: ReplayOptions, probes_end: float = math.inf) -> Verdict:
    """Draw a sample from all the segments of `contents`, replay and probe it, and return the verdict."""

    def replay(among: Mapping[str, Sequence[int]]) -> list[Replayed]:
        selection = runner.Selection(among=among)
        return runner.replay(
            contents, options, selection, thoroughness=Thoroughness.SAMPLE, probes_end=probes_end
        )[0]

    results = replay(draw(contents.segments, random.Random()))
    # A model may keep state from call to call, and then replays only in order. Find out on the shortest stretch.
    diverged = _diverged_calls(contents.segments, results)
    for last in dict.fromkeys(diverged[:1] + diverged[-1:]):
        in_order = {each[:2]: each for each in replay(_up_to(contents.segments, *last))}
        results = [in_order.get(each[:2], each) for each in results]
        if in_order[last].result.outcome not in PASSING:
            break
    return runner.make_verdict(contents, results, None).model_copy(update={"drawn": True})


def _diverged_calls(segments: Sequence[Segment], results: list[Replayed]) -> list[tuple[str, int]]:
    """List the models' calls that diverged, in order. A whole decision always runs alone, so it is left out."""
    diverged = [each for each in results if each.result.outcome == "diverged"]
    return [
        (segment.digest, entry.position)
        for segment in segments
        if (positions := {each.position for each in diverged if each.capsule == segment.digest})
        for entry in at_positions(segment, positions)
        if segment.manifest.contexts[entry.record.context].replayer != APPLICATION
    ]


def _up_to(segments: Sequence[Segment], capsule: str, position: int) -> dict[str, list[int]]:
    earlier = takewhile(lambda each: each.digest != capsule, segments)
    return {**{each.digest: list(each.positions()) for each in earlier}, capsule: list(range(position + 1))}
