"""Outside access that is no step is a gap, at the user's own line. Harmless access is none."""

import json
import re
import textwrap
from pathlib import Path

import pytest

from tests.support.cli import shares
from tests.support.jobs import estimator

SET_UP = """
import asyncio, concurrent.futures, ctypes, dbm, getpass, glob, io, logging, logging.handlers, mmap, multiprocessing
import os, pathlib, platform, queue, secrets, shelve, socket, sqlite3, subprocess, sys, tempfile, threading
import warnings
from multiprocessing.pool import ThreadPool
import joblib, tracebench

def serve(work, answer):
    while True:
        answer(work())

def echo(connection):
    while data := connection.recv(1024):
        connection.sendall(data)

def start(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()

class Shipper(logging.Handler):
    def emit(self, record):
        socket.create_connection(sys.outside["address"]).close()
        os.close(os.open(f"shipped-{os.getpid()}", os.O_CREAT))

@tracebench.decision
def decide(case, who):
    result = CASES[case](who)
    return asyncio.run(result) if asyncio.iscoroutine(result) else None

def main():
    listener = socket.create_server(("127.0.0.1", 0), backlog=50)
    start(serve, listener.accept, lambda accepted: start(echo, accepted[0]))
    start(serve, (jobs := queue.Queue()).get, lambda answer: answer(1))
    sys.outside = {"address": listener.getsockname(), "jobs": jobs, "threads": ThreadPool(1)}
    sys.outside["open"], sys.outside["asked"] = (socket.create_connection(listener.getsockname()) for _ in "ab")
    sys.outside["asked"].sendall(b"x")
    sys.outside["pool"] = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
    sys.outside["pool"].submit(abs, 1).result()
    sys.outside["shelf"], sys.outside["file"] = shelve.open("shelf"), os.open("ann-smith.txt", os.O_RDONLY)
    os.dup2(os.open("lines", os.O_RDONLY), 0)
    os.environ["LIMIT_ann-smith"] = "1"
    handlers = [logging.FileHandler("log", delay=True), logging.handlers.SocketHandler(*listener.getsockname())]
    logging.getLogger("job").handlers = [*handlers, Shipper()]
    for case in range(len(CASES)):
        decide(case, "ann-smith")
"""

GAPS = {
    "a file that was opened": [
        "os.close(os.open(who + '.txt', os.O_RDONLY))",
        "io.FileIO(who + '.txt').close()",
        "open(who + '.txt', opener=os.open).close()",
        "open('/proc/loadavg').close()",
    ],
    "a file that was mapped": ["mmap.mmap(sys.outside['file'], 0, access=mmap.ACCESS_READ)"],
    "a folder's listing": ["os.listdir('/proc')"],
    "a change to a file": ["os.symlink(who, 'link')", "os.chmod(who + '.txt', 0o600)"],
    "a network connection": [
        "socket.create_connection(sys.outside['address']).close()",
        "socket.gethostbyname('127.0.0.1')",
        "socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', sys.outside['address'])",
        "sys.outside['open'].sendall(b'x')",
        "sys.outside['asked'].recv(1)",
        "await asyncio.open_connection(*sys.outside['address'])",
    ],
    "a process that was started": [
        "subprocess.run(['true'])",
        "subprocess.run(['uname'], capture_output=True)",
        "os.system('true')",
        "os.fork() or os._exit(0)",
        "multiprocessing.get_context('fork').Process(target=abs, args=[1]).start()",
    ],
    "handed to another process": ["sys.outside['pool'].submit(abs, 1).result()"],
    "already running": [
        "sys.outside['jobs'].put((reply := queue.Queue()).put), reply.get()",
        "sys.outside['jobs'].put((reply := concurrent.futures.Future()).set_result), reply.result()",
        "sys.outside['threads'].map(abs, [1])",
        "await asyncio.Queue().put((who, asyncio.get_running_loop().create_future()))",
    ],
    "ctypes": ["ctypes.CDLL(None).getpid()"],
    "shelve": ["sys.outside['shelf'].get(who)"],
    "dbm": ["dbm.open('other', 'c').close()"],
    "standard input": ["input()", "sys.stdin.readline()"],
    "variable PATH": ["os.environ['PATH']", "os.getenv('PATH')"],
    "variable whose name the code computes": ["os.environ.get('LIMIT_' + who)"],
    "list of environment variables": ["[*os.environ]", "list(os.environ.keys())"],
    "os.getpid": ["os.getpid()"],
    "os.getloadavg": ["os.getloadavg()"],
    "the machine's name": ["socket.gethostname()"],
    "platform.node": ["platform.node()"],
    "random bytes": ["secrets.token_hex()"],
}
HARMLESS = [
    "logging.getLogger('job').warning('refused %s', who)",
    "print(who, file=sys.stderr), warnings.warn(who)",
    "import colorsys, xml.dom.minidom, late",
    "os.environ['WORLD'], os.getenv('NOT_SET'), os.environ.setdefault('SET_' + who, '1'), os.getenv('SET_' + who)",
    "pathlib.Path(who + '.txt').read_text(), os.path.exists(who), os.listdir('.'), os.getcwd()",
    "pathlib.Path(__file__).resolve(), open(os.devnull, 'w').close(), mmap.mmap(-1, 8)",
    "with tempfile.TemporaryDirectory() as made: os.mkdir(made + '/a'), pathlib.Path(made, 'a/b').touch()",
    "tempfile.TemporaryFile().close(), tempfile.NamedTemporaryFile().close()",
    "sqlite3.connect('bank.db').execute('select 1').fetchall()",
    "await asyncio.gather(asyncio.sleep(0), asyncio.to_thread(abs, 1))",
    "concurrent.futures.ThreadPoolExecutor(1).submit(abs, 1).result()",
    "joblib.Parallel(2, 'threading')(joblib.delayed(abs)(each) for each in (1, 2))",
    "(own := queue.PriorityQueue()).put(1), own.get(), threading.Event().wait(0)",
    "sys.outside['jobs'].put(abs), sys.audit('job.refused', who), ctypes.create_string_buffer(1)",
    "import zoneinfo, mimetypes; zoneinfo.available_timezones(), mimetypes.guess_type('a.txt')",
    "from opentelemetry.sdk.trace import TracerProvider; TracerProvider().get_tracer('job').start_span('a').end()",
    "tracebench.step(subprocess.call)(['true'])",
]


