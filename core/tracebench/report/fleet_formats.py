"""A fleet's report for a terminal, and as Markdown, JSON, CSV and Parquet. Rows are streamed."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, BinaryIO

from rich.text import Text

from tracebench.errors import import_extra
from tracebench.evidence.record import Component, State
from tracebench.report import fleet_words as words
from tracebench.report.fleet_model import Fleet, Rows, RunRow
from tracebench.report.formats import (
    DISCLAIMER,
    csv_table,
    horizon_record,
    markdown_code,
    markdown_table,
    markdown_text,
)
from tracebench.report.model import HorizonReport

_SHOWN = 8
_ROWS_AT_ONCE = 2000


def _problem_rows(fleet: Fleet, rows: Rows, most: int) -> list[list[str]]:
    found = (
        [row.label.run.name, row.label.locator, words.problem_summary(row, fleet)]
        for row in words.worst_runs(rows(), fleet, most)
    )
    return [cells for cells in found if cells[-1]]


def _aligned(header: Iterable[str], rows: Iterable[Iterable[str]], left: tuple[int, ...]) -> Iterator[Text]:
    table = [list(header), *map(list, rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for number, row in enumerate(table):
        cells = (
            cell.ljust(widths[at]) if at in left else cell.rjust(widths[at]) for at, cell in enumerate(row)
        )
        yield Text("  ".join(cells).rstrip(), "" if number else "bold")


def terminal_lines(fleet: Fleet, rows: Rows) -> Iterator[Text]:
    yield Text(fleet.summary, "bold")
    yield from (Text(alert, "bold red" if is_bad else "bold") for alert, is_bad in words.alerts(fleet))
    yield Text(words.scope_sentence(fleet) + "\n", "dim")
    yield from _aligned(words.HORIZON_HEADER, words.horizon_cells(fleet), (0,))
    if fleet.causes:
        yield Text(f"\n{words.CAUSES_HEADING}", "bold")
    for number, cause in enumerate(fleet.causes[:_SHOWN], 1):
        yield Text(f"{number:>2}. {words.cause_sentence(cause)}")
        yield Text(f"    {words.gain_sentence(cause)}: ", "green").append(Text(cause.fix, "default"))
    if fleet.calendar:
        yield Text()
        yield from _aligned(
            words.CALENDAR_HEADER, map(words.expiry_cells, fleet.calendar[:_SHOWN]), (0, 1, 4)
        )
    if problems := _problem_rows(fleet, rows, _SHOWN):
        yield Text("\nRuns to look at first", "bold")
        yield from (Text(f"  {name} ({locator}): {problem}") for name, locator, problem in problems)
    if fleet.training_runs:
        yield Text(f"\n{words.training_sentence(fleet)}", "bold")
        yield from _aligned(words.TRAINING_HEADER, words.training_cells(rows(), _SHOWN), (0, 1, 2, 3, 4))


def as_markdown(fleet: Fleet, rows: Rows) -> str:
    """Render a report that is short enough for a pull request comment."""
    lines = [f"## {markdown_text(fleet.summary)}", "", markdown_text(words.scope_sentence(fleet)), ""]
    lines += [f"**{markdown_text(alert)}.**\n" for alert, _ in words.alerts(fleet)]
    lines += markdown_table(words.HORIZON_HEADER, words.horizon_cells(fleet))
    if fleet.causes:
        lines += [f"### {words.CAUSES_HEADING}", ""]
        lines += [
            f"{number}. {markdown_text(words.cause_sentence(cause))}. "
            f"{words.gain_sentence(cause)}: {markdown_code(cause.fix)}"
            for number, cause in enumerate(fleet.causes[:10], 1)
        ]
        lines.append("")
    if fleet.calendar:
        cells = map(words.expiry_cells, fleet.calendar[:10])
        lines += ["### What expires next", "", *markdown_table(words.CALENDAR_HEADER, cells)]
    if problems := _problem_rows(fleet, rows, 20):
        lines += ["### Runs to look at first", "", *markdown_table(["Run", "Id", "Why"], problems)]
    if fleet.training_runs:
        lines += [f"### {words.training_sentence(fleet)}", ""]
        lines += markdown_table(words.TRAINING_HEADER, words.training_cells(rows(), 10))
    return "\n".join([*lines, *(f"- {markdown_text(note)}\n" for note in fleet.notes), DISCLAIMER, ""])


def json_chunks(fleet: Fleet, rows: Rows) -> Iterator[str]:
    """Stream the report as JSON, with each run on its own line."""
    yield fleet.model_dump_json(indent=2, exclude={"runs"}).removesuffix("\n}") + ',\n  "runs": ['
    yield from (f"{',' if number else ''}\n    {row.model_dump_json()}" for number, row in enumerate(rows()))
    yield "\n  ]\n}\n"


def _records(fleet: Fleet, rows: Rows) -> Iterator[list[dict[str, Any]]]:
    """Yield pages of `audit-run`'s CSV rows, one for each run and horizon, with a few more columns."""

    def records(row: RunRow) -> Iterator[dict[str, Any]]:
        audit, run = row.audit, row.label.run
        start = {"tracker": run.tracker, "run_id": run.id, "run_name": run.name}
        start |= {"profile": audit and audit.profile.name, "decisions": audit and audit.decisions}  # type: ignore[dict-item]
        end = {
            **{
                str(each): str(audit.components[each].state if audit else State.UNKNOWN) for each in Component
            },
            "proof": audit and audit.proof and audit.proof.state,
            "replay": audit and audit.replay and audit.replay.verdict,
            "locator": row.label.locator,
            "started": row.label.started,
            "error": row.error or "; ".join(row.failures) or None,
            "count_known": not row.is_count_unknown,
        }
        for at, horizon in enumerate(fleet.horizons):
            unread = {**dict.fromkeys(HorizonReport.model_fields), "days": horizon.days}
            yield {**start, **(horizon_record(audit.horizons[at], audit) if audit else unread), **end}

    every = (record for row in rows() for record in records(row))
    while page := list(islice(every, _ROWS_AT_ONCE)):
        yield page


def csv_chunks(fleet: Fleet, rows: Rows) -> Iterator[str]:
    for number, page in enumerate(_records(fleet, rows)):
        yield csv_table(page).partition("\n")[2] if number else csv_table(page)


def write_parquet(fleet: Fleet, rows: Rows, stream: BinaryIO) -> None:
    arrow, parquet = (import_extra(name, "parquet", "Parquet") for name in ("pyarrow", "pyarrow.parquet"))
    kinds = {"decisions": arrow.int64(), "days": arrow.int64(), "started": arrow.timestamp("us", "UTC")}
    kinds["count_known"] = arrow.bool_()
    pages = _records(fleet, rows)
    first = next(pages)
    columns = [
        (name, arrow.float64() if name.endswith("_pct") else kinds.get(name, arrow.string()))
        for name in first[0]
    ]
    schema = arrow.schema(columns, {"schema": fleet.format})
    with parquet.ParquetWriter(stream, schema, compression="zstd") as writer:
        for page in chain([first], pages):
            writer.write_table(arrow.Table.from_pylist(page, schema))
