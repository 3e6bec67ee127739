"""The lease protocol, held to a model of its rules on both databases."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    Bundle,
    RuleBasedStateMachine,
    invariant,
    multiple,
    rule,
    run_state_machine_as_test,
)

from tracebench.errors import BadInput, Unreachable
from tracebench.fleet.database import Database
from tracebench.fleet.queue import Conflict, Lease, Queue, Report, Task

RUNS = ["a", "b", "c'?%s"]


@pytest.fixture(params=["sqlite", "postgres"])
def address(request, tmp_path):
    return request.getfixturevalue("postgres") if request.param == "postgres" else str(tmp_path / "queue.db")


def new_queue(database, runs=RUNS):
    queue, _ = Queue.open(database, secrets.token_hex(8), 0, resume=True)
    assert sorted(queue.add([Task(run, at, f"label {run}") for at, run in enumerate(runs)])) == sorted(runs)
    return queue


@dataclass
class Expected:
    generation: int = 0
    holder: str = ""
    expires: int = 0
    report: tuple | None = None


def test_the_protocol_holds_under_any_order_of_steps(address):
    database, seen = Database(address, create=True), set()

    class Protocol(RuleBasedStateMachine):
        leases = Bundle("leases")

        def __init__(self):
            super().__init__()
            self.now, database.now = 1, "1"
            self.queue, self.model = new_queue(database), {run: Expected() for run in RUNS}

        def is_held(self, lease):
            run = self.model[lease.run]
            return not run.report and (run.holder, run.generation) == lease[1:] and run.expires > self.now

        @rule(by=st.integers(1, 3))
        def time_passes(self, by):
            self.now += by
            database.now = str(self.now)

        @rule(
            target=leases,
            runs=st.sets(st.sampled_from(RUNS)),
            holder=st.sampled_from("xy"),
            length=st.integers(1, 3),
        )
        def claim(self, runs, holder, length):
            free = [
                run
                for run in RUNS
                if run in runs and not self.model[run].report and self.model[run].expires <= self.now
            ]
            for run in free:
                self.model[run] = Expected(self.model[run].generation + 1, holder, self.now + length)
            expected = [Lease(run, holder, self.model[run].generation) for run in free]
            assert self.queue.claim(sorted(runs), holder, length) == [
                (each, f"label {each.run}") for each in expected
            ]
            seen.update(("reclaimed", each.generation > 1) for each in expected)
            return multiple(*expected, *(each._replace(holder="impostor") for each in expected[:1]))

        @rule(lease=leases, length=st.integers(0, 3))
        def heartbeat(self, lease, length):
            is_held = self.is_held(lease)
            assert self.queue.heartbeat([lease], length) == ({lease} if is_held else set())
            if is_held:
                self.model[lease.run].expires = self.now + length

        @rule(
            lease=leases,
            name=st.sampled_from("12"),
            status=st.sampled_from(["completed", "failed", "cancelled"]),
            body=st.sampled_from("pq"),
        )
        def report(self, lease, name, status, body):
            run, sent = self.model[lease.run], (name, status, body)
            if self.is_held(lease):
                run.report = sent
                assert self.queue.report([Report(lease, *sent)]) == [True]
            if run.report and run.report[0] == name and run.report != sent:
                seen.add("conflict")
                with pytest.raises(Conflict):
                    self.queue.report([Report(lease, *sent)])
            else:
                seen.add(("accepted", run.report == sent))
                assert self.queue.report([Report(lease, *sent)]) == [run.report == sent]

        @rule()
        def listed_again(self):
            assert self.queue.add([Task(run, 9, "other", "report") for run in RUNS]) == []

        @invariant()
        def the_database_agrees(self):
            model = self.model.items()
            assert list(self.queue.reports()) == [
                (run, each.generation, each.report[2]) for run, each in model if each.report
            ]
            assert self.queue.claimable(9) == [
                (run, each.generation) for run, each in model if not each.report and each.expires <= self.now
            ]

    run_state_machine_as_test(Protocol, settings=settings(max_examples=60, stateful_step_count=30))
    assert seen >= {"conflict", ("accepted", False), ("accepted", True), ("reclaimed", True)}


def test_of_many_who_claim_at_once_one_gets_each_run(address):
    runs = [str(number) for number in range(200)]
    job = new_queue(Database(address, create=True), runs).job

    def claim(holder):
        queue = Queue(Database(address), job)
        return [
            lease.run
            for at in range(0, 200, 5)
            for lease, _ in queue.claim(runs[at : at + 7], holder, 60_000)
        ]

    with ThreadPoolExecutor(4) as pool:
        assert sorted(run for won in pool.map(claim, "wxyz") for run in won) == sorted(runs)


def test_only_a_recent_unfinished_job_resumes(address):
    database, spec = Database(address, create=True), secrets.token_hex(8)
    first, _ = Queue.open(database, spec, 5, resume=True)
    again, today = Queue.open(database, spec, 6, resume=True)
    assert (again.job, today) == (first.job, 5)
    fresh, _ = Queue.open(database, spec, 7, resume=False)
    fresh.finish()
    assert Queue.open(database, spec, 8, resume=True)[1] == 8
    database.run("UPDATE tracebench_jobs SET created = created - 90000000 WHERE spec = ?", [spec])
    assert Queue.open(database, spec, 9, resume=True)[1] == 9


def test_a_queue_that_cannot_be_used_is_named_without_its_password(tmp_path):
    with pytest.raises(Unreachable, match=r"postgresql://me:\*\*\*@127.0.0.1:1"):
        Queue.open(Database("postgresql://me:hunter2@127.0.0.1:1/x"), "", 0, True)
    database = Database(str(tmp_path / "queue.db"), create=True)
    database.prepare("queue", [2], [])
    with pytest.raises(BadInput, match="newer TraceBench"):
        Queue.open(database, "", 0, True)


@pytest.mark.parametrize(
    "address",
    [
        "postgresql://u:hun%ter2@host/db",
        "postgresql://u:hun@ter2@host/db",
        "host=db password=hunter2",
        "db:5432",
    ],
)
def test_a_mistyped_queue_is_refused_without_its_password(address):
    with pytest.raises(BadInput) as refusal:
        Database(address)
    assert "ter2" not in str(refusal.value)
