"""tracebench replay and tracebench compare"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tracebench.cli.options import (
    ConfigFile,
    DecisionId,
    Device,
    Format,
    FormatOption,
    KeyFiles,
    NoIsolation,
    Sample,
    Target,
    TrackingUri,
    TrustCode,
    connect,
)
from tracebench.cli.output import emit, print_result, tell
from tracebench.errors import BadInput
from tracebench.safe_text import mask_secrets

if TYPE_CHECKING:
    from tracebench.audit.replays import ReplayOrder
    from tracebench.replay.interface import Options


@contextmanager
def progress_bar(title: str, resumes: bool = True) -> Iterator[Callable[[int | None, int | None], None]]:
    """Show a progress bar, and yield `advance(done, total)`.

    `total` may be None; `done=None` removes the bar.
    """
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    console = Console(stderr=True)
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not sys.stderr.isatty()
    ) as bar:
        task = bar.add_task(title, total=None)

        def advance(done: int | None, total: int | None) -> None:
            if done is None:
                return bar.live.stop()
            if resumes and done and bar.tasks[0].total is None:
                tell("resuming", f"{done:,} of {total:,} were done before")
            return bar.update(task, completed=done, total=total)

        yield advance


def _options(device: str | None, dtype: str | None, trust_code: bool, no_isolation: bool) -> "Options":
    from tracebench.replay.interface import Options

    if no_isolation and not trust_code:
        raise BadInput("--no-isolation needs --trust-code")
    return Options(device, dtype, trust_code, isolated=not no_isolation)


def replay_order(
    asked: bool, sample: int | None, device: str | None, trust_code: bool, payloads: bool, no_isolation: bool
) -> "ReplayOrder | None":
    if not asked:
        if sample or device or trust_code or payloads or no_isolation:
            raise BadInput("--sample, --device, --trust-code, --no-isolation and --payloads need --replay")
        return None
    from tracebench.audit.replays import ReplayOrder

    return ReplayOrder(_options(device, None, trust_code, no_isolation), sample, payloads)


def replay(
    target: Target,
    device: Device = None,
    dtype: Annotated[
        str | None, typer.Option(metavar="NAME", help="float32, float16 or bfloat16. Default: as recorded.")
    ] = None,
    decision: DecisionId = None,
    sample: Sample = None,
    strict: Annotated[
        bool,
        typer.Option("--strict", help="Exit 1 unless the verdict is exact, and no decision was dropped."),
    ] = False,
    attach: Annotated[
        bool, typer.Option("--attach", help="Sign the verdict, and attach it to the run.")
    ] = False,
    trust_code: TrustCode = False,
    no_isolation: NoIsolation = False,
    requirements: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the requirements of the recorded runtime.")
    ] = None,
    tracking_uri: TrackingUri = None,
    key: KeyFiles = None,
    config: ConfigFile = None,
    output_format: FormatOption = Format.TABLE,
) -> None:
    """Run sealed decisions again from the capsule alone, and compare the answers.

    Example: tracebench replay 99f975e2 --sample 200 --attach
    """
    from tracebench.capsule.crypto import keys
    from tracebench.capsule.format.verdicts import PASSING
    from tracebench.capsule.read.targets import open_target
    from tracebench.replay import replaying
    from tracebench.report.replays import verdict_json, verdict_lines

    if decision and sample:
        raise BadInput("give --decision or --sample, not both")
    settings, access = connect(tracking_uri, config, write=attach)
    location, run = opened = open_target(target, access)
    decision = opened.decision(decision)
    if attach:
        if run is None:
            raise BadInput("--attach needs a run, not a file")
        run.require_writable()
        keys.signing_key()  # Fail on an unusable key now, not after the replay.
    contents = replaying.verified_contents(location, key or ())
    if requirements:
        emit(replaying.requirements(contents, decision), requirements)
    with progress_bar("Replaying") as advance:
        results, drawn = replaying.replay(
            contents,
            _options(device, dtype, trust_code, no_isolation),
            replaying.Selection(decision, sample),
            advance,
        )
    verdict = replaying.make_verdict(contents, results, drawn)
    try:
        if attach and run:
            from tracebench.audit.assessment import as_attached, attach_replayed

            proof = attach_replayed(run, verdict, as_attached(run, settings), None).proof
            tell("attached", f"the signed verdict, on run {run.identity.id}. {proof and proof.sentence()}")
    except BaseException:
        attach = False
        raise
    finally:
        print_result(verdict_json(verdict, results, attach), verdict_lines(verdict, results), output_format)
    is_incomplete = not decision and (
        contents.unfinished or any(each.manifest.dropped for each in contents.segments)
    )
    if strict and is_incomplete:
        tell("failed", "--strict needs every decision, and some were dropped or are not sealed")
    if verdict.verdict not in (("exact",) if strict else PASSING) or (strict and is_incomplete):
        raise typer.Exit(1)


def compare(
    target: Target,
    model: Annotated[
        str,
        typer.Option(metavar="URI|PATH", help="The other model: an MLflow URI or folder, or a saved file."),
    ],
    trust_code: TrustCode = False,
    no_isolation: NoIsolation = False,
    tracking_uri: TrackingUri = None,
    key: KeyFiles = None,
    config: ConfigFile = None,
    output_format: FormatOption = Format.TABLE,
) -> None:
    """List the sealed decisions that another model would change.

    Example: tracebench compare 99f975e2 --model models:/credit@challenger
    """
    from tracebench.capsule.read.targets import open_target
    from tracebench.replay import comparing, replaying
    from tracebench.report.comparisons import comparison_json, comparison_lines

    options = _options(None, None, trust_code, no_isolation)
    _, access = connect(tracking_uri, config)
    location, run = open_target(target, access)
    if run and run.origin:
        tell("note", f"every decision of the trace's run, {run.identity.id}, is compared")
    contents = replaying.verified_contents(location, key or ())
    with progress_bar("Comparing", resumes=False) as advance:
        found = comparing.compare(contents, model, options, access, advance)
    shown = found, contents.location.run, mask_secrets(model)
    print_result(comparison_json(*shown), comparison_lines(*shown), output_format)
    if not found.is_whole:
        raise typer.Exit(1)
