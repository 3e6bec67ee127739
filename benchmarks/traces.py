"""Traces that belong to no run: an audit beside paging through them with `search_traces`, and then a seal."""

import base64
import json
import os
import sqlite3
from contextlib import closing, redirect_stderr, redirect_stdout
from pathlib import Path

import mlflow

from benchmarks.harness import SCALE, medians, peak_megabytes, row, timed
from tracebench.cli.main import run

COUNT = 10_000 * SCALE
experiment = mlflow.set_experiment("production").experiment_id
with mlflow.start_span("answer") as root:
    root.set_inputs({"question": "Is QUESTION covered?"})
    with mlflow.start_span("search", "RETRIEVER") as span:
        span.set_inputs("QUESTION"), span.set_outputs([{"page_content": "Floods are covered. " * 20}] * 3)
    with mlflow.start_span("chat", "LLM") as span:
        messages = [{"role": "user", "content": "Is QUESTION covered?"}]
        span.set_inputs({"model": "gpt-4o-2024-08-06", "messages": messages, "temperature": 0})
        span.set_outputs("Yes.")
    root.set_outputs("Yes.")
mlflow.flush_trace_async_logging()


def copy_trace():
    """Copies the trace that MLflow logged, row by row, with its own id and question, over ten days."""

    def spellings(number):
        return f"{number:032x}", base64.b64encode(number.to_bytes(16)).decode()

    old = (*spellings(int(root.trace_id[3:], 16)), "QUESTION")
    with closing(sqlite3.connect("mlflow.db")) as database, database:
        for table in ("trace_info", "trace_request_metadata", "trace_tags", "spans"):
            generated = {each[1] for each in database.execute(f"PRAGMA table_xinfo({table})") if each[6]}
            names = [
                each[1]
                for each in database.execute(f"PRAGMA table_info({table})")
                if each[1] not in generated
            ]
            text = json.dumps(database.execute(f"SELECT {', '.join(names)} FROM {table}").fetchall())
            for number in range(1, COUNT):
                copy = text
                for before, after in zip(old, (*spellings(number), f"claim {number}"), strict=True):
                    copy = copy.replace(before, after)
                statement = f"INSERT INTO {table} ({', '.join(names)}) VALUES ({', '.join('?' * len(names))})"
                database.executemany(statement, json.loads(copy))
        database.execute(
            "UPDATE trace_info SET timestamp_ms = timestamp_ms - rowid * ?", [864_000_000 // COUNT]
        )


def command(*arguments):
    with open(os.devnull, "w") as quiet, redirect_stderr(quiet), redirect_stdout(quiet):
        assert run(list(arguments)) == 0


def page():
    """At the larger size it reads the first tenth, since its time for each page grows with their number."""
    client, token, read = mlflow.MlflowClient(), None, 0
    while read < 10_000:
        found = client.search_traces(locations=[experiment], max_results=500, page_token=token)
        token, read = found.token, read + len(found)


if __name__ == "__main__":
    copy_trace()
    auditing = ("audit", "production", "--fresh", "--workers", "0", "--output", "audit.json")
    audit, paging = medians(lambda: command(*auditing), page, repeats=1)
    assert json.loads(Path("audit.json").read_text())["decisions"] == COUNT
    peer, each = "Paging with `search_traces`", paging.each_of(10_000)
    audit = audit._replace(megabytes=peak_megabytes("-m", "tracebench", *auditing))
    row(f"Audit of traces with no run, per trace of {COUNT:,}", audit.each_of(COUNT), peer, each, at_most=1.2)
    peaks = []
    for work in ("… sealing them, with start-up", "… sealing again, with nothing new"):
        taken = timed(lambda: peaks.append(peak_megabytes("-m", "tracebench", "seal", "production")))
        row(work, taken._replace(megabytes=peaks[-1]).each_of(COUNT), peer, each)
