"""Turn the contents of a run's capsules into evidence. Only content that passes verification counts."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property

from tracebench.capsule.crypto import keys
from tracebench.capsule.format.combinations import combination
from tracebench.capsule.format.entry import Entry
from tracebench.capsule.format.manifest import Context, Part
from tracebench.capsule.format.verdicts import Trait, VerdictSummary
from tracebench.capsule.read.contents import Contents, Segment, read_contents
from tracebench.capsule.read.integrity import BlobChecker
from tracebench.capsule.read.location import tracker_location
from tracebench.capsule.read.problems import Problem, problem_of
from tracebench.capsule.read.proof import probed_gaps
from tracebench.errors import TraceBenchError
from tracebench.evidence.capture_gap import REMOVE_CAUSE, CaptureGap
from tracebench.evidence.findings import with_hosted_runtime
from tracebench.evidence.record import (
    PAYLOADS,
    Component,
    Content,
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
    "redacted": ("redacted: it differs from the model's real input or output", "record it without redact="),
    "digest": ("only its digest is held", 'tracebench.record(payloads="full")'),
    "none": ("the recorder could not keep it", None),
}
_BIND_WEIGHTS = (
    '[names.model] artifacts = ["model.gguf"]  # in tracebench.toml: the file that the server loads'
)
REPAIR = "tracebench seal RUN  # on the machine that recorded it"
SPANS_GONE = Evidence(
    State.LOST,
    "the model's input was in the trace's spans, which are gone and were not sealed",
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


def lost_or_unknown(problem: Problem) -> Evidence:
    return Evidence(State.LOST if problem.kind == "damaged" else State.UNKNOWN, problem.message, REPAIR)


def open_capsules(run: TrackedRun, trust: keys.Trust) -> Contents | Problem | None:
    """Open the run's capsules: None if it has none, or a problem if its labels claim unreadable ones."""
    is_claimed = any(map(run.is_claim, run.labels()))
    try:
        location = tracker_location(run)
        if not is_claimed and not any(location.records.walk("capsules")):
            return None
    except TraceBenchError as error:
        return problem_of(error) if is_claimed else None
    return read_contents(location, trust)


