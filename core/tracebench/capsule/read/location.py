"""One copy of a run's capsules, wherever it is kept: the tracker, a store, or an exported file."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cache
from typing import Literal, NamedTuple

from pydantic import Field, NonNegativeInt

from tracebench.capsule.crypto.envelope import RunName
from tracebench.capsule.format.manifest import Claim, run_folder
from tracebench.errors import Damaged
from tracebench.evidence.interface import TrackedRun
from tracebench.store import strict_json
from tracebench.store.blobs import Digest
from tracebench.store.objects import Objects
from tracebench.store.opening import local_store, shared_store

CLAIM_LABEL = "capsule."


class Holding(NamedTuple):
    data: Objects
    """Ledgers and payloads."""
    blobs: Objects
    blobs_collectable: bool = False
    blobs_end: int | None = None


class Excerpt(strict_json.Document):
    """One decision, with the proof that it is in a capsule."""

    position: NonNegativeInt
    line: str
    proof: list[Digest]


class RunNote(strict_json.Document):
    """Beside a run's capsules in a store: where its tracker is, so that erasure can follow."""

    format: Literal["tracebench/run/v1"] = Field("tracebench/run/v1", alias="schema")
    run: RunName
    address: str


@dataclass
class Shelf:
    run: RunName
    records: Objects
    """Envelopes, tombstones and verdicts."""
    holding: Callable[[str], Holding]
    """For a recording. Raises Damaged or Unreachable."""
    claims: dict[str, Claim] = field(default_factory=dict)
    faults: list[Damaged] = field(default_factory=list)
    excerpt: Excerpt | None = None
    verdicts: list[str] = field(default_factory=list)
    """The verdicts that the run's labels say it has."""
    only: Collection[str] | None = None
    """The recordings that are this run's, where another run may have the same id."""


def name_of(run: TrackedRun) -> RunName:
    return RunName(tracker=run.identity.tracker, id=run.identity.id)


def store_shelf(store: Objects, run: RunName) -> Shelf:
    folder = store.below(run_folder(run))
    return Shelf(run, folder, lambda _: Holding(folder, store))


def local_shelf(run: TrackedRun, attached: Shelf) -> Shelf:
    """This machine's own copy of a run's capsules."""
    shelf = store_shelf(local_store(), attached.run)
    if not run.has_unique_id:
        shelf.only = {*attached.claims, *(key.split("/")[1] for key, _ in attached.records.walk("capsules"))}
    return shelf


def tracker_shelf(run: TrackedRun) -> Shelf:
    """What someone who has only the tracker's address can reach."""
    records = run.attachments()

    @cache
    def place(store: str | None, holder: str | None) -> Holding:
        if store:
            shared = shared_store(store)
            return Holding(shared.below(run_folder(name_of(run))), shared)
        held = run.holder(holder) if holder else None
        if held is None:
            why = f"their holder {holder} is gone" if holder else "the run's label for them is gone"
            return Holding(records, _nowhere(f"the run's blobs ({why})", records))
        return Holding(records, held.files, held.deleted, held.ends)

    def holding(recording: str) -> Holding:
        claim = shelf.claims.get(recording, Claim())
        return place(claim.store, claim.holder)

    shelf = Shelf(name_of(run), records, holding)
    for name, value in run.labels().items():
        if name.startswith("verdict."):
            shelf.verdicts.append(name.removeprefix("verdict."))
        elif name.startswith(CLAIM_LABEL):
            try:
                shelf.claims[name.removeprefix(CLAIM_LABEL)] = strict_json.parse(
                    Claim, value, f"the label {name}"
                )
            except Damaged as error:
                shelf.faults.append(error)
    return shelf


def _nowhere(location: str, records: Objects) -> Objects:
    nowhere = records.below("no-holder")
    nowhere.location = location
    return nowhere
