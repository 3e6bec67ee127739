"""Find one subject's decisions in a file, a run, a scope, or all known stores and trackers. Read-only."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count, takewhile
from typing import NamedTuple

from tracebench.capsule.crypto.keys import Trust
from tracebench.capsule.format.entry import Entry
from tracebench.capsule.format.manifest import Claim, run_folder
from tracebench.capsule.read import entries, stored_runs
from tracebench.capsule.read.contents import Contents, Segment, read_contents
from tracebench.capsule.read.decisions import Query, select
from tracebench.capsule.read.key_store import IndexLookup, KeyStore
from tracebench.capsule.read.location import Location, RunNote, store_location, tracker_location
from tracebench.capsule.read.problems import (
    Problem,
    collect_errors,
    raise_first,
    without_untrusted,
)
from tracebench.capsule.read.stored_runs import SegmentId
from tracebench.capsule.read.targets import Target, open_target_or_scope
from tracebench.errors import BadInput, NoSuchRun, Unreachable
from tracebench.settings.config import Settings
from tracebench.store.locations import local_store, shared_store
from tracebench.store.objects import Objects
from tracebench.text.safe_text import counted
from tracebench.trackers.interface import AccessOptions, open_handle
from tracebench.trackers.runs import TrackedRun
from tracebench.trackers.scope import Scope, ScopeHandle


class RunMatches(NamedTuple):
    """The matching decisions in one copy of a run."""

    contents: Contents
    run: TrackedRun | None
    matches: list[tuple[Segment, Entry]]


@dataclass
class Search:
    """A search's matches, the places that it covered, and the places that it could not read."""

    found: list[RunMatches] = field(default_factory=list)
    places: list[str] = field(default_factory=list)
    runs: set[str] = field(default_factory=set)
    without_subject: int = 0
    open_recordings: set[str] = field(default_factory=set)
    unsealed_traces: set[str] = field(default_factory=set)
    """The subject's traces in a tracker that no matching decision came from."""
    problems: list[Problem] = field(default_factory=list)
    """The problems of the places with no match. The other places' problems are in their `contents`."""

    def summary(self) -> str:
        return f"{counted(len(self.runs), 'run')} with capsules in {'; '.join(dict.fromkeys(self.places)) or 'no place'}"

    def notes(self) -> Iterator[str]:
        if self.without_subject:
            yield f"no search by subject can find {counted(self.without_subject, 'decision')} with no subject"
        yield from self.gaps()

    def gaps(self) -> Iterator[str]:
        """Yield the reasons why the subject may have more decisions, although every capsule was searched."""
        if traces := self.unsealed_traces:
            yield (
                f"the tracker has {counted(len(traces), 'trace')} of theirs with no signed record here, since it was never "
                f"sealed or was erased: `tracebench seal {min(traces)}` seals one"
            )
        if self.open_recordings:
            still_open = counted(len(self.open_recordings), "job")
            yield (
                f"{still_open} had not finished signing (still running, or killed), so its latest decisions were not "
                f"searched (recording {min(self.open_recordings)})"
            )


def find_subject(
    query: Query, target: str | None, settings: Settings, access: AccessOptions, trust: Trust
) -> Search:
    """Search the target, or all known places if there is none. Raise if nothing matches."""
    searcher = _Searcher(query, access, trust)
    opened = None if target is None else open_target_or_scope(target, access)
    if isinstance(opened, Target):
        searcher.search_target(opened)
    else:
        searcher.read_index()
        if opened:
            searcher.search_scope(opened)
        else:
            searcher.search_everywhere(settings)
    result = searcher.result
    for record in (entry.record for each in result.found for _, entry in each.matches):
        result.unsealed_traces -= {record.origin, record.within, *record.traces}
    if not result.found:
        raise_first(sorted(result.problems), "nothing matched, but ")
        hints = ["an erased decision is found only by its id or date", *result.notes()]
        if not result.runs and isinstance(opened, Target):
            raise BadInput(f"{opened.location.run} has no capsule: `tracebench seal` makes one")
        raise BadInput(f"no sealed decision matches, among {result.summary()}; {'; '.join(hints)}")
    return result


