"""Check a store, measure it, and collect its garbage: `tracebench store check`, `size` and `gc`."""

import shutil
from collections import Counter
from collections.abc import Iterable
from typing import Literal

from pydantic import Field

from tracebench.capsule.crypto.envelope import open_envelope
from tracebench.capsule.crypto.keys import Trust
from tracebench.capsule.format.manifest import ENVELOPE, Context, Manifest
from tracebench.capsule.read.integrity import BlobChecker, check_contents
from tracebench.capsule.read.location import read_run_note, store_location
from tracebench.capsule.read.problems import (
    Problem,
    ProblemReport,
    problem_of,
    report_problems,
    without_untrusted,
)
from tracebench.errors import Damaged, TraceBenchError
from tracebench.store import blobs, locks, strict_json
from tracebench.store.folder import FolderObjects
from tracebench.store.ingest import Ingest
from tracebench.store.objects import Objects


class StoreCheck(strict_json.Document):
    """The result of `tracebench store check`."""

    format: Literal["tracebench/store-check/v1"] = Field("tracebench/store-check/v1", alias="schema")
    store: str
    blobs: int
    runs: int
    problems: list[ProblemReport]


class Collection(strict_json.Document):
    """The result of `tracebench store gc`: the number and total size of the blobs removed."""

    format: Literal["tracebench/store-gc/v1"] = Field("tracebench/store-gc/v1", alias="schema")
    store: str
    dry_run: bool
    blobs: int
    bytes: int


class Size(strict_json.Document):
    """The number and total size of a store's objects of one kind."""

    objects: int
    bytes: int


class Sizes(strict_json.Document):
    """The result of `tracebench store size`."""

    format: Literal["tracebench/store-size/v1"] = Field("tracebench/store-size/v1", alias="schema")
    store: str
    sizes: dict[str, Size]


def _blob_sizes(store: Objects) -> dict[str, int]:
    files = ((key, key.rpartition("/")[2], size) for key, size in store.walk("blobs"))
    return {digest: size for key, digest, size in files if key == blobs.blob_key(digest)}


def sizes(store: Objects) -> Sizes:
    objects: Counter[str] = Counter()
    total_bytes: Counter[str] = Counter()
    for key, size in store.walk():
        kind = {"blobs": "blobs", "spool": "unsealed", "runs": "records"}.get(key.partition("/")[0], "other")
        kind = "payloads" if kind == "records" and key.endswith("payloads.bin") else kind
        objects[kind] += 1
        total_bytes[kind] += size
    kinds = ("blobs", "payloads", "records", "unsealed", "other")
    by_kind = {kind: Size(objects=objects[kind], bytes=total_bytes[kind]) for kind in kinds}
    return Sizes(store=store.location, sizes=by_kind)


def check(store: Objects, trust: Trust) -> StoreCheck:
    """Verify every blob and capsule. A damaged blob is not deleted, since it may be the only copy."""
    checker, digests = BlobChecker(), list(_blob_sizes(store))
    problems = checker.blobs(store, digests)
    if problems and isinstance(store, FolderObjects):
        for digest in digests:
            if checker.blobs(store, [digest]):
                Ingest(store).forget(digest)
    folders = {"/".join(key.split("/")[:2]) for key, _ in store.walk("runs") if "/capsules/" in key}
    for folder in sorted(folders):
        try:
            location = store_location(store, read_run_note(store, folder).run)
            problems += without_untrusted(check_contents(location, trust, checker)[0].problems)
        except FileNotFoundError:
            problems.append(Problem("damaged", f"{store.place(f'{folder}/run.json')}: it is gone"))
        except TraceBenchError as error:
            problems.append(problem_of(error))
    return StoreCheck(
        store=store.location, blobs=len(digests), runs=len(folders), problems=report_problems(problems)
    )


class _References:
    """The blobs that a store's capsules and spools refer to. Each `refresh` reads only the new files."""

    def __init__(self, store: Objects) -> None:
        self._store = store
        self._visited: set[str] = set()
        self.digests: set[str] = set()

    def _add(self, key: str, trees: Iterable[str]) -> None:
        for tree in trees:
            if tree not in self._visited:
                self.digests.update(blobs.blobs_of(self._store, tree))
                self._visited.add(tree)
        self._visited.add(key)

    def refresh(self) -> None:
        store = self._store
        # Read spools first. A spool is removed only once its capsule is in place, so neither is missed.
        for key, _ in store.walk("spool"):
            if "/contexts/" in key and key not in self._visited:
                try:
                    data = store.read(key, strict_json.SIZE_LIMIT)
                except FileNotFoundError:
                    continue
                self._add(key, strict_json.parse(Context, data, store.place(key)).trees())
        folders = {key.rpartition("/")[0] for key, _ in store.walk("runs") if "/capsules/" in key}
        for key in {f"{folder}/{ENVELOPE}" for folder in folders} - self._visited:
            if store.size(key) is None:
                raise Damaged(f"{store.place(key)}: it is gone")
            signed = open_envelope(store.read(key, strict_json.SIZE_LIMIT), Manifest, store.place(key))
            self._add(key, signed.predicate.trees())


def collect(store: Objects, dry_run: bool) -> Collection:
    """Remove the blobs that nothing refers to. Stop if a manifest or a context cannot be read."""
    candidates, references, removed = _blob_sizes(store), _References(store), []
    if dry_run:
        references.refresh()
        removed = [size for digest, size in candidates.items() if digest not in references.digests]
        candidates = {}
    is_done = dry_run
    while not is_done:
        with locks.collecting(store) as has_time:
            references.refresh()
            while candidates and has_time():
                digest, size = candidates.popitem()
                if digest not in references.digests:
                    store.delete(blobs.blob_key(digest))
                    removed.append(size)
            is_done = not candidates
            if is_done and has_time() and isinstance(store, FolderObjects):
                shutil.rmtree(store.path("scratch"), ignore_errors=True)
    return Collection(store=store.location, dry_run=dry_run, blobs=len(removed), bytes=sum(removed))
