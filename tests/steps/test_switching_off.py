"""With any one kind of recording switched off or replaced, a decision that needs it has a gap."""

import functools
import time

import wrapt

import tracebench
from tests.support.switches import SWITCH_OFF

MANY_SOURCES = """
import asyncio, datetime, os, random, sqlite3, time, uuid
import aiohttp, boto3, httpx, psycopg, sqlalchemy, tracebench, urllib3
from switches import switch_off

async def fetch():
    async with aiohttp.ClientSession() as session, session.get(os.environ["PROVIDER"]) as response:
        return response.status

def read(source):
    address, database = os.environ["PROVIDER"], os.environ["DATABASE_URL"]
    return {
        "io": lambda: open("main.py").read()[:5],
        "os": lambda: sorted(os.listdir(".")),
        "time": lambda: time.time(),
        "datetime": lambda: datetime.datetime.utcnow().isoformat(),
        "random": lambda: random.random(),
        "uuid": lambda: uuid.uuid4().hex,
        "httpx": lambda: httpx.get(address, verify=False).status_code,
        "urllib3": lambda: urllib3.request("GET", address).status,
        "aiohttp": lambda: asyncio.run(fetch()),
        "sqlite3": lambda: sqlite3.connect("bank.db").execute("select 1").fetchall(),
        "psycopg": lambda: psycopg.connect(database).execute("select 1").fetchall(),
        "sqlalchemy": lambda: sqlalchemy.create_engine(database.replace(":", "+psycopg2:", 1)).connect().scalar(sqlalchemy.text("select 1")),
        "botocore.client": lambda: boto3.client("dynamodb", "us-east-1", endpoint_url=address).list_tables() and 1,
    }[source]()

@tracebench.decision
def decide(source, is_recorded):
    return read(source)

for source in os.environ["SOURCES"].split():
    decide(source, True)
    if not (child := os.fork()):
        switch_off(source, *["urllib3"] * (source == "botocore.client"))
        decide(source, False)
        os._exit(0)
    os.waitpid(child, 0)
"""
NOTICED_BY = {
    "io": "a file that was opened",
    "os": "a folder's listing",
    "time": "has replaced: time.time",
    "datetime": "datetime.utcnow",
    "random": "has replaced: random.random",
    "uuid": "random bytes",
    "httpx": "a network connection",
    "urllib3": "a network connection",
    "aiohttp": "a network connection",
    "sqlite3": "a sqlite3 database",
    "psycopg": "a call of psycopg",
    "sqlalchemy": "a call of psycopg2",
    "botocore.client": "a network connection",
}


def test_each_source_has_no_gap_until_its_recording_is_switched_off(ran, provider, postgres):
    variables = {"DATABASE_URL": postgres, "SOURCES": " ".join(NOTICED_BY)}
    job = ran(MANY_SOURCES, environment=variables, switches=SWITCH_OFF)
    gaps = {tuple(each["request"]["value"].values()): each["gaps"] for each in job.shown()}
    assert [(source, gaps[source, True]) for source in NOTICED_BY if gaps[source, True]] == []
    missed = [source for source, phrase in NOTICED_BY.items() if phrase not in str(gaps[source, False])]
    assert missed == [], str([gaps[source, False] for source in missed])


def test_a_patch_that_is_wrapped_is_no_gap_and_one_that_is_replaced_is(cli, checkout, monkeypatch):
    def closure(ours):
        return lambda: ours()

    replacements = [
        lambda ours: ours,
        closure,
        functools.partial,
        lambda ours: wrapt.FunctionWrapper(ours, lambda run, *_: run()),
        lambda ours: ours.__wrapped__,
        lambda ours: ours,
    ]
    rules = checkout(
        rules="import time, tracebench\n@tracebench.decision\ndef decide():\n    return time.time_ns()"
    )
    with tracebench.record() as recorder:
        rules.decide()
        for replace in replacements:
            with monkeypatch.context() as patched:
                patched.setattr(time, "time_ns", replace(time.time_ns))
                rules.decide()
    shown = cli.json("show", recorder.capsule)["decisions"]
    assert [len(each["gaps"]) for each in shown] == [0, 0, 0, 0, 0, 1, 0]
    assert (shown[5]["gaps"][0]["file"], shown[5]["gaps"][0]["line"]) == ("rules.py", 2)
