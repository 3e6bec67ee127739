"""Autologged `predict` of XGBoost, with 300 trees and 22 columns, beside the same call with capture off.

Each side is a process of its own, since capture cannot be turned off for one call. They take turns, call by call.
"""

import multiprocessing
import os
import statistics
import time
from contextlib import nullcontext
from pathlib import Path

from benchmarks.harness import SCALE, Taken, row

ROWS = 50_000 * SCALE


def clocked(work):
    """Wall time, and the CPU time of all threads."""
    start, used = time.perf_counter(), time.process_time()
    work()
    return time.perf_counter() - start, time.process_time() - used


def serve(pipe, is_watched):
    import mlflow
    import numpy as np
    import pandas as pd
    import xgboost

    import tracebench
    from tracebench.capture.job import JobCapture

    draw = np.random.default_rng(0)
    frame = pd.DataFrame({f"feature_{at}": draw.random(ROWS) for at in range(22)})
    sample = frame[:5000]
    model = xgboost.XGBClassifier(n_estimators=300, n_jobs=int(os.environ.get("BENCH_THREADS", "2")))
    model.fit(sample, sample.sum(axis=1) + draw.normal(size=len(sample)) > 11)
    frames = {size: frame[:size].copy() for size in (SCALE, ROWS)}
    if is_watched:
        tracebench.autolog()
    with mlflow.start_run() if is_watched else nullcontext():
        pipe.send(frame.memory_usage(index=False).sum() + model.predict(frame).nbytes)
        while (asked := pipe.recv()) != "end":
            if asked == "seal":
                pipe.send(clocked(JobCapture.current().runs.writer().run_writer.seal))
            else:
                pipe.send(clocked(lambda: model.predict(frames[asked])))
        pipe.send(None)
        os._exit(0)  # The audit at the run's end is not part of this.


def ask(pipe, what):
    pipe.send(what)
    return pipe.recv()


def report(work, ours, theirs, at_most):
    for at, clock in enumerate((work, "… in CPU time")):
        mine, peer = (Taken(statistics.median(each[at] for each in side)) for side in (ours, theirs))
        row(clock, mine, "Plain `predict`", peer, at_most=at_most)


def stored():
    return sum(each.stat().st_size for each in Path("home/store/runs").rglob("*") if each.is_file())


def main():
    pipes = []
    for is_watched in (True, False):
        pipe, theirs = multiprocessing.Pipe()
        multiprocessing.Process(target=serve, args=(theirs, is_watched), daemon=True).start()
        pipes.append(pipe)
        raw = pipe.recv()
    watched, plain = pipes
    ours, theirs = zip(*((ask(watched, SCALE), ask(plain, SCALE)) for _ in range(301)), strict=True)
    report(f"Autologged `predict`, {SCALE} row{'s' * (SCALE > 1)}", ours, theirs, 1.15)
    ask(watched, "seal")
    before, repeats = stored(), 7 if SCALE == 1 else 3
    turns = [(ask(watched, ROWS), ask(plain, ROWS), ask(watched, "seal")) for _ in range(repeats)]
    ours, theirs, sealing = zip(*turns, strict=True)
    report(f"Autologged `predict`, {ROWS:,} rows, in the call", ours, theirs, 1.3)
    both = [[sum(each) for each in zip(*pair, strict=True)] for pair in zip(ours, sealing, strict=True)]
    report("The same, with sealing and attaching", both, theirs, 6)
    size = (stored() - before) / repeats
    cells = [
        f"{size / ROWS:,.0f} B a row",
        "",
        "The rows and answers in memory",
        f"{raw / ROWS:,.0f} B a row",
    ]
    print(
        f"| Bytes stored | {' | '.join(cells)} | {size / raw:.2f}× | ≤ 3×{' **missed**' * bool(size > 3 * raw)} |"
    )
    for pipe in pipes:
        ask(pipe, "end")


if __name__ == "__main__":
    main()
