"""Builds the dossiers that `show` prints: each decision's request, answer, components and proof."""

import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from tracebench import instants
from tracebench.capsule.crypto.envelope import RunName
from tracebench.capsule.format import arrays, payloads
from tracebench.capsule.format.entry import Entry
from tracebench.capsule.format.ledger import LINE_LIMIT, Record, from_line
from tracebench.capsule.format.manifest import Part
from tracebench.capsule.format.steps import Ending, Kind, Step, decode, trail_in
from tracebench.capsule.format.verdicts import VerdictSummary
from tracebench.capsule.read import decisions, entries
from tracebench.capsule.read.contents import Contents, Problem, Segment
from tracebench.capsule.read.decisions import Query
from tracebench.capsule.read.proof import Proof, proof_of, verdicts_of
from tracebench.capsule.read.verifying import (
    BlobChecker,
    ProblemReport,
    Status,
    notes_on,
    report_problems,
    status_of,
)
from tracebench.errors import BadInput, Damaged
from tracebench.evidence.record import Component, State
from tracebench.store import blobs
from tracebench.store.strict_json import Document

_TEXT_SHOWN = 4096
_REPLAY: dict[str, Any] = {"rerun": "rerun", "shown": "not_needed"}


class PayloadReport(Document):
    """A request or an output as plain JSON, with the form in which it is kept."""

    form: str
    value: Any = None


class StepReport(Document):
    """One thing that a decision did, as plain JSON."""

    number: int
    kind: Kind
    name: str
    request: Any = None
    output: Any = Field(None, description="For a generator or a query, with what it gave bit by bit.")
    error: Any = None
    where: str | None = Field(None, description="The server that answered.")
    ending: Ending = "returned"
    replay: Literal["from_record", "rerun", "not_needed"] = "from_record"
    gap: str | None = None
    parent: int | None = Field(None, description="For a trace's span, the number of the span that it is in.")
    settings: Any = Field(None, description="For a span that calls a model.")
    details: Any = Field(None, description="A span's times, events and other attributes.")


class PartReport(Document):
    """One part of a component in a dossier. A short prompt, config or seed includes its text."""

    state: State
    source: str
    tree: str | None
    text: str | None = None


class Inclusion(Document):
    """The Merkle proof that a decision is in a signed segment."""

    capsule: str
    sealed: str
    position: int
    of: int
    root: str
    path: list[str]
    key: str
    trusted: bool


class Dossier(Document):
    """Everything that is shown about one decision."""

    id: str
    time: datetime = Field(description="The recorder's own claim.")
    origin: str | None
    seed: str | None
    batch: str | None
    batch_size: int | None
    request: PayloadReport
    output: PayloadReport
    components: dict[Component, list[PartReport]] = {}
    proof: Inclusion | None = None
    replay: str | None = Field(
        None, description="`diverged`, `not_replayable` or `passed`, if a verdict on it stands."
    )
    subjects: int = Field(
        0, description="How many people it is about. Over 1, its answers are not paired with them."
    )
    steps: list[StepReport] = []
    session: str | None = Field(None, description="The conversation that it is part of.")
    columns: dict[str, Any] | None = Field(None, description="For a table's row, its other cells.")
    ending: Ending = Field("returned", description="If it `raised`, its output describes the error.")


class Dossiers(Document):
    """The result of `tracebench show`."""

    format: Literal["tracebench/dossiers/v1"] = Field("tracebench/dossiers/v1", alias="schema")
    run: RunName | None
    verdict: Status
    matches: int
    decisions: list[Dossier]
    proof: Proof | None = None
    problems: list[ProblemReport] = []
    notes: list[str] = []


def plain_payloads(entry: Entry) -> list[PayloadReport]:
    try:
        values = list(map(payloads.plain, entry.values()))
    except arrays.MissingLibrary as error:
        values = [f"({error})"] * 2
    forms = (entry.record.request[0], entry.record.output[0])
    return [
        PayloadReport(form=entry.state(form), value=value) for form, value in zip(forms, values, strict=True)
    ]


def _plain(data: bytes) -> Any:
    try:
        return payloads.plain(payloads.decode(data)) if data else None
    except arrays.MissingLibrary as error:
        return f"({error})"


def _step(step: Step) -> StepReport:
    output, items, error = _plain(step.output), list(map(_plain, step.items)), _plain(step.error)
    if step.kind == "sql" and isinstance(output, dict):
        output["rows"] = [row for fetched in items for row in fetched]
    elif items or (isinstance(output, dict) and "$yields" in output):
        output = items
    return StepReport(
        number=step.number,
        kind=step.kind,
        name=payloads.plain(step.name),
        request=_plain(step.request),
        output=output,
        error={key: each for key, each in error.items() if key != "exception"}
        if isinstance(error, dict)
        else error,
        where=step.where or None,
        ending=step.ending,
        replay=_REPLAY.get(step.use, "from_record"),
        gap=step.gap or None,
        parent=step.parent or None,
        settings=_plain(step.settings),
        details=_plain(step.details),
    )


