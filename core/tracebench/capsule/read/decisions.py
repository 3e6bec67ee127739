"""Select sealed decisions, and return their recorded requests and outputs."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import date, datetime
from itertools import groupby
from typing import Any, NamedTuple

from tracebench.capsule.crypto import keys
from tracebench.capsule.format import categories, frames, payloads
from tracebench.capsule.format.entry import WITH_VALUE, Entry
from tracebench.capsule.format.ledger import Record
from tracebench.capsule.format.table import WHOLE, ContainerForm
from tracebench.capsule.read import entries
from tracebench.capsule.read.contents import UNPAIRED, Contents, Segment, read_contents
from tracebench.capsule.read.problems import raise_first, without_untrusted
from tracebench.capsule.read.targets import open_target
from tracebench.capsule.read.verifier import NO_CAPSULE
from tracebench.errors import BadInput, Damaged
from tracebench.evidence.record import Component
from tracebench.evidence.subjects import subject_name
from tracebench.settings.config import load_settings
from tracebench.store import blobs, instants
from tracebench.trackers.interface import AccessOptions


class Query(NamedTuple):
    """A filter on sealed decisions. A field that is None matches all of them."""

    decision: str | None = None
    subject: str | None = None
    day: date | None = None
    origin: str | None = None
    since: int | None = None
    until: int | None = None

    def covers(self, time: int) -> bool:
        return (
            (self.day is None or instants.day_of(time) == self.day)
            and (self.since is None or self.since <= time)
            and (self.until is None or time < self.until)
        )

    def takes(self, record: Record) -> bool:
        """Whether a ledger record matches. The subject is not checked, since only the entry has it."""
        is_named = self.decision in (None, record.id) and (self.origin is None or record.is_from(self.origin))
        return is_named and self.covers(record.time)

    def matches(self, entry: Entry) -> bool:
        """Whether an entry matches, subject included. Raise if damage hides the subject."""
        if not self.takes(entry.record):
            return False
        if self.subject is None or entry.is_about(self.subject):
            return True
        if entry.fault and entry.record.has_subject and not entry.erased:
            raise Damaged(f"{entry.fault}, so its subject cannot be read")
        return False


def select(segment: Segment, query: Query) -> Iterator[Entry]:
    candidates: Iterable[Entry]
    if query.decision is not None:
        candidates = filter(None, [entries.find(segment, query.decision)])
    elif query.subject is not None and segment.is_encrypted and not segment.location.export:
        candidates = entries.at_positions(segment, set(segment.key_file().positions_of(query.subject)))
    else:
        candidates = entries.scan(segment)
    return filter(query.matches, candidates)


def require_intact(contents: Contents, allow_untrusted: bool = False) -> None:
    """Raise if the run has no capsule, or if a problem was found in one."""
    raise_first(without_untrusted(contents.problems) if allow_untrusted else contents.problems)
    if not contents.segments:
        raise BadInput(f"{contents.location.run} {NO_CAPSULE}")


@dataclass(frozen=True)
class RecordedDecision:
    """A sealed decision, as `read_decisions` yields it.

    Each payload's form is `full`, `partial`, `redacted`, `digest`, `none` or `erased`. Only the first three have a value.
    An output's form is `unpaired` if a replay found that the model reorders its rows. A row then has no output, and a
    whole batch has its answers in the model's own order.
    """

    id: str
    time: datetime
    request: Any
    output: Any
    request_form: str
    output_form: str
    seed: str | None
    batch: str | None


def read_decisions(
    target: str | os.PathLike[str],
    *,
    subject: object = None,
    tracking_uri: str | None = None,
    batches: bool = False,
) -> Iterator[RecordedDecision]:
    """Yield the decisions of a run or a capsule file. Each is checked against a trusted signature first.

    With `batches`, each batch is one item under the id of its first row. Its request is the rows as they were given,
    such as a frame with its dtypes, and its output lists their answers. If it lacks a row, its forms are `partial`.
    """
    access = AccessOptions(load_settings(tracking_uri=tracking_uri).tracking_uri)
    locations, run = open_target(os.fspath(target), access)
    runs = [read_contents(location, keys.load_trust()) for location in locations]
    query = Query(subject=subject_name(subject), origin=run.origin if run else None)
    for contents in runs:
        require_intact(contents)
    for segment in (each for contents in runs for each in contents.segments):
        selected = map(_require_readable, select(segment, query))
        if batches:
            groups = groupby(selected, lambda each: (each.record.batch or each.position, each.record.context))
            yield from (_batch(segment, list(members)) for _, members in groups)
        else:
            yield from (_row(segment, each) for each in selected)


def _require_readable(entry: Entry) -> Entry:
    if entry.fault:
        raise Damaged(entry.fault)
    return entry


def _decision(entry: Entry) -> RecordedDecision:
    record, (request, output) = entry.record, entry.values()
    return RecordedDecision(
        record.id,
        instants.to_datetime(record.time),
        request,
        output,
        entry.state(record.request[0]),
        entry.state(record.output[0]),
        record.seed,
        record.batch.id if record.batch else None,
    )


def _row(segment: Segment, entry: Entry) -> RecordedDecision:
    decision = _decision(entry)
    return replace(decision, output=None, output_form=UNPAIRED) if segment.is_unpaired(entry) else decision


def _batch(segment: Segment, members: list[Entry]) -> RecordedDecision:
    """Join the rows of one batch into a single decision."""
    kept = [each for each in members if each.state(each.record.request[0]) in WITH_VALUE]
    if not kept:
        return _row(segment, members[0])
    decisions, record = list(map(_decision, kept)), kept[0].record
    requests, outputs = [each.request for each in decisions], [each.output for each in decisions]
    form = _input_form(segment, record.context)
    if form == WHOLE:
        return decisions[0]
    details = [each.detail() or {} for each in kept] if form else []
    if len({("label" in each, "codes" in each) for each in details}) > 1:
        # A row whose answer was lost has no detail.
        return _batch(segment, [each for each, detail in zip(kept, details, strict=True) if detail])
    is_whole = len(kept) == (record.batch.size if record.batch else 1)

    def common(forms: set[str]) -> str:
        return forms.pop() if is_whole and len(forms) == 1 else "partial"

    joined = replace(
        decisions[0],
        request=categories.rebuild_input(form, requests, details) if form else frames.concatenate(requests),
        output=frames.concatenate(outputs),
        request_form=common({each.request_form for each in decisions}),
        output_form=common({each.output_form for each in decisions}),
    )
    if segment.is_unpaired(kept[0]):
        return replace(joined, output=joined.output if is_whole else None, output_form=UNPAIRED)
    return joined


def _input_form(segment: Segment, context: str) -> ContainerForm | None:
    """Return how the rows of a captured call fit together. `record()` does not store this."""
    place = segment.storage().blobs
    for part in segment.manifest.contexts[context].components.get(Component.CONFIG, ())[-1:]:
        is_captured = part.tree and segment.manifest.contexts[context].replayer
        if is_captured and (file := blobs.read_tree(place, str(part.tree)).files.get("input.bin")):
            return dict(payloads.decode(blobs.read_blob(place, file.sha256)))
    return None
