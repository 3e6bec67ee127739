"""The sample that a job replays by default: as a run ends, and while a service runs."""

import os
import random
import re
import shlex
import signal
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import tracebench
from tests.support.cli import shares
from tests.support.jobs import estimator
from tracebench.audit import automatic_proof, prover
from tracebench.audit.service_proof import LONGEST_WAIT, SampleSchedule
from tracebench.capsule.crypto.envelope import open_envelope
from tracebench.capsule.format.verdicts import Verdict
from tracebench.process import resources
from tracebench.process.session import SESSION

pytestmark = pytest.mark.slow

RULES = """
import tracebench

@tracebench.decision(subject="customer")
def decide(customer, income):
    return %s
"""
REASONS = RULES % 'list({"low income", "late payments", "short history", "high debt", "no savings"})'


@pytest.fixture(autouse=True)
def by_default(monkeypatch):
    monkeypatch.delenv("TRACEBENCH_PROVE")
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)


def decided(rules, count=3):
    with tracebench.record() as rec:
        for number in range(count):
            rules.decide(f"c{number}", number)
    return rec.capsule


def test_a_run_is_proved_by_a_sample_as_it_ends_and_the_job_is_untouched(cli, checkout, caplog):
    before = random.getstate(), dict(os.environ), signal.getsignal(signal.SIGTERM)
    capsule = decided(checkout(rules=RULES % "income > 100"), 300)
    assert (random.getstate(), dict(os.environ), signal.getsignal(signal.SIGTERM)) == before
    proof = cli.audit(capsule, "--require", "365", "--proved")["proof"]
    assert 20 <= proof["replayed"] <= 22 and f"{proof['replayed']} of 300 decisions" in proof["summary"]
    shown = cli.json("show", capsule, "--limit", "300")["decisions"]
    assert shown[0]["replay"] == shown[-1]["replay"] == "passed"
    assert not caplog.records


def test_what_only_a_replay_can_see_fails_the_proof_and_is_not_blamed_on_the_hash_seed(cli, checkout, caplog):
    capsule = decided(checkout(rules=RULES % "id(decide)"))
    assert cli.audit(capsule, "--require", "1", code=1)["summary"].startswith(
        "Proof: failed (3 decisions diverged)"
    )
    assert "3 FAILED" in caplog.text
    warned = re.search("`tracebench (.*?)`", caplog.text)[1]
    advised = re.search("`tracebench (.*?)`", cli.audit(capsule)["proof"]["next"])[1]
    assert [cli(*shlex.split(each)).code for each in (advised, warned)] == [1, 1]
    assert cli.audit(capsule.path.name.removeprefix("local-"))["decisions"] == 3


def test_the_order_of_a_set_is_a_named_gap_that_no_later_replay_calls_a_divergence(cli, checkout):
    capsule = decided(checkout(rules=REASONS))
    audit = cli.audit(capsule, "--require", "1", code=1)
    assert (shares(audit), audit["proof"]["state"]) == ([0] * 4, "untried")
    assert "PYTHONHASHSEED=0" in audit["gaps"][0]["fix"]
    later = cli.json("replay", capsule, "--trust-code", code=1)
    assert {each["code"] for each in later["findings"]} == {"hash_order"}


def test_the_fix_for_the_order_of_a_set_works(ran):
    job = ran(REASONS + "decide('c1', 1)", environment={"PYTHONHASHSEED": "0"})
    assert job.audit()["proof"]["state"] == "proved"


def test_a_replay_by_hand_finds_the_hash_seed_with_the_proof_off(cli, checkout, monkeypatch):
    monkeypatch.setenv("TRACEBENCH_PROVE", "0")
    capsule = decided(checkout(rules=RULES % "hash(customer) % 1000"))
    assert cli.audit(capsule)["proof"]["summary"] == "it has not been replayed"
    assert cli.json("replay", capsule, "--trust-code", code=1)["counts"] == {"not_replayable": 3}


def test_answers_that_a_model_reordered_are_a_gap_and_never_shown_as_a_pair(cli, checkout):
    tracebench.autolog()
    model = estimator(checkout, "return sorted(float(row[0]) * 2 for row in rows)")
    with tracebench.subjects(["ann", "bob", "cy"]):
        model.predict(np.array([[3.0], [1.0], [2.0]]))
    SESSION.stop()
    [run] = Path(os.environ["TRACEBENCH_HOME"]).glob("store/runs/*")
    audit = cli.audit(run, "--require", "1", "--level", "reconstructable", code=1)
    assert "reorders" in audit["proof"]["summary"] and "reset_index" in audit["gaps"][0]["fix"]
    cli.json("export", run, "--subject", "ann", "--output", "ann.tar")
    for target in (run, "ann.tar"):
        [shown] = cli.json("show", target, "--subject", "ann")["decisions"]
        assert shown["output"] == {"form": "unpaired", "value": None}
    assert {(each.output, each.output_form) for each in tracebench.read_decisions(run)} == {
        (None, "unpaired")
    }
    assert list(next(tracebench.read_decisions(run, batches=True)).output) == [2, 4, 6]
    assert next(tracebench.read_decisions(run, batches=True, subject="ann")).output is None


def killing_the_prover(monkeypatch):
    start = subprocess.Popen

    def start_and_kill(*arguments, **options):
        process = start(*arguments, **options)
        if options.get("start_new_session"):
            process.kill()
        return process

    monkeypatch.setattr(prover.subprocess, "Popen", start_and_kill)


