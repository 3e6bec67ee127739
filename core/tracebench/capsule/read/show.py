"""Build the dossiers that `tracebench show` prints, from a run's capsules or from a lone ledger."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tracebench.capsule.format import arrays, payloads
from tracebench.capsule.format.combinations import can_replay
from tracebench.capsule.format.entry import Entry
from tracebench.capsule.format.ledger import LINE_LIMIT, Record, from_line
from tracebench.capsule.format.manifest import ENVELOPE, Context, Part
from tracebench.capsule.format.state import STATE
from tracebench.capsule.format.steps import Step, decode, trail_in
from tracebench.capsule.read import decisions, entries
from tracebench.capsule.read.contents import UNPAIRED, Contents, Segment
from tracebench.capsule.read.decisions import Query
from tracebench.capsule.read.dossier import (
    Dossier,
    Dossiers,
    Inclusion,
    Names,
    PartReport,
    PayloadReport,
    StepReport,
)
from tracebench.capsule.read.integrity import BlobChecker
from tracebench.capsule.read.problems import Problem, report_problems, status_of
from tracebench.capsule.read.proof import Proof, proof_of, verdicts_of, worst_proof
from tracebench.capsule.read.state import state_in
from tracebench.capsule.read.subjects import Search
from tracebench.capsule.read.verifier import capsule_notes
from tracebench.errors import BadInput, Damaged, TraceBenchError
from tracebench.evidence.record import Component, State
from tracebench.store import blobs, instants
from tracebench.store.objects import Objects

_TEXT_SHOWN = 4096


_CALL = "call.json"


_REPLAY_BY_USE: dict[str, Any] = {"rerun": "rerun", "shown": "not_needed"}


def plain_payloads(segment: Segment, entry: Entry) -> list[PayloadReport]:
    try:
        values = list(map(payloads.plain, entry.values()))
    except arrays.MissingLibrary as error:
        values = [f"({error})"] * 2
    forms = map(entry.state, (entry.record.request[0], entry.record.output[0]))
    request, output = (
        PayloadReport(form=form, value=value) for form, value in zip(forms, values, strict=True)
    )
    return [request, PayloadReport(form=UNPAIRED) if segment.is_unpaired(entry) else output]


def _plain(data: bytes) -> Any:
    try:
        return payloads.plain(payloads.decode(data)) if data else None
    except arrays.MissingLibrary as error:
        return f"({error})"


def _names(call: Any, method: str | None = None) -> Names | None:
    with suppress(ValidationError):
        if isinstance(call, dict) and (call.get("features") or call.get("classes")):
            method = method or call.get("method")
            return Names(features=call.get("features"), classes=call.get("classes"), method=method)
    return None


def _call_files(segment: Segment, context: Context) -> dict[str, bytes]:
    """Read the files that describe a captured call. A read error is reported with the config part."""
    with suppress(TraceBenchError):
        for part in context.components.get(Component.CONFIG, ())[-1:]:
            if context.replayer and part.tree:
                place = segment.storage().blobs
                files = blobs.read_tree(place, part.tree).files
                names = files.keys() & {_CALL, STATE}
                return {name: blobs.read_blob(place, files[name].sha256) for name in names}
    return {}


def _parse_json(data: bytes) -> Any:
    with suppress(ValueError):
        return json.loads(data)
    return None


def _step_report(step: Step) -> StepReport:
    output, items, error = _plain(step.output), list(map(_plain, step.items)), _plain(step.error)
    if step.kind == "sql" and isinstance(output, dict):
        output["rows"] = [row for fetched in items for row in fetched]
    elif items or (isinstance(output, dict) and "$yields" in output):
        output = items
    if isinstance(error, dict):
        error.pop("exception", None)
    is_rerun = step.use == "rerun"
    return StepReport(
        number=step.number,
        kind=step.kind,
        name=payloads.plain(step.name),
        request=_plain(step.request),
        output=output,
        error=error,
        where=step.where or None,
        ending=step.ending,
        replay=_REPLAY_BY_USE.get(step.use, "from_record"),
        gap=step.gap or None,
        parent=step.parent or None,
        settings=_plain(step.settings),
        details=None if is_rerun else _plain(step.details),
        names=_names(_plain(step.details), step.name.rpartition(".")[2]) if is_rerun else None,
    )


def _trail_fields(entry: Entry, shared_state: bytes) -> dict[str, Any]:
    """Return the dossier's fields that come from the entry's recorded steps and state."""
    with suppress(arrays.MissingLibrary):  # A model's own detail may hold arrays or tensors.
        if not (entry.erased or entry.fault) and (trail := trail_in(entry.detail())):
            common = decode(trail.common).steps if trail.common else []
            steps = sorted([*trail.steps, *common], key=lambda each: each.number)
            fields = {"session": trail.session, "ending": trail.ending, "columns": _plain(trail.columns)}
            # A redacted entry lacks the values that differed from the shared ones.
            forms = trail.form, entry.record.request[0], entry.record.output[0]
            if not {"redacted", "digest"} & set(forms):
                fields["numbers"], fields["state"] = state_in(shared_state, trail.state)
            return {"steps": list(map(_step_report, steps)), **fields}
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


def _text_of(place: Objects, tree: str, component: Component, steps: list[StepReport]) -> str | None:
    """Return the text of a short prompt, config or seed. A trace's config is in its spans' settings."""
    files = [blob for name, blob in blobs.read_tree(place, tree).files.items() if name != "input.bin"]
    if len(files) == 1 and files[0].size <= _TEXT_SHOWN:
        return blobs.read_blob(place, files[0].sha256).decode(errors="backslashreplace")
    calls = [each.settings for each in steps if each.settings]
    if calls and not files and component is Component.CONFIG:
        return json.dumps(calls if len(calls) > 1 else calls[0], ensure_ascii=False)
    return None


class _RunReader:
    """Builds the dossiers of one run's decisions."""

    def __init__(self, contents: Contents, checker: BlobChecker) -> None:
        self.contents, self._checker, self._verdicts = contents, checker, verdicts_of(contents)

    @cached_property
    def proof(self) -> Proof:
        return proof_of(self.contents)

    def _inclusion(self, segment: Segment, position: int) -> Inclusion:
        manifest, stamp = segment.manifest, self.contents.stamp(f"{segment.folder}/{ENVELOPE}")
        return Inclusion(
            capsule=segment.digest,
            sealed=manifest.sealed,
            position=position,
            of=manifest.decisions,
            root=manifest.root,
            path=entries.excerpts_of(segment, [position])[position].proof,
            key=segment.key,
            trusted=segment.trusted,
            signed_at=instants.to_datetime(manifest.signed_at),
            stamped_at=stamp and instants.to_datetime(stamp.time),
            timestamped=bool(stamp and stamp.is_checked),
        )

    def _part(
        self, segment: Segment, component: Component, part: Part, steps: list[StepReport]
    ) -> PartReport:
        state, text, place, tree = part.state, None, segment.storage().blobs, part.tree
        if tree and (problems := self._checker.tree(place, tree)):
            self.contents.problems += problems
            state = State.LOST if problems[0].kind == "damaged" else State.UNKNOWN
        elif tree and component in (Component.PROMPT, Component.CONFIG, Component.SEED):
            text = _text_of(place, tree, component, steps)
        if state is State.PRESERVED and not segment.trusted:
            state = State.STORED
        return PartReport(
            state=state, source=part.source, tree=tree, text=text, has_packages=part.has_packages
        )

    def _replay_outcome(self, decision: tuple[str, int]) -> str | None:
        if decision in self._verdicts.diverged:
            return "diverged"
        if decision in self._verdicts.blocked:
            return "not_replayable"
        return "passed" if decision in self._verdicts.proved else None

    def dossier(self, segment: Segment, entry: Entry) -> Dossier:
        contents, context = self.contents, segment.manifest.contexts[entry.record.context]
        if entry.fault:
            contents.problems.append(Problem("damaged", entry.fault))
        call_files = _call_files(segment, context)
        trail = _trail_fields(entry, call_files.get(STATE, b""))
        components = {
            component: [
                self._part(segment, component, part, trail.get("steps", []))
                for part in parts
                if not part.released_gap()
            ]
            for component, parts in context.components.items()
        }
        return _dossier(
            entry.record,
            *plain_payloads(segment, entry),
            run=contents.location.run,
            components=components,
            gaps=list(context.all_gaps()),
            proof=self._inclusion(segment, entry.position),
            replay=self._replay_outcome((segment.digest, entry.position)),
            names=_names(_parse_json(call_files.get(_CALL, b""))),
            run_proof=self.proof,
            replayer=context.replayer if can_replay(context) else None,
            **trail,
        )


