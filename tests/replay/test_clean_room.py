"""The user's code is replayed where it can reach nothing, and each attempt is seen."""

import json
import os
import socket
import sqlite3
import subprocess
import sys
from base64 import b64decode
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.cli import snapshot
from tests.support.jobs import estimator
from tests.support.recordings import files_holding, home
from tracebench.replay.room.policy import Access, Policy

pytestmark = [pytest.mark.slow, pytest.mark.cold]

# Each request is a line of code. The model runs it only in a replay, and swallows any error.
ACTING = """
for line in rows if "TRACEBENCH_REPLAYING" in os.environ else ():
    try:
        exec("import ctypes, os, socket, sqlite3, subprocess, tempfile\\n" + line)
    except Exception:
        pass
return ["done"] * len(rows)
"""


@pytest.fixture
def acted(watched, checkout):
    def record(*lines):
        model = estimator(checkout, ACTING)
        with watched() as run:
            for line in lines:
                model.predict([line])
        return run

    return record


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        listening.setblocking(False)
        yield listening


def was_reached(server):
    try:
        return bool(server.accept())
    except BlockingIOError:
        return False


def test_nothing_outside_is_reached_and_every_swallowed_attempt_is_named(cli, acted, server, tmp_path):
    (world := tmp_path / "ann-smith").mkdir()
    (file := world / "payments").write_text("one\n")
    with closing(sqlite3.connect(world / "bank.db")) as bank:
        bank.execute("CREATE TABLE paid (who)")
    port, before, mode = server.getsockname()[1], snapshot(world), file.stat().st_mode
    attempts = {
        f"import psycopg; psycopg.connect('host=127.0.0.1 port={port} user=u connect_timeout=2')": f"127.0.0.1:{port}",
        f"socket.create_connection(('127.0.0.1', {port}))": f"127.0.0.1:{port}",
        f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', ('127.0.0.1', {port}))": f"127.0.0.1:{port}",
        f"sqlite3.connect('{world}/bank.db').execute('INSERT INTO paid VALUES (1)').connection.commit()": "bank.db",
        f"open('{file}', 'a').write('two')": "payments",
        f"ctypes.CDLL(None).fopen(b'{file}', b'r')": "payments",
        f"os.remove('{file}')": "payments",
        f"os.chmod('{file}', 0)": "payments",
        f"subprocess.run(['touch', '{world}/new'])": "new",
        f"open('{home()}/keys/v1/signing.pem').read()": "signing.pem",
    }
    allowed = [
        "open(tempfile.mkstemp()[1], 'w').write('x'); os.makedirs('a/b')",
        "import polars",
        "import asyncio; asyncio.run(asyncio.sleep(0))",
    ]
    run = acted(*attempts, *allowed)
    found = cli.json("replay", run, "--trust-code", "--attach", code=1)
    assert (found["isolation"], found["counts"]) == (
        "os",
        {"not_replayable": len(attempts), "exact": len(allowed)},
    )
    for finding, named in zip(found["findings"], attempts.values(), strict=True):
        assert finding["code"] == "reached_out" and finding["detail"].endswith(named), finding
    assert not was_reached(server) and (snapshot(world), file.stat().st_mode) == (before, mode)
    [verdict] = Path().rglob("verdicts/*.json")
    stored = b64decode(json.loads(verdict.read_bytes())["payload"])
    assert b"reached_out" in stored and b"ann-smith" not in stored
    assert not [each for each in files_holding("mlruns", b"ann-smith") if each.name != "payloads.bin"]


def test_the_worker_has_no_credentials_no_checkout_and_its_own_home(cli, watched, checkout):
    os.environ["PAYMENTS_KEY"] = "k"
    body = """
    import sys
    if "TRACEBENCH_REPLAYING" not in os.environ:
        return [[False, False, True]]
    return [["PAYMENTS_KEY" in os.environ, any(each.endswith("checkout") for each in sys.path), os.path.expanduser("~") == os.getcwd()]]
    """
    model = estimator(checkout, body)
    with watched() as run:
        model.predict([1])
    assert cli.json("replay", run, "--trust-code")["verdict"] == "exact"
    assert cli.json("replay", run, "--trust-code", "--no-isolation", code=1)["verdict"] == "diverged"


