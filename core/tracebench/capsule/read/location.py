"""One copy of a run's capsules: in the tracker, in a store or in an exported file."""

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
from tracebench.trackers.runs import CLAIM_LABEL, UNTRIED_LABEL, TrackedRun


class SegmentStorage(NamedTuple):
    """Where one recording's ledgers, payloads and blobs are stored."""

    data: Objects
    """Ledgers and payloads."""
    blobs: Objects
    blobs_collectable: bool = False
    """The run or artifact that holds the blobs is deleted, and may be garbage-collected."""
    blobs_end: int | None = None


class Excerpt(strict_json.Document):
    """One decision's ledger line, with the Merkle proof that it is in a segment."""

    position: NonNegativeInt
    line: str
    proof: list[Digest]


class RunNote(strict_json.Document):
    """The `run.json` beside a run's capsules in a store. It has the tracker's address, for `erase`."""

    format: Literal["tracebench/run/v1"] = Field("tracebench/run/v1", alias="schema")
    run: RunName
    address: str


def read_run_note(store: Objects, folder: str) -> RunNote:
    key = f"{folder}/run.json"
    return strict_json.parse(RunNote, store.read(key, 1 << 20), store.place(key))


class Export(NamedTuple):
    """The exported file that contains a location, and the signer of that file's index."""

    files: Objects
    signer: str | None = None
    """The key that must be trusted. None if the index is not signed."""
    envelope: str = ""
    """The envelope that `signer` signed: the index, or a manifest that names the index's key."""
    notes: tuple[str, ...] = ()


@dataclass
class Location:
    """The places that hold one copy of a run's capsules, and the run's labels about them."""

    run: RunName
    records: Objects
    """Envelopes, tombstones and verdicts."""
    storage: Callable[[str], SegmentStorage]
    """Return a recording's storage, given its id. Raises Damaged or Unreachable."""
    claims: dict[str, Claim] = field(default_factory=dict)
    faults: list[Damaged] = field(default_factory=list)
    """The errors from claim labels that could not be parsed."""
    export: Export | None = None
    excerpts: Mapping[str, Sequence[Excerpt]] | None = None
    """For a file that has only some of the run's decisions: those decisions, by their segment's folder."""
    verdicts: list[str] = field(default_factory=list)
    """The verdicts that the run's labels say it has."""
    why_untried: str | None = None
    """The label that says why the job could not replay a sample. It is unsigned, and only explains."""
    only: Collection[str] | None = None
    """If set, only these recordings belong to the run. This is needed when two runs may share an id."""


def store_location(store: Objects, run: RunName) -> Location:
    folder = store.below(run_folder(run))
    return Location(run, folder, lambda _: SegmentStorage(folder, store))


def local_location(run: TrackedRun, attached: Location) -> Location:
    """Return this machine's own copy of a run's capsules."""
    location = store_location(local_store(), attached.run)
    if not run.has_unique_id:
        recordings = {key.split("/")[1] for key, _ in attached.records.walk("capsules")}
        location.only = {*attached.claims, *recordings}
    return location


def tracker_location(run: TrackedRun) -> Location:
    """Return the run's capsules as anyone with only the tracker's address can reach them."""
    run_name, records = RunName.of(run.identity), run.attachments()

    @cache
    def storage_at(store: str | None, holder_id: str | None) -> SegmentStorage:
        if store:
            shared = shared_store(store)
            return SegmentStorage(shared.below(run_folder(run_name)), shared)
        holder = run.holder(holder_id) if holder_id else None
        if holder is None:
            why = f"their holder {holder_id} is gone" if holder_id else "the run's label for them is gone"
            nowhere = records.below("no-holder")
            nowhere.location = f"the run's blobs ({why})"
            return SegmentStorage(records, nowhere)
        return SegmentStorage(records, holder.files, holder.deleted, holder.ends)

    def storage(recording: str) -> SegmentStorage:
        claim = location.claims.get(recording, Claim())
        return storage_at(claim.store, claim.holder)

    location = Location(run_name, records, storage, why_untried=run.labels().get(UNTRIED_LABEL))
    for name, value in run.labels().items():
        if name.startswith("verdict."):
            location.verdicts.append(name.removeprefix("verdict."))
        elif name.startswith(CLAIM_LABEL):
            try:
                claim = strict_json.parse(Claim, value, f"the label {name}")
                location.claims[name.removeprefix(CLAIM_LABEL)] = claim
            except Damaged as error:
                location.faults.append(error)
    return location
