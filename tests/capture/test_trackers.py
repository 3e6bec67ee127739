"""One job under W&B and under no tracker, with nothing but TRACEBENCH_AUTOLOG=1."""

import json
import os
import subprocess
import textwrap
from pathlib import Path

import pytest

import tracebench
from tests.support import warm
from tests.support.cli import shares
from tests.support.lab import classifier
from tests.support.recordings import home

pytestmark = pytest.mark.slow
WORKERS = """
import multiprocessing
from joblib import Parallel, delayed
from sklearn.linear_model import LogisticRegression

model = LogisticRegression().fit([[0.0], [1.0]], [0, 1])

def share_out():
    for method, size in (("fork", 1), ("spawn", 2)):
        with multiprocessing.get_context(method).Pool(1) as pool:
            pool.apply(model.predict, ([[0.5]] * size,))
    Parallel(2)(delayed(model.predict)([[0.5]] * size) for size in (4, 8))

if __name__ == "__main__":
"""


def job(main, **variables):
    """Return the one line in which TraceBench said something."""
    Path("job.py").write_text(WORKERS + textwrap.indent(textwrap.dedent(main), "    "))
    environment = {**os.environ, "TRACEBENCH_AUTOLOG": "1", **variables}
    done = subprocess.run(
        [*warm.python(WORKERS, main), "job.py"], env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    said = [line for line in done.stderr.splitlines() if "TraceBench" in line]
    assert len(said) == 1, done.stderr
    return said[0]


def audited(cli, run):
    audit = cli.audit(run)
    return audit["decisions"], shares(audit)[0]


def test_with_no_tracker_a_job_and_its_workers_fill_one_capsule_whose_place_is_said_once(cli):
    said = job("import mlflow; share_out(); model.predict([[0.5]] * 16)")
    [capsule] = (home() / "store/runs").iterdir()
    assert said.endswith(str(capsule)) and audited(cli, capsule) == (31, 100)
    assert cli.json("replay", capsule, "--strict")["covered"] == 31
    assert (capsule / "audit.html").exists() and os.listdir() == ["job.py"]


def test_a_wandb_jobs_workers_record_into_its_run_and_nothing_goes_to_mlflow(wandb, cli):
    said = job(
        """
        import mlflow, tracebench, wandb
        model.predict([[0.5]])
        Parallel(2)([delayed(model.predict)([[0.5]])])
        with wandb.init(project="lab"):
            share_out()
            tracebench.flush()
        """,
        MLFLOW_TRACKING_URI="sqlite:///mlflow.db",
    )
    [folder] = Path("wandb").glob("offline-*")
    assert audited(cli, folder) == (15, 100) and audited(cli, said.split()[-1]) == (2, 100)
    assert not list(Path().glob("ml*"))


def test_a_wandb_run_made_with_create_new_gets_the_rows_and_two_at_once_get_a_gap(wandb, cli, caplog):
    model = classifier()
    tracebench.autolog()
    with wandb.init(project="lab", reinit="create_new") as only:
        model.predict([[0.1], [0.2]])
    assert "TraceBench" not in caplog.text
    with (
        wandb.init(project="lab", reinit="create_new") as first,
        wandb.init(project="lab", reinit="create_new") as second,
    ):
        model.predict([[0.1]])
    wandb.teardown()
    found = [audited(cli, Path(run.dir).parent) for run in (only, first, second)]
    assert found == [(2, 100), (0, 0), (1, 0)] and "several runs are open" in caplog.text
    assert not list(Path().glob("ml*"))


SHARER = """
import sys, wandb
from sklearn.linear_model import LogisticRegression
size = int(sys.argv[1])
settings = wandb.Settings(mode="shared", x_primary=size == 5, x_label=sys.argv[1], x_update_finish_state=size == 5)
with wandb.init(project="lab", id="job", settings=settings):
    LogisticRegression().fit([[0.0], [1.0]], [0, 1]).predict([[0.5]] * size)
    print(flush=True)
    input()
"""


def test_a_process_of_a_shared_wandb_run_attaches_no_audit_of_its_own_part(wandb_server, cli):
    environment = {**os.environ, "TRACEBENCH_AUTOLOG": "1"}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    processes = []
    for size in "52":
        processes.append(
            subprocess.Popen([*warm.python(SHARER), "-c", SHARER, size], env=environment, text=True, **pipes)
        )
        processes[-1].stdout.readline()
    for process in processes:
        assert "other processes share it" in process.communicate("\n", 200)[1]
    there = wandb_server.runs["lab", "job"]
    assert "tracebench/audit.json" not in there.files
    there.state = "finished"
    cli.audit("team/lab/job", "--attach")
    assert json.loads(there.files["tracebench/audit.json"])["decisions"] == 7
