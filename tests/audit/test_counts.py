"""An unknown number of decisions is never counted as one, and has no share."""

import csv
import io
import os
import re

import pytest

import tracebench
from tests.support.cli import ROOT, shares
from tests.support.lab import classifier
from tests.support.recordings import bind_all, die, fork, home, wait
from tracebench.capture.job import JobCapture

LOST = "40 known, and an unknown number lost"


def decide(rec, count):
    rec.decisions(range(count), range(count), seed=1)


def killed_after_40_of_60():
    rec = tracebench.record()
    bind_all(rec)
    decide(rec, 40)
    rec.seal()
    decide(rec, 20)
    die()


def percentages(text):
    return re.findall(r"\d%", re.sub(r"<(style|script).*?</\1>", "", text, flags=re.DOTALL))


def test_a_killed_job_has_counts_and_no_shares_until_it_is_recovered(cli):
    wait(fork(killed_after_40_of_60))
    [run] = home().glob("store/runs/*")

    audit = cli.audit(run, "--attach")
    assert (audit["decisions"], [each["cause"] for each in audit["uncounted"]]) == (40, ["unfinished"])
    assert [each["replayable"] for each in audit["known"]] == [40] * 3
    assert {value for each in audit["horizons"] for name, value in each.items() if "pct" in name} == {0}
    assert audit["fixes"][0]["fix"].startswith("tracebench seal")
    for form in ("table", "markdown", "html"):
        text = cli("audit-run", run, "--format", form).out
        assert LOST in text and not percentages(text), form
    row = next(csv.DictReader(io.StringIO(cli("audit-run", run, "--format", "csv").out)))
    assert (row["decisions"], row["count_known"], row["replay_sufficient_pct"]) == ("40", "False", "")
    labels = {path.name: path.read_text() for path in run.glob("labels/*")}
    assert (labels["audit.decisions"], labels["audit.replayable_30d"]) == (LOST, "unknown")
    for level in ("replayable", "reconstructable"):
        gate = cli.audit(run, "--require", "0", "--level", level, code=1)["gate"]
        assert "the number of decisions is unknown" in gate["reasons"]

    assert cli("seal", run).code == 0
    audit = cli.audit(run, "--attach")
    assert (audit["decisions"], audit["uncounted"], shares(audit)) == (60, [], [100] * 3)
    assert not (run / "labels/audit.decisions").exists()


def test_a_capsule_that_cannot_be_read_is_not_one_decision(cli):
    with tracebench.record() as rec:
        decide(rec, 5)
    next(rec.capsule.path.rglob("capsule.json")).write_text("{}")
    audit = cli.audit(rec.capsule.path, "--require", "0", code=1)
    assert (audit["decisions"], [each["cause"] for each in audit["uncounted"]]) == (0, ["unreadable"])


def test_uncounted_calls_keep_their_cause_and_line_even_if_the_job_is_killed(cli):
    def job():
        tracebench.autolog()
        classifier().predict([[0.0], [1.0]])
        for _ in range(3):
            JobCapture.current().report_uncounted("a call that was not seen", "call it another way")
        die()

    classifier()
    wait(fork(job))
    [run] = home().glob("store/runs/*")
    assert cli("seal", run).code == 0
    audit = cli.audit(run, "--require", "0", code=1)
    [reason] = audit["uncounted"]
    assert (audit["decisions"], reason["cause"], reason["what"]) == (
        2,
        "not_recorded",
        "a call that was not seen",
    )
    assert reason["file"].endswith("test_counts.py") and reason["line"] == job.__code__.co_firstlineno + 4
    assert [each["fix"] for each in audit["fixes"]] == ["call it another way"]
    verified = cli.json("verify", run)
    assert (verified["dropped"], verified["complete"]) == (0, False)
    assert cli("replay", run, "--strict", "--attach").code == 1
    assert cli.audit(run)["proof"]["state"] == "no_replayer"


@pytest.mark.parametrize("other", ["empty", "unfinished"])
def test_a_fleet_counts_runs_with_an_unknown_number_apart(lab, cli, other):
    with lab.run(), tracebench.record() as rec:
        bind_all(rec)
        decide(rec, 3)
    scope = f"mlflow:{lab.experiment}", "--tracking-uri", lab.uri
    assert shares(cli.json("audit", *scope)) == [100] * 3
    with lab.run():
        if other == "unfinished":
            decide(rec := tracebench.record(), 2)
            rec.seal()

    fleet = cli.json("audit", *scope, "--require", "0", code=1)
    known = 3 if other == "empty" else 5
    assert (fleet["decisions"], fleet["uncounted_runs"], shares(fleet)) == (known, 1, [0] * 4)
    assert [fleet["horizons"][0][name] for name in ("replayable_decisions", "replayable_runs")] == [3, 1]
    for form in ("table", "markdown", "html"):
        text = cli("audit", *scope, "--format", form).out
        assert f"{known} known, and an unknown number" in text and not percentages(text), form


def test_a_stored_capsule_of_version_3_names_its_uncounted_calls(cli):
    os.environ["TRACEBENCH_TRUSTED_KEYS"] = str(ROOT / "tests/draft/uncounted-key-v3.pem")
    verified = cli.json("verify", ROOT / "tests/draft/uncounted-v3.tar")
    assert (verified["decisions"], verified["complete"]) == (1, False)
    assert "job.py:3: a subjects() block" in str(verified["notes"])
