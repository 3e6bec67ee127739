"""Describe the copies of a run that an erasure from this machine cannot change."""

from collections.abc import Iterator, Sequence

from tracebench.capsule.format.manifest import PAYLOADS, run_folder
from tracebench.capsule.maintain.erasure_search import RunSearch
from tracebench.capsule.read.contents import Segment
from tracebench.capsule.read.key_store import KeyFile
from tracebench.capsule.read.problems import collect_errors
from tracebench.store.locations import local_store


def _was_recorded_here(run: RunSearch, recording: str) -> bool:
    places = (f"{run_folder(run.name)}/capsules/{recording}", f"spool/{recording}")
    return any(local_store().path(each).is_dir() for each in places)


def other_machines(run: RunSearch, segments: Sequence[Segment]) -> Iterator[str]:
    if not all(each.is_encrypted or _was_recorded_here(run, each.manifest.recording) for each in segments):
        yield f"the local store of the machine that recorded {run.name}: run `tracebench erase` there too"


def old_versions(run: RunSearch, segments: Sequence[Segment]) -> list[str]:
    copies: list[str] = []
    for segment in segments:
        with collect_errors(run.problems):
            if segment.is_encrypted:  # Old copies of its payloads are useless without their keys.
                copies += old_keys(segment.key_file())
                continue
            data, key = segment.storage().data, f"{segment.folder}/{PAYLOADS}"
            if data.size(key) is not None and data.is_versioned(key):
                copies.append(f"the old versions of {data.place(key)}, which its bucket keeps: delete them")
    return copies


def old_keys(file: KeyFile) -> Iterator[str]:
    if file.is_versioned():
        yield f"the old versions of {file.place}, which hold its keys: delete them, and turn the bucket's versioning off"


def open_elsewhere(run: RunSearch) -> Iterator[str]:
    """Name the open recordings of other machines, whose latest decisions are in no capsule yet."""
    finished = {segment.manifest.recording for segment in run.segments() if segment.manifest.final}
    for recording in sorted({each for copy in run.copies for each in copy.unfinished} - finished):
        if not _was_recorded_here(run, recording):
            yield (
                f"recording {recording} of {run.name} is still open on another machine, and its unsealed decisions "
                "were not searched: run `tracebench erase` there too"
            )


def exports_and_traces(run: RunSearch) -> list[str]:
    """Name the exported files, and the tracker's own traces and tables."""
    exports, copies = local_store().below(f"{run_folder(run.name)}/exports"), []
    with collect_errors(run.problems):
        for key, _ in exports.walk():
            path = exports.read(key, 1 << 16).decode(errors="replace")
            copies.append(f"the export {path}, and any copy of it")
    records = [entry.record for entry in run.matches.values()]
    origins = [each.origin or each.within for each in records] + sorted(run.unsealed_requests)
    copies += (f"the tracker's own {origin} of {run.name}" for origin in dict.fromkeys(origins) if origin)
    if run.has_own_records and not all(origins):
        copies.append(f"the traces or tables that {run.name} logged itself, which may hold the same data")
    return copies
