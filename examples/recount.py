"""Recomputes a benchmark's table, request by request, from its raw workloads. It imports nothing of TraceBench.

    python examples/recount.py RESULTS poisson.jsonl burst.jsonl

The workloads come from `tracebench generate`, with the same config.
"""

import csv
import hashlib
import json
import sys
from collections import Counter
from fractions import Fraction
from pathlib import Path

ARTIFACTS, CONTROLS, PAYLOADS = (
    ["model", "prompt", "config", "index"],
    ["seed", "batch", "runtime"],
    ["in", "out"],
)
GROUPS = {"artifact": ARTIFACTS, "control": CONTROLS, "payload": PAYLOADS}
POLICIES = {  # What each holds, and what it only names.
    "input-output-only": (PAYLOADS, []),
    "mlflow-reference": (["seed"], ["model", "config"]),
    "wandb-reference": (["seed"], ["model", "prompt", "config"]),
    "full-artifact-dedup": ([*ARTIFACTS, "seed", *PAYLOADS], []),
    "capsule": (ARTIFACTS + CONTROLS + PAYLOADS, []),
}


def microseconds(days):
    return round(days * 86_400_000_000)


def recount(config, arrivals, policy, days, retention):
    held, named = policy
    cadence = {part: microseconds(config["drift"][f"{part}_days"]) for part in ARTIFACTS}
    totals = Counter()
    for arrival in arrivals:
        have = set(held)
        for part in named:
            replaced = (arrival // cadence[part] + 1) * cadence[part]
            if arrival + microseconds(days) - replaced < microseconds(retention):
                have.add(part)
        for group, parts in GROUPS.items():
            totals[f"{group}_coverage_pct"] += Fraction(len(have.intersection(parts)), len(parts))
            totals[f"{group}_complete_pct"] += have.issuperset(parts)
        totals["replay_sufficient_pct"] += len(have) == 9
    figures = {name: 100 * Fraction(total) / len(arrivals) for name, total in totals.items()}
    figures["unique_blob_bytes"] = sum(
        len({arrival // cadence[part] for arrival in arrivals}) * config["artifact_bytes"][part]
        for part in ARTIFACTS
        if part in held
    )
    return {**figures, "requests": len(arrivals)}


def mismatches(results, workloads):
    manifest = json.loads((results / "manifest.json").read_text())
    config, raw = (
        manifest["config"],
        {hashlib.sha256(data).hexdigest(): data for data in map(Path.read_bytes, workloads)},
    )
    arrivals = {}
    for name, summary in manifest["workloads"].items():
        if summary["sha256"] not in raw:
            sys.exit(f"none of those files is the {name} workload of {results}")
        requests = (json.loads(line, parse_float=Fraction) for line in raw[summary["sha256"]].splitlines())
        arrivals[name] = [int(request["arrival_ms"] * 1000) for request in requests]
    for table in ("results.csv", "retention.csv"):
        for row in csv.DictReader((results / table).read_text().splitlines()):
            policy = POLICIES[row["policy"]] if "policy" in row else (CONTROLS + PAYLOADS, ARTIFACTS)
            retention = float(row.get("retention_days", config["snapshot_retention_days"]))
            figures = recount(config, arrivals[row["workload"]], policy, int(row["horizon_days"]), retention)
            for name in figures.keys() & row.keys():
                # The table has three places, and never rounds to 0 or to 100.
                room = (
                    0
                    if figures[name] in (0, 100)
                    else Fraction(1, 1000 if not 0.001 < figures[name] < 99.999 else 2000)
                )
                if abs(Fraction(row[name]) - figures[name]) > room:
                    yield f"{table}: {', '.join(list(row.values())[:3])}: {name} is {row[name]}, not {float(figures[name])}"


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    found = list(mismatches(Path(sys.argv[1]), map(Path, sys.argv[2:])))
    print(*found, f"{len(found)} mismatches", sep="\n")
    sys.exit(bool(found))
