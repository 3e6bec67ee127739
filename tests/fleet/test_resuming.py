import shutil
import time

import pytest

from tests.fleet.test_audit import audit, names
from tests.support.recordings import recorded
from tracebench.errors import Unreachable
from tracebench.fleet import coordinator, pool, worker
from tracebench.store import instants
from tracebench_mlflow.backends import client


@pytest.fixture
def interrupt(cli, monkeypatch):
    """Stops a pass once its runs are done."""

    def stop(_):
        raise KeyboardInterrupt

    def run(*arguments):
        time.sleep(0.03)
        with monkeypatch.context() as patch:
            patch.setattr(coordinator.FleetAudit, "_summarise", stop)
            assert cli("audit", *arguments, "--workers", "0").code == 130

    return run


def test_an_interrupted_job_resumes_where_it_was(lab, cli, monkeypatch):
    ids, done, examine = [lab.run_with() for _ in range(5)], [], worker.Worker._audit_run

    def interrupted(self, lease, label, listed):
        if len(done) == 3 and not done.append(None):
            raise KeyboardInterrupt
        done.append(listed.key)
        return examine(self, lease, label, listed)

    monkeypatch.setattr(worker.Worker, "_audit_run", interrupted)
    assert cli("audit", "all").code == 130
    fleet = audit(cli, "all")
    assert list(filter(None, done)) == ids and "3 runs had been done" in fleet["notes"][0]
    assert not audit(cli, "all")["notes"]


@pytest.mark.parametrize("flags", [(), ("--attach",)])
def test_a_resumed_gate_sees_what_was_deleted_meanwhile(lab, cli, interrupt, flags):
    with lab.run():
        recorded()
    command = ("all", "--require", "365", *flags)
    assert audit(cli, *command)["gate"]["passed"]
    interrupt(*command)
    shutil.rmtree(next(lab.files.rglob("blobs")))
    assert not audit(cli, *command, code=1)["gate"]["passed"]


def test_a_resumed_job_retries_what_failed_and_drops_what_left_its_scope(lab, cli, interrupt, monkeypatch):
    def down(*_):
        raise Unreachable("the tracker is down")

    _, leaving = (lab.run_with(run_name=name) for name in ("stays", "leaves"))
    with monkeypatch.context() as patch:
        patch.setattr(worker, "assess", down)
        interrupt("all", "--skip-deleted")
    lab.client.delete_run(leaving)
    fleet = audit(cli, "all", "--skip-deleted")
    assert (names(fleet), fleet["unknown_runs"]) == (["stays"], 0) and leaving in fleet["notes"][0]


def test_a_job_that_goes_on_past_midnight_claims_no_as_of_date(lab, cli, interrupt, monkeypatch):
    lab.run_with()
    interrupt("all")
    lab.run_with()
    tomorrow = instants.now() + instants.DAY
    monkeypatch.setattr(instants, "now", lambda: tomorrow)
    first, second = (row["audit"]["notes"] for row in audit(cli, "all")["runs"])
    assert first == second


def test_a_job_that_another_command_reopens_or_removes_leaves_no_run_out(lab, cli, monkeypatch):
    def reopen(queue):
        run, _, body = next(queue.reports())
        label = coordinator.RunResult.model_validate_json(body).row.label
        queue.reopen(run, label.model_dump_json(), body)

    def meddled(self):
        if meddling:
            meddling.pop()(self._queue)
        return collect(self)

    collect, meddling, _ = coordinator.FleetAudit._collect, [reopen], [lab.run_with() for _ in range(2)]
    monkeypatch.setattr(coordinator.FleetAudit, "_collect", meddled)
    assert audit(cli, "all")["run_count"] == 2
    meddling.append(lambda queue: queue.remove())
    cli("audit", "all", "--require", "1").refused(3, "another command")


def test_attaching_skips_no_run_of_a_search_that_it_changes(lab, cli, monkeypatch):
    monkeypatch.setattr(client, "RUNS_PER_PAGE", 1)
    monkeypatch.setattr(coordinator, "_PAGE", 1)
    for _ in range(3):
        lab.run_with(tags={"tracebench.audit.gaps": "old"})
    assert audit(cli, "all", "--attach", "--filter", "tags.`tracebench.audit.gaps` = 'old'")["run_count"] == 3


def test_a_seal_that_loses_its_lease_signs_nothing(lab, cli, monkeypatch):
    with lab.run({"seed": 1}) as run_id:
        lab.mlflow.log_table({"request": ["a"], "output": ["b"]}, "t.json")
    checks, require_held = [], worker.Worker._require_lease

    def lapsing(self, lease):
        checks.append(lease.generation)
        if checks == [1, 1]:
            self._queue.heartbeat([lease], 0)
        require_held(self, lease)

    monkeypatch.setattr(worker.Worker, "_require_lease", lapsing)
    fleet = audit(cli, "all", "--seal")
    assert (fleet["sealed_decisions"], fleet["decisions"], checks[-1]) == (1, 1, 2)
    assert len(list(lab.folder_of(run_id).glob("tracebench/capsules/*"))) == 1


def test_a_pool_that_nobody_asked_for_may_fail_to_start(lab, cli, monkeypatch):
    def refuse(*_):
        raise Unreachable("cannot start workers")

    monkeypatch.setattr(pool, "connected", refuse)
    for _ in range(2):
        lab.run_with()
    pooling, replaying = cli.json("audit", "all", "--replay")["notes"]
    assert "cannot start workers" in pooling and "2 runs had no capsule" in replaying
