"""Find the runs that an erasure must search, and every copy of each: in the stores, then in the trackers."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from tracebench.capsule.crypto import keys
from tracebench.capsule.crypto.envelope import RunName
from tracebench.capsule.format.manifest import run_folder
from tracebench.capsule.maintain.erasure_search import RunSearch
from tracebench.capsule.read import stored_runs
from tracebench.capsule.read.decisions import Query
from tracebench.capsule.read.key_store import KeyStore
from tracebench.capsule.read.location import RunNote, store_location
from tracebench.capsule.read.problems import Problem, collect_errors, problem_of
from tracebench.capsule.write.sealer import seal_spool
from tracebench.capsule.write.spool import spools, unreadable_spools
from tracebench.errors import NoSuchRun, TraceBenchError
from tracebench.settings.config import Settings
from tracebench.store.locations import local_store
from tracebench.store.objects import Objects
from tracebench.trackers.interface import AccessOptions, open_handle
from tracebench.trackers.runs import TrackedRun
from tracebench.trackers.scope import ScopeHandle

PENDING = "erasure-pending"
"""A marker file in a run's local folder: an erasure has not reached every copy yet."""


class RunFinder:
    """Searches the runs for one erasure. An unreadable place becomes a problem, and the search goes on."""

    def __init__(self, query: Query, stores: Sequence[Objects], settings: Settings, dry_run: bool) -> None:
        """The first of `stores` is the local one."""
        self._query, self._stores, self._settings, self._dry_run = query, stores, settings, dry_run
        self._access = AccessOptions(settings.tracking_uri, write=not dry_run, own_process=True)
        self._trust = keys.load_trust()
        self._spools = list(spools(local_store()))
        self._listed_addresses: set[str] = set()
        self.runs: dict[RunName, RunSearch] = {}
        self.trackers_searched: list[str] = []
        self.traces: list[str] = []
        """The ids of the subject's traces in those trackers, sealed or not."""
        self.problems = [
            Problem("unreachable", f"{folder} holds unsealed decisions, but does not name their run")
            for folder in unreadable_spools(local_store())
        ]

    @cached_property
    def key_store(self) -> KeyStore | None:
        with collect_errors(self.problems):
            return KeyStore(self._settings.key_store) if self._settings.key_store else None
        return None

    def search_named(self, named: Sequence[TrackedRun]) -> None:
        for tracked in named:
            run = self._search_stores(RunName.of(tracked.identity))
            with collect_errors(run.problems):
                run.search_tracker(tracked)
            if not tracked.has_unique_id and run.address not in (None, tracked.identity.address):
                with suppress(TraceBenchError):  # An offline run is often deleted after its upload.
                    self._reopen(run)
        self._search_index(named=True)
        self._match_within_requests()

    def search_everywhere(self) -> None:
        for store in self._stores:
            with collect_errors(self.problems):
                for folder, segments in stored_runs.run_folders(store).items():
                    if note := stored_runs.identify(store, folder, segments, self.problems):
                        self._search_stores(note.run)
        for spool in self._spools:
            self._search_stores(spool.run)
        self._search_index(named=False)
        for run in self.runs.values():
            if run.needs_tracker:
                with collect_errors(run.problems):
                    self._reopen(run)
        self._search_trackers()
        self._match_within_requests()
        for run in self.runs.values():
            run.problems += _other_runs_with_its_id(run)

    def _search_index(self, named: bool) -> None:
        """Search the key store's index, which also covers runs that are in no store here or only in a backup."""
        if not (self.key_store and self._query.subject):
            return
        failures: list[TraceBenchError] = []
        folders = {run_folder(name) for name in self.runs}
        with collect_errors(self.problems):
            for lookup in self.key_store.look_up(self._query.subject, failures):
                if lookup.positions and (not named or lookup.file.run_folder in folders):
                    with collect_errors(self.problems):
                        note = lookup.file.note()
                        run = self._search_stores(note.run)
                        run.address = run.address or note.address
                        run.indexed.append(lookup)
        if not named:
            self.problems += map(problem_of, failures)

    def _search_stores(self, name: RunName) -> RunSearch:
        """Return a run's search. The first call seals its local journals and searches the stores."""
        if name in self.runs:
            return self.runs[name]
        run = self.runs[name] = RunSearch(name, self._query, self._trust)
        for spool in (each for each in self._spools if each.run == name):
            why = "this is a dry run" if self._dry_run else None
            try:
                if not self._dry_run:
                    seal_spool(spool)
                    run.trust = self._trust = keys.load_trust()  # Sealing may have made the first key.
            except (TraceBenchError, OSError) as error:
                why = problem_of(error).message
            if why:
                message = f"recording {spool.recording} is unsealed, and was not searched: {why}"
                run.problems.append(Problem("unreachable", message))
        for store in self._stores:
            if note := stored_runs.note_in(store, run_folder(name)):
                run.address = note.address
            with collect_errors(run.problems):
                run.search(store_location(store, name))
        with collect_errors(run.problems):
            run.is_unfinished |= local_store().size(f"{run_folder(name)}/{PENDING}") is not None
        return run

    def _reopen(self, run: RunSearch) -> None:
        if run.address is not None and (tracked := stored_runs.reopen(run.name, run.address, self._access)):
            run.search_tracker(tracked)

    def _search_trackers(self) -> None:
        """Search the configured scopes, then any other scope that a run's note in a store points to."""
        configured = stored_runs.configured_scopes(self._access)
        for handle in configured:
            self._search_scope(handle)
        unlisted = [
            RunNote(run=run.name, address=run.address)
            for run in self.runs.values()
            if run.address and run.address not in self._listed_addresses
            if not any(each.identity.address in self._listed_addresses for each in run.opened)
        ]
        for handle in stored_runs.noted_scopes(unlisted, configured):
            self._search_scope(handle)

    def _search_scope(self, handle: ScopeHandle) -> None:
        with collect_errors(self.problems, f"the runs in {handle.tracker} were not all searched: "):
            scope = open_handle(handle, replace(self._access, many_runs=True))
            for listed in scope.with_attachments():
                self._listed_addresses.add(listed.identity.address)
                with collect_errors(self.problems), suppress(NoSuchRun):
                    tracked = listed.open()
                    if any(map(tracked.is_claim, tracked.labels())):
                        self._search_stores(RunName.of(tracked.identity)).search_tracker(tracked)
            if self._query.subject:
                self.traces += (name for name, _ in scope.traces_about(self._query.subject))
            self.trackers_searched.append(scope.title)

    def _match_within_requests(self) -> None:
        """Match the model calls made during the matching traces, even if they are in another run."""
        requests = {self._query.decision} if self._query.decision else set()
        for run in self.runs.values():
            if run.needs_tracker:
                run.read_own_records(self._settings.known_names())
            requests |= run.requests | run.unsealed_requests
        for run in self.runs.values():
            run.match_within(requests)


def _other_runs_with_its_id(run: RunSearch) -> Iterator[Problem]:
    claimed = {recording for copy in run.copies for recording in copy.location.claims}
    unclaimed = {segment.manifest.recording for segment in run.matching_segments()} - claimed
    if unclaimed and not all(each.has_unique_id for each in run.opened):
        yield Problem("unreachable", f"another run with the id {run.name.id} may hold decisions too: name it")
