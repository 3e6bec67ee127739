"""The commands of the batch experiment, which tests whether batching changes a model's answers."""

from pathlib import Path
from typing import Annotated

from tracebench.cli.options import OutputFolder, flag, option
from tracebench.cli.output import emit, tell
from tracebench.cli.progress import progress_bar
from tracebench.errors import BadInput


def gpu_run(
    plan: Annotated[Path, option("FILE", "The experiment's plan, as JSON.")],
    output: OutputFolder,
    model_path: Annotated[
        Path | None, option("DIR", "The plan's model. Default: its revision on the hub.")
    ] = None,
    implementation_commit: Annotated[
        str | None, option("SHA", "Recorded in the bundle. Default: this folder's commit.")
    ] = None,
    device: Annotated[str | None, option("NAME", "cpu, cuda or cuda:N. Default: the plan's.")] = None,
    smoke: Annotated[bool, flag("--smoke", "Run a small part of the plan, as a quick test.")] = False,
) -> None:
    """Test whether batching changes a model's answers, on a CPU or GPU. Run it again to resume.

    Example: tracebench gpu-run --plan gpu/plans/distilgpt2.json --output build/evidence
    """
    from tracebench.bench.plan import load_plan
    from tracebench.bench.plan_runner import run_plan
    from tracebench.environment.runtime import describe_runtime
    from tracebench.process.plugins import plugins

    planned, document = load_plan(plan, smoke)
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise BadInput(f"{output} is not empty, and evidence is never overwritten: name a new folder")
    commit = implementation_commit or (describe_runtime()["source"] or {}).get("commit", "unknown")
    [engine_class] = (point.load() for point in plugins("engines").values())
    with engine_class(planned, model_path, device) as engine, progress_bar("Schedules") as advance:
        for deviation in engine.describe()["deviations_from_plan"]:
            tell("warning", f"not as planned: {deviation}")
        manifest = run_plan(planned, document, engine, output.absolute(), commit, advance)
    records, failed = manifest["execution_records"], manifest["failed_records"]
    emit(f"Wrote {records} records, {failed} of them failed, to {output}\n")


def gpu_analyze(
    evidence: Annotated[Path, option("DIR", "The output folder of gpu-run.")], output: OutputFolder
) -> None:
    """Verify the output of gpu-run, and report how often the answers diverged.

    Example: tracebench gpu-analyze --evidence build/evidence --output build/results
    """
    from tracebench.bench import analysis
    from tracebench.bench.bundle import read_bundle

    bundle = read_bundle(evidence)
    rows = analysis.divergence_rows(bundle)
    document = {"schema": "tracebench/gpu-results/v1", "manifest": bundle.manifest, "results": rows}
    emit(analysis.write_tables(output, "gpu-results", rows, document))


def gpu_compare(
    evidence: Annotated[tuple[Path, Path], option("A B", "Two outputs of gpu-run.")], output: OutputFolder
) -> None:
    """Verify two runs of one plan on one runtime, and count where their outcomes differ.

    Example: tracebench gpu-compare --evidence build/first build/second --output build/replication
    """
    from tracebench.bench import analysis
    from tracebench.bench.bundle import read_bundle

    row = analysis.replication_row(*map(read_bundle, evidence))
    document = {"schema": "tracebench/gpu-replication/v1", **row}
    emit(analysis.write_tables(output, "gpu-replication", [row], document))
