"""Whole commands, each in a cold process."""

import sys
from pathlib import Path

from benchmarks.harness import SCALE, Taken, medians, peak_megabytes, python, row

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
LOOK = "import mlflow, sys; c = mlflow.MlflowClient(); c.get_run(sys.argv[1]); c.list_artifacts(sys.argv[1])"


MORE_ROWS = """
import mlflow, sys
with mlflow.start_run(sys.argv[1]):
    for _ in range(int(sys.argv[2])):
        mlflow.trace(lambda question: "answer")("question")
"""
MORE_DECISIONS = """
import tracebench, sys
with tracebench.record() as rec:
    rec.artifact("model", text=bytes(range(256)) * 40 * int(sys.argv[1]))
    rec.decisions(*[["q" * 1024] * 10 * int(sys.argv[1])] * 2, seed=7)
print(rec.capsule)
"""


def command(*arguments):
    return lambda: python("-m", "tracebench", *arguments)


def with_peak(taken, *arguments):
    return taken._replace(megabytes=peak_megabytes("-m", "tracebench", *arguments))


run = python(EXAMPLES / "existing_runs.py").split()[-1]
python("-c", MORE_ROWS, run, 3 * (SCALE - 1))
command("export", python("-c", MORE_DECISIONS, SCALE).strip(), "--output", "small.tar")()

auditing, looking = medians(command("audit-run", run), lambda: python("-c", LOOK, run))
peer = "Import MLflow, get the run, list its artifacts"
row(
    f"`audit-run`, cold, {3 * SCALE} traces",
    with_peak(auditing, "audit-run", run),
    peer,
    looking,
    at_most=1.2,
)
helping, checking, importing = medians(
    command("--help"), command("verify", "small.tar"), lambda: python("-c", "import mlflow")
)
work = f"`verify FILE`, {10 * SCALE} decisions"
row(work, with_peak(checking, "verify", "small.tar"), "`import mlflow`", importing, at_most=0.25)
if SCALE > 1:
    sys.exit()  # The rest has no size.
row("`--help`", with_peak(helping, "--help"), "`import mlflow`", importing, at_most=0.25)

SHORT_RUN = "import mlflow\nwith mlflow.start_run(): mlflow.log_param('a', 1)"
OURS = """
import time, importlib.metadata
[point] = importlib.metadata.entry_points(group="mlflow.run_context_provider", name="tracebench")
import logging, typing  # MLflow has loaded these by then.
start = time.perf_counter()
point.load()().in_context()
print(time.perf_counter() - start)
"""
[short_run] = medians(lambda: python("-c", SHORT_RUN), repeats=3)
# Timing the job with and without us would drown this in noise, so our part is timed alone.
added = Taken(sorted(float(python("-c", OURS)) for _ in range(5))[2])
row(
    "Added by the plugin when it is not enabled",
    added,
    "`import mlflow` and a short run",
    short_run,
    at_most=0.02,
)
