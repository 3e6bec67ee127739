"""Write decisions as an unsigned table, for analysis."""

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

_COMPONENT_COLUMNS = (*ARTIFACTS, Component.RUNTIME)
_ROWS_PER_PAGE = 2048


def write_table(stream: BinaryIO, decisions: Iterable[tuple[Segment, Entry]], is_parquet: bool) -> None:
    write = _write_parquet if is_parquet else _write_lines
    write(stream, _rows(decisions))


def _rows(decisions: Iterable[tuple[Segment, Entry]]) -> Iterator[dict[str, Any]]:
    for segment, entry in decisions:
        if entry.fault:
            raise Damaged(entry.fault)
        record, (request, output) = entry.record, plain_payloads(segment, entry)
        components = segment.manifest.contexts[record.context].components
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
                component: ",".join(each.tree or each.state for each in components.get(component, ())) or None
                for component in _COMPONENT_COLUMNS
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
    texts = ("request", "output", "request_form", "output_form", "seed", "batch")
    columns = [("id", arrow.string()), ("time", arrow.timestamp("us", "UTC"))]
    columns += [(str(name), arrow.string()) for name in (*texts, *_COMPONENT_COLUMNS, "capsule")]
    schema = arrow.schema(columns, {"schema": "tracebench/decisions/v1"})
    with parquet.ParquetWriter(stream, schema, compression="zstd") as writer:
        while page := list(islice(rows, _ROWS_PER_PAGE)):
            for row in page:
                row.update(request=json.dumps(row["request"]), output=json.dumps(row["output"]))
            writer.write_table(arrow.Table.from_pylist(page, schema))