def job_with(statements):
    """Return a script in which each statement is a function of its own, and the line of each statement."""
    functions = [
        f"{'async ' if 'await' in each else ''}def case_{number}(who):\n    {each}\n"
        for number, each in enumerate(statements)
    ]
    cases = f"CASES = [{', '.join(f'case_{number}' for number in range(len(statements)))}]\n"
    source = SET_UP + "".join(functions) + cases + "main()\n"
    return source, [source.splitlines().index(f"    {each}") + 1 for each in statements]


def test_each_access_is_a_gap_at_its_own_line_and_a_harmless_one_is_none(ran):
    expected = [(statement, phrase) for phrase, each in GAPS.items() for statement in each]
    source, lines = job_with([*(statement for statement, _ in expected), *HARMLESS])
    job = ran(source, {"ann-smith.txt": "text", "lines": "a\nb\n"}, late="import os; PID = os.getpid()")
    shown = job.shown()
    assert [each["output"]["value"] for each in shown] == [None] * len(lines)
    found = [[gap for gap in each["gaps"] if not gap["blocks"]] for each in shown]
    missed = [
        (statement, gaps)
        for (statement, phrase), line, gaps in zip(expected, lines, found, strict=False)
        if not any(phrase in gap["what"] and (gap["file"], gap["line"]) == ("main.py", line) for gap in gaps)
    ]
    false_alarms = [each for each in zip(HARMLESS, found[len(expected) :], strict=True) if each[1]]
    assert (missed, false_alarms) == ([], [])
    assert not re.search(r"ann-smith|127\.0\.0\.1|/proc", json.dumps(found))


PASTED = """
import os, subprocess, tracebench

def rate():
    return float(subprocess.check_output(["date", "+1.%N"]))

class Bureau:
    @staticmethod
    def score(who):
        return [os.read(os.open(who, os.O_RDONLY), 8) for _ in "a"]

@tracebench.decision
def decide(who):
    return [
        rate(),
        Bureau.score(who),
        os.getpid(),
        os.environ["PATH"],
    ]

decide("ann")
"""


def with_fix(source, gap):
    """Do what a fix says."""
    code, _, where = gap["fix"].partition(" # ")
    if above := where.partition("directly above: ")[2]:
        return re.sub(rf"(?m)^( *){above}\b", rf"\1{code}\n\g<0>", source)
    code = gap["fix"].partition(" with: ")[2]
    return source.replace(PASTED.splitlines()[gap["line"] - 1].strip(" ,"), code)


def test_every_report_gives_each_gap_a_line_and_its_fix_works_when_pasted(ran, cli, tmp_path, monkeypatch):
    job = ran(PASTED, {"ann": "700"})
    audit = cli.audit(job.run, "--require", "30", code=1)
    assert [gap["line"] for gap in audit["gaps"]] == [5, 10, 17, 18] and shares(audit) == [0] * 3
    assert audit["components"]["config"]["state"] == "preserved" and not audit["fixes"]
    assert "config" not in str(audit["gate"]) and "autolog" not in str(audit)
    for form in ("table", "markdown", "html"):
        report = cli("audit-run", job.run, "--format", form).out
        assert "main.py:17: the result of os.getpid" in report and "tracebench.step(os.getpid)()" in report
    fixed = PASTED
    for gap in audit["gaps"]:
        fixed = with_fix(fixed, gap)
    monkeypatch.setenv("TRACEBENCH_HOME", str(tmp_path / "second"))
    job = ran(fixed, {"ann": "700"})
    assert shares(job.audit()) == [100] * 3
    job.assert_exact(1)


