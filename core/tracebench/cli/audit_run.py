"""The `audit-run` command, which scores one run."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tracebench.cli import options
from tracebench.cli.options import flag, option
from tracebench.cli.output import emit, print_lines, tell
from tracebench.cli.replay import replay_order
from tracebench.errors import BadInput

if TYPE_CHECKING:
    from tracebench.report.model import Audit


class ReportFormat(StrEnum):
    """The formats in which `audit-run` can write its report."""

    TABLE = "table"
    JSON = "json"
    MARKDOWN = "markdown"
    CSV = "csv"
    HTML = "html"


_BY_SUFFIX = {".md": ReportFormat.MARKDOWN, **{f".{each}": each for each in ReportFormat}}


def audit_run(
    run: options.Run,
    tracking_uri: options.TrackingUri = None,
    horizons: options.Horizons = None,
    as_of: options.AsOf = None,
    profile: options.Profile = None,
    config: options.ConfigFile = None,
    strict: options.Strict = None,
    report_format: Annotated[
        ReportFormat | None, typer.Option("--format", help="Default: from --output's suffix, else table.")
    ] = None,
    output: Annotated[Path | None, option("FILE", "Write the report here.")] = None,
    attach: Annotated[bool, flag("--attach", "Save the report and scores on the run.")] = False,
    require: options.Require = None,
    level: options.Level = None,
    proved: options.Proved = None,
    replay: options.Replay = False,
    sample: options.Sample = None,
    device: options.Device = None,
    trust_code: options.TrustCode = False,
    no_isolation: options.NoIsolation = False,
    payloads: options.Payloads = False,
) -> None:
    """Score how well a run's decisions could be reproduced, now and later.

    Example: tracebench audit-run models:/credit@champion --require 365
    """
    from tracebench.audit import assessment, attachments
    from tracebench.capsule.format.verdicts import PASSING
    from tracebench.capsule.read.targets import find_run
    from tracebench.settings.config import load_settings
    from tracebench.store import instants
    from tracebench.trackers.interface import AccessOptions

    flags = {"horizons": horizons, "profile": profile, "strict": strict, "require": require, "level": level}
    settings = load_settings(config, tracking_uri=tracking_uri, proved=proved, **flags)
    today = None if as_of is None else instants.parse(as_of)
    order = replay_order(replay, sample, device, trust_code, payloads, no_isolation)
    if proved and settings.require is None:
        raise BadInput("--proved needs --require DAYS")
    if output and output.is_dir():  # Check this first, since a replay may take hours.
        raise BadInput(f"cannot write {output}: it is a folder")
    tracked = find_run(run, AccessOptions(settings.tracking_uri, write=attach, own_process=True))
    if attach:
        tracked.require_writable()
    audit, verdict = assessment.audit_and_replay(tracked, settings, today, order)
    suffix = output.suffix.lower() if output else ""
    _print_report(audit, report_format or _BY_SUFFIX.get(suffix, ReportFormat.TABLE), output)
    if attach:
        if verdict:
            attachments.attach_replayed(tracked, verdict, settings, today)
        elif tracked.origin:
            attachments.attach_new_audit(tracked, settings, today)
        else:
            attachments.attach_audit(tracked, audit)
        tell("attached", f"tracebench/audit.html, .md, .json and the scores, on run {tracked.identity.id}")
    if (audit.gate and not audit.gate.passed) or (verdict and verdict.verdict not in PASSING):
        raise typer.Exit(1)


def _print_report(audit: "Audit", report_format: ReportFormat, output: Path | None) -> None:
    from tracebench.report import formats, page
    from tracebench.report.terminal import terminal_lines

    if report_format is ReportFormat.TABLE:
        print_lines(lambda width: terminal_lines(audit, width), output)
    else:
        renderers = {"json": formats.as_json, "markdown": formats.as_markdown, "csv": formats.as_csv}
        emit(renderers.get(report_format, page.as_html)(audit), output)
    if output:
        tell("result", audit.summary)
    components_by_warning: dict[str, list[str]] = {}
    for name, component in audit.components.items():
        if component.warning:
            components_by_warning.setdefault(component.warning, []).append(name)
    for warning, names in components_by_warning.items():
        tell("warning", f"{', '.join(names)}: {warning}")
    for note in audit.notes:
        tell("note", note)
    if audit.gate and not audit.gate.passed and (output or report_format is not ReportFormat.TABLE):
        tell("gate failed", "; ".join(audit.gate.reasons))
