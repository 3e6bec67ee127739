"""Encrypted payloads: what they cost a job, and one person's decisions among many runs."""

import os
import shutil
from contextlib import redirect_stderr, redirect_stdout

import mlflow
import numpy as np
from sklearn.dummy import DummyRegressor

import tracebench
from benchmarks.harness import SCALE, medians, row, timed
from tracebench.cli.main import run
from tracebench.process.session import SESSION

ROWS, RUNS = 10_000, 100 * SCALE
model = DummyRegressor().fit([[0]], [1])


def command(*arguments):
    with open(os.devnull, "w") as quiet, redirect_stderr(quiet), redirect_stdout(quiet):
        assert run(list(arguments)) == 0


def one_by_one():
    with tracebench.record(raise_errors=True) as rec:
        for number in range(2 * ROWS * SCALE):
            rec.decision("q" * 1024, "a" * 256, seed=7, subject=f"customer-{number}")


def in_a_batch(rows=5 * ROWS * SCALE, prefix="customer"):
    tracebench.autolog()
    with mlflow.start_run() as active, tracebench.subjects([f"{prefix}-{each}" for each in range(rows)]):
        model.predict(np.ones((rows, 22)))
    SESSION.stop()
    return active.info.run_id


def with_keys(work, place):
    def timed_work():
        os.environ["TRACEBENCH_KEY_STORE"] = place
        work()

    return timed_work


if __name__ == "__main__":
    mlflow.set_experiment("costs")
    in_a_batch(10)
    for name, work in (
        ("Recording and sealing with `key_store`", one_by_one),
        ("… an autologged batch, with its audit", in_a_batch),
    ):
        encrypted, plain = medians(
            with_keys(work, "first-keys"), with_keys(work, ""), repeats=5 if SCALE == 1 else 1
        )
        row(name, encrypted, "The same without", plain, at_most=1.3)

    shutil.rmtree(os.environ["TRACEBENCH_HOME"] + "/store")
    os.environ["TRACEBENCH_KEY_STORE"] = "keys"
    mlflow.set_experiment("customers")
    runs = []
    for number in range(RUNS):
        runs.append(in_a_batch(ROWS, f"customer-{number}"))
        shutil.rmtree(os.environ["TRACEBENCH_HOME"] + "/store")  # As on a colleague's machine.
    [finding] = medians(lambda: command("show", "customers", "--subject", f"customer-{RUNS // 2}-81"))
    checking = timed(lambda: [command("verify", each) for each in runs])
    row(
        f"One subject among {RUNS:,} runs of {ROWS:,} decisions",
        finding,
        "Verifying them all",
        checking,
        faster=100,
    )
