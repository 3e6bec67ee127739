"""Finds one person's decisions: in a file, a run, a scope, or all the stores and trackers. It changes nothing."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import count, takewhile
from typing import NamedTuple

from tracebench.capsule.crypto.envelope import RunName
from tracebench.capsule.crypto.keys import Trust
from tracebench.capsule.format.entry import Entry
from tracebench.capsule.format.manifest import run_folder
from tracebench.capsule.read import entries, stored_runs
from tracebench.capsule.read.contents import Contents, Segment, read_contents
from tracebench.capsule.read.decisions import Query, matching, select
from tracebench.capsule.read.key_store import KeyStore, Lookup
from tracebench.capsule.read.location import Location, store_location, tracker_location
from tracebench.capsule.read.problems import Problem, problem_of
from tracebench.capsule.read.targets import Target, open_target_or_scope
from tracebench.errors import BadInput, Damaged, NoSuchRun, TraceBenchError, Unreachable
from tracebench.settings.config import Settings
from tracebench.store.locations import local_store, shared_store
from tracebench.store.objects import Objects
from tracebench.text.safe_text import counted
from tracebench.trackers.interface import AccessOptions, open_handle
from tracebench.trackers.runs import TrackedRun
from tracebench.trackers.scope import Scope, ScopeHandle

_Segments = list[tuple[str, int]]


class Found(NamedTuple):
    """The matching decisions in one copy of a run."""

    contents: Contents
    run: TrackedRun | None
    matches: list[tuple[Segment, Entry]]


@dataclass
class Search:
    """What a search found, where it looked, and where it could not."""

    found: list[Found] = field(default_factory=list)
    places: list[str] = field(default_factory=list)
    runs: set[str] = field(default_factory=set)
    without_subject: int = 0
    open_recordings: set[str] = field(default_factory=set)
    unsealed_traces: set[str] = field(default_factory=set)
    """The subject's traces in a tracker that no matching decision came from."""
    problems: list[Problem] = field(default_factory=list)
    """Those of the places that had no match. The others' are in their `contents`."""

    def summary(self) -> str:
        return f"{counted(len(self.runs), 'run')} with capsules in {'; '.join(dict.fromkeys(self.places)) or 'no place'}"

    def notes(self) -> Iterator[str]:
        if self.without_subject:
            yield f"no search by subject can find {counted(self.without_subject, 'decision')} that name nobody"
        yield from self.gaps()

    def gaps(self) -> Iterator[str]:
        """Why this person may have more decisions, though every capsule was searched."""
        if traces := self.unsealed_traces:
            yield (
                f"the tracker has {counted(len(traces), 'trace')} of theirs with no signed record here, since it was never "
                f"sealed or was erased: `tracebench seal {min(traces)}` seals one"
            )
        if self.open_recordings:
            still_open = counted(len(self.open_recordings), "job")
            yield (
                f"{still_open} had not finished signing, being still at work or killed, so its latest decisions were not "
                f"searched (recording {min(self.open_recordings)})"
            )


