"""The `seal`, `verify`, `export` and `show` commands."""

from pathlib import Path
from typing import Annotated

import typer

from tracebench.cli import options, subjects
from tracebench.cli.options import ConfigFile, Format, FormatOption, TrackingUri, connect, option
from tracebench.cli.output import emit, exit_on, print_result, tell
from tracebench.errors import BadInput, Damaged

_DEFAULT_LIMIT = 20


def seal(
    run: Annotated[
        str, typer.Argument(metavar="RUN", help="A run or trace (see audit-run), or a SCOPE (see audit).")
    ],
    tracking_uri: TrackingUri = None,
    dry_run: options.DryRun = False,
    config: ConfigFile = None,
    output_format: FormatOption = Format.TABLE,
) -> None:
    """Seal the unsealed decisions of a run, trace or experiment, such as those of a killed job.

    Example: tracebench seal 99f975e2 --dry-run
    """
    from tracebench.audit.attachments import refresh_audit
    from tracebench.capsule.maintain.recovery import seal_run, seal_scope
    from tracebench.capsule.read.targets import find_run_or_scope
    from tracebench.report.capsules import seal_lines
    from tracebench.trackers.runs import TrackedRun
    from tracebench.trackers.scope import Scope

    settings, access = connect(tracking_uri, config, write=not dry_run)
    target = find_run_or_scope(run, access)

    def renew_audit(sealed: TrackedRun) -> None:
        if not dry_run:
            refresh_audit(sealed, settings)

    if isinstance(target, Scope):
        result = seal_scope(target, settings, dry_run, renew_audit)
    else:
        result = seal_run(target, settings, dry_run)
        renew_audit(target)
    print_result(result, seal_lines(result), output_format)
    exit_on(problem.kind for problem in result.problems)


def verify(
    target: options.Target,
    tracking_uri: TrackingUri = None,
    key: options.KeyFiles = None,
    checkpoint: Annotated[
        list[str] | None, option("DIGEST", "Fail unless a capsule has this digest, saved earlier.")
    ] = None,
    timestamp_root: options.TimestampRoot = None,
    config: ConfigFile = None,
    output_format: FormatOption = Format.TABLE,
) -> None:
    """Check the signatures and hashes of a run's capsules, or of an exported file.

    Example: tracebench verify march.tar --key team.pem
    """
    from tracebench.capsule.crypto import keys
    from tracebench.capsule.read import verifier
    from tracebench.capsule.read.problems import problem_of, report_problems
    from tracebench.capsule.read.targets import open_target
    from tracebench.report.capsules import verification_lines

    settings, access = connect(tracking_uri, config)
    trust = keys.load_trust(key or (), settings, timestamp_root)
    try:
        opened = open_target(target, access)
        result = verifier.verify(opened.locations, trust, checkpoint or (), opened.copies())
    except Damaged as error:
        problems = report_problems([problem_of(error)])
        result = verifier.Verification(verdict="failed", problems=problems)
    print_result(result, verification_lines(result), output_format)
    if not key and any(problem.kind == "untrusted" for problem in result.problems):
        tell("note", "to trust a signer, ask them for their public key, and pass it as --key FILE")
    exit_on(problem.kind for problem in result.problems)


