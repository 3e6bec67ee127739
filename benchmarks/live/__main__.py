"""python -m benchmarks.live FOLDER"""

import json
import sys
from importlib.metadata import version
from pathlib import Path

from benchmarks.harness import in_scratch
from benchmarks.live import practice
from tracebench.report.formats import markdown_table

STAGES = ("simulated", "forecast", "observed")


def policy_rows(tracker):
    with in_scratch() as (_, python):
        return json.loads(python("-m", "benchmarks.live.policies", tracker).splitlines()[-1])


def policy_table(rows):
    """A cell is the figure at each horizon, once if the two workloads agree."""

    def cell(group, value):
        by_workload = {}
        for row in group:
            by_workload.setdefault(row["workload"], []).append(f"{value(row):g}")
        return " or ".join(dict.fromkeys(" / ".join(each) for each in by_workload.values()))

    groups = {}
    for row in rows:
        groups.setdefault((row["policy"], row["tracker"]), []).append(row)
    header = ["Policy", "Logged to", *(f"Artifacts: {stage}" for stage in STAGES), "Artifacts: really there"]
    return markdown_table(
        [*header, *(f"Sufficient: {stage}" for stage in STAGES)],
        (
            [
                *key,
                *(
                    cell(group, lambda row, stage=stage: row[stage]["artifact_coverage_pct"])
                    for stage in STAGES
                ),
                cell(group, lambda row: row["fetched_pct"]),
                *(
                    cell(group, lambda row, stage=stage: row[stage]["replay_sufficient_pct"])
                    for stage in STAGES
                ),
            ]
            for key, group in sorted(
                groups.items(), key=lambda each: [row["policy"] for row in rows].index(each[0][0])
            )
        ),
    )


def practice_table(rows):
    return markdown_table(
        [
            "Tracker",
            "Job",
            "With our line",
            "Decisions",
            "Reconstructable",
            "Replay sufficient",
            "Gaps",
            "Replay",
        ],
        (
            [
                *(row["tracker"], row["job"], "yes" if row["autolog"] else "no", row["decisions"]),
                *(f"{row[share]:g}%" for share in ("reconstructable_pct", "replay_sufficient_pct")),
                ", ".join(row["gaps"]) or "none",
                ", ".join(f"{count} {verdict}" for verdict, count in row["replay"].items()),
            ]
            for row in rows
        ),
    )


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    policies = [*policy_rows("mlflow"), *policy_rows("wandb")]
    practices = [practice.measure(*job, with_line) for job in practice.JOBS for with_line in (False, True)]
    versions = {name: version(name) for name in ("mlflow", "wandb", "transformers", "scikit-learn")}
    page = [
        "# Live benchmark\n",
        f"Made by `make live`, with {', '.join(' '.join(each) for each in versions.items())}. "
        "[The manual](../../docs/benchmark.md#on-real-trackers) has the method.\n",
        "## The five policies\n",
        "Percentages at 30 / 90 / 365 days. The vendor-named policies are controlled profiles, "
        "and say nothing of what those products can do.\n",
        *policy_table(policies),
        "## Each tracker's own practice, at 365 days\n",
        *practice_table(practices),
    ]
    folder.mkdir(parents=True, exist_ok=True)
    results = {
        "schema": "tracebench/live-results/v1",
        "versions": versions,
        "policies": policies,
        "practice": practices,
    }
    (folder / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    (folder / "results.md").write_text("\n".join(page))
    print(*page, sep="\n")
