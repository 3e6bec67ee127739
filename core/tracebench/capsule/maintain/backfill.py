"""Seal a run after the fact, from the evidence that its tracker still holds. Nothing is invented."""

import os
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field

from tracebench.capsule.format import objects, payloads, steps
from tracebench.capsule.format.entry import NOT_KEPT, EncodedDecision, Payload, encode_payload, within_limit
from tracebench.capsule.format.manifest import Context, Part
from tracebench.capsule.maintain.spans import trail_of
from tracebench.capsule.write.recording import Recording
from tracebench.errors import TraceBenchError
from tracebench.evidence.record import PAYLOADS, Component, Decision, Evidence, Needs, Signal, State
from tracebench.process import known_secrets
from tracebench.store.blobs import Blob, Tree, digest_of
from tracebench.store.ingest import Ingest
from tracebench.store.strict_json import Document
from tracebench.text.safe_text import one_line

_WORTH_SEALING = (State.PRESERVED, State.STORED, State.PINNED, State.REFERENCE)
ORIGIN_LIMIT = 500
_CONTEXTS_CACHED = 1024


class BackfilledPart(Document):
    """One line of a backfill's report: a part's size, and its state before and after sealing."""

    component: Component
    source: str
    before: State
    after: State
    bytes: int


@dataclass
class Backfill:
    """Copies a tracker's evidence into a recording. With none, it is a dry run that reads only sizes."""

    recording: Recording | None
    known: Mapping[Evidence, Part] = field(default_factory=dict)
    """Evidence whose bytes are in the store already."""
    digests_only: bool = False
    bind: Callable[[Context], str] | None = None
    """Registers a context and returns its id. It defaults to the recording's `bind`."""
    report: dict[Evidence, BackfilledPart] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    _parts: dict[tuple[Evidence, int], tuple[Evidence, Part | None]] = field(default_factory=dict)
    _bound: dict[Hashable, tuple[Needs, str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        known_secrets.remember_environment()

    def context(
        self, needs: Needs, signals: Iterable[Signal], ingest: Ingest | None, gap: str | None = None
    ) -> Context:
        """Store the evidence, and return its context. `gap` describes any steps that were left out."""
        components = {}
        for component, evidence in needs.items():
            parts = [self._part(component, each, ingest) for each in evidence if component not in PAYLOADS]
            # Skip a partly stored component, so that it is not scored as complete.
            if parts and all(parts):
                components[component] = tuple(filter(None, parts))
        if gap:
            lacking = Part(state=State.MISSING, source=f"not sealed: {gap}")
            components[Component.CONFIG] = (lacking, *components.get(Component.CONFIG, ()))
        return Context(components=components, signals=tuple(sorted(signals)))

    def bound(self, needs: Needs, signals: Iterable[Signal], gap: str | None = None) -> str:
        """Store the evidence, and return the id of its context."""
        # Equal evidence can have different bytes, such as the seeds of two rows.
        contents = tuple(id(part.contents) for parts in needs.values() for part in parts)
        if (key := (tuple(needs.items()), contents, frozenset(signals), gap)) not in self._bound:
            if len(self._bound) >= _CONTEXTS_CACHED:
                self._bound.clear()
            with self.recording.ingesting() if self.recording else nullcontext() as ingest:
                context = self.context(needs, key[2], ingest, gap)
                name = (self.bind or self.recording.bind)(context) if self.recording else ""
            self._bound[key] = needs, name
        return self._bound[key][1]

    def _part(self, component: Component, evidence: Evidence, ingest: Ingest | None) -> Part | None:
        if evidence in self.known:
            return self.known[evidence]
        key = (evidence, id(evidence.contents))
        if key not in self._parts:
            part, size = self._store_part(evidence, ingest)
            self._parts[key] = evidence, part
            after, source = part.state if part else evidence.state, one_line(evidence.source)
            self.report[evidence] = BackfilledPart(
                component=component, source=source, before=evidence.state, after=after, bytes=size
            )
        return self._parts[key][1]

    def _store_part(self, evidence: Evidence, ingest: Ingest | None) -> tuple[Part | None, int]:
        """Store one piece of evidence. Return its part, or None if it cannot be sealed, and its size."""
        if evidence.state not in _WORTH_SEALING:
            return None, 0
        is_version_used = evidence.state is not State.REFERENCE or evidence.proved
        files: dict[str, Blob] = {}
        try:
            for name, size, open_content in evidence.contents() if evidence.contents else ():
                files[name] = Blob(sha256="0" * 64, size=size)
                if ingest:
                    with open_content() as stream:
                        files[name] = ingest.stream(stream)
        except (TraceBenchError, FileNotFoundError) as error:
            self.notes.append(f"{evidence.source} could not be copied: {error}")
            return None, 0
        has_bytes = files or (evidence.in_steps and not self.digests_only)
        if not has_bytes and evidence.state in (State.PRESERVED, State.STORED):
            return None, 0
        part = Part.from_evidence(evidence)
        if has_bytes:
            tree = ingest.tree(files) if ingest else digest_of(Tree(files=files).canonical())
            state = State.PRESERVED if is_version_used else part.state
            part = part.model_copy(update={"tree": tree, "state": state})
        return part, sum(blob.size for blob in files.values())

    def draft(self, decision: Decision, signals: Iterable[Signal]) -> EncodedDecision:
        trail, gap = (None, None) if self.digests_only else trail_of(decision)
        request, output = (_payload(each, self.digests_only) for each in (decision.request, decision.output))
        return EncodedDecision(
            decision.time,
            self.bound(decision.needs, decision.signals.union(signals), gap),
            request,
            output,
            subject=decision.subject,
            detail=payloads.encode(steps.encode(trail)) if trail else b"",
            origin=decision.origin,
        )


def is_sealable(decision: Decision) -> bool:
    """Whether a decision has a payload and an origin. The audit scores the others from the tracker alone."""
    has_payload = decision.request is not None or decision.output is not None
    return has_payload and 0 < len(os.fsencode(decision.origin or "")) <= ORIGIN_LIMIT


def _payload(value: object, digest_only: bool) -> Payload:
    if value is None:
        return NOT_KEPT
    try:
        if digest_only:
            return encode_payload(value, digest_only)
        return "full", within_limit(objects.encode(value))
    except TraceBenchError:
        return NOT_KEPT