class _Searcher:
    """One search. A place that cannot be searched becomes a problem, and the search goes on."""

    def __init__(self, query: Query, access: AccessOptions, trust: Trust) -> None:
        self._query, self._access, self._trust = query, access, trust
        self.result = Search()
        self._index: dict[SegmentId, list[IndexLookup]] = {}
        """The key store's lookups. A segment has two if its sealing was interrupted and repeated."""
        self._searched: set[SegmentId] = set()
        self._listed_addresses: set[str] = set()

    def read_index(self) -> None:
        """Look the subject up in the key store.

        An unreadable index is reported when its segment is searched.
        """
        if self._trust.key_store and self._query.subject is not None:
            with suppress(Unreachable):
                for each in KeyStore(self._trust.key_store).look_up(self._query.subject):
                    self._index.setdefault((each.file.recording, each.file.number), []).append(each)

    def _skip_by_index(self, run: str, segments: list[SegmentId]) -> bool:
        """Count the segments as searched if the index shows that none has the subject. Return whether it does."""
        new = [self._index.get(each, []) for each in segments if each not in self._searched]
        if any(len(each) != 1 or each[0].positions for each in new):
            return False
        self.result.without_subject += sum(each.file.header.without_subject for [each] in new)
        last = {each.file.recording: each.file.header for [each] in new}
        self.result.open_recordings.update(name for name, header in last.items() if not header.is_final)
        if segments:
            self.result.runs.add(run)
        self._searched.update(segments)
        return True

    def search_target(self, target: Target) -> None:
        self._query = self._query._replace(origin=target.run.origin if target.run else None)
        export = target.location.export
        self.result.places.append(export.files.location if export else str(target.location.run))
        for location in target.locations:
            self._search(location, target.run)

    def search_scope(self, scope: Scope) -> None:
        for listed in scope.with_attachments():
            self._listed_addresses.add(listed.identity.address)
            with collect_errors(self.result.problems), suppress(NoSuchRun):
                location = tracker_location(run := listed.open())
                claimed = [each for claim in location.claims.items() for each in self._segments_of(*claim)]
                if location.faults or not self._skip_by_index(run_folder(location.run), claimed):
                    self._search(location, run)
        if self._query.subject is not None and self._query.decision is None:
            with collect_errors(self.result.problems):
                traces = scope.traces_about(self._query.subject)
                self.result.unsealed_traces.update(name for name, time in traces if self._query.covers(time))
        self.result.places.append(scope.title)

    def _segments_of(self, recording: str, claim: Claim) -> list[SegmentId]:
        """List a recording's segments, with any that are newer than its label.

        A recording with no segment gets number 1, so that the index cannot rule it out.
        """
        later = takewhile(lambda number: (recording, number) in self._index, count(claim.segments + 1))
        numbers = [*range(1, min(claim.segments, len(self._index) + 1) + 1), *later] or [1]
        return [(recording, number) for number in numbers]

    def search_everywhere(self, settings: Settings) -> None:
        """Search the trackers first, since their copies have the verdicts and the newest erasures."""
        configured = stored_runs.configured_scopes(self._access)
        for handle in configured:
            self._search_handle(handle)
        stores: list[Objects] = [local_store()]
        with collect_errors(self.result.problems):
            if settings.store:
                stores.append(shared_store(settings.store))
        remaining: list[tuple[Objects, RunNote, list[SegmentId]]] = []
        for store in stores:
            with collect_errors(self.result.problems):
                for folder, segments in stored_runs.run_folders(store).items():
                    if self._skip_by_index(folder, segments):
                        continue
                    if note := stored_runs.identify(store, folder, segments, self.result.problems):
                        remaining.append((store, note, segments))
                self.result.places.append(store.location)
        unlisted = [note for _, note, _ in remaining if note.address not in self._listed_addresses]
        for handle in stored_runs.noted_scopes(unlisted, configured):
            self._search_handle(handle)
        for store, note, segments in remaining:
            if not self._searched.issuperset(segments):
                self._reopen(note)
            if not self._searched.issuperset(segments):
                self._search(store_location(store, note.run), None)
        self._search_indexed()

    def _search_handle(self, handle: ScopeHandle) -> None:
        with collect_errors(self.result.problems, f"the runs in {handle.tracker} were not all searched: "):
            self.search_scope(open_handle(handle, replace(self._access, many_runs=True)))

    def _reopen(self, note: RunNote) -> None:
        if note.address not in self._listed_addresses:
            with collect_errors(self.result.problems):
                if run := stored_runs.reopen(note.run, note.address, self._access):
                    self._search(tracker_location(run), run)

    def _search_indexed(self) -> None:
        """Search the runs that the key store lists, and that no searched place had."""
        for segment, lookups in self._index.items():
            for file, positions in lookups:
                if not positions or segment in self._searched:
                    continue
                with collect_errors(self.result.problems):
                    note = file.note()
                    self._reopen(note)
                    if segment not in self._searched:
                        raise Unreachable(
                            f"the key store lists {counted(len(positions), 'decision')} in {note.run}, "
                            "whose capsule was deleted or is not attached yet"
                        )

    def _search(self, location: Location, run: TrackedRun | None) -> None:
        contents, matches = read_contents(location, self._trust), []
        readable = []
        for segment in (each for each in contents.segments if each.id not in self._searched):
            with contents.collect_errors():
                matches += [(segment, entry) for entry in self._matches(segment)]
                readable.append(segment)
        # A model call made during one of the subject's traced requests may not name the subject itself.
        origins = (each for _, entry in matches for each in (entry.record.origin, *entry.record.traces))
        if requests := set(filter(None, origins)):
            for segment in readable:
                with contents.collect_errors():
                    matches += [(segment, entry) for entry in _within(segment, requests)]
        self._searched.update(each.id for each in readable)
        if contents.segments:
            self.result.runs.add(run_folder(location.run))
        self.result.open_recordings.update(contents.unfinished)
        if matches:
            self.result.found.append(RunMatches(contents, run, matches))
        else:
            self.result.problems += without_untrusted(contents.problems)

    def _matches(self, segment: Segment) -> list[Entry]:
        if segment.is_encrypted and not segment.location.export:
            self.result.without_subject += segment.key_file().header.without_subject
            return list(select(segment, self._query))
        matches = []
        for entry in entries.scan(segment):
            if not (entry.record.has_subject or entry.record.within or entry.erased):
                self.result.without_subject += 1
            if self._query.matches(entry):
                matches.append(entry)
        return matches


def _within(segment: Segment, requests: set[str]) -> Iterator[Entry]:
    """Return the entries with no subject of their own that were made during these traced requests."""
    records = ((each.position, each.record) for each in entries.scan(segment, decrypt=False))
    positions = {at for at, record in records if record.within in requests and not record.has_subject}
    return (each for each in entries.at_positions(segment, positions) if not each.erased)
