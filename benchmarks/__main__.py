"""python -m benchmarks [NAME ...]: each group runs in a scratch folder, in a process of its own."""

import sys

from benchmarks.harness import in_scratch

GROUPS = ("recording", "ingest", "commands", "replay", "simulation", "fleet")

print("| Work | TraceBench | Peer | Peer's time | Ratio | Target |\n|---|---|---|---|---|---|", flush=True)
for group in sys.argv[1:] or GROUPS:
    with in_scratch() as (_, python):
        print(python("-m", f"benchmarks.{group}"), end="", flush=True)
