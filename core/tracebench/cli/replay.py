"""The `replay` and `compare` commands."""

import shlex
from bisect import insort
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tracebench.cli import options, subjects
from tracebench.cli.options import ConfigFile, Format, FormatOption, TrackingUri, connect, flag, option
from tracebench.cli.output import emit, exit_on, print_result, tell
from tracebench.cli.progress import progress_bar
from tracebench.errors import BadInput
from tracebench.text.safe_text import mask_secrets

if TYPE_CHECKING:
    from tracebench.audit.replays import ReplayOrder
    from tracebench.capsule.crypto.keys import Trust
    from tracebench.capsule.read.contents import Contents
    from tracebench.capsule.read.decisions import Query
    from tracebench.capsule.read.subjects import Search
    from tracebench.environment.recorded import EnvironmentSpec
    from tracebench.replay.interface import ReplayOptions
    from tracebench.replay.runner import Selection
    from tracebench.settings.config import Settings
    from tracebench.trackers.interface import AccessOptions
    from tracebench.trackers.runs import TrackedRun


class Env(StrEnum):
    """The Python environment in which a replay runs."""

    CURRENT = "current"
    RECORDED = "recorded"


def _options(device: str | None, dtype: str | None, trust_code: bool, no_isolation: bool) -> "ReplayOptions":
    from tracebench.replay.interface import ReplayOptions

    if no_isolation and not trust_code:
        raise BadInput("--no-isolation needs --trust-code")
    return ReplayOptions(device, dtype, trust_code, isolated=not no_isolation)


def replay_order(
    replay: bool, sample: int | None, device: str | None, trust_code: bool, payloads: bool, no_isolation: bool
) -> "ReplayOrder | None":
    """Turn the replay flags of `audit` and `audit-run` into an order, or None without --replay."""
    if not replay:
        if sample or device or trust_code or payloads or no_isolation:
            raise BadInput("--sample, --device, --trust-code, --no-isolation and --payloads need --replay")
        return None
    from tracebench.audit.replays import ReplayOrder

    return ReplayOrder(_options(device, None, trust_code, no_isolation), sample, payloads)


def replay(
    target: options.SearchTarget = None,
    device: options.Device = None,
    dtype: Annotated[
        str | None, option("NAME", "float32, float16 or bfloat16. Default: as recorded.")
    ] = None,
    decision: options.DecisionId = None,
    subject: options.Subject = None,
    since: options.Since = None,
    until: options.Until = None,
    sample: options.Sample = None,
    strict: Annotated[
        bool, flag("--strict", "Exit 1 unless the verdict is exact, and no decision was dropped.")
    ] = False,
    attach: Annotated[bool, flag("--attach", "Sign the verdict, and attach it to the run.")] = False,
    trust_code: options.TrustCode = False,
    no_isolation: options.NoIsolation = False,
    requirements: Annotated[
        Path | None, option("FILE", "Write the packages used here. A .toml name gives a lock file.")
    ] = None,
    env: Annotated[
        Env,
        typer.Option(help="With `recorded`, rebuild the recorded environment with uv, and replay in that."),
    ] = Env.CURRENT,
    server: Annotated[
        str | None, option("URL", "Send the model calls to this OpenAI-compatible server again, and compare.")
    ] = None,
    tracking_uri: TrackingUri = None,
    key: options.KeyFiles = None,
    timestamp_root: options.TimestampRoot = None,
    config: ConfigFile = None,
    output_format: FormatOption = Format.TABLE,
) -> None:
    """Run sealed decisions again from the capsule alone, and compare the answers.

    Example: tracebench replay 99f975e2 --sample 200 --attach
    """
    from tracebench.capsule.crypto import keys
    from tracebench.capsule.format.verdicts import PASSING
    from tracebench.replay import runner
    from tracebench.replay.probes import Thoroughness
    from tracebench.replay.server import ServerReplay
    from tracebench.report.replays import failed_on_other_runtime, verdict_json, verdict_lines

    if decision and sample:
        raise BadInput("give --decision or --sample, not both")
    replay_options = _options(device, dtype, trust_code, no_isolation)
    query = subjects.parse_query(target, decision, subject, since, until)
    if env is Env.RECORDED and not trust_code:
        raise BadInput(
            "--env recorded installs and runs the packages that the capsule names, so it needs --trust-code"
        )
    replay_options = replay_options._replace(rebuilt=env is Env.RECORDED)
    server_replay = None if server is None else ServerReplay(server)
    settings, access = connect(tracking_uri, config, write=attach)
    trust = keys.load_trust(key or (), settings, timestamp_root)
    runs, selection, search = _select_decisions(query, target, settings, access, trust)
    if attach:
        for _, run in runs:
            if run is None:
                raise BadInput("--attach needs a run, not a file")
            run.require_writable()
        keys.signing_key()  # Fail on an unusable key now, not after the replay.
    contents = runner.merge_contents([each for each, _ in runs])
    if requirements:
        _write_requirements(runner.requirements(contents, selection), requirements)
    with progress_bar("Replaying", resumes=not server_replay) as advance:
        sampling = selection._replace(sample=sample)
        probes = Thoroughness.PROOF if attach else Thoroughness.DIVERGENCES
        results, drawn = runner.replay(contents, replay_options, sampling, advance, server_replay, probes)
    server_summary = server_replay.summary() if server_replay else None
    verdict = runner.make_verdict(contents, results, drawn, server_summary)
    if search:  # Count only this subject's decisions, not all those of their runs.
        verdict = verdict.model_copy(update={"decisions": sum(len(each.matches) for each in search.found)})
    try:
        for run_contents, run in runs if attach else ():
            from tracebench.audit.attachments import attach_replayed, with_attached_horizons

            digests = {each.digest for each in run_contents.segments}
            run_results = [each for each in results if each.capsule in digests]
            if run and (run_results or not results):
                sampled = None if search or len(runs) > 1 else drawn
                signed = runner.make_verdict(run_contents, run_results, sampled, server_summary)
                proof = attach_replayed(run, signed, with_attached_horizons(run, settings), None).proof
                sentence = proof.sentence() if proof else ""
                tell("attached", f"the signed verdict, on run {run.identity.id}. {sentence}")
    except BaseException:
        attach = False
        raise
    finally:
        names = list(dict.fromkeys(each.location.run for each, _ in runs))
        next_command = None
        is_local = not (replay_options.rebuilt or server_summary)
        if verdict.verdict not in PASSING and is_local and failed_on_other_runtime(results):
            given = {"--subject": subject, "--decision": decision, "--tracking-uri": tracking_uri}
            pairs = [*given.items(), ("--config", config), *(("--key", each) for each in key or ())]
            flags = (str(each) for pair in pairs if pair[1] for each in pair)
            words = ["tracebench", "replay", target, *flags, "--env", "recorded", "--trust-code"]
            next_command = mask_secrets(shlex.join(filter(None, words)))
        document = {**verdict_json(verdict, results, attach, names), **subjects.report_search(search)}
        document["next"] = next_command
        print_result(document, verdict_lines(verdict, results, names, next_command), output_format)
    is_incomplete = not (selection.decision or search) and (
        contents.unfinished
        or any(
            (each.manifest.dropped or each.manifest.uncounted) and not each.excerpts
            for each in contents.segments
        )
    )
    if strict and is_incomplete:
        tell(
            "failed", "--strict needs every decision, and some were dropped, not recorded, or are not sealed"
        )
    if verdict.verdict not in (("exact",) if strict else PASSING) or (strict and is_incomplete):
        raise typer.Exit(1)
    exit_on(problem.kind for problem in (search.problems if search else ()))


