"""Real servers on loopback, with nothing but TRACEBENCH_AUTOLOG=1."""

import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from tests.support import warm
from tests.support.cli import ROOT, shares
from tests.support.lab import classifier
from tests.support.recordings import home
from tests.support.servers import free_port

pytestmark = pytest.mark.slow
UVICORN = "uvicorn app:app --host 127.0.0.1 --port {port}"
GUNICORN = "gunicorn app:app -k uvicorn.workers.UvicornWorker -w 2 -b 127.0.0.1:{port} --timeout 120"
CHAMPION = "models:/credit@champion"


def until(condition):
    deadline = time.monotonic() + 180
    while True:
        with suppress(OSError):
            if found := condition():
                return found
        assert time.monotonic() < deadline, Path("log").read_text()
        time.sleep(0.1)


def events():
    return Path("events").read_text().split()


def ask(port, path, body=None):
    data = body and json.dumps(body).encode()
    request = Request(f"http://127.0.0.1:{port}{path}", data, {"Content-Type": "application/json"})
    with build_opener(ProxyHandler({})).open(request, timeout=120) as reply:
        return reply.read()


@contextmanager
def serving(command, **variables):
    shutil.copy(ROOT / "tests/support/service/app.py", ".")
    Path("model.pkl").write_bytes(pickle.dumps(classifier()))
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = {**os.environ, "TRACEBENCH_AUTOLOG": "1", "PATH": path, "HOME": os.getcwd(), **variables}
    port = free_port()
    with Path("log").open("w") as log:
        process = subprocess.Popen(
            [
                *warm.python("sklearn", "mlflow" if "MODEL_URI" in variables else ""),
                "-m",
                *command.format(port=port).split(),
            ],
            env=environment,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        yield process, port
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def ten_requests(command, workers, ending=signal.SIGTERM, **variables):
    """Return the server's exit status. Each worker also makes one decision as its app shuts down."""
    with serving(command, **variables) as (process, port):
        until(lambda: events().count("started") == workers and ask(port, "/openapi.json"))
        assert [ask(port, f"/score?income={n % 2 * 9 - 4}") for n in range(10)] == [b"0", b"1"] * 5
        process.send_signal(ending)
        return process.wait(180)


def warnings():
    return [line for line in Path("log").read_text().splitlines() if "TraceBench" in line]


def service_runs(lab):
    return lab.client.search_runs([lab.client.get_experiment_by_name("tracebench-decisions").experiment_id])


def audited_runs(cli):
    cli("audit", "models:/credit", "--output", "fleet.csv")
    return Path("fleet.csv").read_text()


@pytest.mark.parametrize(
    ("command", "workers", "status", "runs"),
    [(UVICORN, 1, -signal.SIGTERM, 1), (GUNICORN, 2, 0, 2), (f"{GUNICORN} --preload", 2, 0, 1)],
    ids=["uvicorn", "gunicorn", "preload"],
)
def test_sigterm_seals_attaches_and_ends_the_run_after_the_apps_own_shutdown(
    lab, cli, command, workers, status, runs
):
    lab.register(name="credit")
    assert ten_requests(command, workers, MODEL_URI=CHAMPION) == status
    assert (events().count("stopped"), warnings()) == (workers, [])
    found = service_runs(lab)
    assert [(run.info.status, run.data.tags["tracebench.audit.replayable_365d"]) for run in found] == [
        ("FINISHED", "all")
    ] * runs
    verified = [cli.json("verify", run.info.run_id) for run in found]
    assert sum(each["decisions"] for each in verified) == 10 + workers and all(
        each["complete"] for each in verified
    )
    assert all(run.info.run_id in audited_runs(cli) for run in found)


def test_with_no_tracker_uvicorns_workers_share_one_capsule_whose_place_is_said_once(cli):
    assert ten_requests(f"{UVICORN} --workers 2 --timeout-worker-healthcheck 120", 2) == 0
    [capsule], [said] = (home() / "store/runs").iterdir(), warnings()
    audit = cli.audit(capsule)
    assert said.endswith(str(capsule)) and (audit["decisions"], shares(audit)) == (12, [100] * 3)


def test_sigterm_seals_a_service_that_logs_to_wandb(wandb, cli):
    assert ten_requests(UVICORN, 1) == -signal.SIGTERM
    [folder] = Path("wandb").glob("offline-*")
    audit = cli.audit(folder)
    assert (audit["decisions"], shares(audit), warnings()) == (11, [100] * 3, [])


def test_sigterm_attaches_to_an_online_wandb_run(wandb_server, cli):
    assert ten_requests(UVICORN, 1, WANDB_MODE="online", WANDB_RUN_ID="job") == -signal.SIGTERM
    audit = cli.audit("team/service/job")
    assert (audit["decisions"], shares(audit), warnings()) == (11, [100] * 3, [])


def test_a_killed_service_is_found_by_its_model_and_sealed_later(lab, cli):
    lab.register(name="credit")
    assert ten_requests(UVICORN, 1, signal.SIGKILL, MODEL_URI=CHAMPION) == -signal.SIGKILL
    [run] = (each.info.run_id for each in service_runs(lab))
    assert shares(cli.audit(run)) == [0] * 3
    cli.json("seal", run)
    assert cli.audit(run)["decisions"] == 10 and run in audited_runs(cli)


@pytest.mark.cold
def test_mlflow_models_serve_names_the_version_that_it_served(lab, cli):
    lab.register(2, name="credit")
    command = f"mlflow models serve -m {CHAMPION} --env-manager local --host 127.0.0.1 --port {{port}}"
    with serving(command) as (process, port):
        until(lambda: ask(port, "/ping"))
        assert json.loads(ask(port, "/invocations", {"inputs": [[-4.0], [5.0]]})) == {"predictions": [0, 1]}
        process.terminate()
        assert process.wait(60) == -signal.SIGTERM
        until(lambda: "Finished server process" in Path("log").read_text())
    [run] = service_runs(lab)
    audit = cli.audit(run.info.run_id)
    assert (run.info.status, audit["decisions"], shares(audit), warnings()) == ("FINISHED", 2, [100] * 3, [])
    assert f"{CHAMPION} = models:/credit/2" in audit["components"]["model"]["source"]
    assert run.info.run_id in audited_runs(cli)
