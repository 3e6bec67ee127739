"""tracebench audit-run"""

import os
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tracebench.cli.options import ConfigFile, Horizons, Run, TrackingUri
from tracebench.cli.output import emit, tell

if TYPE_CHECKING:
    from tracebench.report.model import Audit


class ReportFormat(StrEnum):
    TABLE = "table"
    JSON = "json"
    MARKDOWN = "markdown"
    CSV = "csv"
    HTML = "html"


_BY_SUFFIX = {
    ".json": ReportFormat.JSON,
    ".md": ReportFormat.MARKDOWN,
    ".csv": ReportFormat.CSV,
    ".html": ReportFormat.HTML,
}


def audit_run(
    run: Run,
    tracking_uri: TrackingUri = None,
    horizons: Horizons = None,
    as_of: Annotated[str | None, typer.Option(metavar="DATE", help="Score as if today were DATE.")] = None,
    profile: Annotated[
        str | None, typer.Option(metavar="NAME", help="auto, generic, tabular, classifier, llm or rag.")
    ] = None,
    config: ConfigFile = None,
    strict: Annotated[
        bool | None, typer.Option("--strict/--no-strict", help="Count only what is preserved.")
    ] = None,
    report_format: Annotated[
        ReportFormat | None, typer.Option("--format", help="Default: by --output's suffix, else table.")
    ] = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the report here.")] = None,
    attach: Annotated[
        bool, typer.Option("--attach", help="Write the report and its tags to the run.")
    ] = False,
    require: Annotated[
        str | None, typer.Option(metavar="DAYS", help="Exit 1 unless every decision holds at DAYS.")
    ] = None,
    level: Annotated[
        str | None,
        typer.Option(
            "--level", metavar="LEVEL", help="What --require asks for: replayable or reconstructable."
        ),
    ] = None,
) -> None:
    """Score what could still be rebuilt of a run's decisions.

    Example: tracebench audit-run models:/credit@champion --require 365
    """
    from tracebench import audit as auditing
    from tracebench import instants
    from tracebench.config import load_settings
    from tracebench.evidence.interface import Access, open_run

    settings = load_settings(
        config,
        tracking_uri=tracking_uri,
        horizons=horizons,
        profile=profile,
        strict=strict,
        require=require,
        level=level,
    )
    today = None if as_of is None else instants.parse(as_of)
    tracked = open_run(run, Access(settings.tracking_uri, write=attach, own_process=True))
    if attach:
        tracked.require_writable()
    audit = auditing.audit_run(tracked, settings, today)
    _print(
        audit, report_format or _BY_SUFFIX.get(output.suffix if output else "", ReportFormat.TABLE), output
    )
    if attach:
        auditing.attach_audit(tracked, audit)
        tell("attached", f"tracebench/audit.html, .md, .json and tags, on run {audit.run.id}")
    if audit.gate and not audit.gate.passed:
        raise typer.Exit(1)


def _print(audit: "Audit", report_format: ReportFormat, output: Path | None) -> None:
    from rich.console import Console

    from tracebench.report import formats, page
    from tracebench.report.terminal import terminal_lines

    if report_format is not ReportFormat.TABLE:
        draw = {
            "json": formats.as_json,
            "markdown": formats.as_markdown,
            "csv": formats.as_csv,
            "html": page.as_html,
        }[report_format]
        emit(draw(audit), output)
    elif output:
        emit("".join(f"{line.plain}\n" for line in terminal_lines(audit, None)), output)
    else:
        console = Console(soft_wrap=True)
        has_width = console.is_terminal or "COLUMNS" in os.environ
        for line in terminal_lines(audit, console.width if has_width else None):
            console.print(line)
    warned: dict[str, list[str]] = {}
    for name, component in audit.components.items():
        if component.warning:
            warned.setdefault(component.warning, []).append(name)
    for warning, names in warned.items():
        tell("warning", f"{', '.join(names)}: {warning}")
    for note in audit.notes:
        tell("note", note)
    if audit.gate and not audit.gate.passed and (output or report_format is not ReportFormat.TABLE):
        tell("gate failed", "; ".join(audit.gate.reasons))