MODELS = {
    "sklearn": """
        from sklearn.base import BaseEstimator
        class Model(BaseEstimator):
            def predict(self, rows):
                return [read(int(rows[0][0]))]
        def call(number):
            return model.predict([[number]])
        model = Model()
    """,
    "torch": """
        import torch
        class Model(torch.nn.Linear):
            def forward(self, rows):
                return super().forward(rows) + read(int(rows[0][0]))
        def call(number):
            with torch.no_grad():
                return model(torch.tensor([[float(number)]])).tolist()
        model = Model(1, 1).eval()
    """,
}
READS = """
import datetime, logging, os, random, time, urllib.request, tracebench
def timed():
    logging.warning("took %s", time.perf_counter())
    return random.random() + len(os.getenv("NOT_SET", ""))
def from_file():
    return float(open("rate.txt").read())
def from_variable():
    return float(os.environ["RATE"])
def from_clock():
    return time.time() % 1
def from_calendar():
    return datetime.datetime.now().microsecond
def from_service():
    return urllib.request.urlopen(os.environ["PROVIDER"]).status
def read(number):
    return [timed, from_file, from_variable, from_clock, from_calendar, from_service][number]()
"""


@pytest.mark.parametrize("library", MODELS)
def test_a_plain_model_that_reads_outside_state_has_a_gap(ran, provider, library):
    rules = READS + textwrap.dedent(MODELS[library])
    job = ran(
        "import rules; list(map(rules.call, range(6)))", {"rate.txt": "1.5"}, {"RATE": "2"}, rules=rules
    )
    gaps = [each["gaps"] for each in job.shown()]
    places = [{(gap["file"], gap["line"]) for gap in each} for each in gaps]
    assert places == [set(), *({("rules.py", line)} for line in (7, 9, 11, 13, 15))]
    assert all(gap["fix"].startswith("@tracebench.decision") for each in gaps for gap in each)
    assert shares(job.audit()) == [16.667] * 3


def test_a_decision_around_such_a_model_closes_its_gaps(ran):
    rules = READS + textwrap.dedent(MODELS["sklearn"]).replace("def call", "@tracebench.decision\ndef call")
    job = ran(
        "import rules; list(map(rules.call, range(5)))", {"rate.txt": "1.5"}, {"RATE": "2"}, rules=rules
    )
    assert job.audit()["gaps"] == []
    job.assert_exact(5)


def test_a_fleet_names_a_gap_by_its_line_and_never_as_a_missing_config(cli, watched, checkout):
    model = estimator(checkout, "return [os.getpid()]")
    with watched():
        model.predict([1])
    for form in ("table", "markdown", "html", "json"):
        report = cli("audit", "all", "--format", form).out
        assert "rules.py:5: the result of os.getpid" in report and "no config" not in report


@pytest.mark.cold
def test_a_file_that_the_job_leaves_open_is_still_flushed_at_exit(ran):
    ran("""
        import os, tracebench
        left_open = open(os.environ["WORLD"] + "/answers", "w")
        left_open.write(tracebench.decision(lambda: "yes")())
    """)
    assert Path("answers").read_text() == "yes"


UNSEEN = """
import time, numpy as np, tracebench
LINES, LOG = open("prompt.txt"), open("log", "a+")
with open("prompt.txt") as closed:
    FIRST = closed.readline()

@tracebench.decision
def from_open_file():
    return LINES.readline()

@tracebench.decision
def from_numpy():
    return str(np.datetime64("now"))

@tracebench.decision
def harmless():
    return LOG.write(FIRST), str(np.datetime64("2020"))

from_open_file(), from_numpy(), harmless()
"""


def test_a_file_that_is_already_open_and_numpys_clock_are_gaps(ran, tmp_path, monkeypatch):
    from_file, [from_numpy], harmless = (
        each["gaps"] for each in ran(UNSEEN, {"prompt.txt": "a\nb\n"}).shown()
    )
    assert ([gap["line"] for gap in from_file], from_numpy["line"], harmless) == ([9], 13, [])
    monkeypatch.setenv("TRACEBENCH_HOME", str(tmp_path / "second"))
    fixed = UNSEEN.replace('"now"', from_numpy["fix"].partition(" with: ")[2]).replace(
        "from_open_file(), ", ""
    )
    job = ran(fixed, {"prompt.txt": "a\nb\n"})
    assert job.audit()["gaps"] == [] and job.assert_exact(2)