def _trail(entry: Entry) -> dict[str, Any]:
    """A dossier's fields from the entry's trail."""
    with suppress(arrays.MissingLibrary):  # A model's own detail may hold arrays or tensors.
        if not (entry.erased or entry.fault) and (trail := trail_in(entry.detail())):
            common = decode(trail.common).steps if trail.common else []
            every = sorted([*trail.steps, *common], key=lambda each: each.number)
            about = {"session": trail.session, "ending": trail.ending, "columns": _plain(trail.columns)}
            return {"steps": list(map(_step, every)), **about}
    return {}


def _dossier(record: Record, request: PayloadReport, output: PayloadReport, **rest: Any) -> Dossier:
    return Dossier(
        id=record.id,
        time=instants.to_datetime(record.time),
        origin=record.origin,
        seed=record.seed,
        batch=record.batch.id if record.batch else None,
        batch_size=record.batch.size if record.batch else None,
        subjects=record.subjects or bool(record.subject),
        request=request,
        output=output,
        **rest,
    )


def _part(
    contents: Contents,
    segment: Segment,
    component: Component,
    part: Part,
    checker: BlobChecker,
    steps: list[StepReport],
) -> PartReport:
    state, text, place = part.state, None, segment.storage().blobs
    if part.tree and (problems := checker.tree(place, part.tree)):
        contents.problems += problems
        state = State.LOST if problems[0].kind == "damaged" else State.UNKNOWN
    elif part.tree and component in (Component.PROMPT, Component.CONFIG, Component.SEED):
        files = [
            blob for name, blob in blobs.read_tree(place, part.tree).files.items() if name != "input.bin"
        ]
        if len(files) == 1 and files[0].size <= _TEXT_SHOWN:
            text = blobs.read_blob(place, files[0].sha256).decode(errors="backslashreplace")
        elif (
            not files
            and component is Component.CONFIG
            and (calls := [each.settings for each in steps if each.settings])
        ):
            text = json.dumps(calls if len(calls) > 1 else calls[0], ensure_ascii=False)
    if state is State.PRESERVED and not segment.trusted:
        state = State.STORED
    return PartReport(state=state, source=part.source, tree=part.tree, text=text)


def _proved(
    contents: Contents, segment: Segment, entry: Entry, checker: BlobChecker, verdicts: VerdictSummary
) -> Dossier:
    manifest = segment.manifest
    if entry.fault:
        contents.problems.append(Problem("damaged", entry.fault))
    proof = Inclusion(
        capsule=segment.digest,
        sealed=manifest.sealed,
        position=entry.position,
        of=manifest.decisions,
        root=manifest.root,
        path=entries.excerpt_of(segment, entry.position).proof,
        key=segment.key,
        trusted=segment.trusted,
    )
    trail = _trail(entry)
    components = {
        component: [
            _part(contents, segment, component, part, checker, trail.get("steps", [])) for part in parts
        ]
        for component, parts in manifest.contexts[entry.record.context].components.items()
    }
    outcomes = {"diverged": verdicts.diverged, "not_replayable": verdicts.blocked, "passed": verdicts.proved}
    replay = next(
        (name for name, found in outcomes.items() if (segment.digest, entry.position) in found), None
    )
    return _dossier(
        entry.record,
        *plain_payloads(entry),
        components=components,
        proof=proof,
        replay=replay,
        **trail,
    )


def show(contents: Contents, query: Query, limit: int) -> Dossiers:
    checker, verdicts, shown, matches = BlobChecker(), verdicts_of(contents), [], 0
    for segment in contents.segments:
        with contents.noting():
            for entry in decisions.select(segment, query):
                if (matches := matches + 1) <= limit:
                    shown.append(_proved(contents, segment, entry, checker, verdicts))
    if not matches:
        if contents.segments or contents.problems or not query.origin:
            decisions.require_sound(contents, allow_untrusted=True)
        erased = "; an erased decision is found only by its id or date" if contents.tombstones else ""
        if query.origin and query == Query(origin=query.origin):
            raise BadInput(f"{query.origin} is not sealed: `tracebench seal {query.origin}` seals it")
        raise BadInput(f"no sealed decision of {contents.location.run} matches{erased}")
    return Dossiers(
        run=contents.location.run,
        verdict=status_of(contents.problems + contents.verdict_problems),
        matches=matches,
        decisions=shown,
        proof=proof_of(contents),
        problems=report_problems(contents.problems + contents.verdict_problems),
        notes=notes_on(contents),
    )


def _loose_records(path: Path) -> Iterator[Record]:
    with path.open("rb") as stream:
        for number, line in enumerate(iter(lambda: stream.readline(LINE_LIMIT), b""), 1):
            try:
                yield from_line(line)
            except ValueError as error:
                raise Damaged(f"{path}: record {number} is altered: {error}") from None


def show_loose_ledger(path: Path, query: Query, limit: int) -> Dossiers:
    if query.subject is not None:
        raise BadInput("a ledger alone cannot tell subjects: name its run, or an exported file")
    unread, shown, matches = PayloadReport(form="not read"), [], 0
    for record in _loose_records(path):
        is_match = query.decision in (None, record.id) and query.day in (None, instants.day_of(record.time))
        if is_match and (matches := matches + 1) <= limit:
            shown.append(_dossier(record, unread, unread))
    problem = Problem(
        "untrusted", "a ledger without its manifest is unsigned: removals and edits cannot be ruled out"
    )
    return Dossiers(
        run=None, verdict="untrusted", matches=matches, decisions=shown, problems=report_problems([problem])
    )