def _result(readers: Sequence[_RunReader], shown: list[Dossier], matches: int, search: Search) -> Dossiers:
    runs = {each.contents.location.run for each in readers}
    problems = [one for each in readers for one in each.contents.all_problems()] + search.problems
    notes = [note for each in readers for note in capsule_notes(each.contents)]
    return Dossiers(
        run=runs.pop() if len(runs) == 1 else None,
        verdict=status_of(problems),
        matches=matches,
        decisions=shown,
        proof=worst_proof(each.proof for each in readers),
        problems=report_problems(problems),
        notes=list(dict.fromkeys([*notes, *search.notes()])),
        searched=list(dict.fromkeys(search.places)),
        incomplete=list(search.gaps()),
        runs_searched=len(search.runs),
        decisions_without_subject=search.without_subject,
    )


def show_subject(search: Search, limit: int | None) -> Dossiers:
    """Return the dossiers of one subject's decisions, in time order."""
    checker, shown = BlobChecker(), []
    readers, matches = [], []
    for contents, _, run_matches in search.found:
        readers.append(_RunReader(contents, checker))
        matches += [(readers[-1], *match) for match in run_matches]
    for reader, segment, entry in sorted(matches, key=lambda each: each[2].record.time)[:limit]:
        with reader.contents.collect_errors():
            shown.append(reader.dossier(segment, entry))
    return _result(readers, shown, len(matches), search)


