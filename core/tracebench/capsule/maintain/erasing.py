"""Erases payloads from every copy that TraceBench made.

The tombstone is written first, so that a retry can finish an interrupted erasure.
"""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Literal

from pydantic import Field

from tracebench import instants
from tracebench.capsule.crypto import envelope, keys
from tracebench.capsule.crypto.envelope import RunName
from tracebench.capsule.format.entry import Entry
from tracebench.capsule.format.manifest import CHUNK, PAYLOADS, Tombstone, run_folder
from tracebench.capsule.maintain import holds
from tracebench.capsule.read.contents import Contents, Problem, Segment, problem_of, read_contents
from tracebench.capsule.read.decisions import Query
from tracebench.capsule.read.entries import scan
from tracebench.capsule.read.location import RunNote, name_of, store_location, tracker_location
from tracebench.capsule.read.verifying import ProblemReport, report_problems
from tracebench.capsule.write.sealing import blank, seal_spool
from tracebench.capsule.write.spool import spools
from tracebench.config import Settings
from tracebench.errors import TraceBenchError
from tracebench.evidence.interface import Access, trackers
from tracebench.evidence.runs import TrackedRun
from tracebench.safe_text import one_line
from tracebench.store import durable, strict_json
from tracebench.store.blobs import BLOCK, digest_of
from tracebench.store.folder import FolderObjects
from tracebench.store.objects import Objects
from tracebench.store.opening import local_store, shared_store

_PENDING = "erasure-pending"


class ErasedRun(strict_json.Document):
    """The decisions erased from one run, and the places that held them."""

    run: RunName
    decisions: list[str]
    batch_partners: list[str] = Field(description="Decisions that can no longer be replayed exactly.")
    places: list[str]


class Erasure(strict_json.Document):
    """The result of `tracebench erase`."""

    format: Literal["tracebench/erasure/v1"] = Field("tracebench/erasure/v1", alias="schema")
    dry_run: bool
    runs_searched: int
    runs: list[ErasedRun]
    other_copies: list[str] = Field(description="Copies that are not ours to change.")
    problems: list[ProblemReport] = Field(description="Copies that could not be reached or read.")


@dataclass
class _Run:
    """One run during an erasure: its copies, the entries that match, and the problems met."""

    name: RunName
    address: str
    tracked: TrackedRun | None = None
    copies: list[Contents] = field(default_factory=list)
    matches: dict[str, dict[int, Entry]] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    opened: list[TrackedRun] = field(default_factory=list)
    has_own_records: bool = False

    @contextmanager
    def noting(self) -> Iterator[None]:
        try:
            yield
        except holds.OnHold:
            raise
        except TraceBenchError as error:
            self.problems.append(problem_of(error))

    def search(self, contents: Contents, query: Query) -> None:
        self.copies.append(contents)
        self.problems += [problem for problem in contents.problems if problem.kind != "untrusted"]
        for segment in contents.segments:
            with self.noting():
                for entry in scan(segment):
                    record = entry.record
                    if entry.erased:
                        continue
                    if record.id == query.decision or (query.subject and entry.is_about(query.subject)):
                        self.matches.setdefault(segment.digest, {})[entry.position] = entry._replace(data=b"")
                    elif query.subject and entry.fault and record.has_subject and any(entry.data):
                        self.problems.append(
                            Problem("damaged", f"{entry.fault}, so its subject cannot be told")
                        )

    def search_tracker(self, tracked: TrackedRun, contents: Contents, query: Query) -> None:
        if not (tracked.has_unique_id or self.tracked):
            self.problems += [
                Problem(
                    "unreachable", f"another run with the id {self.name.id} may hold decisions too: name it"
                )
                for each in self.copies[0].segments
                if each.digest in self.matches and each.manifest.recording not in contents.location.claims
            ]
        self.opened.append(tracked)
        self.search(contents, query)

    def entries(self) -> list[Entry]:
        return [entry for found in self.matches.values() for entry in found.values()]


