"""Adds a run's capsules to its audit. Only what passes verification counts as evidence."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import repeat

from tracebench.capsule.crypto import keys
from tracebench.capsule.format.entry import Entry
from tracebench.capsule.format.manifest import Context, Part
from tracebench.capsule.format.verdicts import Verdict
from tracebench.capsule.read.contents import Contents, Problem, Segment, problem_of, read_contents
from tracebench.capsule.read.duplicates import Duplicates, Sealed
from tracebench.capsule.read.entries import scan, why_locked
from tracebench.capsule.read.location import tracker_location
from tracebench.capsule.read.proof import combination, proved_combinations
from tracebench.capsule.read.verifier import BlobChecker, notes_on
from tracebench.discovery.timeline import Timeline
from tracebench.errors import TraceBenchError
from tracebench.evidence.findings import with_hosted_runtime
from tracebench.evidence.record import (
    PAYLOADS,
    Component,
    Content,
    Decision,
    Evidence,
    Gap,
    Needs,
    RunEvidence,
    Signal,
    State,
)
from tracebench.store import blobs
from tracebench.trackers.runs import TrackedRun

RECORDER_FIXES = {
    Component.MODEL: 'rec.artifact("model", model_dir)',
    Component.PROMPT: 'rec.artifact("prompt", text=template)  # or rec.absent("prompt")',
    Component.CONFIG: 'rec.artifact("config", text=settings)  # or rec.absent("config")',
    Component.INDEX: 'rec.artifact("index", index_dir)  # or rec.absent("index")',
    Component.SEED: 'rec.decision(x, y, seed=seed)  # or rec.absent("random_seed")',
    Component.BATCH: "rec.decisions(requests, outputs)  # or rec.decision(x, y, batch=ids)",
    Component.RUNTIME: "with tracebench.record() as rec: ...",
    Component.REQUEST: "rec.decision(request=x, output=y)",
    Component.OUTPUT: "rec.decision(request=x, output=y)",
}
_NOT_KEPT = {
    "partial": ("a value in it cannot be stored without pickle", "give the model that value as plain data"),
    "redacted": ("redacted: it is not what the model saw or gave", "record it without redact="),
    "digest": ("only its digest is held", 'tracebench.record(payloads="full")'),
    "none": ("the recorder could not keep it", None),
}
_BIND_WEIGHTS = (
    '[names.model] artifacts = ["model.gguf"]  # in tracebench.toml: the file that the server loads'
)
_REPAIR = "tracebench seal RUN  # on the machine that recorded it"
_SPANS_GONE = Evidence(
    State.LOST,
    "what was sent to the model was in the trace's spans, which are gone and were not sealed",
    "none: it is gone",
    is_final=True,
)
_ERASED = Evidence(
    State.ERASED,
    "erased, with a signed tombstone or by destroying its key",
    "none: it was erased on purpose",
    is_final=True,
)
_NOT_NEEDED = Evidence(State.NOT_APPLICABLE, "a replay in the clean room did not need one")
_MOST_DROPPED = 10_000_000


def _unaccounted(problem: Problem) -> Evidence:
    return Evidence(State.LOST if problem.kind == "damaged" else State.UNKNOWN, problem.message, _REPAIR)


def open_capsules(run: TrackedRun, trust: keys.Trust) -> Contents | Problem | None:
    is_claimed = any(map(run.is_claim, run.labels()))
    try:
        location = tracker_location(run)
        if not is_claimed and not any(location.records.walk("capsules")):
            return None
    except TraceBenchError as error:
        return problem_of(error) if is_claimed else None
    return read_contents(location, trust)


class Counter:
    """Merges a run's sealed decisions with those that its tracker logged, and yields each once."""

    def __init__(
        self,
        evidence: RunEvidence,
        contents: Contents | Problem,
        checker: BlobChecker,
        origin: str | None = None,
        fresh: Verdict | None = None,
    ) -> None:
        """With an `origin`, only that trace is counted. `fresh` is a verdict that is not attached yet."""
        self._proved = proved_combinations(contents, fresh) if isinstance(contents, Contents) else set()
        self._evidence, self._contents = evidence, contents
        self._checker, self._origin = checker, origin
        self.sealed = 0
        """How many of the decisions so far are in a capsule, or are counted there as dropped."""
        self._asked_files: dict[str, str] | None = None

    def decisions(self, tracked: Iterable[Decision]) -> Iterator[Decision]:
        evidence, contents = self._evidence, self._contents
        segments = () if isinstance(contents, Problem) else contents.segments
        if isinstance(contents, Contents):
            evidence.captured = Sealed(contents).captured
            evidence.is_watched = bool(contents.unfinished)
        duplicates = Duplicates(tracked, any(each.manifest.sealed != "after_the_fact" for each in segments))
        if isinstance(contents, Problem):
            yield self._gap(_unaccounted(contents))
        else:
            evidence.notes += [problem.message for problem in contents.problems] + notes_on(contents)
            for segment in contents.segments:
                yield from self._segment(contents, segment, duplicates)
            yield from (
                self._gap(_unaccounted(each)) for each in contents.problems if each.kind != "untrusted"
            )
            for recording in () if self._origin else contents.unfinished:
                yield self._gap(
                    Evidence(
                        State.UNKNOWN,
                        f"recording {recording} is not sealed to its end",
                        _REPAIR,
                        gap=Gap.UNSEALED,
                    )
                )
        yield from duplicates.unsealed()

    def _gap(self, why: Evidence, needs: Needs | None = None, time: int | None = None) -> Decision:
        known = self._evidence.needs if needs is None else needs
        return Decision(time or self._evidence.started, {**known, **dict.fromkeys(PAYLOADS, (why,))})

    def _segment(self, contents: Contents, segment: Segment, duplicates: Duplicates) -> Iterator[Decision]:
        manifest, evidence, erased_batches = segment.manifest, self._evidence, contents.erased_batches()
        bound = {name: self._context(segment, context) for name, context in manifest.contexts.items()}
        evidence.signals.update(signal for each in manifest.contexts.values() for signal in each.signals)
        is_live = manifest.sealed != "after_the_fact"
        evidence.is_watched |= is_live
        fallback: Needs = {
            component: parts
            for component, parts in evidence.needs.items()
            if component not in (Component.BATCH, *PAYLOADS)
        }
        general = _merged(next(iter(bound.values()), {}), fallback if is_live else evidence.needs, is_live)
        if bound and not manifest.decisions:
            evidence.needs = general  # What a run with no decisions is scored on.
        shapes: dict[object, Needs] = {}
        timeline = Timeline(fallback if is_live else {})
        read, locked = 0, why_locked(segment)
        try:
            for entry in scan(segment, decrypt=not locked):
                read += 1
                if self._origin and not entry.record.is_from(self._origin):
                    continue
                record, duplicate = entry.record, duplicates.take(entry)
                batch = record.batch.id in erased_batches if record.batch else None
                shape = (record.context, record.request[0], record.output[0], record.seed is None, batch)
                logged = timeline.at(record.time)
                key = (
                    *shape,
                    not record.detail,
                    entry.erased,
                    entry.fault,
                    id(logged),
                    duplicate and id(duplicate.needs),
                )
                if key not in shapes:
                    context = manifest.contexts[record.context]
                    evidence.recorded |= not (record.origin or context.replayer or context.not_replayable)
                    behind = {**logged, **(duplicate.needs if duplicate else {})}
                    shapes[key] = _merged(
                        {**bound[record.context], **self._own(segment, entry, batch, locked)}, behind, is_live
                    )
                    if not duplicate and _lacks_its_spans(context, entry):
                        shapes[key] = {**shapes[key], Component.PROMPT: (_SPANS_GONE,)}
                self.sealed += 1
                yield Decision(
                    record.time, shapes[key], signals=duplicate.signals if duplicate else frozenset()
                )
        except TraceBenchError as error:
            unread = self._gap(_unaccounted(problem_of(error)), general)
            self.sealed += (left := 1 if self._origin else max(1, manifest.decisions - read))
            yield from repeat(unread, min(left, _MOST_DROPPED))
        if self._origin:
            return
        self.sealed += manifest.dropped
        dropped = Evidence(
            State.LOST,
            f"dropped by recording {manifest.recording}",
            "see the job's log for the fault",
            gap=Gap.DROPPED,
        )
        yield from repeat(
            self._gap(dropped, general, manifest.signed_at), min(manifest.dropped, _MOST_DROPPED)
        )

    def _sealed(self, segment: Segment, state: State, source: str) -> Evidence:
        how = "sealed after the fact" if segment.manifest.sealed == "after_the_fact" else "sealed"
        evidence = Evidence(state, f"{how}: {source}", collectable=self._evidence.deleted)
        if segment.trusted:
            return evidence
        return replace(
            evidence,
            state=State.STORED if state is State.PRESERVED else state,
            untrusted=True,
            warning=f"signed by key {segment.key[:16]}, which is not trusted",
            fix="tracebench keys trust FILE  # the signer's public key",
        )

    def _context(self, segment: Segment, context: Context) -> Needs:
        needs = self._bound(segment, context)
        if combination(context) in self._proved:
            needs = {**dict.fromkeys((Component.PROMPT, Component.INDEX), (_NOT_NEEDED,)), **needs}
        if (asked := self._evidence.asked_model) and Component.MODEL in needs:
            return {**needs, Component.MODEL: needs[Component.MODEL] + self._beside(asked, segment, context)}
        return needs

    def _beside(self, asked: Evidence, segment: Segment, context: Context) -> tuple[Evidence, ...]:
        """Return the extra evidence needed for the model that the user named: none if the capsule holds its bytes."""
        try:
            trees = [
                blobs.read_tree(segment.storage().blobs, each.tree)
                for each in context.components[Component.MODEL]
                if each.tree
            ]
            if self._asked_files is None:
                self._asked_files = (
                    {each.name: _digest(each) for each in asked.contents()} if asked.contents else {}
                )
        except (TraceBenchError, OSError):
            return (asked,)
        sealed = {blob.sha256 for tree in trees for blob in tree.files.values()}
        if self._asked_files and sealed.issuperset(self._asked_files.values()):
            return ()
        if any(self._asked_files.keys() == tree.files.keys() for tree in trees):
            fix = "record or evaluate the decisions with this version"
            return (Evidence(State.MISSING, f"other bytes made these decisions than {asked.source}", fix),)
        return (
            replace(
                asked, warning="the capsule holds a model in another form, which cannot be compared with it"
            ),
        )

    def _bound(self, segment: Segment, context: Context) -> Needs:
        return {
            component: tuple(self._part(segment, context, each) for each in parts)
            for component, parts in context.components.items()
        }

    def _part(self, segment: Segment, context: Context, part: Part) -> Evidence:
        evidence = self._sealed(segment, part.state, part.source)
        evidence = replace(
            evidence,
            name=part.name,
            hosted=part.hosted,
            has_packages=part.has_packages,
            warning=evidence.warning or part.warning,
        )
        if part.state in (State.MISSING, State.LOST, State.UNKNOWN) and (
            context.replayer or context.not_replayable
        ):
            return replace(evidence, fix=f"remove this cause, and run the job again: {part.source}")
        if not part.tree:
            return replace(evidence, fix=_BIND_WEIGHTS) if part.served else evidence
        try:
            storage = segment.storage()
        except TraceBenchError as error:
            return _unaccounted(problem_of(error))
        if problems := self._checker.tree(storage.blobs, part.tree):
            return _unaccounted(problems[0])
        if storage.blobs_collectable:
            return replace(evidence, collectable=True, source=f"{evidence.source}, in a deleted holder run")
        if storage.blobs_end is not None:
            return replace(
                evidence,
                ends=storage.blobs_end,
                warning="what holds the capsule's files has a TTL",
                fix="remove the TTL of what holds the capsule's files",
            )
        return evidence

    def _own(
        self, segment: Segment, entry: Entry, partner_erased: bool | None, locked: TraceBenchError | None
    ) -> Needs:
        record, needs = entry.record, {}
        held = self._sealed(segment, State.PRESERVED, "in the ledger")
        # The ledger has the job's own seed and batch. They do not make up for those of a server that it called.
        parts = segment.manifest.contexts[record.context].parts()
        lacking = {component for component, part in parts if part.state is State.MISSING}
        if record.seed is not None and Component.SEED not in lacking:
            needs[Component.SEED] = (held,)
        if record.batch and Component.BATCH not in lacking:
            partner = replace(_ERASED, source="a member of its batch was erased")
            needs[Component.BATCH] = (partner if partner_erased else held,)
        for component, (form, _) in zip(PAYLOADS, (record.request, record.output), strict=True):
            if entry.erased:
                needs[component] = (_ERASED,)
            elif entry.fault:
                needs[component] = (Evidence(State.LOST, entry.fault, _REPAIR),)
            elif locked:
                needs[component] = (
                    replace(_unaccounted(problem_of(locked)), fix="restore access to the key store"),
                )
            elif form == "full":
                needs[component] = (self._sealed(segment, State.PRESERVED, "under a salted digest"),)
            elif form != "none" or not record.origin:
                needs[component] = (Evidence(State.MISSING, *_NOT_KEPT[form]),)
        return needs


def _lacks_its_spans(context: Context, entry: Entry) -> bool:
    """Whether a trace that called a model was sealed with its request and its answer alone."""
    is_bare = entry.record.origin and not (entry.record.detail or context.replayer)
    return bool(is_bare and Signal.MODEL_CALL in context.signals)


def _digest(content: Content) -> str:
    with content.open() as stream:
        return blobs.digest_of_stream(stream)


def _merged(sealed: Needs, tracked: Needs, is_live: bool) -> Needs:
    """Prefer sealed evidence. Use the tracker's where the capsule has none, or only a name that can move."""
    needs = {**tracked, **sealed}
    for component, parts in tracked.items():
        own = sealed.get(component, ())
        if not is_live and any(part.state is State.REFERENCE for part in own):
            fresh = [each for each in parts if each.state not in (State.PRESERVED, State.STORED)]
            needs[component] = (
                *(each for each in own if each.state is not State.REFERENCE or not fresh),
                *fresh,
            )
    return with_hosted_runtime(needs)