def find_subject(
    query: Query, target: str | None, settings: Settings, access: AccessOptions, trust: Trust
) -> Search:
    """It raises if nothing matches."""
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
    records = (entry.record for each in searcher.result.found for _, entry in each.matches)
    searcher.result.unsealed_traces -= {
        name for each in records for name in (each.origin, each.within, *each.traces) if name
    }
    if not (result := searcher.result).found:
        if result.problems:
            kind, message = min(result.problems)
            raise (Unreachable if kind == "unreachable" else Damaged)(f"nothing matched, but {message}")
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
        self._index: dict[tuple[str, int], list[Lookup]] = {}
        """By recording and number. A seal that was cut off and repeated leaves two."""
        self._done: set[tuple[str, int]] = set()
        self._addresses: set[str] = set()

    @contextmanager
    def collect_errors(self, what: str = "") -> Iterator[None]:
        try:
            yield
        except (TraceBenchError, OSError) as error:
            kind, message = problem_of(error)
            self.result.problems.append(Problem(kind, what + message))

    def read_index(self) -> None:
        """A segment whose index cannot be read is searched as any other is, and that reports it."""
        if self._trust.key_store and self._query.subject is not None:
            with suppress(Unreachable):
                for each in KeyStore(self._trust.key_store).look_up(self._query.subject):
                    self._index.setdefault((each.file.recording, each.file.number), []).append(each)

    def _is_ruled_out(self, run: str, segments: _Segments) -> bool:
        """Whether the index has all of these segments that are not searched yet, and none has the subject."""
        new = [self._index.get(each, []) for each in segments if each not in self._done]
        if any(len(each) != 1 or each[0].positions for each in new):
            return False
        self.result.without_subject += sum(each.file.header.without_subject for [each] in new)
        last = {each.file.recording: each.file.header for [each] in new}
        self.result.open_recordings.update(name for name, header in last.items() if not header.is_final)
        self.result.runs.update([run] if segments else ())
        self._done.update(segments)
        return True

    def search_target(self, target: Target) -> None:
        self._query = self._query._replace(origin=target.run.origin if target.run else None)
        export = target.location.export
        self.result.places.append(export.files.location if export else str(target.location.run))
        for location in target.locations:
            self._search(location, target.run)

    def search_scope(self, scope: Scope) -> None:
        for listed in scope.with_attachments():
            self._addresses.add(listed.identity.address)
            with self.collect_errors(), suppress(NoSuchRun):
                location = tracker_location(run := listed.open())
                claimed = [
                    (name, number)
                    for name, claim in location.claims.items()
                    for number in self._numbers(name, claim.segments)
                ]
                if location.faults or (claimed and not self._is_ruled_out(run_folder(location.run), claimed)):
                    self._search(location, run)
        if self._query.subject is not None and self._query.decision is None:
            with self.collect_errors():
                traces = scope.traces_about(self._query.subject)
                self.result.unsealed_traces.update(name for name, time in traces if self._query.covers(time))
        self.result.places.append(scope.title)

    def _numbers(self, recording: str, claimed: int) -> list[int]:
        """A label may lag behind its recording. One with no segment at all must be looked at."""
        later = takewhile(lambda number: (recording, number) in self._index, count(claimed + 1))
        return [*range(1, min(claimed, len(self._index) + 1) + 1), *later] or [1]

    def search_everywhere(self, settings: Settings) -> None:
        """The trackers come first, since their copies have the verdicts and the newest erasures."""
        configured = stored_runs.configured_scopes(self._access)
        for handle in configured:
            self._search_handle(handle)
        stores: list[Objects] = [local_store()]
        with self.collect_errors():
            stores += [shared_store(settings.store)] if settings.store else []
        left: list[tuple[stored_runs.StoredRun, RunName, str]] = []
        for store in stores:
            with self.collect_errors():
                for stored in stored_runs.stored_runs(store):
                    if not self._is_ruled_out(stored.folder, stored.segments):
                        name, address = stored.name(self.result.problems)
                        left += [(stored, name, address or "")] if name else []
                self.result.places.append(store.location)
        noted = ((name, address) for _, name, address in left if address not in self._addresses)
        for handle in stored_runs.noted_scopes(noted, configured):
            self._search_handle(handle)
        for stored, name, address in left:
            self._search_stored(stored, name, address)
        self._search_indexed()

    def _search_handle(self, handle: ScopeHandle) -> None:
        with self.collect_errors(f"the runs in {handle.tracker} were not all searched: "):
            self.search_scope(open_handle(handle, replace(self._access, many_runs=True)))

    def _search_stored(self, stored: stored_runs.StoredRun, name: RunName, address: str) -> None:
        if not self._done.issuperset(stored.segments):
            self._reopen(name, address)
        if not self._done.issuperset(stored.segments):
            self._search(store_location(stored.store, name), None)

    def _reopen(self, name: RunName, address: str) -> None:
        with self.collect_errors():
            if address not in self._addresses and (run := stored_runs.reopen(name, address, self._access)):
                self._search(tracker_location(run), run)

    def _search_indexed(self) -> None:
        """The key store may know of runs that are in no place searched so far."""
        for segment, lookups in self._index.items():
            for file, positions in (each for each in lookups if each.positions and segment not in self._done):
                with self.collect_errors():
                    note = file.note()
                    self._reopen(note.run, note.address)
                    if segment not in self._done:
                        raise Unreachable(
                            f"the key store lists {counted(len(positions), 'decision')} in {note.run}, "
                            "whose capsule was deleted or is not attached yet"
                        )

    def _search(self, location: Location, run: TrackedRun | None) -> None:
        contents, matches = read_contents(location, self._trust), []
        new = [each for each in contents.segments if _key(each) not in self._done]
        failed = set()
        for segment in new:
            with contents.collect_errors():
                failed.add(_key(segment))
                matches += [(segment, entry) for entry in self._matches(segment)]
                failed.remove(_key(segment))
        # A model that was called during one of their traced requests may not name them itself.
        if requests := {
            each for _, entry in matches for each in (entry.record.origin, *entry.record.traces) if each
        }:
            for segment in (each for each in new if _key(each) not in failed):
                with contents.collect_errors():
                    matches += [(segment, entry) for entry in _within(segment, requests)]
        self._done.update({*map(_key, new)} - failed)
        self.result.runs.update([run_folder(location.run)] if contents.segments else ())
        self.result.open_recordings.update(contents.unfinished)
        if matches:
            self.result.found.append(Found(contents, run, matches))
        else:
            self.result.problems += (each for each in contents.problems if each.kind != "untrusted")

    def _matches(self, segment: Segment) -> list[Entry]:
        if segment.is_encrypted and not segment.location.export:
            self.result.without_subject += segment.key_file().header.without_subject
            return list(select(segment, self._query))
        return list(matching(self._counting(entries.scan(segment)), self._query))

    def _counting(self, found: Iterator[Entry]) -> Iterator[Entry]:
        for entry in found:
            self.result.without_subject += not (
                entry.record.has_subject or entry.record.within or entry.erased
            )
            yield entry


def _key(segment: Segment) -> tuple[str, int]:
    return segment.manifest.recording, segment.manifest.segment


def _within(segment: Segment, requests: set[str]) -> Iterator[Entry]:
    records = ((each.position, each.record) for each in entries.scan(segment, decrypt=False))
    positions = {at for at, record in records if record.within in requests and not record.has_subject}
    return (each for each in entries.at_positions(segment, positions) if not each.erased)
