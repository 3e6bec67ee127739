"""Finds sealed decisions, and gives back what was recorded."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, datetime
from typing import Any, NamedTuple

from tracebench import instants
from tracebench.capsule.crypto import keys
from tracebench.capsule.format.entry import Entry
from tracebench.capsule.read import entries
from tracebench.capsule.read.contents import Contents, Segment, read_contents
from tracebench.capsule.read.targets import open_target
from tracebench.capsule.read.verifying import NO_CAPSULE
from tracebench.config import load_settings
from tracebench.errors import BadInput, Damaged, Unreachable
from tracebench.evidence.interface import Access
from tracebench.evidence.subjects import subject_name


class Query(NamedTuple):
    """A filter on sealed decisions. A field that is None matches all of them."""

    decision: str | None = None
    subject: str | None = None
    day: date | None = None


def select(segment: Segment, query: Query) -> Iterator[Entry]:
    found = (
        entries.scan(segment)
        if query.decision is None
        else filter(None, [entries.find(segment, query.decision)])
    )
    for entry in found:
        if query.day and instants.day_of(entry.record.time) != query.day:
            continue
        if query.subject is None or entry.is_about(query.subject):
            yield entry
        elif entry.fault and entry.record.has_subject and not entry.erased:
            raise Damaged(f"{entry.fault}, so its subject cannot be told")


def require_sound(contents: Contents, allow_untrusted: bool = False) -> None:
    for kind, message in contents.problems:
        if kind != "untrusted" or not allow_untrusted:
            raise (Unreachable if kind == "unreachable" else Damaged)(message)
    if not contents.segments:
        raise BadInput(f"{contents.location.run} {NO_CAPSULE}")


@dataclass(frozen=True)
class RecordedDecision:
    """A sealed decision, as `read_decisions` yields it.

    Each payload's form is `full`, `redacted`, `digest`, `none` or `erased`. Only the first two have a value.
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
    target: str | os.PathLike[str], *, subject: object = None, tracking_uri: str | None = None
) -> Iterator[RecordedDecision]:
    """Yield the decisions of a run or a capsule file. Each is checked against a trusted signature first."""
    access = Access(load_settings(tracking_uri=tracking_uri).tracking_uri)
    contents = read_contents(open_target(os.fspath(target), access).location, keys.load_trust())
    require_sound(contents)
    for segment in contents.segments:
        for entry in select(segment, Query(subject=subject_name(subject))):
            if entry.fault:
                raise Damaged(entry.fault)
            record, (request, output) = entry.record, entry.values()
            yield RecordedDecision(
                record.id,
                instants.to_datetime(record.time),
                request,
                output,
                entry.state(record.request[0]),
                entry.state(record.output[0]),
                record.seed,
                record.batch.id if record.batch else None,
            )
