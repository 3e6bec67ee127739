"""One copy of a run's capsules, wherever it is kept: the tracker, a store, or an exported file."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Literal, NamedTuple

from pydantic import Field, NonNegativeInt

from tracebench.capsule.crypto.envelope import RunName
from tracebench.capsule.format.manifest import Claim, run_folder
from tracebench.errors import Damaged
from tracebench.store import strict_json
from tracebench.store.blobs import Digest
from tracebench.store.locations import local_store, shared_store
from tracebench.store.objects import Objects
from tracebench.trackers.runs import CLAIM_LABEL, TrackedRun


class SegmentStorage(NamedTuple):
    """Where one recording's ledgers, payloads and blobs are stored."""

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
    """A file beside a run's capsules in a store.

    It gives the tracker's address, so that `erase` can go there too.
    """

    format: Literal["tracebench/run/v1"] = Field("tracebench/run/v1", alias="schema")
    run: RunName
    address: str


class Export(NamedTuple):
    """The exported file that a location is in, and who answers for its list of contents."""

    files: Objects
    signer: str | None = None
    """The key that must be trusted. None if the list is not signed."""
    envelope: str = ""
    """What that key signed: the list, or a manifest that names the key which did."""
    notes: tuple[str, ...] = ()


@dataclass
class Location:
    """One copy of a run's capsules: in the tracker, in a store or in an exported file."""

    run: RunName
    records: Objects
    """Envelopes, tombstones and verdicts."""
    storage: Callable[[str], SegmentStorage]
    """Gives a recording's storage from its id. It raises Damaged or Unreachable."""
    claims: dict[str, Claim] = field(default_factory=dict)
    faults: list[Damaged] = field(default_factory=list)
    export: Export | None = None
    excerpts: Mapping[str, Sequence[Excerpt]] | None = None
    """Set for a file that has only some of the run's decisions. They are listed by their segment's folder."""
    verdicts: list[str] = field(default_factory=list)
    """The verdicts that the run's labels say it has."""
    only: Collection[str] | None = None
    """If set, only these recordings belong to the run. It is needed where two runs may share an id."""


def store_location(store: Objects, run: RunName) -> Location:
    folder = store.below(run_folder(run))
    return Location(run, folder, lambda _: SegmentStorage(folder, store))


def local_location(run: TrackedRun, attached: Location) -> Location:
    """This machine's own copy of a run's capsules."""
    location = store_location(local_store(), attached.run)
    if not run.has_unique_id:
        location.only = {
            *attached.claims,
            *(key.split("/")[1] for key, _ in attached.records.walk("capsules")),
        }
    return location


def tracker_location(run: TrackedRun) -> Location:
    """Return the run's capsules as anyone with only the tracker's address can reach them."""
    records = run.attachments()

    @cache
    def place(store: str | None, holder: str | None) -> SegmentStorage:
        if store:
            shared = shared_store(store)
            return SegmentStorage(shared.below(run_folder(RunName.of(run.identity))), shared)
        held = run.holder(holder) if holder else None
        if held is None:
            why = f"their holder {holder} is gone" if holder else "the run's label for them is gone"
            return SegmentStorage(records, _nowhere(f"the run's blobs ({why})", records))
        return SegmentStorage(records, held.files, held.deleted, held.ends)

    def storage(recording: str) -> SegmentStorage:
        claim = location.claims.get(recording, Claim())
        return place(claim.store, claim.holder)

    location = Location(RunName.of(run.identity), records, storage)
    for name, value in run.labels().items():
        if name.startswith("verdict."):
            location.verdicts.append(name.removeprefix("verdict."))
        elif name.startswith(CLAIM_LABEL):
            try:
                location.claims[name.removeprefix(CLAIM_LABEL)] = strict_json.parse(
                    Claim, value, f"the label {name}"
                )
            except Damaged as error:
                location.faults.append(error)
    return location


def _nowhere(location: str, records: Objects) -> Objects:
    nowhere = records.below("no-holder")
    nowhere.location = location
    return nowhere
