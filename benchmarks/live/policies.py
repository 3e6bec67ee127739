"""python -m benchmarks.live.policies mlflow|wandb: prints, as JSON, one row for each regime, policy and horizon."""

import json
import sys
from pathlib import Path

import tracebench
from benchmarks.live.worlds import PARTS, MlflowWorld, WandbWorld
from tracebench.audit.assessment import audit_run
from tracebench.bench.policies import POLICIES
from tracebench.bench.scenario import BenchConfig
from tracebench.bench.simulation import Simulation
from tracebench.bench.workload import REGIMES, workload
from tracebench.settings.config import Settings
from tracebench.store import instants
from tracebench.trackers.interface import AccessOptions, open_run

HORIZONS = (30, 90, 365)
SHARES = ("artifact_coverage_pct", "control_coverage_pct", "payload_coverage_pct", "replay_sufficient_pct")
CONFIG = BenchConfig()


def payloads(request):
    return [
        f"{request['request_id']} " + "word " * request["input_tokens"],
        "word " * request["output_tokens"],
    ]


def log(world, policy, requests):
    values = {name: value for part in policy.referenced for name, value in world.name_of(part).items()}
    if policy.name == "capsule":
        with world.run({}, False, None) as run, tracebench.record(raise_errors=True) as rec:
            for part in PARTS:
                rec.artifact(part, world.path(part))
            for request in requests:
                rec.decision(*payloads(request), seed=request["seed"], batch=request["batch_id"])
        return run
    values |= {"seed": CONFIG.seed} if "random_seed" in policy.preserved else {}
    table = list(map(payloads, requests)) if "request_input" in policy.preserved else None
    with world.run(values, "model" in policy.preserved, table) as run:
        return run


def audited(run, days, as_of=None):
    # The published method asks for all nine components.
    [horizon] = audit_run(
        open_run(run, AccessOptions()), Settings(horizons=(days,), profile="rag"), as_of
    ).horizons
    assert horizon.basis == ("observed" if as_of else "forecast")
    return {share: getattr(horizon, share) for share in SHARES}


def fetched_pct(world, policy, run):
    """The share of the four artifacts whose original bytes can really be had."""
    if policy.name != "capsule":
        held = sum(world.holds_the_original(part) for part in PARTS if part in policy.preserved)
        return 25 * (held + sum(map(world.still_gives_the_original, policy.referenced)))
    places = [Path(run)] if world.tracker == "W&B" else Path("mlruns").glob("tracebench-store/*")
    blobs = {file.read_bytes() for place in places for file in place.rglob("blobs/sha256/*/*")}
    return 25 * sum(original in blobs for original in world.originals.values())


def measure(world):
    runs, rows = {}, {}
    for regime in REGIMES:
        requests = [json.loads(line) for each in workload(CONFIG, regime) for line in each.lines.splitlines()]
        runs |= {(regime, policy.name): log(world, policy, requests) for policy in POLICIES}
        for row in Simulation(CONFIG, regime, HORIZONS, ()).rows():
            key = (regime, row["policy"], row["horizon_days"])
            rows[key] = {
                "simulated": {share: row[share] for share in SHARES},
                "forecast": audited(runs[key[:2]], key[2]),
            }
    logged = instants.now()
    for days in HORIZONS:
        for part in PARTS:
            if (version := int(days // getattr(CONFIG.drift, f"{part}_days"))) != world.versions[part]:
                world.release(part, version)
        for regime in REGIMES:
            for policy in POLICIES:
                run = runs[regime, policy.name]
                observed = audited(run, days, logged + days * instants.DAY)
                rows[regime, policy.name, days] |= {
                    "observed": observed,
                    "fetched_pct": fetched_pct(world, policy, run),
                }
    names = ("workload", "policy", "horizon_days")
    return [
        {"tracker": world.tracker, **dict(zip(names, key, strict=True)), **row} for key, row in rows.items()
    ]


if __name__ == "__main__":
    print(json.dumps(measure({"mlflow": MlflowWorld, "wandb": WandbWorld}[sys.argv[1]]())))
