"""Lists the runs in a store, and the trackers that a search of everywhere must ask."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from tracebench.capsule.crypto.envelope import RunName, open_envelope
from tracebench.capsule.format.manifest import ENVELOPE, Manifest, segment_folder
from tracebench.capsule.read.location import RunNote
from tracebench.capsule.read.problems import Problem
from tracebench.errors import TraceBenchError, Unreachable
from tracebench.store import strict_json
from tracebench.store.objects import Objects
from tracebench.trackers.interface import AccessOptions, trackers
from tracebench.trackers.runs import TrackedRun
from tracebench.trackers.scope import ScopeHandle

_KEY = re.compile(rf"(runs/[^/]+)/(?:run\.json|capsules/([^/]+)/(\d{{6,12}})/{re.escape(ENVELOPE)})")


def note_in(store: Objects, folder: str) -> RunNote | None:
    key = f"{folder}/run.json"
    with suppress(TraceBenchError, OSError):
        return strict_json.parse(RunNote, store.read(key, 1 << 20), store.place(key))
    return None


@dataclass
class StoredRun:
    """A run's folder in a store."""

    store: Objects
    folder: str
    segments: list[tuple[str, int]] = field(default_factory=list)
    """The recording and the number of each."""

    def name(self, problems: list[Problem]) -> tuple[RunName | None, str | None]:
        """Its name and its tracker's address, from its note. Failing that, its name from one of its manifests."""
        if note := note_in(self.store, self.folder):
            return note.run, note.address
        place = self.store.place(f"{self.folder}/run.json")
        problems.append(
            Problem("unreachable", f"{place} cannot be read, so that run's tracker is unknown: name the run")
        )
        for key in (f"{self.folder}/{segment_folder(*each)}/{ENVELOPE}" for each in self.segments):
            with suppress(TraceBenchError, OSError):
                return open_envelope(
                    self.store.read(key, strict_json.SIZE_LIMIT), Manifest, key
                ).predicate.run, None
        return None, None


def stored_runs(store: Objects) -> list[StoredRun]:
    runs: dict[str, StoredRun] = {}
    for found in filter(None, (_KEY.fullmatch(key) for key, _ in store.walk("runs"))):
        run = runs.setdefault(found[1], StoredRun(store, found[1]))
        if found[2]:
            run.segments.append((found[2], int(found[3])))
    return list(runs.values())


def reopen(name: RunName, address: str, access: AccessOptions) -> TrackedRun | None:
    """None if its tracker says that it is gone."""
    if name.tracker not in trackers():
        raise Unreachable(f"no adapter for the tracker of {name} is installed")
    return trackers()[name.tracker].reopen(name.id, address, access)


def configured_scopes(access: AccessOptions) -> list[ScopeHandle]:
    return [handle for tracker in trackers().values() for handle in tracker.configured_scopes(access)]


def noted_scopes(
    noted: Iterable[tuple[RunName, str]], searched: Collection[ScopeHandle]
) -> Iterator[ScopeHandle]:
    """The scopes around these runs and their addresses."""
    places = dict.fromkeys(
        (name.tracker, address) for name, address in noted if address and name.tracker in trackers()
    )
    handles = dict.fromkeys(trackers()[tracker].scope_containing(address) for tracker, address in places)
    return (handle for handle in handles if handle and handle not in searched)
