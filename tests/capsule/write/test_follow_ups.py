"""Decisions that come after their recording has closed."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import tracebench
from tests.support.cli import shares
from tests.support.recordings import bind_all, fork, home, seal_late, wait
from tracebench.capsule.write import follow_ups
from tracebench.capsule.write.registry import WriterRegistry


@pytest.fixture(autouse=True)
def sealed_only_when_asked(monkeypatch):
    monkeypatch.setattr(follow_ups, "FIRST_WAIT", 600)
    yield
    seal_late()


def requests(target):
    return sorted(decision.request for decision in tracebench.read_decisions(target))


def test_late_threads_are_a_gap_until_they_are_sealed_with_their_context(cli):
    with tracebench.record(raise_errors=True) as rec:
        bind_all(rec)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda n: rec.decision(n, n, seed=1, batch=[n]), range(8)))
    rec.artifact("prompt", text="a later prompt")
    [_, last] = rec.decisions([8, 9], [8, 9], seed=1)
    assert not cli.json("verify", rec.capsule)["complete"]
    assert not cli.audit(rec.capsule, "--require", "30", code=1)["gate"]["passed"]
    seal_late()
    assert requests(rec.capsule) == list(range(10)) and cli.json("verify", rec.capsule)["complete"]
    assert shares(cli.audit(rec.capsule)) == [100] * 3
    [shown] = cli.json("show", rec.capsule, "--decision", last)["decisions"]
    assert shown["components"]["prompt"][0]["text"] == "a later prompt"
    assert not list(home().glob("store/spool/*"))


def test_a_late_decision_is_sealed_soon_without_being_asked(cli, monkeypatch):
    monkeypatch.setattr(follow_ups, "FIRST_WAIT", 0.01)
    with tracebench.record(raise_errors=True) as rec:
        rec.decision(0, 0)
    rec.decision(1, 1)
    deadline = time.monotonic() + 60
    while WriterRegistry.current().follow_ups and time.monotonic() < deadline:
        time.sleep(0.01)
    assert requests(rec.capsule) == [0, 1] and cli.json("verify", rec.capsule)["complete"]


def test_a_late_decision_that_cannot_be_written_is_counted_as_dropped(cli):
    def members():
        raise OSError("no more ids")
        yield

    with tracebench.record() as rec:
        rec.decision(0, 0)
    assert rec.decision(1, 1, batch=members()) is None
    seal_late()
    report = cli.json("verify", rec.capsule)
    assert (report["dropped"], report["complete"]) == (1, False)


@pytest.mark.parametrize("is_written_first", [True, False])
def test_a_workers_write_that_meets_the_final_seal_is_kept_once(monkeypatch, is_written_first):
    (wrote, tell_wrote), (closed, tell_closed), write = os.pipe(), os.pipe(), os.write

    def racing(descriptor, data):
        monkeypatch.setattr(os, "write", write)
        written = write(descriptor, data) if is_written_first else 0
        write(tell_wrote, b".")
        os.read(closed, 1)
        return written

    def worker():
        monkeypatch.setattr(os, "write", racing)
        assert len(rec.decisions([1, 2], [1, 2])) == 2
        seal_late()

    with tracebench.record(raise_errors=True) as rec:
        child = fork(worker)
        os.read(wrote, 1)
    write(tell_closed, b".")
    assert wait(child) == 0 and requests(rec.capsule) == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["threading.Thread", "multiprocessing.get_context('fork').Process"])
def test_late_decisions_are_sealed_at_exit(cli, kind):
    script = f"""
import multiprocessing, threading, tracebench
closed = multiprocessing.Event()
with tracebench.record(raise_errors=True) as rec:
    {kind}(target=lambda: closed.wait() and [rec.decision(n, n) for n in range(5)]).start()
closed.set()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    [run] = home().glob("store/runs/*")
    assert requests(run) == list(range(5)) and cli.json("verify", run)["complete"]


@pytest.mark.slow
def test_late_decisions_reach_the_tracker_before_and_after_its_run_ends(site, cli):
    with site.job() as job:
        with tracebench.record(raise_errors=True) as rec:
            rec.decision(0, 0)
        rec.decision(1, 1)
        seal_late()
    count = 2
    if getattr(site, "kind", "") != "wandb-synced":  # Its folder is gone.
        rec.decision(2, 2)
        count += 1
        assert not cli.json("verify", job.run)["complete"]
        seal_late()
    assert requests(job.run) == list(range(count)) and cli.json("verify", job.run)["complete"]
