"""One decision of 1 KiB in and 256 B out; then a million of them."""

import hashlib
import json
import os
import shutil

import tracebench
from benchmarks.harness import SCALE, medians, row, timed
from tracebench.capsule.crypto import keys
from tracebench.capsule.read import verifier
from tracebench.capsule.read.contents import read_contents
from tracebench.capsule.read.decisions import Query
from tracebench.capsule.read.show import show_decisions
from tracebench.capsule.read.targets import open_target
from tracebench.trackers.interface import AccessOptions

FILE = os.open("floor.jsonl", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
MILLION = 1_000_000


def floor(count, request, output):
    for _ in range(count):
        line = json.dumps({"request": request, "output": output}).encode()
        hashlib.sha256(line).digest()
        os.write(FILE, line)


def fill(rec, count, payloads):
    """In two processes and in batches, since this part is not timed."""
    rows = [[each] * 1000 for each in payloads]
    child = os.fork()
    for _ in range(count // 2000):
        last = rec.decisions(*rows, seed=7)[-1]
    if not child:
        os._exit(0)
    os.waitpid(child, 0)
    return last


def millions():
    count, payloads = SCALE * MILLION, ("q" * 1024, "a" * 256)
    with tracebench.record(raise_errors=True) as rec:
        last = fill(rec, count, payloads)
        os.sync()
        sealing = timed(rec.close)
    location = open_target(str(rec.capsule), AccessOptions()).location
    results = []
    checking = timed(lambda: results.append(verifier.verify([location], keys.load_trust())))
    assert (results[0].verdict, results[0].decisions) == ("verified", count)
    finding = timed(lambda: show_decisions([read_contents(location, keys.load_trust())], Query(last), 1))
    shutil.rmtree(rec.capsule)
    peer = timed(lambda: floor(MILLION, *payloads)).each_of(1 / SCALE)
    row(f"Seal {count:,} decisions", sealing, "The floor", peer, at_most=2)
    row("Verify them", checking, "The floor", peer, at_most=2)
    row("Find and prove one of them", finding, "Verifying them all", checking, faster=1)


def one_decision():
    request, output, count = "q" * 1024 * SCALE, "a" * 256 * SCALE, 20_000 // SCALE

    def decide():
        for _ in range(count):
            rec.decision(request, output, seed=7)

    def decide_with_every_field():
        for number in range(count):
            rec.decision(request, output, seed=7, batch=[1, 2, 3, number], subject="customer-81")

    with tracebench.record(raise_errors=True) as rec:
        times = medians(decide, decide_with_every_field, lambda: floor(count, request, output), repeats=9)
    ours, full, peer = (each.each_of(count) for each in times)
    row(f"Record one decision of {SCALE} KiB", ours, "The floor", peer, at_most=3)
    row("… with a subject and batch ids", full, "The floor", peer, at_most=3)

    import mlflow
    import wandb

    with wandb.init() as run:
        logging = timed(lambda: [run.log({"request": request, "output": output}) for _ in range(3000)])
    row("Record one decision", ours, "`wandb.log`, offline", logging.each_of(3000), faster=5)
    traced = mlflow.trace(lambda request: output)
    [tracing] = medians(
        lambda: [*map(traced, [request] * 200), mlflow.flush_trace_async_logging()], repeats=1
    )
    row("Record one decision", ours, "`mlflow.trace`, flushed every 200", tracing.each_of(200), faster=100)


def frame_rows():
    import numpy as np
    import pandas as pd

    count, draw = 5000 * SCALE, np.random.default_rng(0)
    frame = pd.DataFrame(draw.random((count, 16))).add_prefix("feature_")
    for number in range(2):
        frame[f"count_{number}"] = draw.integers(0, 1000, count)
        frame[f"text_{number}"] = [f"customer-{each}" for each in draw.integers(0, count, count)]
        frame[f"region_{number}"] = pd.Categorical(draw.choice(["north", "south", "east"], count))
    dicts, outputs = frame.to_dict("records"), draw.random(count).tolist()
    with tracebench.record(raise_errors=True) as rec:
        times = medians(
            lambda: rec.decisions(frame, outputs), lambda: rec.decisions(dicts, outputs), repeats=9
        )
    ours, peer = (each.each_of(count) for each in times)
    row(
        f"`rec.decisions`, per row of a frame of {count:,} × 22",
        ours,
        "The same rows as dicts",
        peer,
        at_most=1,
    )


millions()
frame_rows()
one_decision()