def _known_runs(stores: Sequence[Objects]) -> dict[RunName, _Run]:
    notes = (
        strict_json.parse(RunNote, store.read(key, 1 << 20), store.place(key))
        for store in stores
        for key, _ in store.walk("runs")
        if key.count("/") == 2 and key.endswith("/run.json")
    )
    return {note.run: _Run(note.run, note.address) for note in notes}


def _open_tracker(run: _Run, settings: Settings) -> TrackedRun | None:
    access = Access(settings.tracking_uri, write=True, own_process=True)
    return trackers()[run.name.tracker].reopen(run.name.id, run.address, access)


def _places(run: _Run, noted: _Run | None, settings: Settings) -> Iterator[TrackedRun]:
    """Yield the run in its tracker, then the original if the run was copied from elsewhere."""
    if run.name.tracker in trackers() and (tracked := run.tracked or _open_tracker(run, settings)):
        yield tracked
        if noted and not tracked.has_unique_id and noted.address != tracked.identity.address:
            with suppress(TraceBenchError):  # A folder is often removed once it has been uploaded.
                yield from filter(None, [_open_tracker(noted, settings)])


def erase(query: Query, named: Sequence[TrackedRun], settings: Settings, dry_run: bool) -> Erasure:
    local, trust = local_store(), keys.load_trust()
    stores = [local, *([shared_store(settings.store)] if settings.store else [])]
    for store in stores:
        holds.require_no_hold(store)
    noted = _known_runs(stores)
    runs = [_Run(name_of(each), each.identity.address, each) for each in named] or list(noted.values())
    touched, problems = [], []
    for run in runs:
        for spool in spools(local, run.name):
            if dry_run:
                run.problems.append(
                    Problem("unreachable", f"recording {spool.recording} is unsealed, and was not searched")
                )
            else:
                seal_spool(spool)
        for store in stores:
            run.search(read_contents(store_location(store, run.name), trust), query)
        is_pending = local.size(f"{run_folder(run.name)}/{_PENDING}") is not None
        if run.tracked or run.matches or is_pending:
            touched.append(run)
            with run.noting():
                for tracked in _places(run, noted.get(run.name), settings):
                    run.search_tracker(tracked, read_contents(tracker_location(tracked), trust), query)
                    run.has_own_records |= any(tracked.evidence(settings.known_names()).decisions)
            for contents in run.copies if run.matches or is_pending else ():
                with run.noting():
                    holds.require_no_hold(contents.location.records)
        else:
            problems += run.problems
    reports = [_report(run) for run in touched if run.matches]
    for run in [] if dry_run else touched:
        _erase(run)
    return Erasure(
        dry_run=dry_run,
        runs_searched=len(runs),
        runs=reports,
        other_copies=[one_line(copy) for run in touched if run.matches for copy in _other_copies(run, local)],
        problems=report_problems(problems + [problem for run in touched for problem in run.problems]),
    )


def _erase(run: _Run) -> None:
    folder = local_store(create=True).below(run_folder(run.name))
    folder.put(_PENDING, b"")
    if run.matches:
        key = keys.signing_key()
        tombstone = Tombstone(
            run=run.name,
            signed_at=instants.now(),
            signer=envelope.signer_of(key),
            erased={digest: sorted(found) for digest, found in run.matches.items()},
            batches=sorted({entry.record.batch.id for entry in run.entries() if entry.record.batch}),
        )
        data = envelope.sign(tombstone, key)
        folder.put(f"tombstones/{digest_of(data)[:32]}.json", data)
    trust = keys.load_trust()  # The key may be new.
    run.problems += carry_out([read_contents(each.location, trust) for each in run.copies])
    run.problems += _still_there(run, trust)
    for tracked in run.opened[:1]:  # Where the run was named, or recorded.
        run.problems += (Problem("unreachable", copy) for copy in tracked.stale_copies())
    if all(problem.kind != "unreachable" for problem in run.problems):
        folder.delete(_PENDING)


