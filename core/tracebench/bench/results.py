"""Runs the simulated benchmark. The results folder is written aside, verified, and then swapped in atomically."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from tracebench.bench.policies import POLICIES
from tracebench.bench.scenario import BenchConfig
from tracebench.bench.simulation import Row, Simulation
from tracebench.bench.workload import REGIMES, workload
from tracebench.errors import BadInput, Damaged, import_extra
from tracebench.report.capsules import format_bytes
from tracebench.report.formats import csv_table, markdown_table
from tracebench.store import durable
from tracebench.store.blobs import digest_of
from tracebench.text.safe_text import counted

FORMAT = "tracebench/bench-results/v1"
_MANIFEST = "manifest.json"
SCOPE = {
    "workload": "Simulated requests. No model ran, and no tracker was used.",
    "vendor_rows": "mlflow-reference and wandb-reference are controlled profiles. "
    "They say nothing of what those products can do.",
    "sufficiency": "Structural: the evidence is there. Only a replay shows that the answer is the same.",
    "bytes": "Artifact sizes are virtual. They, the cadences, the batch window and the horizons are knobs, not facts.",
}


def write_workload(config: BenchConfig, regime: str, output: Path, force: bool) -> None:
    if output.is_dir():
        raise BadInput(f"{output} is a folder")
    if output.exists() and not force:
        raise BadInput(f"{output} exists: pass --force to replace it")
    with durable.replacing(output.resolve()) as stream:
        stream.writelines(requests.lines for requests in workload(config, regime))


def run_benchmark(
    config: BenchConfig, horizons: Sequence[int], retentions: Sequence[int], output: Path, plots: bool
) -> str:
    """Write the results to the folder `output`, and return their Markdown report."""
    output = output.resolve()
    _require_replaceable(output)
    plotting = import_extra("tracebench.bench.plots", "plots", "--plots") if plots else None
    simulations = {regime: Simulation(config, regime, horizons, retentions) for regime in REGIMES}
    rows = [row for each in simulations.values() for row in each.rows()]
    sweep = [row for each in simulations.values() for row in each.sweep_rows()]
    markdown = "\n".join(_markdown(rows, list(simulations.values()), horizons))
    tables = {"results.csv": csv_table(rows), "results.md": markdown, "retention.csv": csv_table(sweep)}
    files = {name: text.encode() for name, text in tables.items()}
    pictures: dict[str, bytes] = plotting.draw(rows, sweep) if plotting else {}
    manifest = {
        "schema": FORMAT,
        "config": config.model_dump(mode="json"),
        "horizons_days": list(horizons),
        "retention_days": list(retentions),
        "scope": SCOPE,
        "workloads": {regime: each.summary() for regime, each in simulations.items()},
        "files_sha256": {name: digest_of(data) for name, data in files.items()},
        "plots": list(pictures),  # Not hashed: their bytes depend on the version of Matplotlib.
    }
    files |= {**pictures, _MANIFEST: (json.dumps(manifest, indent=2) + "\n").encode()}
    staged = durable.temporary_name(output.parent)
    try:
        for name, data in files.items():
            durable.write(staged / name, data)
        _validate(staged, len(REGIMES) * len(POLICIES) * len(horizons))
        _require_replaceable(output)
        durable.exchange(staged, output)
    finally:
        shutil.rmtree(staged, ignore_errors=True)
    return markdown


def _require_replaceable(output: Path) -> None:
    """Refuse to replace a folder that holds anything but an earlier benchmark's results."""
    if not output.exists():
        return
    if not output.is_dir():
        raise BadInput(f"{output} is a file: name a new folder")
    if Path.cwd().is_relative_to(output):
        raise BadInput(f"{output} is the working folder: name a new folder")
    results = set()
    with suppress(OSError, ValueError, KeyError, TypeError):
        manifest = json.loads((output / _MANIFEST).read_bytes())
        if manifest["schema"] == FORMAT:
            results = {_MANIFEST, *manifest["files_sha256"], *manifest["plots"]}
    if others := sorted(each.name for each in output.iterdir() if each.name not in results):
        raise BadInput(f"{output} holds {others[0]}, which is not a benchmark's result: name another folder")


def _validate(folder: Path, rows: int) -> None:
    for name, digest in json.loads((folder / _MANIFEST).read_bytes())["files_sha256"].items():
        if digest_of((folder / name).read_bytes()) != digest:
            raise Damaged(f"{folder / name}: the file on disk differs from the computed result")
    if (written := len((folder / "results.csv").read_bytes().splitlines()) - 1) != rows:
        raise Damaged(f"{folder}: it has {written} rows, not {rows}")


def _markdown(rows: list[Row], simulations: list[Simulation], horizons: Sequence[int]) -> Iterator[str]:
    yield "# Simulated benchmark\n"
    yield " ".join(SCOPE.values()) + "\n"
    shares = ("artifact_coverage", "control_coverage", "payload_coverage", "replay_sufficient")
    yield from markdown_table(
        ["Workload", "Policy", "Days", "Artifacts", "Controls", "Payloads", "Replay sufficient", "Evidence"],
        (
            [
                *(row["workload"], row["policy"], str(row["horizon_days"])),
                *(f"{row[share + '_pct']:g}%" for share in shares),
                format_bytes(row["evidence_bytes"]),
            ]
            for row in rows
        ),
    )
    yield "## How long to keep what is only named\n"
    yield "For no request to lose it, a version must be kept this long after it is replaced. The size is the most on hand at once.\n"
    needed = {
        days: [*map(max, zip(*(each.retention_needed(days) for each in simulations), strict=True))]
        for days in horizons
    }
    yield from markdown_table(
        ["Horizon", *(component for component, _, _ in needed[horizons[0]]), "In all"],
        (
            [
                f"{days} days",
                *(f"{counted(retention, 'day')}, {format_bytes(size)}" for _, retention, size in artifacts),
                format_bytes(sum(size for _, _, size in artifacts)),
            ]
            for days, artifacts in needed.items()
        ),
    )
