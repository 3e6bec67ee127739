"""Times work beside its peer, and prints the ratio against the target."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def medians(*works, repeats=5, between=lambda: None):
    """Interleaved, so that a busy moment falls on all sides."""
    times = [[] for _ in works]
    for _ in range(repeats):
        for work, taken in zip(works, times, strict=True):
            between()
            taken.append(seconds(work))
    return [statistics.median(taken) for taken in times]


def python(*arguments, check=True, **options):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    if done.returncode and (check or not done.stdout):
        raise RuntimeError(done.stderr[-4000:])
    return done.stdout


@contextmanager
def in_scratch():
    """Yields a folder, and a `python` that runs there with stores of its own, offline."""
    with tempfile.TemporaryDirectory() as folder:
        theirs = ("MLFLOW_", "TRACEBENCH_", "WANDB_")
        environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith(theirs)},
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
            "TRACEBENCH_HOME": f"{folder}/home",
            "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db",
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_LOGGING_LEVEL": "ERROR",
            "WANDB_MODE": "offline",
            "WANDB_SILENT": "true",
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_DATA_DIR": folder,
            "WANDB_CACHE_DIR": folder,
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        yield Path(folder), partial(python, cwd=folder, env=environment)


def peak_megabytes(*arguments):
    """Of a Python process of its own. It is started by a small one, since a child inherits its parent's mark."""
    starter = (
        "import resource, subprocess, sys\n"
        "subprocess.run([sys.executable, *sys.argv[1:]], check=True, stdout=subprocess.DEVNULL)\n"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    return int(python("-c", starter, *arguments)) // 1024


def _time(value):
    return (
        f"{value:.2f} s"
        if value >= 1
        else f"{value * 1e3:.1f} ms"
        if value >= 1e-3
        else f"{value * 1e6:.1f} µs"
    )


def row(work, ours, peer, theirs, at_most=None, faster=None):
    if faster:
        ratio, target, met = f"{theirs / ours:.1f}× faster", f"≥ {faster}×", theirs / ours >= faster
    else:
        ratio, target, met = (
            f"{ours / theirs:.{2 if ours / theirs > 0.01 else 4}f}×",
            f"≤ {at_most}×" if at_most else "",
            ours / theirs <= (at_most or 1e9),
        )
    print(
        f"| {work} | {_time(ours)} | {peer} | {_time(theirs)} | {ratio} | {target}{'' if met else ' **missed**'} |",
        flush=True,
    )
