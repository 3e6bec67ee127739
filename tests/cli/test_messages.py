"""A command's output tells the user what happened and what to do next."""

import json
from pathlib import Path

from tests.support.recordings import home, recorded


def test_an_auditor_with_no_keys_is_told_what_to_ask_for(cli, monkeypatch):
    capsule, ids = recorded()
    cli("export", capsule.path, "--decision", ids[1], "--output", "one.tar")
    cli("keys", "export", "--output", "team.pem")
    monkeypatch.setenv("TRACEBENCH_HOME", str(home().with_name("auditor")))
    refused = cli("verify", "one.tar")
    assert refused.code == 1 and "--key FILE" in refused.err
    shown = cli("show", "one.tar", "--key", "team.pem")
    assert shown.code == 0 and "answer-1" in shown.out


def test_an_erasure_that_matched_nothing_says_so(cli):
    recorded()
    assert "nothing matched" in cli("erase", "--subject", "Person 1").err
    erased = cli("erase", "--subject", "person-1")
    assert erased.code == 0 and "nothing matched" not in erased.err


def test_lifting_the_stores_hold_does_not_claim_to_lift_a_runs(cli):
    capsule, _ = recorded()
    cli("store", "hold", capsule.path, "--reason", "case 114")
    assert cli.json("store", "release")["released"] == []
    assert cli.json("store", "release", capsule.path)["released"]


def test_a_reports_format_follows_its_suffix_in_either_case(cli):
    assert "At 365 days" in cli("audit-run", recorded()[0].path, "--output", "AUDIT.JSON").err
    assert json.loads(Path("AUDIT.JSON").read_text())["decisions"] == 3
