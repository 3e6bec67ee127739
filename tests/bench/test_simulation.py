import csv
import json
import random
import runpy
from pathlib import Path
from statistics import fmean, median, pvariance

import pytest

from tests.support.cli import ROOT, snapshot
from tests.support.recordings import fail_at, fork, wait
from tests.support.shared import PUBLISHED, needs_shared
from tracebench.bench import workload

mismatches = runpy.run_path(ROOT / "examples/recount.py")["mismatches"]


def table(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def config(**fields):
    Path("config.json").write_text(json.dumps(fields))
    return ["--config", "config.json"]


def generated(cli, regime, *options):
    assert cli("generate", "--regime", regime, "--output", f"{regime}.jsonl", "--force", *options).code == 0
    return Path(f"{regime}.jsonl")


@needs_shared
def test_all_30_rows_are_the_published_ones(cli):
    options = ["--config", PUBLISHED / "demo-config.json", "--horizons", "30", "90", "365"]
    assert cli("benchmark", *options, "--output", "out").code == 0
    ours, theirs = table("out/results.csv"), table(PUBLISHED / "demo-results.csv")
    our_own = ("evidence_bytes", "bytes_per_request", "metadata_bytes", "payload_bytes")
    assert len(ours) == 30 and list(ours[0]) == list(theirs[0])
    assert [{**row, **dict.fromkeys(our_own)} for row in ours] == [
        {**row, **dict.fromkeys(our_own)} for row in theirs
    ]
    assert Path("out/results.csv").read_bytes() == (ROOT / "results/demo/results.csv").read_bytes()


def test_the_checked_in_demo_has_not_drifted(cli):
    assert "controlled profiles" in cli("demo", "--plots").out
    checked_in = {path.name: path.read_bytes() for path in (ROOT / "results/demo").iterdir()}
    fresh = {path.name: path.read_bytes() for path in Path("results/demo").iterdir()}
    for files in (checked_in, fresh):
        files.update({name: data[:4] for name, data in files.items() if name.endswith(".png")})
    assert fresh == checked_in, "run `make live`, and commit results/demo"


def test_the_recount_agrees_on_random_scenarios_with_drift_and_retention(cli, monkeypatch):
    monkeypatch.setattr(workload, "_AT_ONCE", 17)  # So that versions and batches span the pieces.
    figures = set()
    for seed in range(25):
        draw = random.Random(seed)
        cadences = {
            f"{part}_days": draw.choice([draw.uniform(0.5, 120), 30])
            for part in ("model", "prompt", "config", "index")
        }
        options = config(
            seed=seed,
            requests_per_regime=draw.randint(1, 70),
            base_rate_rps=10 ** draw.uniform(-6.7, -5),
            mean_quiet_seconds=5e5,
            mean_burst_seconds=1e5,
            drift=cadences,
            snapshot_retention_days=draw.choice([0, 30, draw.uniform(0, 100)]),
        )
        days = ["--horizons", f"0,30,{draw.randint(1, 120)}", "--retention", f"0,{draw.randint(1, 90)}"]
        assert cli("benchmark", *options, *days, "--output", "out").code == 0
        workloads = [generated(cli, regime, *options) for regime in workload.REGIMES]
        assert list(mismatches(Path("out"), workloads)) == []
        figures |= {row["artifact_coverage_pct"] for row in table("out/results.csv")}
    assert len(figures) > 50
    Path("out/results.csv").write_text(Path("out/results.csv").read_text().replace("33.333", "33.334", 1))
    assert len(list(mismatches(Path("out"), workloads))) == 1


def test_the_retention_that_is_advised_is_enough_and_a_day_less_is_not(cli):
    options = [
        *config(base_rate_rps=1e-5, mean_quiet_seconds=1e6, drift={"index_days": 40, "prompt_days": 50}),
        "--horizons",
        "20",
    ]
    advice = cli("demo", *options).out.splitlines()[-1]
    days = max(int(cell.split()[0]) for cell in advice.split("|")[2:6])
    cli("demo", *options, "--retention", days - 1, days)
    rows = table("results/demo/retention.csv")
    least = [min(float(row["artifact_complete_pct"]) for row in rows[at::2]) for at in (0, 1)]
    assert least[0] < least[1] == 100


def test_workloads_have_the_asked_rates_and_sizes(cli):
    options = config(requests_per_regime=30_000, token_sigma=2, batch_window_ms=1000)
    dispersion = {}
    for regime, rate in (("poisson", 0.2), ("burst", 0.2 * (80 + 8 * 10) / 90)):
        requests = [json.loads(line) for line in generated(cli, regime, *options).read_text().splitlines()]
        assert 30_000e3 / requests[-1]["arrival_ms"] == pytest.approx(rate, rel=0.06)
        assert median(each["input_tokens"] for each in requests) == pytest.approx(1024, rel=0.05)
        assert max(each["input_tokens"] for each in requests) == 32_768
        assert min(each["output_tokens"] for each in requests) == 1
        assert all(each["batch_id"] == f"{regime}-{int(each['arrival_ms'] // 1000)}" for each in requests)
        bins = [0] * (int(requests[-1]["arrival_ms"] // 1e4) + 1)
        for each in requests:
            bins[int(each["arrival_ms"] // 1e4)] += 1
        dispersion[regime] = pvariance(bins) / fmean(bins)
    assert dispersion["poisson"] == pytest.approx(1, abs=0.1) and dispersion["burst"] > 3


@pytest.mark.parametrize("fault", ["kill", "ENOSPC"])
def test_a_fault_at_any_write_leaves_the_old_results_or_the_new(cli, tmp_path, fault):
    cli("demo", "--output", "out", "--horizons", "2")
    new = snapshot("out")
    cli("demo", "--output", "out", "--horizons", "1")
    old, marker = snapshot("out"), tmp_path / "met"
    for step in range(100):
        marker.unlink(missing_ok=True)
        wait(
            fork(
                lambda step=step: (
                    fail_at(step, fault, marker) or cli("demo", "--output", "out", "--horizons", "2").code
                )
            )
        )
        assert snapshot("out") in (old, new)
        if not marker.exists():
            break
    assert step > 10 and snapshot("out") == new


def test_bad_input_is_refused_and_nothing_is_lost(cli):
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("keep")
    cli("demo", "--output", "mine").refused(2, "notes.txt")
    cli("generate", "--regime", "burst", "--output", "mine/notes.txt").refused(2, "--force")
    cli("demo", *config(base_rate_rps=0)).refused(2, "base_rate_rps")
    cli("demo", *config(requests=5)).refused(2, "requests")
    cli("demo", *config(base_rate_rps=1e-8)).refused(2, "bursts")
    cli("demo", *config(schema="tracebench/bench-config/v2")).refused(2, "newer TraceBench")
    cli("demo", "--horizons", "soon").refused(2, "--horizons")
    assert sorted(map(str, Path().rglob("*"))) == ["config.json", "mine", "mine/notes.txt"]