def _write_requirements(wanted: "EnvironmentSpec", file: Path) -> None:
    from tracebench.environment.lock_file import pylock

    text, failure = pylock(wanted) if file.suffix == ".toml" else (wanted.requirements(), None)
    emit(text, file)
    if failure:
        tell("warning", failure)
    if wanted.runtime.used is None:
        tell("warning", "this capsule does not say which packages were used: listing all installed ones")


def _select_decisions(
    query: "Query", target: str | None, settings: "Settings", access: "AccessOptions", trust: "Trust"
) -> tuple[list[tuple["Contents", "TrackedRun | None"]], "Selection", "Search | None"]:
    """Return each run with its verified contents, the decisions to replay, and any search by subject."""
    from tracebench.capsule.read.integrity import BlobChecker, check_all, check_segment
    from tracebench.capsule.read.subjects import find_subject
    from tracebench.capsule.read.targets import open_target
    from tracebench.replay.runner import Selection

    checker = BlobChecker()
    if target is not None and query.subject is None:
        opened = open_target(target, access)
        selection = Selection(opened.decision(query.decision))
        verified = check_all(opened.locations, trust, checker)[0]
        return [(each, opened.run) for each in verified], selection, None
    search, among = find_subject(query, target, settings, access, trust), dict[str, list[int]]()
    for contents, _, matches in search.found:
        for segment, entry in matches:
            if segment.digest not in among:
                check_segment(contents, segment, checker)
            insort(among.setdefault(segment.digest, []), entry.position)
    return [(each.contents, each.run) for each in search.found], Selection(among=among), search


def compare(
    target: options.Target,
    model: Annotated[
        str, option("URI|PATH", "The candidate model: an MLflow URI or folder, or a saved file.")
    ],
    trust_code: options.TrustCode = False,
    no_isolation: options.NoIsolation = False,
    tracking_uri: TrackingUri = None,
    key: options.KeyFiles = None,
    config: ConfigFile = None,
    output_format: FormatOption = Format.TABLE,
) -> None:
    """List the sealed decisions that another model would change.

    Example: tracebench compare 99f975e2 --model models:/credit@challenger
    """
    from tracebench.capsule.crypto import keys
    from tracebench.capsule.read.targets import open_target
    from tracebench.replay import comparison, runner
    from tracebench.report.comparisons import comparison_json, comparison_lines

    replay_options = _options(None, None, trust_code, no_isolation)
    _, access = connect(tracking_uri, config)
    locations, run = open_target(target, access)
    if run and run.origin:
        tell("note", f"every decision of the trace's run, {run.identity.id}, is compared")
    contents = runner.verified_contents(locations, keys.load_trust(key or ()))
    with progress_bar("Comparing", resumes=False) as advance:
        outcome = comparison.compare(contents, model, replay_options, access, advance)
    report = outcome, contents.location.run, mask_secrets(model)
    print_result(comparison_json(*report), comparison_lines(*report), output_format)
    if not outcome.is_whole:
        raise typer.Exit(1)
