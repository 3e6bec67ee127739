"""`replay --env recorded`, beside installing the same packages and replaying. It needs a package index, to warm uv's cache."""

import os
import shutil
import sys
from pathlib import Path

from benchmarks.harness import SCALE, Taken, medians, python, row
from tracebench.environment import uv

ROWS = 1_000 * SCALE
JOB = f"""
import numpy as np, tracebench, xgboost
rows = np.random.default_rng(0).normal(size=({ROWS}, 22))
model = xgboost.XGBClassifier(n_estimators=300).fit(rows, rows[:, 0] > 0)
tracebench.autolog()
model.predict_proba(rows)
"""
HOME = Path(os.environ["TRACEBENCH_HOME"])


def replay(*flags):
    [run] = HOME.glob("store/runs/*")
    assert python("-m", "tracebench", "replay", run, "--trust-code", *flags).startswith("exact")


def forget():
    for folder in (HOME / "environments", "synced"):
        shutil.rmtree(folder, ignore_errors=True)


def sync(*flags):
    target, pins = Path("synced").absolute(), Path("used.txt").absolute()
    uv.run("pip", "sync", "--python", sys.executable, "--target", target, *flags, pins)
    replay()


if __name__ == "__main__":
    del os.environ["MLFLOW_TRACKING_URI"]
    python("-c", JOB)
    replay("--requirements", "used.txt", "--env", "recorded")
    works = (lambda: replay("--env", "recorded"), sync, lambda: sync("--compile-bytecode"))
    cold, synced, compiled = medians(*works, repeats=3, between=forget)
    name = f"`replay --env recorded`, {ROWS:,} decisions"
    row(name, Taken(cold.seconds), "`uv pip sync`, and a plain replay", synced, at_most=1.2)
    row(name, Taken(cold.seconds), "… with `--compile-bytecode`", compiled)
    replay("--env", "recorded")
    cached, plain = medians(lambda: replay("--env", "recorded"), replay)
    row("… with the environment cached", Taken(cached.seconds), "A plain replay", plain, at_most=1.2)
