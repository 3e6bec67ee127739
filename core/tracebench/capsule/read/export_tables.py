"""Writes decisions as an unsigned table, for analysis."""

import json
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, BinaryIO

from tracebench.capsule.format.entry import Entry
from tracebench.capsule.read.contents import Segment
from tracebench.capsule.read.show import plain_payloads
from tracebench.errors import Damaged, import_extra
from tracebench.evidence.record import ARTIFACTS, Component
from tracebench.store import instants

_BOUND = (*ARTIFACTS, Component.RUNTIME)
_ROWS_AT_ONCE = 2048


def write_table(stream: BinaryIO, found: Iterable[tuple[Segment, Entry]], is_parquet: bool) -> None:
    (_write_parquet if is_parquet else _write_lines)(stream, _rows(found))


def _rows(found: Iterable[tuple[Segment, Entry]]) -> Iterator[dict[str, Any]]:
    for segment, entry in found:
        if entry.fault:
            raise Damaged(entry.fault)
        record, (request, output) = entry.record, plain_payloads(entry)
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
