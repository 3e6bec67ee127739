"""Whole decisions: a hosted model's call inside one, a small step, and their replay.

For the hosted model each side is a process of its own, since capture cannot be turned off for one call. They take turns.
"""

import contextlib
import io
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import textwrap
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from benchmarks.harness import SCALE, Taken, medians, row

QUESTION = "Is a burst pipe covered? " * 40 * SCALE
DECISIONS = 1000 * SCALE
LOANS = """
    import pandas as pd, sqlite3, tracebench, xgboost

    database = sqlite3.connect(":memory:")
    database.execute("create table customers (id integer primary key, income, debts)")
    database.executemany("insert into customers values (?, ?, ?)", ((n, n % 97, n % 13) for n in range(10_000)))
    past = pd.read_sql("select income, debts from customers", database)
    model = xgboost.XGBClassifier(n_estimators=300, n_jobs=1).fit(past, past.income > 4 * past.debts)

    @tracebench.decision(subject="customer")
    def decide(customer):
        found = database.execute("select income, debts from customers where id = ?", [customer]).fetchall()
        return bool(model.predict_proba(pd.DataFrame(found, columns=["income", "debts"]))[0, 1] > 0.5)
"""
RULES = """
    import sqlite3, tracebench

    database = sqlite3.connect(":memory:")

    @tracebench.decision(subject="customer")
    def decide(customer):
        return database.execute("select ? % 97", [customer]).fetchone()[0] > 50
"""
BATCH = """
    import sys, time
    from application import decide
    decide(0)
    start = time.perf_counter()
    for customer in range(int(sys.argv[1])):
        decide(customer)
    print(time.perf_counter() - start)
"""


class Provider(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm, wbufsize = "HTTP/1.1", True, -1

    def do_POST(self):
        is_stream = json.loads(self.rfile.read(int(self.headers["content-length"]))).get("stream")
        choice = {
            "index": 0,
            "delta" if is_stream else "message": {"content": "It is covered. " * 17 * SCALE},
        }
        answer = json.dumps({"model": "gpt-4o-2024-08-06", "choices": [choice]})
        body = (f"data: {answer}\n\ndata: [DONE]\n\n" if is_stream else answer).encode()
        self.send_response(200)
        self.send_header("content-type", "text/event-stream" if is_stream else "application/json")
        self.send_header("content-length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def asking(pipe, port, is_watched):
    import openai

    import tracebench

    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="dummy")

    def whole(question):
        answer = client.chat.completions.create(
            model="gpt-4o", messages=[{"role": "user", "content": question}]
        )
        return answer.choices[0].message.content

    def streamed(question):
        messages = [{"role": "user", "content": question}]
        for chunk in client.chat.completions.create(model="gpt-4o", messages=messages, stream=True):
            yield chunk.choices[0].delta.content

    if is_watched:
        tracebench.autolog()
        whole, streamed = tracebench.decision(whole), tracebench.decision(streamed)
    while asked := pipe.recv():
        start = time.perf_counter()
        rest = () if asked == "whole" else streamed(QUESTION)
        whole(QUESTION) if asked == "whole" else next(rest)
        taken = time.perf_counter() - start
        list(rest)
        pipe.send(taken)
    os._exit(0)


def hosted():
    server = ThreadingHTTPServer(("127.0.0.1", 0), Provider)
    multiprocessing.Process(target=server.serve_forever, daemon=True).start()
    pipes = []
    for is_watched in (True, False):
        pipe, theirs = multiprocessing.Pipe()
        multiprocessing.Process(
            target=asking, args=(theirs, server.server_port, is_watched), daemon=True
        ).start()
        pipes.append(pipe)
    for asked in ("whole", "streamed"):
        turns = [[pipe.send(asked) or pipe.recv() for pipe in pipes] for _ in range(501)]
        ours, theirs = (Taken(statistics.median(each)) for each in zip(*turns, strict=True))
        if asked == "whole":
            row(
                f"A decision that makes one `openai` call, of {SCALE} KB",
                ours,
                "The plain call",
                theirs,
                at_most=1.1,
            )
        else:
            most = round(1 + 0.001 / theirs.seconds, 2)
            row(
                "… to a stream's first token (the target is 1 ms later)",
                ours,
                "The plain call",
                theirs,
                at_most=most,
            )
    for pipe in pipes:
        pipe.send(None)


def small():
    import tracebench

    text, count = "x" * 100 * SCALE, 5000

    @tracebench.step
    def look(customer):
        return {"income": 52_000, "note": text}

    @tracebench.decision(subject="customer")
    def decide(customer, amount):
        return {"approved": look(customer)["income"] > amount}

    def bare():
        for _ in range(count):
            rec.decision(
                {"customer": "c-81", "amount": 9000, "note": text}, {"approved": True}, subject="c-81"
            )

    with tracebench.record() as rec:
        decide("c-81", 9000)
        ours, theirs = medians(lambda: [decide("c-81", 9000) for _ in range(count)], bare, repeats=9)
    row(
        "`@decision` with one small `@step`",
        ours.each_of(count),
        "`rec.decision`",
        theirs.each_of(count),
        at_most=4,
    )


def replayed(name, source):
    """The time of a replay of one decision, which is nearly all start-up, is taken off."""
    from tracebench.cli.main import run

    (folder := Path(name.split()[-1])).mkdir()
    (folder / "application.py").write_text(textwrap.dedent(source))
    (folder / "batch.py").write_text(textwrap.dedent(BATCH))

    def batch(**variables):
        command = [sys.executable, "batch.py", str(DECISIONS)]
        environment = {**os.environ, **variables}
        return float(
            subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=True).stdout
        )

    def replay(*flags):
        with contextlib.redirect_stdout(io.StringIO()):
            assert run(["replay", str(capsule), "--trust-code", *flags]) == 0

    before = set(Path("home").glob("store/runs/*"))
    batch(TRACEBENCH_AUTOLOG="1")
    [capsule] = set(Path("home").glob("store/runs/*")) - before
    plain = Taken(statistics.median(batch() for _ in range(3)))
    whole, one = medians(replay, lambda: replay("--sample", "1"), repeats=3)
    row(
        f"Replay of {DECISIONS:,} decisions, {name}",
        Taken(whole.seconds - one.seconds),
        "Running them",
        plain,
        at_most=1.5,
    )


if __name__ == "__main__":
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    hosted()
    small()
    replayed("each a query and XGBoost", LOANS)
    replayed("each only a query", RULES)
