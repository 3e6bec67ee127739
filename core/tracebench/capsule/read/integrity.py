"""Check every byte of a run's capsules against the signed digests."""

import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain

from tracebench.capsule.crypto.keys import Trust
from tracebench.capsule.read.archive import Archive
from tracebench.capsule.read.contents import Contents, Segment, read_contents
from tracebench.capsule.read.entries import scan
from tracebench.capsule.read.export_index import INDEX
from tracebench.capsule.read.location import Location
from tracebench.capsule.read.problems import Problem, problem_of
from tracebench.errors import TraceBenchError
from tracebench.process.parallel import parallel_map
from tracebench.store import blobs
from tracebench.store.dependencies import Memo
from tracebench.store.objects import Objects

_FAULTS_LISTED = 20


class BlobChecker:
    """Checks blobs against their digests, and caches the results so that each copy is hashed once."""

    def __init__(self, remembers: int | None = None) -> None:
        """`remembers` limits the number of cached results. When it is set, `count` stays 0."""
        self._memo = Memo(remembers or sys.maxsize)
        self._digests: set[str] | None = None if remembers else set()

    @property
    def count(self) -> int:
        return len(self._digests or ())

    def _cached(self, key: tuple[str, ...], check: Callable[[], list[Problem]]) -> list[Problem]:
        def is_final(problems: list[Problem]) -> bool:
            """With a limited cache, as in a long fleet audit, do not cache a failure to reach a store."""
            return self._digests is not None or all(each.kind == "damaged" for each in problems)

        return self._memo.get(key, check, is_final)

    def tree(self, place: Objects, tree: str) -> list[Problem]:
        def check() -> list[Problem]:
            try:
                return self.blobs(place, blobs.blobs_of(place, tree)[:-1])
            except TraceBenchError as error:
                return [problem_of(error)]

        return self._cached(("tree", place.location, tree), check)

    def blobs(self, place: Objects, digests: Sequence[str]) -> list[Problem]:
        def check(digest: str) -> list[Problem]:
            return self._cached((place.location, digest), partial(_blob_problems, place, digest))

        if self._digests is not None:
            self._digests.update(digests)
        return list(chain.from_iterable(parallel_map(check, digests, min(8, os.cpu_count() or 1))))


def _blob_problems(place: Objects, digest: str) -> list[Problem]:
    try:
        blobs.check_blob(place, digest)
    except TraceBenchError as error:
        return [problem_of(error)]
    return []


def check_segment(contents: Contents, segment: Segment, checker: BlobChecker) -> int:
    """Check a segment's entries and blobs into `contents.problems`. Return the number of erased decisions."""
    trees = dict.fromkeys(segment.manifest.trees() if segment.excerpts is None else ())
    erased = faults = 0
    with contents.collect_errors():
        for entry in scan(segment, decrypt=bool(segment.location.export)):
            erased += entry.erased
            faults += bool(entry.fault)
            if entry.fault and faults <= _FAULTS_LISTED:
                contents.problems.append(Problem("damaged", entry.fault))
            if segment.excerpts:
                trees |= dict.fromkeys(segment.manifest.contexts[entry.record.context].trees())
    if faults > _FAULTS_LISTED:
        message = f"{segment.folder}: {faults:,} payloads in all are damaged"
        contents.problems.append(Problem("damaged", message))
    with contents.collect_errors():
        for tree in trees:
            contents.problems += checker.tree(segment.storage().blobs, tree)
    return erased


def check_contents(location: Location, trust: Trust, checker: BlobChecker) -> tuple[Contents, int]:
    """Read and check one location. Return its contents and the number of erased decisions."""
    contents = read_contents(location, trust)
    return contents, sum(check_segment(contents, segment, checker) for segment in contents.segments)


def check_all(
    locations: Sequence[Location], trust: Trust, checker: BlobChecker
) -> tuple[list[Contents], int]:
    """Check a target's runs and their timestamps. An exported file must have no unaccounted entries."""
    checked = [check_contents(location, trust, checker) for location in locations]
    runs, export = [contents for contents, _ in checked], locations[0].export
    for contents in runs:
        for key in contents.envelopes():
            contents.stamp(key)
    if export and isinstance(export.files, Archive):
        if export.signer:
            runs[0].stamp(INDEX, export.files)
        if all(each.kind == "untrusted" for contents in runs for each in contents.problems):
            with runs[0].collect_errors():
                export.files.require_all_read()
    return runs, sum(erased for _, erased in checked)
