"""The `audit` command, which scores many runs at once."""

import os
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tracebench.cli import options
from tracebench.cli.options import flag, option
from tracebench.cli.output import emit_chunks, open_output, print_lines, tell
from tracebench.cli.progress import progress_bar
from tracebench.cli.replay import replay_order
from tracebench.errors import BadInput, import_extra

if TYPE_CHECKING:
    from tracebench.report.fleet_model import Fleet, Rows


class FleetFormat(StrEnum):
    """The formats in which `audit` can write a fleet's report."""

    TABLE = "table"
    JSON = "json"
    MARKDOWN = "markdown"
    CSV = "csv"
    PARQUET = "parquet"
    HTML = "html"


_BY_SUFFIX = {".md": FleetFormat.MARKDOWN, **{f".{each}": each for each in FleetFormat}}
_SCOPE_HELP = (
    "An MLflow experiment (name, id, pattern or URL), 'all', models:/NAME, an MLflow store, "
    "a W&B ENTITY/PROJECT or its URL, or a folder of W&B runs."
)


def audit(
    scopes: Annotated[list[str], typer.Argument(metavar="SCOPE...", help=_SCOPE_HELP)],
    tracking_uri: options.TrackingUri = None,
    since: Annotated[str | None, option("DATE", "Only runs started on or after DATE.")] = None,
    until: Annotated[str | None, option("DATE", "Only runs started before DATE.")] = None,
    name: Annotated[str | None, option("PATTERN", "Only runs whose name matches, as in 'prod-*'.")] = None,
    tag: Annotated[list[str] | None, option("KEY[=VALUE]", "Only runs with this tag.")] = None,
    query: Annotated[
        str | None,
        typer.Option("--filter", metavar="QUERY", help="MLflow's search syntax, or W&B's JSON filters."),
    ] = None,
    skip_deleted: Annotated[bool, flag("--skip-deleted", "Leave out deleted runs.")] = False,
    horizons: options.Horizons = None,
    as_of: options.AsOf = None,
    profile: options.Profile = None,
    config: options.ConfigFile = None,
    strict: options.Strict = None,
    require: options.Require = None,
    level: options.Level = None,
    proved: options.Proved = None,
    report_format: Annotated[
        FleetFormat | None, typer.Option("--format", help="Default: from --output's suffix, else table.")
    ] = None,
    output: Annotated[
        list[Path] | None, option("FILE", "Write the report here. Repeat it for more formats.")
    ] = None,
    attach: Annotated[bool, flag("--attach", "Save each run's report and verdict on the run.")] = False,
    seal: Annotated[bool, flag("--seal", "First seal each run's unsealed decisions.")] = False,
    replay: options.Replay = False,
    sample: options.Sample = None,
    device: options.Device = None,
    trust_code: options.TrustCode = False,
    no_isolation: options.NoIsolation = False,
    payloads: options.Payloads = False,
    workers: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="Local workers; 0 for none. Default: one per core if slow."),
    ] = None,
    cluster: Annotated[str | None, option("ADDRESS", "A Dask scheduler to run on.")] = None,
    queue: Annotated[
        str | None,
        typer.Option(
            metavar="URI", envvar="TRACEBENCH_QUEUE", help="The queue: a SQLite file or postgresql://…."
        ),
    ] = None,
    lease_seconds: Annotated[
        float,
        typer.Option(min=1, max=86_400, metavar="S", help="Reassign a silent worker's runs after this."),
    ] = 30,
    max_rate: Annotated[
        float | None, typer.Option(min=0.001, metavar="N", help="Read at most N runs per second.")
    ] = None,
    fresh: Annotated[bool, flag("--fresh", "Do not resume or reuse earlier audits.")] = False,
) -> None:
    """Audit many runs, and rank the fixes. If interrupted, run it again to resume.

    Example: tracebench audit 'prod-*' --since 2026-01-01 --output fleet.html
    """
    from tracebench.capsule.crypto import keys
    from tracebench.fleet.coordinator import Placement, fleet_pass
    from tracebench.fleet.job import Order, Selection
    from tracebench.settings.config import load_settings
    from tracebench.store import instants
    from tracebench.trackers.interface import AccessOptions, open_scope

    flags = {"horizons": horizons, "profile": profile, "strict": strict, "require": require, "level": level}
    settings = load_settings(config, tracking_uri=tracking_uri, proved=proved, **flags)
    first, last, today = (None if each is None else instants.parse(each) for each in (since, until, as_of))
    outputs = _check_outputs(output or [], report_format)
    if cluster and workers is not None:
        raise BadInput("give --cluster or --workers, not both")
    replay_request = replay_order(replay, sample, device, trust_code, payloads, no_isolation)
    if proved and settings.require is None:
        raise BadInput("--proved needs --require DAYS")
    if seal or (attach and replay):
        keys.signing_key()  # Create the key now if there is none, so that `load_trust` includes it.
    access = AccessOptions(settings.tracking_uri, write=attach or seal, own_process=True, many_runs=True)
    opened = [open_scope(scope, access) for scope in scopes]
    selection = Selection(first, last, name, tuple(tag or ()), query, skip_deleted)
    handles = tuple(scope.handle for scope in opened)
    order = Order(handles, selection, settings, keys.load_trust(), today, attach, seal, replay_request)
    placement = Placement(queue, cluster, workers, lease_seconds, max_rate, fresh)
    with progress_bar("Runs", resumes=False) as advance, fleet_pass(order, opened, placement, advance) as job:
        fleet = job.run()
        advance(None, None)
        for file, file_format in outputs:
            _write_report(fleet, job.rows, file_format, file)
    _finish(fleet, outputs != [(None, FleetFormat.TABLE)])


