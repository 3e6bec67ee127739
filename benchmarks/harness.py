"""Times work beside its peer, and prints the ratio against the target."""

import statistics
import subprocess
import sys
import time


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


def python(*arguments):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], check=True, capture_output=True, text=True
    ).stdout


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
