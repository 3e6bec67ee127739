"""List the runs in a store, and the trackers that a search of all known places must include."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress

from tracebench.capsule.crypto.envelope import RunName, open_envelope
from tracebench.capsule.format.manifest import ENVELOPE, Manifest, segment_folder
from tracebench.capsule.read.location import RunNote, read_run_note
from tracebench.capsule.read.problems import Problem
from tracebench.errors import TraceBenchError, Unreachable
from tracebench.store import strict_json
from tracebench.store.objects import Objects
from tracebench.trackers.interface import AccessOptions, trackers
from tracebench.trackers.runs import TrackedRun
from tracebench.trackers.scope import ScopeHandle

_KEY = re.compile(rf"(runs/[^/]+)/(?:run\.json|capsules/([^/]+)/(\d{{6,12}})/{re.escape(ENVELOPE)})")


SegmentId = tuple[str, int]
"""A recording's id and the number of one of its segments."""


def note_in(store: Objects, folder: str) -> RunNote | None:
    with suppress(TraceBenchError, OSError):
        return read_run_note(store, folder)
    return None


def run_folders(store: Objects) -> dict[str, list[SegmentId]]:
    """Return the folder of each run in a store, with its segments."""
    folders: dict[str, list[SegmentId]] = {}
    for match in filter(None, (_KEY.fullmatch(key) for key, _ in store.walk("runs"))):
        segments = folders.setdefault(match[1], [])
        if match[2]:
            segments.append((match[2], int(match[3])))
    return folders


def identify(
    store: Objects, folder: str, segments: list[SegmentId], problems: list[Problem]
) -> RunNote | None:
    """Read a run folder's note. If that fails, take the run's name from a manifest, with no address."""
    if note := note_in(store, folder):
        return note
    place = store.place(f"{folder}/run.json")
    message = f"{place} cannot be read, so that run's tracker is unknown: name the run"
    problems.append(Problem("unreachable", message))
    for key in (f"{folder}/{segment_folder(*each)}/{ENVELOPE}" for each in segments):
        with suppress(TraceBenchError, OSError):
            manifest = open_envelope(store.read(key, strict_json.SIZE_LIMIT), Manifest, key).predicate
            return RunNote(run=manifest.run, address="")
    return None


def reopen(name: RunName, address: str, access: AccessOptions) -> TrackedRun | None:
    """Open a run in its tracker. Return None if the tracker says that the run is gone."""
    if name.tracker not in trackers():
        raise Unreachable(f"no adapter for the tracker of {name} is installed")
    return trackers()[name.tracker].reopen(name.id, address, access)


def configured_scopes(access: AccessOptions) -> list[ScopeHandle]:
    return [handle for tracker in trackers().values() for handle in tracker.configured_scopes(access)]


def noted_scopes(notes: Iterable[RunNote], searched: Collection[ScopeHandle]) -> list[ScopeHandle]:
    """Return the scopes that contain these runs, except those already searched."""
    places = dict.fromkeys((each.run.tracker, each.address) for each in notes if each.address)
    handles = (trackers()[name].scope_containing(address) for name, address in places if name in trackers())
    return [handle for handle in dict.fromkeys(handles) if handle and handle not in searched]