def show_decisions(runs: Sequence[Contents], query: Query, limit: int) -> Dossiers:
    checker, shown, matches = BlobChecker(), [], 0
    readers = [_RunReader(contents, checker) for contents in runs]
    for reader, segment in ((each, segment) for each in readers for segment in each.contents.segments):
        with reader.contents.collect_errors():
            for entry in decisions.select(segment, query):
                matches += 1
                if matches <= limit:
                    shown.append(reader.dossier(segment, entry))
    if not matches:
        for contents in runs:
            if contents.segments or contents.problems or not query.origin:
                decisions.require_intact(contents, allow_untrusted=True)
        if query.origin and query == Query(origin=query.origin):
            raise BadInput(f"{query.origin} is not sealed: `tracebench seal {query.origin}` seals it")
        raise BadInput(f"no sealed decision of {runs[0].location.run} matches")
    return _result(readers, shown, matches, Search())


def _loose_records(path: Path) -> Iterator[Record]:
    with path.open("rb") as stream:
        for number, line in enumerate(iter(lambda: stream.readline(LINE_LIMIT), b""), 1):
            try:
                yield from_line(line)
            except ValueError as error:
                raise Damaged(f"{path}: record {number} is altered: {error}") from None


def show_loose_ledger(path: Path, query: Query, limit: int) -> Dossiers:
    if query.subject is not None:
        raise BadInput("a ledger alone has no subjects: name its run, or an exported file")
    unread, shown, matches = PayloadReport(form="not read"), [], 0
    for record in _loose_records(path):
        if query.takes(record) and (matches := matches + 1) <= limit:
            shown.append(_dossier(record, unread, unread))
    why = "a ledger without its manifest is unsigned: removals and edits cannot be ruled out"
    problems = report_problems([Problem("untrusted", why)])
    return Dossiers(run=None, verdict="untrusted", matches=matches, decisions=shown, problems=problems)
