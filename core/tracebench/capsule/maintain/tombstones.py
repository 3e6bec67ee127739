"""Makes every copy of a run agree with its tombstones: the entries that they name, or their keys, become zeros."""

import io
import time
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import BinaryIO

from tracebench.capsule.format.entry import erase_entries
from tracebench.capsule.format.manifest import PAYLOADS
from tracebench.capsule.read.contents import Contents, Segment
from tracebench.capsule.read.entries import at_positions
from tracebench.capsule.read.problems import Problem, collect_errors
from tracebench.errors import TraceBenchError, Unreachable
from tracebench.store import strict_json
from tracebench.store.locations import local_store
from tracebench.store.objects import Objects

_ATTEMPTS = 8
_WAITS_FOR_AN_UPLOAD = 3

_Spans = list[tuple[int, int]]


def apply_tombstones(copies: Sequence[Contents], new: Mapping[str, bytes] | None = None) -> list[Problem]:
    """Give each copy every trusted tombstone and the `new` ones, then blank what they name and read it back.

    A copy that refuses a tombstone is not blanked, since its entries would look lost. Hold the run's lock.
    """
    problems: list[Problem] = []
    tombstones = dict(new or {})
    by_digest: dict[str, list[Segment]] = {}
    for copy in copies:
        for key, signed in copy.tombstones.items():
            if copy.is_trusted(signed) and key not in tombstones:
                with collect_errors(problems):
                    tombstones[key] = copy.location.records.read(key, strict_json.SIZE_LIMIT)
    for copy in copies:
        with collect_errors(problems):
            for key in tombstones.keys() - copy.tombstones.keys():
                copy.location.records.put(key, tombstones[key])
            copy.read_new_tombstones()
            for key in (new or {}).keys() - copy.tombstones.keys():
                raise Unreachable(f"{copy.location.records.place(key)} was written, but cannot be read back")
        for segment in copy.segments:
            by_digest.setdefault(segment.digest, []).append(segment)
    for copy in copies:
        for digest, segments in by_digest.items():
            if not segments[0].is_encrypted and (positions := _named(copy, digest, trusted_only=True)):
                with collect_errors(problems):
                    _blank(copy, segments, positions)
    for digest, [segment, *_] in by_digest.items():
        if segment.is_encrypted and (
            positions := set().union(*(_named(each, digest, True) for each in copies))
        ):
            with collect_errors(problems):
                segment.key_file().destroy(positions)
    return problems


def _named(copy: Contents, digest: str, trusted_only: bool) -> set[int]:
    return {
        position
        for signed in copy.tombstones.values()
        if copy.is_trusted(signed) or not trusted_only
        for position in signed.predicate.erased.get(digest, ())
    }


def _blank(copy: Contents, segments: list[Segment], positions: set[int]) -> None:
    """Blank one segment's payloads in one copy. `segments` is that segment in each copy that can open it.

    This copy need not be one of them: an attach that was cut off leaves payloads with no manifest.
    """
    segment = segments[0]
    data, key = copy.location.storage(segment.manifest.recording).data, f"{segment.folder}/{PAYLOADS}"
    # The name is fixed, so that a copy left by a kill is found by the next erasure.
    scratch = local_store().path(f"scratch/erasing-{segment.digest}")
    scratch.unlink(missing_ok=True)
    data.remove_leftovers(segment.folder)
    for attempt in range(_ATTEMPTS):
        size = segment.manifest.sizes()[1] if attempt < _WAITS_FOR_AN_UPLOAD else 0
        spans = _spans(segments, positions)
        try:
            if not _holds(data, key, spans, size):
                return
            if not data.edit(key, partial(_erase_spans, spans, size), scratch):
                # We may have put back what another erasure had just blanked. Its tombstone was written first, so it
                # is there now. It counts whoever signed it, since its signer could write to this file as well.
                copy.read_new_tombstones()
                positions |= _named(copy, segment.digest, trusted_only=False)
        except _CutShort:
            time.sleep(0.1)
    raise Unreachable(f"{data.place(key)} still holds an erased decision")


def _spans(segments: list[Segment], positions: Collection[int]) -> _Spans:
    """Return the offset and size of each entry, from the first copy whose ledger can be read."""
    segment, *others = segments
    try:
        return [(each.offset, each.record.entry_size) for each in at_positions(segment, positions)]
    except TraceBenchError:
        if not others:
            raise
        return _spans(others, positions)


class _CutShort(Exception):
    """The error for a payload file that is too short. Another erasure may be halfway through uploading it."""


def _require_size(stream: BinaryIO, size: int) -> None:
    if stream.seek(0, io.SEEK_END) < size:
        raise _CutShort


def _holds(data: Objects, key: str, spans: _Spans, size: int) -> bool:
    try:
        stream = data.open(key)
    except FileNotFoundError:
        return False
    with stream:
        _require_size(stream, size)
        for offset, length in spans:
            stream.seek(offset)
            if any(stream.read(length)):
                return True
    return False


def _erase_spans(spans: _Spans, size: int, stream: BinaryIO) -> None:
    _require_size(stream, size)
    erase_entries(stream, spans)
