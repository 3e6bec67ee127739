"""The `erase` command."""

from functools import partial
from typing import Annotated

import typer

from tracebench.cli import options
from tracebench.cli.options import ConfigFile, Format, FormatOption, TrackingUri, connect
from tracebench.cli.output import exit_on, print_result, tell
from tracebench.errors import BadInput


def erase(
    runs: Annotated[
        list[str] | None,
        typer.Argument(metavar="RUN", help="Default: every run in the stores and the trackers."),
    ] = None,
    subject: options.Subject = None,
    decision: options.DecisionId = None,
    dry_run: options.DryRun = False,
    tracking_uri: TrackingUri = None,
    config: ConfigFile = None,
    output_format: FormatOption = Format.TABLE,
) -> None:
    """Erase one person's sealed requests and answers, and list any copies that could not be reached.

    Example: tracebench erase --subject customer-81 --dry-run
    """
    from tracebench.audit.attachments import refresh_audit
    from tracebench.capsule.maintain import erasure
    from tracebench.capsule.read.decisions import Query
    from tracebench.capsule.read.targets import find_run
    from tracebench.report.erasures import erasure_lines

    if bool(subject) == bool(decision):
        raise BadInput("say what to erase, with either --subject or --decision")
    settings, access = connect(tracking_uri, config, write=not dry_run)
    named, renew = [find_run(run, access) for run in runs or ()], partial(refresh_audit, settings=settings)
    result = erasure.erase(Query(decision, subject), named, settings, dry_run, renew)
    if not (result.runs_searched or result.problems or result.trackers_searched):
        raise BadInput(
            "the stores hold no runs, so nothing was searched: name the runs, or pass --tracking-uri"
        )
    print_result(result, erasure_lines(result), output_format)
    if not (result.runs or result.keys_without_capsule or result.left_over or result.problems):
        tell("warning", "nothing matched: the data was erased before or never sealed, or the id is misspelt")
    if subject:
        tell("note", "runs with no capsule cannot be searched")
    kinds = {problem.kind for problem in result.problems}
    exit_on(kinds & {"unreachable"} or kinds)  # An unreached copy gives exit 3, whatever else failed.
