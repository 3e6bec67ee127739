"""The simulated benchmark, beside parsing its own workload."""

import json
from pathlib import Path

from benchmarks.harness import SCALE, medians, peak_megabytes, row
from tracebench.bench.results import run_benchmark
from tracebench.bench.scenario import BenchConfig
from tracebench.bench.workload import REGIMES, workload

MILLION = BenchConfig(requests_per_regime=500_000)
config = BenchConfig(requests_per_regime=500_000 * SCALE)
lines = [
    line
    for regime in REGIMES
    for each in workload(MILLION, regime)
    for line in each.lines.decode().splitlines()
]


def parse():
    for line in lines:
        json.loads(line)


def simulate():
    run_benchmark(config, [30, 90, 365], [0, 30, 365], Path("results"), False)


ours, theirs = medians(simulate, parse, repeats=3 if SCALE == 1 else 1)
Path("scenario.json").write_text(config.model_dump_json())
peak = peak_megabytes("-m", "tracebench", "benchmark", "--config", "scenario.json", "--output", "results")
work = f"Generate and score {SCALE * 1_000_000:,} requests, 5 policies × 3 horizons"
row(work, ours._replace(megabytes=peak), "`json.loads` of their lines", theirs.each_of(1 / SCALE), at_most=3)
