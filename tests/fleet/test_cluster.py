"""A real Dask cluster of separate processes, with its queue in PostgreSQL."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

import tracebench
from tests.support.cli import ROOT
from tests.support.recordings import bind_all
from tests.support.servers import free_port
from tests.support.slow_replayer import INSTALLED
from tracebench.capsule.write.recorder import open_writer
from tracebench.capture.call_writer import CallWriter
from tracebench.fleet.database import Database

pytestmark = pytest.mark.slow


def replayable_run(lab, answer="answer"):
    with lab.run() as run_id, tracebench.record(raise_errors=True) as rec:
        bind_all(rec)
        writer = CallWriter(open_writer())
        writer.add_rows(
            writer.context_id("slow", "state", lambda _: {}), [(run_id, answer, None)], "7", [None]
        )
    return run_id


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.05)
    return found


@pytest.fixture
def start():
    """Starts Python processes that know the slow replayer, and ends them."""
    (info := Path("site/slow-1.dist-info")).mkdir(parents=True)
    (info / "METADATA").write_text("Name: slow\nVersion: 1\n")
    (info / "entry_points.txt").write_text(INSTALLED)
    path = os.pathsep.join([str(ROOT), str(info.parent.resolve()), os.environ.get("PYTHONPATH", "")])

    def end(process):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()

    with ExitStack() as stack:

        def run(*arguments, **options):
            options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, **options}
            environment = {**os.environ, "PYTHONPATH": path, "REPLAY_SIGNALS": str(Path.cwd())}
            command = [sys.executable, "-m", *map(str, arguments)]
            stack.callback(
                end, process := subprocess.Popen(command, env=environment, start_new_session=True, **options)
            )
            return process

        yield run


def test_killed_and_paused_workers_leave_exactly_one_verdict_for_each_run(
    lab, cli, postgres, start, tmp_path
):
    runs = [replayable_run(lab, "changed" if number == 4 else "answer") for number in range(5)]
    address, local = (
        f"tcp://127.0.0.1:{(port := free_port())}",
        ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
    )
    start("distributed.cli.dask_scheduler", "--port", port, *local)
    worker = ["distributed.cli.dask_worker", address, "--no-nanny", "--nthreads", "1", *local]
    on_gpus = {
        each.pid: each for each in (start(*worker, "--resources", "GPU=1", cwd=tmp_path) for _ in range(3))
    }
    start(*worker, cwd=tmp_path)
    with pytest.importorskip("distributed").Client(address, timeout=60, set_as_default=False) as client:
        client.wait_for_workers(4, 120)
    for run_id in runs[:2]:
        Path(f"hold-{run_id}").touch()
    options = [
        "--replay",
        "--attach",
        "--cluster",
        address,
        "--queue",
        postgres,
        "--lease-seconds",
        "4",
        "--format",
        "json",
    ]
    job = start(
        "tracebench",
        "audit",
        "all",
        "--tracking-uri",
        "sqlite:///mlflow.db",
        *options,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )

    def replayers(run_id):
        return [int(file.suffix[1:]) for file in Path().glob(f"began-{run_id}.*")]

    def tasks():
        statement = "SELECT generation, holder, status FROM tracebench_tasks WHERE run = ?"
        return [Database(postgres).run(statement, [f"0:{run_id}"])[0] for run_id in runs]

    [killed], [paused] = (until(lambda run_id=run_id: replayers(run_id)) for run_id in runs[:2])
    on_gpus[killed].kill()
    on_gpus[paused].send_signal(signal.SIGSTOP)
    for file in Path().glob("hold-*"):
        file.unlink()
    out, err = job.communicate(timeout=120)
    on_gpus[paused].send_signal(signal.SIGCONT)
    until(lambda: Path(f"ended-{runs[1]}.{paused}").exists())
    time.sleep(1)  # For its late report.

    assert job.returncode == 1 and b"s3cret" not in out + err, err
    assert json.loads(out)["replays"] == {"exact": 4, "diverged": 1}
    assert [(generation > 1, status) for generation, _, status in tasks()[:2]] == [(True, "completed")] * 2
    assert f"/{paused}/" not in tasks()[1][1] and len(replayers(runs[1])) == 2
    assert {pid for run_id in runs for pid in replayers(run_id)} <= on_gpus.keys()
    assert [len(list(lab.folder_of(run_id).glob("tracebench/verdicts/*"))) for run_id in runs] == [1] * 5
    assert cli.audit(runs[4])["replay"]["diverged"] == 1


def test_the_local_pool_outlives_a_run_that_kills_every_worker(lab, start):
    runs = [replayable_run(lab, answer) for answer in ("answer", "changed", "fatal")]
    code = "from tracebench.fleet import worker; worker.MAX_CLAIMS = 1"
    Path("site/sitecustomize.py").write_text(code)
    options = [
        "--tracking-uri",
        lab.uri,
        "--replay",
        "--payloads",
        "--lease-seconds",
        "3",
        "--format",
        "json",
    ]
    out, err = start(
        "tracebench", "audit", "all", *options, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ).communicate(timeout=200)
    exact, changed, fatal = json.loads(out)["runs"]
    assert exact["audit"]["replay"]["verdict"] == "exact" and "workers were lost" in fatal["error"], err
    assert changed["audit"]["replay"]["findings"][0]["quoted"] == {
        "request": runs[1],
        "recorded": "changed",
        "replayed": "answer",
    }
    assert not any(
        b'"changed"' in file.read_bytes() for file in Path(os.environ["TRACEBENCH_HOME"]).glob("fleet/*")
    )
    assert [line.split(b":")[0] for line in err.splitlines()] == [b"result", b"warning", b"warning"], err


def test_a_cluster_that_is_not_there_is_said_to_be(lab, cli, monkeypatch):
    monkeypatch.setattr("tracebench.fleet.pool._CONNECT_SECONDS", 1)
    lab.run_with()
    cli("audit", "all", "--cluster", "tcp://127.0.0.1:1").refused(3, "cannot reach tcp://127.0.0.1:1")
    assert cli.json("audit", "all", "--workers", "0")["run_count"] == 1
