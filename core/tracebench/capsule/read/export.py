"""`tracebench export`: write a run's capsules, or chosen decisions of several runs, to one file."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from tracebench.capsule.crypto.envelope import RunName
from tracebench.capsule.format.manifest import run_folder
from tracebench.capsule.read import archive, decisions
from tracebench.capsule.read.contents import Contents
from tracebench.capsule.read.export_index import (
    Person,
    Withheld,
    archive_locations,
)
from tracebench.capsule.read.export_tables import write_table
from tracebench.capsule.read.export_writer import ArchiveWriter, Choice
from tracebench.capsule.read.integrity import BlobChecker, check_all
from tracebench.capsule.read.subjects import Search
from tracebench.errors import BadInput, Damaged
from tracebench.store import blobs, durable
from tracebench.store.locations import local_store


def choose(runs: Sequence[Contents], decision: str | None) -> list[Choice]:
    """Choose one decision by its id, or else everything that the target has."""
    for contents in runs:
        decisions.require_intact(contents, allow_untrusted=True)
    if decision is None:
        return [Choice(run, list(Choice(run).entries()) if run.location.excerpts else None) for run in runs]
    for contents in runs:
        for segment in contents.segments:
            for entry in decisions.select(segment, decisions.Query(decision)):
                return [Choice(contents, [(segment, entry)])]
    raise BadInput(f"{runs[0].location.run} has no sealed decision '{decision}'")


def choose_for_person(search: Search, query: decisions.Query) -> tuple[list[Choice], Person]:
    """Choose a subject's decisions. Those that are also about other people are withheld."""
    choices, withheld = [], []
    for contents, _, matches in search.found:
        if own := [each for each in matches if each[1].record.subjects <= 1]:
            choices.append(Choice(contents, own))
        for record in (entry.record for _, entry in matches if entry.record.subjects > 1):
            withheld.append(Withheld(run=contents.location.run, decision=record.id, subjects=record.subjects))
    if not choices:
        named = ", ".join(f"{each.decision} of {each.run}" for each in withheld[:5])
        raise BadInput(
            f"every match is about other people too, and is withheld ({named}): --decision exports one"
        )
    unsearched = len({*search.problems, *search.gaps()})
    return choices, Person(withheld=withheld, unsearched=unsearched, since=query.since, until=query.until)


def require_exportable(output: Path) -> None:
    if output.is_dir():
        raise BadInput(f"{output} is a folder: name a file")
    if output.suffix in (".csv", ".json", ".jsonl", ".zip", ".gz"):
        raise BadInput(f"there is no {output.suffix} export: name a .tar, .parquet or .jsonl.zst file")


def export(
    choices: Sequence[Choice], output: Path, person: Person | None, timestamp_url: str | None
) -> list[str]:
    """Write the file, and return any warnings. The file appears only once it is complete and verified."""
    for contents, _ in choices:
        decisions.require_intact(contents, allow_untrusted=True)
        if contents.verdict_problems:
            raise Damaged(contents.verdict_problems[0].message)
    durable.make_folder(output.parent)
    staged, warnings = durable.temporary_name(output.parent), list[str]()
    is_table, first = output.name.endswith((".parquet", ".jsonl.zst")), choices[0].contents
    try:
        with durable.synced_file(staged, 0o600) as stream:
            if is_table:
                rows = (each for choice in choices for each in choice.entries())
                write_table(stream, rows, is_parquet=output.suffix == ".parquet")
            else:
                warnings = ArchiveWriter(stream).write(choices, person, timestamp_url)
        if not is_table:
            written = archive.Archive(staged, Path(first.location.records.location))
            for contents in check_all(archive_locations(written), first.trust, BlobChecker())[0]:
                decisions.require_intact(contents, allow_untrusted=True)
                warnings += (each.message for each in contents.stamp_problems)
        note_copy({each.contents.location.run for each in choices}, output)
        durable.move_into_place(staged, output)
    finally:
        staged.unlink(missing_ok=True)
    return warnings


def note_copy(runs: Iterable[RunName], output: Path) -> None:
    """Record the path of an export or a page, so that `erase` can list this copy."""
    path = str(output.resolve()).encode(errors="surrogateescape")
    with suppress(OSError):  # An auditor's home may be read-only.
        for run in runs:
            local_store(create=True).put(f"{run_folder(run)}/exports/{blobs.digest_of(path)}", path)
