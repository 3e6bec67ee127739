"""Times work beside its peer, and prints the ratio against the target."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]


SCALE = int(os.environ.get("BENCH_SCALE", "1"))
"""1 for the usual size, or 10."""


class Taken(NamedTuple):
    seconds: float
    megabytes: int | None = None
    """The peak of the whole process meanwhile, with all that it had imported."""

    def each_of(self, count):
        return self._replace(seconds=self.seconds / count)


def timed(work):
    is_linux = sys.platform == "linux"
    if is_linux:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    start = time.perf_counter()
    work()
    seconds = time.perf_counter() - start
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()) if is_linux else None
    return Taken(seconds, peak and int(peak[1]) // 1024)


def medians(*works, repeats=5, between=lambda: None):
    """Interleaved, and in turn first and last, so that a busy moment falls on all sides."""
    times = [[] for _ in works]
    for repeat in range(repeats):
        for work, taken in list(zip(works, times, strict=True))[:: -1 if repeat % 2 else 1]:
            between()
            taken.append(timed(work))
    return [
        Taken(statistics.median(each.seconds for each in taken), max(each.megabytes or 0 for each in taken))
        for taken in times
    ]


def python(*arguments, check=True, **options):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    if done.returncode and (check or not done.stdout):
        raise RuntimeError(done.stderr[-4000:])
    return done.stdout


@contextmanager
def in_scratch(**variables):
    """Yields a folder, and a `python` that runs there with stores of its own, offline."""
    with tempfile.TemporaryDirectory() as folder:
        theirs = ("MLFLOW_", "TRACEBENCH_", "WANDB_")
        environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith(theirs)},
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
            "TRACEBENCH_HOME": f"{folder}/home",
            "TRACEBENCH_PROVE": "0",  # `proving` measures it.
            "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db",
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_MODEL_CATALOG_URI": "",
            "MLFLOW_LOGGING_LEVEL": "ERROR",
            "WANDB_MODE": "offline",
            "WANDB_SILENT": "true",
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_DATA_DIR": folder,
            "WANDB_CACHE_DIR": folder,
            "HF_HUB_DISABLE_TELEMETRY": "1",
            **variables,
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
    """`faster=1` is for a row with no target."""
    ratio = ours.seconds / theirs.seconds
    if faster:
        shown, target, met = f"{1 / ratio:,.1f}× faster", f"≥ {faster}×" * (faster > 1), 1 / ratio >= faster
    else:
        shown, target = f"{ratio:.{2 if ratio > 0.01 else 4}f}×", f"≤ {at_most}×" if at_most else ""
        met = not at_most or ratio <= at_most
    peak = f"{ours.megabytes:,} MB" if ours.megabytes else ""
    cells = [
        work,
        _time(ours.seconds),
        peak,
        peer,
        _time(theirs.seconds),
        shown,
        target + " **missed**" * (not met),
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
