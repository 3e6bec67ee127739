"""The simulated benchmark, beside parsing its own workload."""

import json
from pathlib import Path

from benchmarks.harness import medians, peak_megabytes, row
from tracebench.bench.results import run_benchmark
from tracebench.bench.scenario import BenchConfig
from tracebench.bench.workload import REGIMES, workload

config = BenchConfig(requests_per_regime=500_000)
lines = [
    line
    for regime in REGIMES
    for each in workload(config, regime)
    for line in each.lines.decode().splitlines()
]


def parse():
    for line in lines:
        json.loads(line)


def peak(requests):
    Path("scenario.json").write_text(json.dumps({"requests_per_regime": requests // 2}))
    return peak_megabytes("-m", "tracebench", "benchmark", "--config", "scenario.json", "--output", "results")


ours, theirs = medians(
    lambda: run_benchmark(config, [30, 90, 365], [0, 30, 365], Path("results"), False), parse, repeats=3
)
peaks = f"peak {peak(1_000_000)} MB; {peak(10_000_000)} MB at ten million"
row(
    f"Generate and score a million requests, 5 policies × 3 horizons ({peaks})",
    ours,
    "`json.loads` of their lines",
    theirs,
    at_most=3,
)
