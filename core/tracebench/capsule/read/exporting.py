"""Exports a run's capsules, one decision, or a table of decisions to a single file."""

import io
import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from tracebench import instants
from tracebench.capsule.format.entry import Entry
from tracebench.capsule.format.manifest import ENVELOPE, LEDGER, PAYLOADS, run_folder
from tracebench.capsule.read import archive, decisions, dossier, entries
from tracebench.capsule.read.contents import Contents, Segment
from tracebench.capsule.read.verifying import BlobChecker, check_contents
from tracebench.errors import BadInput, Damaged, import_extra
from tracebench.evidence.record import ARTIFACTS, Component
from tracebench.store import blobs, durable
from tracebench.store.objects import Objects
from tracebench.store.opening import local_store

_BOUND = (*ARTIFACTS, Component.RUNTIME)
_ROWS_AT_ONCE = 2048


def export(contents: Contents, output: Path, decision: str | None) -> int:
    """Returns how many decisions it wrote. The file appears only once it is whole and has been checked."""
    decisions.require_sound(contents, allow_untrusted=True)
    if contents.verdict_problems:
        raise Damaged(contents.verdict_problems[0].message)
    chosen = _find(contents, decision) if decision or contents.location.excerpt else None
    if output.is_dir():
        raise BadInput(f"{output} is a folder: name a file")
    if output.suffix in (".csv", ".json", ".jsonl", ".zip", ".gz"):
        raise BadInput(f"there is no {output.suffix} export: name a .tar, .parquet or .jsonl.zst file")
    durable.make_folder(output.parent)
    staged = durable.temporary_name(output.parent)
    is_table = output.name.endswith((".parquet", ".jsonl.zst"))
    try:
        with durable.synced_file(staged, 0o600) as stream:
            if is_table:
                (_write_parquet if output.suffix == ".parquet" else _write_lines)(
                    stream, _rows(contents, chosen)
                )
            else:
                _write_archive(stream, contents, chosen)
        if not is_table:
            location = archive.archive_location(
                archive.Archive(staged, Path(contents.location.records.location))
            )
            decisions.require_sound(
                check_contents(location, contents.trust, BlobChecker())[0], allow_untrusted=True
            )
        _note_export(contents, output)
        durable.move_into_place(staged, output)
    finally:
        staged.unlink(missing_ok=True)
    return 1 if chosen else sum(segment.manifest.decisions for segment in contents.segments)


def _find(contents: Contents, decision: str | None) -> tuple[Segment, Entry]:
    for segment in contents.segments:
        for entry in decisions.select(segment, decisions.Query(decision)):
            return segment, entry
    raise BadInput(f"{contents.location.run} has no sealed decision '{decision}'")


def _note_export(contents: Contents, output: Path) -> None:
    """Record the export's path, so that `erase` can list this copy."""
    path = str(output.resolve()).encode(errors="surrogateescape")
    with suppress(OSError):  # An auditor's home may be read-only.
        local_store(create=True).put(
            f"{run_folder(contents.location.run)}/exports/{blobs.digest_of(path)}", path
        )


def _write_archive(stream: BinaryIO, contents: Contents, chosen: tuple[Segment, Entry] | None) -> None:
    written = set()

    def copy(place: Objects, key: str) -> None:
        if key not in written:
            written.add(key)
            try:
                with place.open(key) as source:
                    archive.write_entry(stream, key, source)
            except FileNotFoundError:
                raise Damaged(f"{place.place(key)}: it is gone") from None

    location, segments = contents.location, [chosen[0]] if chosen else contents.segments
    sealed = {each.manifest.recording for each in contents.segments}
    unsealed = [] if chosen else [each for each in contents.unfinished if each not in sealed]
    index = archive.Index(
        unsealed=unsealed,
        unsealed_sha256=archive.unsealed_digest(unsealed),
        run=location.run,
        recordings={
            each.manifest.recording: archive.Head(segments=each.manifest.segment, digest=each.digest)
            for each in segments
        },
        excerpt=entries.excerpt_of(chosen[0], chosen[1].position) if chosen else None,
    )
    archive.write_entry(stream, archive.INDEX, io.BytesIO(index.canonical()))
    for segment in segments:
        storage, trees = segment.storage(), segment.manifest.trees()
        copy(location.records, f"{segment.folder}/{ENVELOPE}")
        if chosen:
            archive.write_entry(stream, f"{segment.folder}/{PAYLOADS}", io.BytesIO(chosen[1].data))
            trees = segment.manifest.contexts[chosen[1].record.context].trees()
        else:
            copy(storage.data, f"{segment.folder}/{LEDGER}")
            copy(storage.data, f"{segment.folder}/{PAYLOADS}")
        for digest in (digest for tree in trees for digest in blobs.blobs_of(storage.blobs, tree)):
            copy(storage.blobs, blobs.blob_key(digest))
    for key in (*contents.tombstones, *contents.verdicts):
        copy(location.records, key)
    archive.write_end(stream)


def _rows(contents: Contents, chosen: tuple[Segment, Entry] | None) -> Iterator[dict[str, Any]]:
    everything = ((segment, entry) for segment in contents.segments for entry in entries.scan(segment))
    for segment, entry in [chosen] if chosen else everything:
        if entry.fault:
            raise Damaged(entry.fault)
        record, (request, output) = entry.record, dossier.plain_payloads(entry)
        bound = segment.manifest.contexts[record.context].components
        yield {
            "id": record.id,
            "time": instants.to_datetime(record.time),
            "request": request.value,
            "output": output.value,
            "request_form": request.form,
            "output_form": output.form,
            "seed": record.seed,
            "batch": record.batch.id if record.batch else None,
            **{
                component: ",".join(each.tree or each.state for each in bound.get(component, ())) or None
                for component in _BOUND
            },
            "capsule": segment.digest,
        }


def _write_lines(stream: BinaryIO, rows: Iterator[dict[str, Any]]) -> None:
    import zstandard

    with zstandard.ZstdCompressor(write_checksum=True).stream_writer(stream, closefd=False) as compressed:
        for row in rows:
            compressed.write(json.dumps({**row, "time": row["time"].isoformat()}).encode() + b"\n")


def _write_parquet(stream: BinaryIO, rows: Iterator[dict[str, Any]]) -> None:
    arrow, parquet = (import_extra(name, "parquet", "Parquet") for name in ("pyarrow", "pyarrow.parquet"))
    texts = (
        "request",
        "output",
        "request_form",
        "output_form",
        "seed",
        "batch",
        *map(str, _BOUND),
        "capsule",
    )
    columns = [
        ("id", arrow.string()),
        ("time", arrow.timestamp("us", "UTC")),
        *((name, arrow.string()) for name in texts),
    ]
    schema = arrow.schema(columns, {"schema": "tracebench/decisions/v1"})
    with parquet.ParquetWriter(stream, schema, compression="zstd") as writer:
        while page := list(islice(rows, _ROWS_AT_ONCE)):
            as_json = [
                {**row, **{name: json.dumps(row[name]) for name in ("request", "output")}} for row in page
            ]
            writer.write_table(arrow.Table.from_pylist(as_json, schema))