def _check_outputs(files: list[Path], requested: FleetFormat | None) -> list[tuple[Path | None, FleetFormat]]:
    """Pair each output file with its format, and check now that it can be written: an audit may take hours."""
    outputs = [(file, requested or _BY_SUFFIX.get(file.suffix.lower(), FleetFormat.TABLE)) for file in files]
    if folders := [file for file in files if file.is_dir()]:
        raise BadInput(f"cannot write {folders[0]}: it is a folder")
    for file in (file for file in files if not file.exists()):
        folder = next(each for each in file.absolute().parents if each.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise BadInput(f"cannot write {file}: {folder} is not a folder that can be written to")
    if requested is FleetFormat.PARQUET and not files:
        raise BadInput("Parquet needs --output FILE")
    if any(report_format is FleetFormat.PARQUET for _, report_format in outputs):
        import_extra("pyarrow.parquet", "parquet", "Parquet")
    return [*outputs] or [(None, requested or FleetFormat.TABLE)]


def _write_report(fleet: "Fleet", rows: "Rows", report_format: FleetFormat, file: Path | None) -> None:
    from tracebench.report import fleet_formats, page

    if report_format is FleetFormat.TABLE:
        print_lines(lambda _: fleet_formats.terminal_lines(fleet, rows), file)
    elif report_format is FleetFormat.PARQUET:
        with open_output(file) as stream:
            fleet_formats.write_parquet(fleet, rows, stream)
    elif report_format is FleetFormat.MARKDOWN:
        emit_chunks([fleet_formats.as_markdown(fleet, rows)], file)
    else:
        renderers = {"json": fleet_formats.json_chunks, "csv": fleet_formats.csv_chunks}
        emit_chunks(renderers.get(report_format, page.fleet_html)(fleet, rows), file)


def _finish(fleet: "Fleet", needs_summary: bool) -> None:
    from tracebench.report.fleet_words import alerts

    sys.stdout.flush()
    if needs_summary:
        tell("result", fleet.summary)
        for alert in (alert for alert, is_bad in alerts(fleet) if is_bad):
            tell("warning", alert)
    for note in fleet.notes:
        tell("note", note)
    if (fleet.gate and not fleet.gate.passed) or fleet.failed_replays:
        raise typer.Exit(1)
    if fleet.failed_steps or fleet.unknown_runs == fleet.run_count:
        raise typer.Exit(3)