def export(
    output: Annotated[
        Path, option("FILE", "A capsule file (.tar), or an unsigned table (.parquet or .jsonl.zst).")
    ],
    target: options.SearchTarget = None,
    decision: options.DecisionId = None,
    subject: options.Subject = None,
    since: options.Since = None,
    until: options.Until = None,
    tracking_uri: TrackingUri = None,
    key: options.KeyFiles = None,
    config: ConfigFile = None,
    output_format: FormatOption = Format.TABLE,
) -> None:
    """Write a run's capsules, one decision, or one person's decisions to one file, with their proofs.

    Example: tracebench export --subject customer-81 --output customer-81.tar
    """
    from tracebench.capsule.crypto import keys
    from tracebench.capsule.read import export as exporter
    from tracebench.capsule.read.contents import read_contents
    from tracebench.capsule.read.export_index import person_notes
    from tracebench.capsule.read.proof import proof_of, worst_proof
    from tracebench.capsule.read.subjects import find_subject
    from tracebench.capsule.read.targets import open_target
    from tracebench.capsule.read.verifier import capsule_notes
    from tracebench.text.safe_text import counted

    query = subjects.parse_query(target, decision, subject, since, until)
    exporter.require_exportable(output)
    settings, access = connect(tracking_uri, config)
    trust, search, person = keys.load_trust(key or (), settings), None, None
    if target is not None and subject is None:
        opened = open_target(target, access)
        choices = exporter.choose(
            [read_contents(each, trust) for each in opened.locations], opened.decision(decision)
        )
    else:
        search = find_subject(query, target, settings, access, trust)
        choices, person = exporter.choose_for_person(search, query)
    exported = [each.contents for each in choices]
    warnings = exporter.export(choices, output, person, settings.timestamp_url)
    warnings += (
        text for each in exported for text in (*(one.message for one in each.problems), *capsule_notes(each))
    )
    for warning in dict.fromkeys([*warnings, *(person_notes(person) if person else ())]):
        tell("warning", warning)
    decisions, proof = sum(each.size() for each in choices), worst_proof(map(proof_of, exported))
    result = {
        "schema": "tracebench/exported/v1",
        "file": str(output),
        "decisions": decisions,
        "proof": proof.model_dump(),
        "withheld": [each.model_dump() for each in person.withheld] if person else [],
        **subjects.report_search(search),
    }
    lines = [f"Wrote {counted(decisions, 'decision')} to {output}", proof.sentence()]
    print_result(result, lines, output_format)
    exit_on(problem.kind for problem in (search.problems if search else ()))


def show(
    target: options.SearchTarget = None,
    decision: options.DecisionId = None,
    subject: options.Subject = None,
    date: Annotated[str | None, option("DAY", "One day in UTC, as 2026-03-14.")] = None,
    since: options.Since = None,
    until: options.Until = None,
    limit: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Show at most N. Default: 20, or all with --subject."),
    ] = None,
    output: Annotated[
        Path | None, option("FILE", "Write a page that a lawyer can read (.html), or JSON (.json).")
    ] = None,
    tracking_uri: TrackingUri = None,
    key: options.KeyFiles = None,
    timestamp_root: options.TimestampRoot = None,
    config: ConfigFile = None,
    output_format: FormatOption = Format.TABLE,
) -> None:
    """Show decisions, each with its request, answer, model and proof.

    Example: tracebench show --subject customer-81 --output customer-81.html
    """
    from tracebench.capsule.crypto import keys
    from tracebench.capsule.read import export as exporter
    from tracebench.capsule.read import targets
    from tracebench.capsule.read.contents import read_contents
    from tracebench.capsule.read.show import show_decisions, show_loose_ledger, show_subject
    from tracebench.capsule.read.subjects import find_subject
    from tracebench.report.capsules import closing_lines, dossiers_lines
    from tracebench.report.dossier_page import dossiers_html
    from tracebench.store import instants

    query = subjects.parse_query(target, decision, subject, since, until, dates_need_subject=False)
    query = query._replace(day=None if date is None else instants.day_of(instants.parse(date)))
    if output and output.suffix.lower() not in (".html", ".htm", ".json"):
        raise BadInput(
            f"--output takes a .html or a .json file, not {output.name}: for a PDF, print the page from a browser"
        )
    settings, access = connect(tracking_uri, config)
    trust = keys.load_trust(key or (), settings, timestamp_root)
    if target is not None and targets.is_loose_ledger(target):
        result = show_loose_ledger(Path(target), query, limit or _DEFAULT_LIMIT)
    elif target is not None and subject is None:
        locations, run = targets.open_target(target, access)
        query = query._replace(origin=run.origin if run else None)
        contents = [read_contents(each, trust) for each in locations]
        result = show_decisions(contents, query, limit or _DEFAULT_LIMIT)
    else:
        result = show_subject(find_subject(query, target, settings, access, trust), limit)
    if output:
        is_json = output.suffix.lower() == ".json"
        text = result.model_dump_json(indent=2) if is_json else dossiers_html(result, query)
        emit(text, output, is_private=True)
        exporter.note_copy({each.run for each in result.decisions if each.run}, output)
    print_result(result, closing_lines(result) if output else dossiers_lines(result), output_format)
    exit_on(problem.kind for problem in result.problems)
