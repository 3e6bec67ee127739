"""tracebench replay"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from tracebench.cli.options import (
    ConfigFile,
    DecisionId,
    Device,
    Format,
    FormatOption,
    KeyFiles,
    Target,
    TrackingUri,
    connect,
)
from tracebench.cli.output import emit, print_result, tell
from tracebench.errors import BadInput


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()
    ) as bar:
        task = bar.add_task(title, total=None)

        def advance(done: int, total: int) -> None:
            if done and bar.tasks[0].total is None:
                tell("resuming", f"{done:,} of {total:,} were done before")
            bar.update(task, completed=done, total=total)

        yield advance


def replay(
    target: Target,
    device: Device = None,
    dtype: Annotated[
        str | None, typer.Option(metavar="NAME", help="float32, float16 or bfloat16. Default: as recorded.")
    ] = None,
    decision: DecisionId = None,
    sample: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Replay N decisions, drawn at random.")
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit 1 unless the verdict is exact.")] = False,
    attach: Annotated[
        bool, typer.Option("--attach", help="Sign the verdict, and attach it to the run.")
    ] = False,
    trust_code: Annotated[
        bool, typer.Option("--trust-code", help="Run source code and pickles that are sealed in the capsule.")
    ] = False,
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
    from tracebench.capsule import decisions, keys, replaying, verifying
    from tracebench.capsule.targets import open_target
    from tracebench.evidence.replayer import Options
    from tracebench.report.replays import verdict_json, verdict_lines

    if decision and sample:
        raise BadInput("give --decision or --sample, not both")
    shelf, run = open_target(target, connect(tracking_uri, config, write=attach)[1])
    if attach:
        if run is None:
            raise BadInput("--attach needs a run, not a file")
        run.require_writable()
        keys.signing_key()  # Better to find out now than after the replay.
    contents, _ = verifying.check_shelf(shelf, keys.load_trust(key or ()), verifying.BlobChecker())
    decisions.require_sound(contents)
    if requirements:
        emit(replaying.requirements(contents, decision), requirements)
    with progress_bar("Replaying") as advance:
        results, drawn = replaying.replay(
            contents, Options(device, dtype, trust_code), decision, sample, advance
        )
    verdict = replaying.make_verdict(contents, results, drawn)
    try:
        if attach and run:
            replaying.attach_verdict(run, verdict, contents)
            tell("attached", f"the signed verdict, on run {run.identity.id}")
    except BaseException:
        attach = False
        raise
    finally:
        print_result(verdict_json(verdict, results, attach), verdict_lines(verdict, results), output_format)
    if verdict.verdict not in (("exact",) if strict else ("exact", "within_tolerance")):
        raise typer.Exit(1)
