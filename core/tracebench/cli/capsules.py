"""tracebench seal, verify, export and show"""

from pathlib import Path
from typing import Annotated

import typer

from tracebench.cli.options import (
    ConfigFile,
    DecisionId,
    DryRun,
    Format,
    FormatOption,
    KeyFiles,
    Subject,
    Target,
    TrackingUri,
    connect,
)
from tracebench.cli.output import exit_on, print_result, tell
from tracebench.errors import Damaged


def seal(
    run: Annotated[
        str,
        typer.Argument(
            metavar="RUN", help="A run or a trace, as audit-run takes it, or a SCOPE, as audit does."
        ),
    ],
    tracking_uri: TrackingUri = None,
    dry_run: DryRun = False,
    config: ConfigFile = None,
    output_format: FormatOption = Format.TABLE,
) -> None:
    """Seal what is left of a run, a trace or an experiment, or recover a killed job's decisions.

    Example: tracebench seal 99f975e2 --dry-run
    """
    from tracebench.capsule.maintain.recovery import seal_run, seal_scope
    from tracebench.capsule.read.targets import find_run_or_scope
    from tracebench.evidence.scope import Scope
    from tracebench.report.capsules import seal_lines

    settings, access = connect(tracking_uri, config, write=not dry_run)
    found = find_run_or_scope(run, access)
    result = (
        seal_scope(found, settings, dry_run)
        if isinstance(found, Scope)
        else seal_run(found, settings, dry_run)
    )
    print_result(result, seal_lines(result), output_format)
    exit_on(problem.kind for problem in result.problems)


def verify(
    target: Target,
    tracking_uri: TrackingUri = None,
    key: KeyFiles = None,
    checkpoint: Annotated[
        list[str] | None,
        typer.Option(metavar="DIGEST", help="A capsule digest kept elsewhere, which must be there."),
    ] = None,
    config: ConfigFile = None,
    output_format: FormatOption = Format.TABLE,
) -> None:
    """Check every byte of a run's capsules, or of an exported file.

    Example: tracebench verify march.tar --key team.pem
    """
    from tracebench.capsule.crypto import keys
    from tracebench.capsule.read import verifying
    from tracebench.capsule.read.contents import problem_of
    from tracebench.capsule.read.targets import open_target
    from tracebench.report.capsules import verification_lines

    trust, (_, access) = keys.load_trust(key or ()), connect(tracking_uri, config)
    try:
        result = verifying.verify(open_target(target, access).copies(), trust, checkpoint or ())
    except Damaged as error:
        problems = verifying.report_problems([problem_of(error)])
        result = verifying.Verification(verdict="failed", problems=problems)
    print_result(result, verification_lines(result), output_format)
    if not key and any(problem.kind == "untrusted" for problem in result.problems):
        tell("note", "to trust a signer, ask them for their public key, and pass it as --key FILE")
    exit_on(problem.kind for problem in result.problems)


def export(
    target: Target,
    output: Annotated[
        Path,
        typer.Option(
            metavar="FILE", help="A capsule file (.tar), or an unsigned table (.parquet or .jsonl.zst)."
        ),
    ],
    decision: DecisionId = None,
    tracking_uri: TrackingUri = None,
    key: KeyFiles = None,
    config: ConfigFile = None,
    output_format: FormatOption = Format.TABLE,
) -> None:
    """Write a run's capsules, or one decision with its proof, to one file.

    Example: tracebench export 99f975e2 --output march.tar
    """
    from tracebench.capsule.crypto import keys
    from tracebench.capsule.read import exporting
    from tracebench.capsule.read.contents import read_contents
    from tracebench.capsule.read.proof import proof_of
    from tracebench.capsule.read.targets import open_target
    from tracebench.capsule.read.verifying import notes_on
    from tracebench.safe_text import counted

    opened = open_target(target, connect(tracking_uri, config)[1])
    contents = read_contents(opened.location, keys.load_trust(key or ()))
    decisions, proof = exporting.export(contents, output, opened.decision(decision)), proof_of(contents)
    for warning in [*(problem.message for problem in contents.problems), *notes_on(contents)]:
        tell("warning", warning)
    result = {
        "schema": "tracebench/exported/v1",
        "file": str(output),
        "decisions": decisions,
        "proof": proof.model_dump(),
    }
    print_result(
        result, [f"Wrote {counted(decisions, 'decision')} to {output}", proof.sentence()], output_format
    )


def show(
    target: Target,
    decision: DecisionId = None,
    subject: Subject = None,
    date: Annotated[str | None, typer.Option(metavar="DAY", help="A day in UTC, such as 2026-03-14.")] = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="The most dossiers to print.")] = 20,
    tracking_uri: TrackingUri = None,
    key: KeyFiles = None,
    config: ConfigFile = None,
    output_format: FormatOption = Format.TABLE,
) -> None:
    """Print a decision's dossier: what was asked and answered, by what, with what proof.

    Example: tracebench show 99f975e2 --subject customer-81
    """
    from tracebench import instants
    from tracebench.capsule.crypto import keys
    from tracebench.capsule.read import dossier, targets
    from tracebench.capsule.read.contents import read_contents
    from tracebench.capsule.read.decisions import Query
    from tracebench.report.capsules import dossiers_lines

    query = Query(decision, subject, None if date is None else instants.day_of(instants.parse(date)))
    if targets.is_loose_ledger(target):
        result = dossier.show_loose_ledger(Path(target), query, limit)
    else:
        location, run = targets.open_target(target, connect(tracking_uri, config)[1])
        query = query._replace(origin=run.origin if run else None)
        result = dossier.show(read_contents(location, keys.load_trust(key or ())), query, limit)
    print_result(result, dossiers_lines(result), output_format)
    exit_on(problem.kind for problem in result.problems)
