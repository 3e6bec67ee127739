"""Seals, after the fact, what the tracker still holds of a run. It never invents what was not recorded."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from tracebench.capsule.format.entry import NOT_KEPT, Draft, Payload, encode_payload
from tracebench.capsule.format.manifest import Context, Part
from tracebench.capsule.write.recording import Recording
from tracebench.errors import TraceBenchError
from tracebench.evidence.record import PAYLOADS, Component, Decision, Evidence, Needs, Signal, State
from tracebench.safe_text import one_line
from tracebench.store.blobs import Blob, Tree, digest_of
from tracebench.store.ingest import Ingest
from tracebench.store.strict_json import Document

_WORTH_SEALING = (State.PRESERVED, State.STORED, State.PINNED, State.REFERENCE)
ORIGIN_LIMIT = 500


class BackfilledPart(Document):
    """One line of a backfill's report: a part's size, and its state before and after sealing."""

    component: Component
    source: str
    before: State
    after: State
    bytes: int


@dataclass
class Backfill:
    """Copies a tracker's evidence into a recording.

    With no recording it is a dry run, which reads only sizes.
    """

    recording: Recording | None
    known: Mapping[Evidence, Part] = field(default_factory=dict)
    """Evidence whose bytes are in the store already."""
    digests_only: bool = False
    report: dict[Evidence, BackfilledPart] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    _parts: dict[tuple[Evidence, int], tuple[Evidence, Part | None]] = field(default_factory=dict)

    def context(self, needs: Needs, signals: Iterable[Signal], ingest: Ingest | None) -> Context:
        components = {}
        for component, found in needs.items():
            parts = [self._part(component, each, ingest) for each in found if component not in PAYLOADS]
            # Skip a partly stored component, so that it is not scored as complete.
            if parts and all(parts):
                components[component] = tuple(filter(None, parts))
        return Context(components=components, signals=tuple(sorted(signals)))

    def _part(self, component: Component, evidence: Evidence, ingest: Ingest | None) -> Part | None:
        if evidence in self.known:
            return self.known[evidence]
        # Equal evidence can have different bytes, such as the seeds of two traces.
        key = (evidence, id(evidence.contents))
        if key not in self._parts:
            part, size = self._take(evidence, ingest)
            self._parts[key] = evidence, part
            after, source = part.state if part else evidence.state, one_line(evidence.source)
            self.report[evidence] = BackfilledPart(
                component=component, source=source, before=evidence.state, after=after, bytes=size
            )
        return self._parts[key][1]

    def _take(self, evidence: Evidence, ingest: Ingest | None) -> tuple[Part | None, int]:
        if evidence.state not in _WORTH_SEALING:
            return None, 0
        is_the_one_used = evidence.state is not State.REFERENCE or evidence.proved
        files: dict[str, Blob] = {}
        try:
            for name, size, open_content in evidence.contents() if evidence.contents else ():
                files[name] = Blob(sha256="0" * 64, size=size)
                if ingest:
                    with open_content() as stream:
                        files[name] = ingest.stream(stream)
        except (TraceBenchError, FileNotFoundError) as error:
            self.notes.append(f"{evidence.source} could not be taken: {error}")
            return None, 0
        if not files and evidence.state in (State.PRESERVED, State.STORED):
            return None, 0
        part = Part.naming(evidence)
        if files:
            tree = ingest.tree(files) if ingest else digest_of(Tree(files=files).canonical())
            part = part.model_copy(
                update={"tree": tree, "state": State.PRESERVED if is_the_one_used else part.state}
            )
        return part, sum(blob.size for blob in files.values())

    def drafts(
        self, decisions: Iterable[Decision], signals: set[Signal], ingest: Ingest | None
    ) -> Iterator[Draft]:
        bound: set[str] = set()
        for decision in decisions:
            context = self.context(decision.needs, signals | decision.signals, ingest)
            if (name := digest_of(context.canonical())) not in bound and self.recording:
                bound.add(self.recording.bind(context))
            request, output = (
                _payload(each, self.digests_only) for each in (decision.request, decision.output)
            )
            yield Draft(
                decision.time, name, request, output, subject=decision.subject, origin=decision.origin
            )


def is_sealable(decision: Decision) -> bool:
    """Whether a decision has a payload and an origin to seal. The audit scores any other from the tracker."""
    has_payload = decision.request is not None or decision.output is not None
    return has_payload and 0 < len(os.fsencode(decision.origin or "")) <= ORIGIN_LIMIT


def _payload(value: object, digest_only: bool) -> Payload:
    try:
        return NOT_KEPT if value is None else encode_payload(value, digest_only)
    except TraceBenchError:
        return NOT_KEPT
