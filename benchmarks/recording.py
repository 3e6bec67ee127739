"""One decision of 1 KiB in and 256 B out; then a million of them."""

import hashlib
import json
import os
import resource

import tracebench
from benchmarks.harness import medians, row, seconds
from tracebench.capsule import keys, verifying
from tracebench.capsule.decisions import Query
from tracebench.capsule.dossier import show
from tracebench.capsule.reading import read_shelf
from tracebench.capsule.targets import open_target
from tracebench.evidence.interface import Access

REQUEST, OUTPUT = "q" * 1024, "a" * 256
MILLION, MANY = 1_000_000, 20_000
FILE = os.open("floor.jsonl", os.O_WRONLY | os.O_CREAT | os.O_APPEND)


def floor(count):
    for _ in range(count):
        line = json.dumps({"request": REQUEST, "output": OUTPUT}).encode()
        hashlib.sha256(line).digest()
        os.write(FILE, line)


def decide(rec, count, **more):
    for _ in range(count):
        last = rec.decision(REQUEST, OUTPUT, seed=7, **more)
    return last


def a_million():
    with tracebench.record(raise_errors=True) as rec:
        last = decide(rec, MILLION)
        os.sync()
        sealing = seconds(rec.close)
    shelf = open_target(str(rec.capsule), Access()).shelf
    results = []
    checking = seconds(lambda: results.append(verifying.verify([shelf], keys.load_trust())))
    assert (results[0].verdict, results[0].decisions) == ("verified", MILLION)
    finding = seconds(lambda: show(read_shelf(shelf, keys.load_trust()), Query(last), 1))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    peer = seconds(lambda: floor(MILLION))
    row(
        f"Seal a million decisions (peak {peak:.0f} MB, with the next two)",
        sealing,
        "The floor",
        peer,
        at_most=2,
    )
    row("Verify them", checking, "The floor", peer, at_most=2)
    row("Find and prove one of them", finding, "Verifying them all", checking, faster=1)


def one_decision():
    with tracebench.record(raise_errors=True) as rec:
        every_field = {"batch": [1, 2, 3, 4], "subject": "customer-81"}
        times = medians(
            lambda: decide(rec, MANY), lambda: decide(rec, MANY, **every_field), lambda: floor(MANY)
        )
        ours, full, peer = (each / MANY for each in times)
    row("Record one decision", ours, "The floor: `json.dumps`, SHA-256, `write`", peer, at_most=3)
    row("… with a subject and batch ids", full, "The floor", peer, at_most=3)

    import mlflow
    import wandb

    with wandb.init() as run:
        logging = (
            seconds(lambda: [run.log({"request": REQUEST, "output": OUTPUT}) for _ in range(3000)]) / 3000
        )
    row("Record one decision", ours, "`wandb.log`, offline", logging, faster=5)

    traced = mlflow.trace(lambda request: OUTPUT)
    [tracing] = medians(
        lambda: [*map(traced, [REQUEST] * 200), mlflow.flush_trace_async_logging()], repeats=3
    )
    row("Record one decision", ours, "`mlflow.trace`, flushed every 200", tracing / 200, faster=100)


a_million()
one_decision()