class SealedEvidence:
    """Builds the evidence for the components that a run's capsules hold."""

    def __init__(
        self, run: RunEvidence, checker: BlobChecker, verdicts: VerdictSummary, proved: Collection[str]
    ) -> None:
        """`proved` has the combinations of model, code and call that have replayed from the capsule alone."""
        self._run, self._checker, self._verdicts, self._proved = run, checker, verdicts, proved
        self.has_lost_files = False
        """Whether a file that a context names was found to be damaged or gone."""

    def _sealed(self, segment: Segment, state: State, source: str) -> Evidence:
        how = "sealed after the fact" if segment.manifest.sealed == "after_the_fact" else "sealed"
        evidence = Evidence(state, f"{how}: {source}", collectable=self._run.deleted)
        if segment.trusted:
            return evidence
        return replace(
            evidence,
            state=State.STORED if state is State.PRESERVED else state,
            untrusted=True,
            warning=f"signed by key {segment.key[:16]}, which is not trusted",
            fix="tracebench keys trust FILE  # the signer's public key",
        )

    def of_context(self, segment: Segment, context: Context) -> Needs:
        """Return the evidence that all decisions with this context share."""
        needs: dict[Component, tuple[Evidence, ...]] = {}
        if combination(context) in self._proved:
            needs = dict.fromkeys((Component.PROMPT, Component.INDEX), (_NOT_NEEDED,))
        for component, parts in context.components.items():
            real_parts = (each for each in parts if not each.released_gap())
            needs[component] = tuple(self._of_part(segment, context, each) for each in real_parts)
        if gaps := (*context.all_gaps(), *probed_gaps(self._verdicts, context)):
            needs[Component.CONFIG] = (*map(_of_gap, gaps), *needs.get(Component.CONFIG, ()))
        if self._run.asked_model and Component.MODEL in needs:
            needs[Component.MODEL] += self._of_named_model(self._run.asked_model, segment, context)
        return needs

    @cached_property
    def _named_model_digests(self) -> dict[str, str]:
        model = self._run.asked_model
        return {each.name: _digest(each) for each in model.contents()} if model and model.contents else {}

    def _of_named_model(self, named: Evidence, segment: Segment, context: Context) -> tuple[Evidence, ...]:
        """Return the extra evidence for the model that the user named: none if the capsule holds its bytes."""
        try:
            parts = context.components[Component.MODEL]
            trees = [blobs.read_tree(segment.storage().blobs, each.tree) for each in parts if each.tree]
            digests = self._named_model_digests
        except (TraceBenchError, OSError):
            return (named,)
        sealed = {blob.sha256 for tree in trees for blob in tree.files.values()}
        if digests and sealed.issuperset(digests.values()):
            return ()
        if any(digests.keys() == tree.files.keys() for tree in trees):
            why = f"the model that made these decisions has other bytes than {named.source}"
            return (Evidence(State.MISSING, why, "record or evaluate the decisions with this version"),)
        warning = "the capsule holds the model in another format, so the two cannot be compared"
        return (replace(named, warning=warning),)

    def _of_part(self, segment: Segment, context: Context, part: Part) -> Evidence:
        evidence = self._sealed(segment, part.state, part.source)
        warning = evidence.warning or part.warning
        evidence = replace(
            evidence, name=part.name, hosted=part.hosted, has_packages=part.has_packages, warning=warning
        )
        is_captured = context.replayer or context.not_replayable
        if is_captured and part.state in (State.MISSING, State.LOST, State.UNKNOWN):
            return replace(evidence, fix=f"{REMOVE_CAUSE}: {part.source}")
        if not part.tree:
            return replace(evidence, fix=_BIND_WEIGHTS) if part.served else evidence
        try:
            storage = segment.storage()
        except TraceBenchError as error:
            return lost_or_unknown(problem_of(error))
        if problems := self._checker.tree(storage.blobs, part.tree):
            self.has_lost_files |= problems[0].kind == "damaged"
            return lost_or_unknown(problems[0])
        if storage.blobs_collectable:
            return replace(evidence, collectable=True, source=f"{evidence.source}, in a deleted holder run")
        if storage.blobs_end is not None:
            holder = "the artifact that holds the capsule's files"
            warning, fix = f"{holder} has a TTL", f"remove the TTL of {holder}"
            return replace(evidence, ends=storage.blobs_end, warning=warning, fix=fix)
        return evidence

    def of_entry(
        self, segment: Segment, entry: Entry, is_batch_erased: bool | None, key_error: TraceBenchError | None
    ) -> Needs:
        """Return the evidence that belongs to one decision alone: its seed, batch, request and output."""
        record, needs = entry.record, dict[Component, tuple[Evidence, ...]]()
        in_ledger = self._sealed(segment, State.PRESERVED, "in the ledger")
        # The ledger has the job's own seed and batch. They do not make up for those of a server that it called.
        context = segment.manifest.contexts[record.context]
        lacking = {component for component, part in context.parts() if part.state is State.MISSING}
        if record.seed is not None and Component.SEED not in lacking:
            needs[Component.SEED] = (in_ledger,)
        if record.batch and Component.BATCH not in lacking:
            partner = replace(_ERASED, source="a member of its batch was erased")
            is_independent = combination(context) in self._verdicts.traits[Trait.INDEPENDENT_ROWS]
            needs[Component.BATCH] = (partner if is_batch_erased and not is_independent else in_ledger,)
        for component, (form, _) in zip(PAYLOADS, (record.request, record.output), strict=True):
            if entry.erased:
                # An erasure must not hide that the payload was never kept.
                gap = () if form == "full" else (Evidence(State.MISSING, *_NOT_KEPT[form]),)
                needs[component] = (_ERASED, *gap)
            elif entry.fault:
                needs[component] = (Evidence(State.LOST, entry.fault, REPAIR),)
            elif key_error:
                locked = lost_or_unknown(problem_of(key_error))
                needs[component] = (replace(locked, fix="restore access to the key store"),)
            elif form == "full":
                needs[component] = (self._sealed(segment, State.PRESERVED, "under a salted digest"),)
            elif form != "none" or not record.origin:
                needs[component] = (Evidence(State.MISSING, *_NOT_KEPT[form]),)
        return needs


def _of_gap(gap: CaptureGap) -> Evidence:
    return Evidence(
        State.MISSING,
        f"not recorded: {gap.what}",
        gap.fix,
        target=gap.sentence(),
        gap=Gap.NOT_RECORDED,
        capture_gap=gap,
    )


def lacks_spans(context: Context, entry: Entry) -> bool:
    """Whether a trace that called a model was sealed with its request and its answer alone."""
    is_bare = entry.record.origin and not (entry.record.detail or context.replayer)
    return bool(is_bare and Signal.MODEL_CALL in context.signals)


def _digest(content: Content) -> str:
    with content.open() as stream:
        return blobs.digest_of_stream(stream)


def merge_needs(sealed: Needs, tracked: Needs, is_live: bool) -> Needs:
    """Prefer sealed evidence. Use the tracker's where the capsule has none, or only a movable name."""
    needs = {**tracked, **sealed}
    for component, parts in tracked.items():
        own = sealed.get(component, ())
        unstored = [each for each in parts if each.state not in (State.PRESERVED, State.STORED)]
        if not is_live and unstored and any(each.state is State.REFERENCE for each in own):
            needs[component] = (*(each for each in own if each.state is not State.REFERENCE), *unstored)
    return with_hosted_runtime(needs)