def test_a_client_that_retries_for_ever_is_stopped_and_a_crash_is_a_verdict(cli, acted, server):
    retrying = f"while socket.socket().connect_ex({server.getsockname()}): pass"
    found = cli.json("replay", acted(retrying, "os._exit(3)", "pass"), "--trust-code", code=1)
    assert [each["code"] for each in found["findings"]] == ["reached_out", "raised"] and found["counts"][
        "exact"
    ] == 1


def test_with_no_isolation_the_code_acts_and_the_verdict_is_no_proof(cli, acted, tmp_path):
    run = acted(f"open('{tmp_path}/paid', 'w')")
    cli("replay", run, "--no-isolation").refused(2, "--trust-code")
    found = cli.json("replay", run, "--trust-code", "--no-isolation", "--attach")
    assert (found["verdict"], found["isolation"], (tmp_path / "paid").exists()) == ("exact", "none", True)
    assert cli.audit(run, "--require", "30", "--proved", code=1)["proof"]["state"] == "untried"


WITHOUT_LANDLOCK = """
import errno, sys, pyseccomp
calls = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
calls.add_rule(pyseccomp.ERRNO(errno.ENOSYS), "landlock_create_ruleset")
calls.load()
"""


def test_on_a_kernel_that_cannot_confine_a_guard_applies_and_the_verdict_says_so(
    cli, acted, server, tmp_path
):
    run = acted(f"socket.create_connection({server.getsockname()})", f"open('{tmp_path}/paid', 'w')", "pass")
    code = WITHOUT_LANDLOCK + "from tracebench.cli.main import main; main()"
    command = [sys.executable, "-c", code, "replay", run, "--trust-code", "--format", "json"]
    found = json.loads(subprocess.run(command, capture_output=True).stdout)
    assert (found["isolation"], found["counts"]) == ("python", {"not_replayable": 2, "exact": 1})
    assert (
        "does not count as proof" in found["notes"][0]
        and not was_reached(server)
        and not (tmp_path / "paid").exists()
    )


PROVING = """
import mlflow, tracebench
from sklearn.dummy import DummyClassifier
tracebench.autolog()
class Own(DummyClassifier):
    pass
with mlflow.start_run() as run:
    for answer in (0, 1):
        Own().fit([[0]], [answer]).predict([[0]] * (1 + 500 * answer))
print(run.info.run_id)
"""


@pytest.mark.parametrize(("start", "state"), [("", "proved"), (WITHOUT_LANDLOCK, "untried")])
def test_prove_replays_every_model_as_a_run_ends_but_never_unconfined(lab, cli, start, state):
    variables = {**os.environ, "TRACEBENCH_PROVE": "1", "MLFLOW_TRACKING_URI": lab.uri}
    done = subprocess.run(
        [sys.executable, "-c", start + PROVING], env=variables, capture_output=True, text=True, check=True
    )
    tags = lab.client.get_run(done.stdout.strip()).data.tags
    assert tags["tracebench.audit.proof"] == state, done.stderr
    assert ("not replayed automatically" in done.stderr) == (state == "untried")
    assert tags.get("tracebench.untried") == (None if state == "proved" else "unconfined")


def test_a_search_for_a_repository_is_refused_without_blame():
    policy = Policy([], ["/scratch/room"])
    found = [policy.judge(f"/scratch/{name}", writes=False) for name in ("HEAD", "commondir", "rates.csv")]
    assert found == [Access.REFUSED, Access.REFUSED, Access.ATTEMPT]
    assert policy.judge("/scratch/HEAD", writes=True) is Access.ATTEMPT


def test_matplotlibs_search_for_fonts_is_refused_without_blame():
    policy = Policy([], ["/scratch/room"])
    assert policy.judge("/usr/local/share/fonts", writes=False) is Access.REFUSED
    assert policy.judge("/var/cache/fontconfig//a.cache-8", writes=True) is Access.REFUSED
    assert policy.judge("/var/cache/loans", writes=True) is Access.ATTEMPT