def _still_there(run: _Run, trust: keys.Trust) -> Iterator[Problem]:
    """Read each copy back and report what remains, so that nothing is called erased unchecked."""
    for contents in (read_contents(each.location, trust) for each in run.copies):
        yield from (problem for problem in contents.problems if problem.kind == "unreachable")
        for segment in contents.segments:
            positions = run.matches.get(segment.digest, {})
            try:
                for entry in (
                    scan(segment, sorted({each // CHUNK for each in positions})) if positions else ()
                ):
                    if entry.position in positions and any(entry.data):
                        place = segment.storage().data.place(segment.folder)
                        yield Problem("unreachable", f"{place} still holds decision {entry.record.id}")
            except TraceBenchError as error:
                yield problem_of(error)


def carry_out(copies: Sequence[Contents]) -> list[Problem]:
    """Give each copy every trusted tombstone, and blank what the tombstones name."""
    tombstones = {
        key: (contents.location.records, signed.predicate)
        for contents in copies
        for key, signed in contents.tombstones.items()
        if contents.is_trusted(signed)
    }
    problems = []
    for contents in copies:
        try:
            for key, (source, tombstone) in tombstones.items():
                if key not in contents.tombstones:
                    contents.location.records.put(key, source.read(key, strict_json.SIZE_LIMIT))
                for segment in contents.segments:
                    segment.erased.update(tombstone.erased.get(segment.digest, ()))
        except TraceBenchError as error:
            problems.append(problem_of(error))
    for segment in (segment for contents in copies for segment in contents.segments if segment.erased):
        try:
            _blank_segment(segment)
        except TraceBenchError as error:
            problems.append(problem_of(error))
    return problems


def _blank_segment(segment: Segment) -> None:
    data, key = segment.storage().data, f"{segment.folder}/{PAYLOADS}"
    chunks = sorted(
        {position // CHUNK for position in segment.erased if position < segment.manifest.decisions}
    )
    spans = [
        (each.offset, each.record.entry_size)
        for each in scan(segment, chunks)
        if each.erased and any(each.data)
    ]
    if isinstance(data, FolderObjects):
        for leftover in data.path(segment.folder).glob(f"{durable.TEMPORARY_PREFIX}*"):
            leftover.unlink()
        if spans:
            blank(data.path(key), spans)
    elif spans:
        # One fixed name, so that a copy left by a kill is overwritten by the next try.
        scratch = local_store(create=True).path(f"scratch/erasing-{segment.digest}")
        durable.make_folder(scratch.parent)
        with data.open(key) as source, scratch.open("wb") as copy:
            shutil.copyfileobj(source, copy, BLOCK)
        try:
            blank(scratch, spans)
            data.put_file(key, scratch)
        finally:
            scratch.unlink()


def _report(run: _Run) -> ErasedRun:
    erased = {entry.record.id for entry in run.entries()}
    batches = {entry.record.batch.id for entry in run.entries() if entry.record.batch}
    segments = [segment for contents in run.copies for segment in contents.segments]
    partners, places = [], []
    for segment in {each.digest: each for each in reversed(segments)}.values() if batches else ():
        with run.noting():
            partners += [
                entry.record.id
                for entry in scan(segment)
                if entry.record.batch and entry.record.batch.id in batches and not entry.erased
            ]
    for segment in (each for each in segments if each.digest in run.matches):
        with run.noting():
            places.append(segment.storage().data.location)
    return ErasedRun(
        run=run.name,
        decisions=sorted(erased),
        batch_partners=[each for each in partners if each not in erased],
        places=list(dict.fromkeys(places)),
    )


def _other_copies(run: _Run, local: FolderObjects) -> Iterator[str]:
    exports = local.below(f"{run_folder(run.name)}/exports")
    for key, _ in exports.walk():
        yield f"the export {exports.read(key, 1 << 16).decode(errors='replace')}, and any copy of it"
    yield from (
        f"the tracker's own {entry.record.origin} of {run.name}"
        for entry in run.entries()
        if entry.record.origin
    )
    if run.has_own_records and not all(entry.record.origin for entry in run.entries()):
        yield f"the traces or tables that {run.name} logged itself, which may hold the same data"
    if not run.copies[0].segments:
        yield f"the local store of the machine that recorded {run.name}: run `tracebench erase` there too"
