"""Check every byte of a run's capsules against the signed digests."""

import os
import sys
from collections.abc import Callable, Sequence
from functools import partial

from tracebench.capsule.crypto.keys import Trust
from tracebench.capsule.read.archive import Archive
from tracebench.capsule.read.contents import Contents, Segment, read_contents
from tracebench.capsule.read.entries import scan
from tracebench.capsule.read.export_index import INDEX
from tracebench.capsule.read.location import Location
from tracebench.capsule.read.problems import (
    Problem,
    problem_of,
)
from tracebench.errors import TraceBenchError
from tracebench.process.parallel import parallel_map
from tracebench.store import blobs
from tracebench.store.dependencies import Memo
from tracebench.store.objects import Objects

_PROBLEMS_SHOWN = 20


class BlobChecker:
    """Checks blobs against their digests, and caches the results so that each copy is hashed once."""

    def __init__(self, remembers: int | None = None) -> None:
        """`remembers` limits the size of the cache. When it is set, `count` stays 0."""
        self._memo = Memo(remembers or sys.maxsize)
        self._seen: set[str] | None = None if remembers else set()

    @property
    def count(self) -> int:
        return len(self._seen or ())

    def _once(self, key: tuple[str, ...], check: Callable[[], list[Problem]]) -> list[Problem]:
        def is_final(found: list[Problem]) -> bool:
            """With a limited cache, as in a long pass, do not cache a failure to reach a place."""
            return self._seen is not None or all(each.kind == "damaged" for each in found)

        return self._memo.get(key, check, is_final)

    def tree(self, place: Objects, tree: str) -> list[Problem]:
        def check() -> list[Problem]:
            try:
                return self.blobs(place, blobs.blobs_of(place, tree)[:-1])
            except TraceBenchError as error:
                return [problem_of(error)]

        return self._once(("tree", place.location, tree), check)

    def blobs(self, place: Objects, digests: Sequence[str]) -> list[Problem]:
        def check(digest: str) -> list[Problem]:
            return self._once((place.location, digest), partial(_blob_problems, place, digest))

        if self._seen is not None:
            self._seen.update(digests)
        return [
            problem
            for found in parallel_map(check, digests, min(8, os.cpu_count() or 1))
            for problem in found
        ]


def _blob_problems(place: Objects, digest: str) -> list[Problem]:
    try:
        blobs.check_blob(place, digest)
    except TraceBenchError as error:
        return [problem_of(error)]
    return []


def check_segment(contents: Contents, segment: Segment, checker: BlobChecker) -> int:
    """Adds what is wrong to `contents.problems`, and returns how many of its decisions are erased."""
    trees, erased, faults = (
        {} if segment.excerpts is not None else dict.fromkeys(segment.manifest.trees()),
        0,
        0,
    )
    with contents.collect_errors():
        for entry in scan(segment, decrypt=bool(segment.location.export)):
            erased += entry.erased
            if entry.fault and (faults := faults + 1) <= _PROBLEMS_SHOWN:
                contents.problems.append(Problem("damaged", entry.fault))
            if segment.excerpts:
                trees |= dict.fromkeys(segment.manifest.contexts[entry.record.context].trees())
    if faults > _PROBLEMS_SHOWN:
        contents.problems.append(
            Problem("damaged", f"{segment.folder}: {faults:,} payloads in all are damaged")
        )
    with contents.collect_errors():
        for tree in trees:
            contents.problems += checker.tree(segment.storage().blobs, tree)
    return erased


def check_contents(location: Location, trust: Trust, checker: BlobChecker) -> tuple[Contents, int]:
    contents = read_contents(location, trust)
    return contents, sum(check_segment(contents, segment, checker) for segment in contents.segments)


def check_all(
    locations: Sequence[Location], trust: Trust, checker: BlobChecker
) -> tuple[list[Contents], int]:
    """Check the runs of one target, with their stamps. In an exported file, nothing may be left over."""
    checked = [check_contents(location, trust, checker) for location in locations]
    every, export = [contents for contents, _ in checked], locations[0].export
    for contents in every:
        for key in contents.envelopes():
            contents.stamp(key)
    if export and isinstance(export.files, Archive):
        if export.signer:
            every[0].stamp(INDEX, export.files)
        if all(each.kind == "untrusted" for contents in every for each in contents.problems):
            with every[0].collect_errors():
                export.files.require_all_read()
    return every, sum(erased for _, erased in checked)
