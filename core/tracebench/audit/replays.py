"""Run a replay as part of an audit."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from tracebench.capsule.crypto.keys import Trust
from tracebench.capsule.format import payloads
from tracebench.capsule.format.verdicts import Verdict
from tracebench.capsule.read import decisions
from tracebench.capsule.read.contents import Contents
from tracebench.capsule.read.integrity import BlobChecker, check_contents
from tracebench.capsule.read.location import tracker_location
from tracebench.capsule.read.targets import Target
from tracebench.replay import runner
from tracebench.replay.interface import ReplayOptions
from tracebench.replay.probes import Thoroughness
from tracebench.replay.progress import Replayed
from tracebench.report.model import Quoted
from tracebench.text.safe_text import shorten
from tracebench.trackers.runs import TrackedRun

_QUOTED = 10
_LONGEST_QUOTE = 4000


class ReplayOrder(NamedTuple):
    """The options of a replay that an audit was asked to run."""

    options: ReplayOptions = ReplayOptions()
    sample: int | None = None
    payloads: bool = False
    """Quote the request and both outputs of decisions that differ."""


class Rerun(NamedTuple):
    """The verdict of an audit's replay, with the quoted payloads by decision id."""

    verdict: Verdict
    quotes: dict[str, Quoted]


def rerun(run: TrackedRun, trust: Trust, order: ReplayOrder, checker: BlobChecker) -> Rerun | None:
    """Verify and replay a run's capsules. Return None if it has none."""
    contents, _ = check_contents(tracker_location(run), trust, checker)
    if not (contents.segments or contents.problems):
        return None
    decisions.require_intact(contents)
    decision = Target([contents.location], run).decision(None)
    selection = runner.Selection(decision, None if decision else order.sample)
    results, drawn = runner.replay(contents, order.options, selection, thoroughness=Thoroughness.PROOF)
    differing = [each for each in runner.findings_of(results) if each.result.output is not None]
    quotes = dict(_quotes(contents, differing[:_QUOTED])) if order.payloads else {}
    return Rerun(runner.make_verdict(contents, results, drawn), quotes)


def _quotes(contents: Contents, differing: list[Replayed]) -> Iterator[tuple[str, Quoted]]:
    """Yield the id of each differing decision, with its request and both outputs as text."""
    segments = {segment.digest: segment for segment in contents.segments}
    for capsule, _, decision, result in differing:
        for entry in decisions.select(segments[capsule], decisions.Query(decision)):
            request, recorded = entry.values()
            # Different tokens can decode to the same text. In that case, show the tokens.
            as_text = _text(recorded, True) != _text(result.output, True)
            before, after = _text(recorded, as_text), _text(result.output, as_text)
            yield decision, Quoted(request=_text(request, True), recorded=before, replayed=after)


def _text(value: object, prefer_text: bool) -> str:
    plain = payloads.plain(value)
    if prefer_text and isinstance(plain, dict) and "text" in plain:
        plain = "\n".join(map(str, plain["text"])) if isinstance(plain["text"], list) else plain["text"]
    return shorten(plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False), _LONGEST_QUOTE)
