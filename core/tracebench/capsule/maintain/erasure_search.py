"""Search the copies of one run for the decisions to erase."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from tracebench.capsule.crypto.envelope import RunName
from tracebench.capsule.crypto.keys import Trust
from tracebench.capsule.format.entry import Entry
from tracebench.capsule.read.contents import Contents, Segment, read_contents
from tracebench.capsule.read.decisions import Query
from tracebench.capsule.read.entries import scan
from tracebench.capsule.read.key_store import IndexLookup
from tracebench.capsule.read.location import Location, tracker_location
from tracebench.capsule.read.problems import Problem, collect_errors, without_untrusted
from tracebench.capsule.write.publisher import run_lock
from tracebench.evidence.names import Names
from tracebench.evidence.record import Component, Evidence, State
from tracebench.trackers.runs import TrackedRun

_EntryId = tuple[str, int]
"""A segment's digest and a position in its ledger. It is the same in every copy."""


def _mentions(data: bytes, subject: str) -> bool:
    """Whether the subject is a whole word in the data. A subject of under four bytes would match anywhere."""
    text = subject.encode(errors="replace")
    if len(text) < 4 or text not in data:
        return False
    whole_word = rb"(?<![A-Za-z0-9])%b(?![A-Za-z0-9])" % re.escape(text)
    return bool(re.search(whole_word, data.replace(b"\\n", b" ")))


def _without_data(entry: Entry) -> Entry:
    return entry._replace(data=b"", encrypted=b"", key=b"")


@dataclass
class RunSearch:
    """One run during an erasure: its copies, the entries that match, and the problems met."""

    name: RunName
    query: Query
    trust: Trust
    address: str | None = None
    """The tracker's address, from the run's note in a store."""
    copies: list[Contents] = field(default_factory=list)
    """The local store's copy comes first."""
    opened: list[TrackedRun] = field(default_factory=list)
    matches: dict[_EntryId, Entry] = field(default_factory=dict)
    indexed: list[IndexLookup] = field(default_factory=list)
    """The subject's positions according to the key store's index."""
    problems: list[Problem] = field(default_factory=list)
    is_unfinished: bool = False
    """An earlier erasure did not reach every copy."""
    left_over: set[str] = field(default_factory=set)
    """The decisions that have a tombstone but are still in a copy, such as one restored from a backup."""
    has_own_records: bool = False
    """The run logged traces or tables to its tracker."""
    requests: set[str] = field(default_factory=set)
    """The origins of the requests that are being erased, or were erased before."""
    unsealed_requests: set[str] = field(default_factory=set)
    """The subject's traces and table rows that only the tracker holds."""
    mentions: set[str] = field(default_factory=set)
    """Other people's decisions that contain the subject's text, as in a step that read a whole table."""
    _attributed: set[str] = field(default_factory=set)
    """The origins of the requests that have any subject."""
    _within: dict[str, dict[_EntryId, Entry]] = field(default_factory=lambda: defaultdict(dict))
    """The entries that do not match, by the traced request during which they were made."""
    _without_subject: dict[str, Counter[str | None]] = field(default_factory=dict)
    """For each segment, its decisions with no subject, counted by the request during which they were made."""

    def search(self, location: Location) -> None:
        with run_lock(self.name):  # A half-finished upload would look like damage.
            contents = read_contents(location, self.trust)
        self.copies.append(contents)
        self.problems += without_untrusted(contents.problems)
        for segment in contents.segments:
            with collect_errors(self.problems):
                without_subject: Counter[str | None] = Counter()
                for entry in scan(segment):
                    if not (self._examine(segment, entry) or entry.record.has_subject):
                        without_subject[entry.record.within] += 1
                self._without_subject.setdefault(segment.digest, without_subject)

    def search_tracker(self, tracked: TrackedRun) -> None:
        place = tracked.attachments().location
        if all(place != each.attachments().location for each in self.opened):
            with run_lock(self.name):
                if self.segments():  # A `seal` may have attached these since the run was opened.
                    tracked.refresh()
                self.search(tracker_location(tracked))
            self.opened.append(tracked)

    def _examine(self, segment: Segment, entry: Entry) -> bool:
        """Record an entry in the search's results. Return whether it matches or is already erased."""
        record, subject, entry_id = entry.record, self.query.subject, (segment.digest, entry.position)
        is_match = entry.is_about(subject) if subject else self.query.decision in (record.id, record.origin)
        if record.origin and record.has_subject:
            self._attributed.update((record.origin, *record.traces))
        if record.origin and (is_match or entry.erased):
            self.requests.update((record.origin, *record.traces))
        if entry.erased:
            if any(entry.data) or any(entry.key):
                self.is_unfinished = True
                self.left_over.add(record.id)
        elif is_match:
            self.matches[entry_id] = _without_data(entry)
        elif record.within:
            self._within[record.within][entry_id] = _without_data(entry)
        elif subject and record.detail and _mentions(entry.data, subject):
            self.mentions.add(record.id)
        if is_match or entry.erased:
            return True
        if subject and entry.fault and record.has_subject and (any(entry.data) or entry.key):
            self.problems.append(Problem("damaged", f"{entry.fault}, so its subject cannot be read"))
        return False

    @property
    def needs_tracker(self) -> bool:
        """Whether there is something to erase, or a model call whose subject is known only to its trace."""
        return bool(self.matches or self.indexed or self.is_unfinished or self._within)

    def read_own_records(self, names: Names) -> None:
        """Read the traces and tables that the run logged itself, to find the subject's requests."""
        unread: list[Evidence] = []
        for tracked in self.opened:
            with collect_errors(self.problems):
                for decision in tracked.evidence(names).decisions:
                    self.has_own_records = True
                    if not decision.origin:
                        parts = decision.needs.get(Component.REQUEST, ())
                        unread += (each for each in parts if each.state is State.UNKNOWN)
                    elif decision.subject:
                        self._attributed.add(decision.origin)
                        if decision.subject == self.query.subject and decision.origin not in self.requests:
                            self.unsealed_requests.add(decision.origin)
        if unread and self.query.subject and self._within.keys() - self._attributed:
            message = f"{self.name} has model calls whose subject is unknown: {unread[0].source}"
            self.problems.append(Problem("unreachable", message))

    def match_within(self, requests: Collection[str]) -> None:
        """Also match the model calls that were made during these requests."""
        for request in self._within.keys() & requests:
            self.matches |= self._within[request]
            self._attributed.add(request)

    def count_without_subject(self) -> int:
        counts = (each for segment in self._without_subject.values() for each in segment.items())
        return sum(count for request, count in counts if request not in self._attributed)

    def positions(self) -> dict[str, list[int]]:
        """Return the positions that match, by segment digest."""
        by_digest = defaultdict(list)
        for digest, position in sorted(self.matches):
            by_digest[digest].append(position)
        return dict(by_digest)

    def only_indexed(self) -> list[IndexLookup]:
        """Return the subject's keys whose capsules were not found, as when their run is now only in a backup."""
        return [
            IndexLookup(file, left)
            for file, positions in self.indexed
            if (left := [each for each in positions if (file.digest, each) not in self.matches])
        ]

    def segments(self) -> list[Segment]:
        return [segment for copy in self.copies for segment in copy.segments]

    def matching_segments(self) -> list[Segment]:
        digests = self.positions()
        return [segment for segment in self.segments() if segment.digest in digests]
