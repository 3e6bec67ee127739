"""Runs each group in a scratch folder, in a process of its own: at the usual size, then at ten times that."""

import argparse

from benchmarks.harness import in_scratch

GROUPS = (
    "recording",
    "predicting",
    "deciding",
    "masking",
    "proving",
    "ingest",
    "commands",
    "replay",
    "simulation",
    "fleet",
    "traces",
    "subjects",
    "environments",
)
HEADER = ("Work", "TraceBench", "Peak memory", "Peer", "Peer's time", "Ratio", "Target")

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("groups", nargs="*", help=f"{', '.join(GROUPS)}; or tolerances, which measures no speed")
parser.add_argument("--scale", choices=["1", "10"], help="only this size")
asked = parser.parse_args()

for scale in ["1"] if asked.groups == ["tolerances"] else [asked.scale] if asked.scale else ["1", "10"]:
    if asked.groups != ["tolerances"]:
        print(f"\n## {'At the usual size' if scale == '1' else 'At ten times that'}\n")
        print(f"| {' | '.join(HEADER)} |\n{'|---' * len(HEADER)}|", flush=True)
    for group in asked.groups or GROUPS:
        with in_scratch(BENCH_SCALE=scale) as (_, python):
            print(python("-m", f"benchmarks.{group}"), end="", flush=True)
