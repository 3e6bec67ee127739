"""Erase payloads from every copy that TraceBench made, and report each copy that could not be reached.

The tombstone is written first, so that a retry can finish an interrupted erasure.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Literal

from pydantic import Field

from tracebench.capsule.crypto import envelope, keys
from tracebench.capsule.crypto.envelope import RunName
from tracebench.capsule.format.manifest import Tombstone, run_folder
from tracebench.capsule.maintain import holds, unreached
from tracebench.capsule.maintain.erasure_search import RunSearch
from tracebench.capsule.maintain.erasure_targets import PENDING, RunFinder
from tracebench.capsule.maintain.tombstones import apply_tombstones
from tracebench.capsule.read.contents import Contents, read_contents
from tracebench.capsule.read.decisions import Query
from tracebench.capsule.read.entries import scan
from tracebench.capsule.read.problems import (
    Problem,
    ProblemReport,
    collect_errors,
    problem_of,
    report_problems,
)
from tracebench.capsule.write import publisher
from tracebench.capsule.write.stamper import stamp
from tracebench.errors import TraceBenchError, Unreachable
from tracebench.settings.config import Settings
from tracebench.store import instants, strict_json
from tracebench.store.blobs import digest_of
from tracebench.store.locations import local_store, shared_store
from tracebench.store.objects import Objects
from tracebench.text.safe_text import counted, one_line
from tracebench.trackers.runs import TrackedRun


class ErasedRun(strict_json.Document):
    """The decisions erased from one run, and the places that held them."""

    run: RunName
    decisions: list[str]
    within_requests: list[str] = Field(description="Erased decisions made during a traced request.")
    about_several: list[str] = Field(description="Erased decisions about several people, each whole.")
    batch_partners: list[str] = Field(description="Decisions that now replay only as part of their batch.")
    places: list[str]


class Erasure(strict_json.Document):
    """The result of `tracebench erase`."""

    format: Literal["tracebench/erasure/v1"] = Field("tracebench/erasure/v1", alias="schema")
    dry_run: bool
    runs_searched: int
    trackers_searched: list[str] = Field(description="The tracking stores, projects and folders listed.")
    decisions_without_subject: int = Field(description="Decisions that no search by subject can find.")
    runs: list[ErasedRun]
    keys_without_capsule: int = Field(
        0, description="Keys destroyed for decisions whose capsules were not found, as in a deleted run."
    )
    left_over: int = Field(
        0, description="Decisions of any subject that an earlier erasure named and a copy still held."
    )
    other_copies: list[str] = Field(description="Copies that TraceBench does not change, such as exports.")
    problems: list[ProblemReport] = Field(description="Copies that could not be reached or read.")
    notes: list[str]


def erase(
    query: Query,
    named: Sequence[TrackedRun],
    settings: Settings,
    dry_run: bool,
    on_change: Callable[[TrackedRun], None] = lambda _: None,
) -> Erasure:
    """Erase the matching decisions from the `named` runs, or from all known runs if none is named.

    `on_change` is called with each run that was erased from.
    """
    problems: list[Problem] = []
    finder = RunFinder(query, _open_stores(settings, problems), settings, dry_run)
    if named:
        finder.search_named(named)
    else:
        finder.search_everywhere()
    runs = list(finder.runs.values())
    matched = [run for run in runs if run.matches]
    touched = [run for run in runs if run.matches or run.is_unfinished]
    for run in touched:
        run.copies = [copy for copy in run.copies if _is_free_of_holds(copy, run.problems)]
    orphans = [lookup for run in runs for lookup in run.only_indexed()]
    if (touched or orphans) and (key_store := finder.key_store):
        folders = {run_folder(run.name) for run in touched} | {each.file.run_folder for each in orphans}
        for folder in {"", *folders}:
            holds.require_no_hold(key_store.objects.below(folder))
    reports = [_report(run) for run in matched]
    other_copies = [copy for run in matched for copy in unreached.exports_and_traces(run)]
    listed = {each for run in runs for each in run.requests | run.unsealed_requests}
    unsealed = (each for each in finder.traces if each not in listed)
    other_copies += (f"the tracker's own {each}, which no capsule holds" for each in unsealed)
    if not dry_run:
        for run in touched:
            with collect_errors(run.problems):
                _erase_run(run)
    for file, positions in orphans:
        with collect_errors(problems):
            if not dry_run:
                file.erase_keys(set(positions))
            problems += (Problem("unreachable", copy) for copy in unreached.old_keys(file))
    for run in matched:
        machines = list(unreached.other_machines(run, run.matching_segments()))
        other_copies += machines
        for copy in [*machines, *unreached.old_versions(run, run.matching_segments())]:
            problems.append(Problem("unreachable", copy))
    if query.subject or not matched:
        problems += (Problem("unreachable", each) for run in runs for each in unreached.open_elsewhere(run))
    notes = [] if matched else [one_line(note) for run in runs for note in _earlier_erasures(run)]
    if settings.timestamp_url and not dry_run:
        notes += _stamp_tombstones(touched, settings.timestamp_url)
    for tracked in (each for run in touched for each in run.opened[:1] if not dry_run):
        on_change(tracked)
    notes += (
        f"{counted(len(run.mentions), 'decision')} of {run.name} about others, such as {min(run.mentions)}, also name this "
        "subject, as in a step that read a whole file. They were not erased: `erase --decision` erases each"
        for run in runs
        if run.mentions
    )
    return Erasure(
        dry_run=dry_run,
        runs_searched=len(runs),
        trackers_searched=list(dict.fromkeys(finder.trackers_searched)),
        decisions_without_subject=sum(run.count_without_subject() for run in runs),
        runs=reports,
        keys_without_capsule=sum(len(each.positions) for each in orphans),
        left_over=sum(len(run.left_over) for run in runs),
        other_copies=list(map(one_line, dict.fromkeys(other_copies))),
        problems=report_problems(chain(finder.problems, *(run.problems for run in runs), problems)),
        notes=list(dict.fromkeys(notes)),
    )


def _open_stores(settings: Settings, problems: list[Problem]) -> list[Objects]:
    """Open the local store, and the shared one if it can be reached. A hold on either refuses the erasure."""
    stores: list[Objects] = [local_store()]
    if settings.store:
        with collect_errors(problems):
            stores.append(shared_store(settings.store))
    for store in stores:
        holds.require_no_hold(store)
    return stores


def _is_free_of_holds(copy: Contents, problems: list[Problem]) -> bool:
    """Raise if a copy is under a legal hold. Return False, to skip the copy, if that cannot be checked."""
    try:
        holds.require_no_hold(copy.location.records)
        for address in {claim.store for claim in copy.location.claims.values() if claim.store}:
            holds.require_no_hold(store := shared_store(address))
            holds.require_no_hold(store.below(run_folder(copy.location.run)))
    except Unreachable as error:
        problems.append(problem_of(error))
        return False
    return True


def _erase_run(run: RunSearch) -> None:
    folder = local_store().below(run_folder(run.name))
    with collect_errors(run.problems):
        store = local_store(create=True)
        if run.address is None and run.opened:  # So that a retry finds the run, whatever is configured then.
            publisher.note_run(store, run.name, run.opened[0].identity.address)
        folder.put(PENDING, b"")
    new = _sign_tombstone(run) if run.matches else {}
    trust = keys.load_trust()  # Signing the tombstone may have created the first key.
    with publisher.run_lock(run.name):
        for copy in run.copies:
            copy.location.records.refresh()
        copies = [read_contents(copy.location, trust) for copy in run.copies]
        run.problems += apply_tombstones(copies, new)
    run.problems += (problem for copy in copies for problem in copy.problems if problem.kind == "unreachable")
    for tracked in run.opened[:1]:  # The tracker in which the run was named, or recorded.
        run.problems += (Problem("unreachable", copy) for copy in tracked.stale_copies())
    if all(problem.kind != "unreachable" for problem in run.problems):
        folder.delete(PENDING)


def _stamp_tombstones(runs: Sequence[RunSearch], url: str) -> list[str]:
    """Timestamp the tombstones. A failure is returned as a note, since the erasure itself is done."""
    try:
        for run in runs:
            places = [copy.location.records for copy in run.copies]
            for key in {key for place in places for key, _ in place.walk("tombstones")}:
                if key.endswith(".json"):
                    stamp(url, places, key)
    except (TraceBenchError, OSError) as error:
        why = problem_of(error).message
        return [f"a tombstone has no timestamp, and `tracebench seal` will get one: {why}"]
    return []


def _sign_tombstone(run: RunSearch) -> dict[str, bytes]:
    key = keys.signing_key()
    tombstone = Tombstone(
        run=run.name,
        signed_at=instants.now(),
        signer=envelope.signer_of(key),
        erased=run.positions(),
        batches=sorted({entry.record.batch.id for entry in run.matches.values() if entry.record.batch}),
    )
    data = envelope.sign(tombstone, key)
    return {f"tombstones/{digest_of(data)[:32]}.json": data}


def _earlier_erasures(run: RunSearch) -> list[str]:
    """Remind the user of the copies that only they can check, since an erased subject no longer matches."""
    erased = [segment for segment in run.segments() if segment.erased]
    copies = (*unreached.other_machines(run, erased), *unreached.old_versions(run, erased))
    return [f"an earlier erasure may not have reached {copy}" for copy in copies]


def _report(run: RunSearch) -> ErasedRun:
    records = {entry.record.id: entry.record for entry in run.matches.values()}
    batches = {record.batch.id for record in records.values() if record.batch}
    partners, places = [], []
    for segment in {each.digest: each for each in reversed(run.segments())}.values() if batches else ():
        with collect_errors(run.problems):
            remaining = (entry.record for entry in scan(segment, decrypt=False) if not entry.erased)
            partners += [each.id for each in remaining if each.batch and each.batch.id in batches]
    for segment in run.matching_segments():
        with collect_errors(run.problems):
            places.append(segment.storage().data.location)
    return ErasedRun(
        run=run.name,
        decisions=sorted(records),
        within_requests=sorted(name for name, record in records.items() if record.within),
        about_several=sorted(name for name, record in records.items() if record.subjects > 1),
        batch_partners=[each for each in partners if each not in records],
        places=list(dict.fromkeys(places)),
    )
