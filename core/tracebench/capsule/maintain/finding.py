"""Finds the runs that an erasure must search, and every copy of each: in the stores, then in the trackers."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from tracebench.capsule.crypto import keys
from tracebench.capsule.crypto.envelope import RunName, open_envelope
from tracebench.capsule.format.manifest import ENVELOPE, Manifest, run_folder
from tracebench.capsule.maintain.blanking import noting
from tracebench.capsule.maintain.searching import RunSearch
from tracebench.capsule.read.contents import Problem, problem_of
from tracebench.capsule.read.decisions import Query
from tracebench.capsule.read.location import CLAIM_LABEL, RunNote, name_of, store_location
from tracebench.capsule.write.sealing import seal_spool
from tracebench.capsule.write.spool import spools, unreadable_spools
from tracebench.config import Settings
from tracebench.errors import NoSuchRun, TraceBenchError
from tracebench.evidence.interface import Access, open_handle, trackers
from tracebench.evidence.runs import TrackedRun
from tracebench.evidence.scope import Handle
from tracebench.store import strict_json
from tracebench.store.objects import Objects
from tracebench.store.opening import local_store

PENDING = "erasure-pending"
"""The file in a run's local folder that says that an erasure has not reached every copy."""


class Finder:
    """The search of one erasure. A place that cannot be searched becomes a problem, and the search goes on."""

    def __init__(self, query: Query, stores: Sequence[Objects], settings: Settings, dry_run: bool) -> None:
        """The first of `stores` is the local one."""
        self._query, self._stores, self._settings, self._dry_run = query, stores, settings, dry_run
        self._access = Access(settings.tracking_uri, write=not dry_run, own_process=True)
        self._trust = keys.load_trust()
        self._spools = list(spools(local_store()))
        self._listed_addresses: set[str] = set()
        self.runs: dict[RunName, RunSearch] = {}
        self.trackers_searched: list[str] = []
        self.problems = [
            Problem("unreachable", f"{folder} holds unsealed decisions, but does not say of which run")
            for folder in unreadable_spools(local_store())
        ]

    def search_named(self, named: Sequence[TrackedRun]) -> None:
        for tracked in named:
            run = self._search_stores(name_of(tracked))
            with noting(run.problems):
                run.search_tracker(tracked)
            if not tracked.has_unique_id and run.address not in (None, tracked.identity.address):
                with suppress(TraceBenchError):  # The original is often removed once it has been uploaded.
                    self._reopen(run)
        self._match_within_requests()

    def search_everywhere(self) -> None:
        for store in self._stores:
            with noting(self.problems):
                for name in self._runs_in(store):
                    self._search_stores(name)
        for spool in self._spools:
            self._search_stores(spool.run)
        for run in self.runs.values():
            if run.needs_tracker:
                with noting(run.problems):
                    self._reopen(run)
        for handle in self._scopes():
            self._search_scope(handle)
        self._match_within_requests()
        for run in self.runs.values():
            run.problems += _other_runs_with_its_id(run)

    def _runs_in(self, store: Objects) -> Iterator[RunName]:
        """Name each run in a store from its note, or failing that from one of its manifests."""
        manifests: dict[str, list[str]] = {}
        for key, _ in store.walk("runs"):
            folder = "/".join(key.split("/")[:2])
            if key.endswith(f"/{ENVELOPE}"):
                manifests.setdefault(folder, []).append(key)
            elif key == f"{folder}/run.json":
                manifests.setdefault(folder, [])
        for folder, envelopes in manifests.items():
            if note := self._note(store, folder, is_expected=True):
                yield note.run
                continue
            for key in envelopes:
                with suppress(TraceBenchError, OSError):
                    yield open_envelope(store.read(key, strict_json.SIZE_LIMIT), Manifest, key).predicate.run
                    break

    def _note(self, store: Objects, folder: str, is_expected: bool = False) -> RunNote | None:
        key = f"{folder}/run.json"
        try:
            return strict_json.parse(RunNote, store.read(key, 1 << 20), store.place(key))
        except (TraceBenchError, OSError):
            if is_expected:
                message = f"{store.place(key)} cannot be read, so that run's tracker is unknown: name the run"
                self.problems.append(Problem("unreachable", message))
            return None

    def _search_stores(self, name: RunName) -> RunSearch:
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
            if note := self._note(store, run_folder(name)):
                run.address = note.address
            with noting(run.problems):
                run.search(store_location(store, name))
        with noting(run.problems):
            run.is_unfinished |= local_store().size(f"{run_folder(name)}/{PENDING}") is not None
        return run

    def _reopen(self, run: RunSearch) -> None:
        if run.address is None:
            return
        if run.name.tracker not in trackers():
            run.problems.append(
                Problem("unreachable", f"no adapter for the tracker of {run.name} is installed")
            )
        elif tracked := trackers()[run.name.tracker].reopen(run.name.id, run.address, self._access):
            run.search_tracker(tracked)

    def _scopes(self) -> Iterator[Handle]:
        """Yield the configured scopes, then those that the stores' notes point to and that these did not cover."""
        configured = [
            handle for tracker in trackers().values() for handle in tracker.configured(self._access)
        ]
        yield from configured
        noted = (
            trackers()[run.name.tracker].around(run.address)
            for run in self.runs.values()
            if run.address and run.name.tracker in trackers() and run.address not in self._listed_addresses
            if not any(each.identity.address in self._listed_addresses for each in run.opened)
        )
        yield from [handle for handle in dict.fromkeys(noted) if handle and handle not in configured]

    def _search_scope(self, handle: Handle) -> None:
        try:
            scope = open_handle(handle, replace(self._access, patient=True))
            for listed in scope.with_attachments():
                self._listed_addresses.add(listed.identity.address)
                with noting(self.problems), suppress(NoSuchRun):
                    tracked = listed.open()
                    if any(label.startswith(CLAIM_LABEL) for label in tracked.labels()):
                        self._search_stores(name_of(tracked)).search_tracker(tracked)
        except (TraceBenchError, OSError) as error:
            message = f"the runs in {handle.tracker} were not all searched: {problem_of(error).message}"
            self.problems.append(Problem("unreachable", message))
        else:
            self.trackers_searched.append(scope.title)

    def _match_within_requests(self) -> None:
        """A trace may be linked to another run than the model calls within it, so this looks across all runs."""
        requests = {self._query.decision} if self._query.decision else set()
        for run in self.runs.values():
            if run.needs_tracker:
                run.read_own_records(self._settings.known_names())
            requests |= run.requests | run.unsealed_requests
        for run in self.runs.values():
            run.match_within(requests)


def _other_runs_with_its_id(run: RunSearch) -> Iterator[Problem]:
    claimed = {recording for copy in run.copies for recording in copy.location.claims}
    if any(not each.has_unique_id for each in run.opened) and any(
        segment.manifest.recording not in claimed for segment in run.matching_segments()
    ):
        yield Problem("unreachable", f"another run with the id {run.name.id} may hold decisions too: name it")