@pytest.mark.parametrize(
    ("hinder", "why"),
    [
        (lambda patch: patch.setattr(resources, "free_memory", lambda: 100 << 20), "memory limit"),
        (lambda patch: patch.setattr(resources, "uses_gpu", lambda: True), "GPU"),
        (lambda patch: patch.setenv("TRACEBENCH_PROVE_SECONDS", "0.001"), "longer than"),
        (killing_the_prover, "killed"),
    ],
)
def test_a_sample_that_cannot_run_leaves_the_run_untried_and_says_why(
    cli, checkout, monkeypatch, hinder, why
):
    hinder(monkeypatch)
    proof = cli.audit(decided(checkout(rules=RULES % "income")), "--require", "1", code=1)["proof"]
    assert proof["state"] == "untried" and why in proof["summary"]


def test_a_job_of_many_runs_stops_sampling_once_its_budget_is_spent(cli, checkout, monkeypatch):
    monkeypatch.setenv("TRACEBENCH_PROVE_SECONDS", "0.001")
    monkeypatch.setattr(automatic_proof, "CPU_SHARE", 0)
    rules = checkout(rules=RULES % "income")
    assert [(decided(rules).path / "labels/untried").read_text() for _ in range(2)] == ["time", "budget"]


def test_no_sample_is_taken_after_a_sigterm_that_the_job_handles_itself(ran):
    job = ran(
        RULES % "income"
        + "import signal, sys\n"
        + "signal.signal(signal.SIGTERM, stop := lambda *_: sys.exit())\n"
        + "assert signal.getsignal(signal.SIGTERM) is stop\n"
        + "decide('c1', 1)\n"
        + "signal.raise_signal(signal.SIGTERM)\n"
    )
    assert "SIGTERM" in job.audit()["proof"]["summary"]


def test_no_sample_is_taken_after_ctrl_c_until_another_run_begins(cli, checkout, monkeypatch):
    rules = checkout(rules=RULES % "income")
    monkeypatch.setattr(resources, "uses_gpu", lambda: True)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with tracebench.record() as swallowed:
        rules.decide("c1", 1)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        with suppress(KeyboardInterrupt):  # As a development server does.
            signal.raise_signal(signal.SIGINT)
    with suppress(KeyboardInterrupt), tracebench.record() as raised:
        rules.decide("c1", 1)
        raise KeyboardInterrupt
    signal.signal(signal.SIGINT, before)
    capsules = swallowed.capsule, raised.capsule, decided(rules)
    assert [(each.path / "labels/untried").read_text() for each in capsules] == [
        "terminated",
        "terminated",
        "gpu",
    ]


def test_a_divergence_is_kept_when_the_hash_seed_probe_runs_out_of_time(checkout, monkeypatch):
    monkeypatch.setattr(prover, "_SHARE_BEFORE_VERDICT", 0)
    [file] = decided(checkout(rules=RULES % "id(decide)")).path.glob("verdicts/*")
    verdict = open_envelope(file.read_bytes(), Verdict, "verdict").predicate
    assert verdict.verdict == "diverged" and any("out of time" in each for each in verdict.notes)


def test_the_sample_has_the_packages_of_the_jobs_own_path(ran, tmp_path):
    for name in ("first", "added"):
        (about := tmp_path / name / f"{name}-1.dist-info").mkdir(parents=True)
        (about / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (about / "RECORD").write_text(f"{name}.py,,\n")
        (about.parent / f"{name}.py").write_text("def double(n): return 2 * n")
    head = f"import sys\nsys.path.append('{tmp_path}/added')\nimport first, added\n"
    job = ran(
        head + RULES % "first.double(added.double(income))" + "decide('c1', 1)",
        environment={"PYTHONPATH": str(tmp_path / "first"), "PYTHONHASHSEED": "0"},
    )
    assert job.audit()["proof"]["state"] == "proved"


def test_a_run_that_ends_in_a_request_does_not_wait_for_its_sample(cli, checkout, monkeypatch):
    rules, capsules, has_answered = checkout(rules=RULES % "income"), [], threading.Event()
    monkeypatch.setattr(resources, "uses_gpu", lambda: has_answered.wait(60))
    (request := threading.Thread(target=lambda: capsules.append(decided(rules)))).start()
    request.join()
    has_answered.set()
    SESSION.stop()
    assert "GPU" in cli.audit(capsules[0])["proof"]["summary"]


def test_a_service_takes_a_sample_while_it_runs(cli, checkout):
    rules = checkout(rules=RULES % "income")
    with tracebench.record(segment_seconds=0.05) as rec:
        rules.decide("c1", 1)
        deadline = time.monotonic() + 300
        while (
            not (rec.capsule and any(rec.capsule.path.glob("labels/replay"))) and time.monotonic() < deadline
        ):
            time.sleep(0.2)
        assert "1 of 1 decision replayed" in cli.audit(rec.capsule)["proof"]["summary"]
    assert cli.audit(rec.capsule)["proof"]["state"] == "proved"
    assert len(list(rec.capsule.path.glob("verdicts/*"))) == 1


@pytest.mark.parametrize(("load", "cost"), [(1, 3), (0.05, 3), (4, 40), (0, 2)])
def test_a_service_keeps_sampling_within_its_share_of_cpu(load, cost):
    schedule, times = SampleSchedule(0, 240), []
    for now in range(60, 7 * 86400, 60):
        if schedule.is_due(now, load * now):
            schedule.note_sample(now, cost)
            is_overdue = not times or now - times[-1] >= LONGEST_WAIT
            times.append(now)
            assert is_overdue or cost * len(times) <= 0.03 * load * now
    assert times[0] == 240 and 28 <= len(times) <= 40
