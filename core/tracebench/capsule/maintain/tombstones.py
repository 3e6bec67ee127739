"""Apply a run's tombstones to all its copies, by overwriting the erased entries or their keys with zeros."""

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
_ATTEMPTS_AWAITING_UPLOAD = 3

_ByteRanges = list[tuple[int, int]]


def apply_tombstones(copies: Sequence[Contents], new: Mapping[str, bytes] | None = None) -> list[Problem]:
    """Write the trusted and the `new` tombstones to each copy, then blank the erased entries and read them
    back.

    A copy that refuses a tombstone is not blanked, since its entries would look lost. The caller must hold
    the run's lock.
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
            positions = _erased_positions(copy, digest, trusted_only=True)
            if positions and not segments[0].is_encrypted:
                with collect_errors(problems):
                    _blank(copy, segments, positions)
    for digest, [segment, *_] in by_digest.items():
        positions = {each for copy in copies for each in _erased_positions(copy, digest, trusted_only=True)}
        if segment.is_encrypted and positions:
            with collect_errors(problems):
                segment.key_file().erase_keys(positions)
    return problems


def _erased_positions(copy: Contents, digest: str, trusted_only: bool) -> set[int]:
    tombstones = (each for each in copy.tombstones.values() if copy.is_trusted(each) or not trusted_only)
    return {position for each in tombstones for position in each.predicate.erased.get(digest, ())}


def _blank(copy: Contents, segments: list[Segment], positions: set[int]) -> None:
    """Blank one segment's erased payloads in one copy.

    `segments` has that segment from each copy that can open it. This copy may not be among them, since an
    interrupted upload leaves payloads with no manifest.
    """
    segment = segments[0]
    data, key = copy.location.storage(segment.manifest.recording).data, f"{segment.folder}/{PAYLOADS}"
    # The name is fixed, so that the next erasure finds the scratch file of a killed process.
    scratch = local_store().path(f"scratch/erasing-{segment.digest}")
    scratch.unlink(missing_ok=True)
    data.remove_leftovers(segment.folder)
    for attempt in range(_ATTEMPTS):
        size = segment.manifest.sizes()[1] if attempt < _ATTEMPTS_AWAITING_UPLOAD else 0
        ranges = _byte_ranges(segments, positions)
        try:
            if not _has_data(data, key, ranges, size):
                return
            if not data.edit(key, partial(_erase_ranges, ranges, size), scratch):
                # Our write may have restored entries that a concurrent erasure had just blanked. That erasure wrote
                # its tombstone first, so read it. Any signer counts, since that signer could write this file too.
                copy.read_new_tombstones()
                positions |= _erased_positions(copy, segment.digest, trusted_only=False)
        except _Truncated:
            time.sleep(0.1)
    raise Unreachable(f"{data.place(key)} still holds an erased decision")


def _byte_ranges(segments: list[Segment], positions: Collection[int]) -> _ByteRanges:
    """Return the offset and size of each entry, from the first copy whose ledger can be read."""
    segment, *others = segments
    try:
        return [(each.offset, each.record.entry_size) for each in at_positions(segment, positions)]
    except TraceBenchError:
        if not others:
            raise
        return _byte_ranges(others, positions)


class _Truncated(Exception):
    """The error for a payload file that is too short. Another erasure may be halfway through uploading it."""


def _require_size(stream: BinaryIO, size: int) -> None:
    if stream.seek(0, io.SEEK_END) < size:
        raise _Truncated


def _has_data(data: Objects, key: str, ranges: _ByteRanges, size: int) -> bool:
    try:
        stream = data.open(key)
    except FileNotFoundError:
        return False
    with stream:
        _require_size(stream, size)
        for offset, length in ranges:
            stream.seek(offset)
            if any(stream.read(length)):
                return True
    return False


def _erase_ranges(ranges: _ByteRanges, size: int, stream: BinaryIO) -> None:
    _require_size(stream, size)
    erase_entries(stream, ranges)
