"""Batches that are journalled by column."""

import numpy as np
import pandas as pd

import tracebench
from tests.support.recordings import die, fork, home, wait
from tracebench.capsule.format import packed, rows
from tracebench.capsule.format.table import Table
from tracebench.capsule.write.recorder import open_writer


def columns(data, subjects=None):
    table = rows.split(data)
    details = Table(table.size, [np.arange(table.size)], shape="dict", names=["label"])
    outputs = rows.split(np.arange(table.size))
    return packed.Columns(
        table, outputs, subjects or [None] * table.size, details, {"label": 0, "rng": b"state"}
    )


def add_packed(writer, size=20):
    frame = pd.DataFrame({"income": np.arange(size) / 3, "note": [f"note-{each:04}" for each in range(size)]})
    subjects = [f"person-{each}" for each in range(size - 1)]
    writer.add_columns(writer.context_id, columns(frame, [*subjects, ("one", "another")]), "7", None)


def killed_after(work):
    def job():
        tracebench.record(raise_errors=True)
        work(open_writer())
        die()

    assert wait(fork(job)) == -9
    [run], [file] = home().glob("store/runs/*"), home().rglob("*.journal")
    return run, file
