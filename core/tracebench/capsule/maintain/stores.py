"""`store check`, `store gc` and `store size`."""

import shutil
from collections import Counter
from collections.abc import Iterator
from typing import Literal

from pydantic import Field

from tracebench.capsule.crypto.envelope import open_envelope
from tracebench.capsule.crypto.keys import Trust
from tracebench.capsule.format.manifest import ENVELOPE, Context, Manifest
from tracebench.capsule.read.integrity import BlobChecker, check_contents
from tracebench.capsule.read.location import RunNote, store_location
from tracebench.capsule.read.problems import Problem, ProblemReport, problem_of, report_problems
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


def _blobs(store: Objects) -> dict[str, int]:
    found = ((key, key.rpartition("/")[2], size) for key, size in store.walk("blobs"))
    return {digest: size for key, digest, size in found if key == blobs.blob_key(digest)}


def sizes(store: Objects) -> Sizes:
    objects: Counter[str] = Counter()
    held: Counter[str] = Counter()
    for key, size in store.walk():
        kind = {"blobs": "blobs", "spool": "unsealed", "runs": "records"}.get(key.partition("/")[0], "other")
        kind = "payloads" if kind == "records" and key.endswith("payloads.bin") else kind
        objects[kind] += 1
        held[kind] += size
    kinds = ("blobs", "payloads", "records", "unsealed", "other")
    return Sizes(
        store=store.location, sizes={kind: Size(objects=objects[kind], bytes=held[kind]) for kind in kinds}
    )


def check(store: Objects, trust: Trust) -> StoreCheck:
    """Verify every blob and capsule. A damaged blob is not deleted, since it may be the only copy."""
    checker, digests = BlobChecker(), list(_blobs(store))
    problems = checker.blobs(store, digests)
    for digest in digests if problems and isinstance(store, FolderObjects) else ():
        if checker.blobs(store, [digest]) and isinstance(store, FolderObjects):
            Ingest(store).forget(digest)
    folders = {"/".join(key.split("/")[:2]) for key, _ in store.walk("runs") if "/capsules/" in key}
    for key in (f"{folder}/run.json" for folder in sorted(folders)):
        try:
            note = strict_json.parse(RunNote, store.read(key, 1 << 20), store.place(key))
            found = check_contents(store_location(store, note.run), trust, checker)[0].problems
            problems += [problem for problem in found if problem.kind != "untrusted"]
        except FileNotFoundError:
            problems.append(Problem("damaged", f"{store.place(key)}: it is gone"))
        except TraceBenchError as error:
            problems.append(problem_of(error))
    return StoreCheck(
        store=store.location, blobs=len(digests), runs=len(folders), problems=report_problems(problems)
    )


class _References:
    """The blobs that a store's capsules and spools refer to. Each `refresh` reads only what is new."""

    def __init__(self, store: Objects) -> None:
        self._store = store
        self._seen: set[str] = set()
        self.digests: set[str] = set()

    def refresh(self) -> None:
        for tree in self._new_trees():
            if tree not in self._seen:
                self.digests.update(blobs.blobs_of(self._store, tree))
                self._seen.add(tree)

    def _new_trees(self) -> Iterator[str]:
        store = self._store
        # Read spools first. A spool is removed only once its capsule is in place, so neither is missed.
        for key, _ in store.walk("spool"):
            if "/contexts/" in key and key not in self._seen:
                try:
                    data = store.read(key, strict_json.SIZE_LIMIT)
                except FileNotFoundError:
                    continue
                yield from strict_json.parse(Context, data, store.place(key)).trees()
                self._seen.add(key)
        folders = {key.rpartition("/")[0] for key, _ in store.walk("runs") if "/capsules/" in key}
        for key in {f"{folder}/{ENVELOPE}" for folder in folders} - self._seen:
            if store.size(key) is None:
                raise Damaged(f"{store.place(key)}: it is gone")
            yield from open_envelope(
                store.read(key, strict_json.SIZE_LIMIT), Manifest, store.place(key)
            ).predicate.trees()
            self._seen.add(key)


def collect(store: Objects, dry_run: bool) -> Collection:
    """Removes the blobs that nothing refers to. If a reference cannot be read, it stops."""
    candidates, references, removed = _blobs(store), _References(store), []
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
