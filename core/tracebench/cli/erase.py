"""tracebench erase"""

from typing import Annotated

import typer

from tracebench.cli.options import (
    ConfigFile,
    DecisionId,
    DryRun,
    Format,
    FormatOption,
    Subject,
    TrackingUri,
    connect,
)
from tracebench.cli.output import exit_on, print_result, tell
from tracebench.errors import BadInput


def erase(
    runs: Annotated[
        list[str] | None,
        typer.Argument(metavar="RUN", help="Default: every run in the stores and the trackers."),
    ] = None,
    subject: Subject = None,
    decision: DecisionId = None,
    dry_run: DryRun = False,
    tracking_uri: TrackingUri = None,
    config: ConfigFile = None,
    output_format: FormatOption = Format.TABLE,
) -> None:
    """Destroy one subject's sealed payloads, and list the copies that are out of reach.

    Example: tracebench erase --subject customer-81 --dry-run
    """
    from tracebench.capsule.maintain import erasure
    from tracebench.capsule.read.decisions import Query
    from tracebench.capsule.read.targets import find_run
    from tracebench.report.erasures import erasure_lines

    if bool(subject) == bool(decision):
        raise BadInput("say what to erase, with either --subject or --decision")
    settings, access = connect(tracking_uri, config, write=not dry_run)
    result = erasure.erase(
        Query(decision, subject), [find_run(run, access) for run in runs or ()], settings, dry_run
    )
    if not (result.runs_searched or result.problems or result.trackers_searched):
        raise BadInput(
            "the stores here know of no run, so nothing was searched: name the runs or the tracker"
        )
    print_result(result, erasure_lines(result), output_format)
    if not (result.runs or result.keys_without_capsule or result.left_over or result.problems):
        tell("warning", "nothing matched: it was erased before, is spelt differently, or was never sealed")
    if subject:
        tell("note", "runs with no capsule cannot be searched")
    kinds = {problem.kind for problem in result.problems}
    exit_on(kinds & {"unreachable"} or kinds)  # A copy that was not reached decides the exit code.
