"""Whatever sources of outside state a job combines, the audit claims no more than a replay then shows.

CI runs one round of seeds, which covers every source. CORPUS_SEEDS=N runs N jobs.
"""

import json
import os
import time

import pytest

from tests.corpus.decision_generator import PLACES, ROUND, SHAPES, decision_job
from tests.corpus.sources import FILES, SOURCES, VARIABLES, Promise
from tests.support.cli import shares


def test_each_round_of_seeds_covers_every_source_shape_and_place():
    for first in range(0, 5 * ROUND, ROUND):
        rules = [rule for seed in range(first, first + ROUND) for rule in decision_job(seed).rules]
        assert {name for rule in rules for name in rule.places} == set(SOURCES)
        assert {place for rule in rules for place in rule.places.values()} == set(PLACES)
        assert {rule.shape for rule in rules} == set(SHAPES)
        assert {len(rule.places) for rule in rules} == {1, 2, 3, 4}


def answers(ran):
    return [json.loads(line) for line in ran.out.splitlines() if line.startswith("{")]


def effects(ran, provider):
    """All that the job printed and sent, but for the values that differ from run to run."""
    steady = [{name: each[name] for name in each if not SOURCES[name].varies} for each in answers(ran)]
    requests, provider.requests = provider.requests, []
    return steady, [line for line in ran.out.splitlines() if not line.startswith("{")], requests


@pytest.fixture
def move_west(monkeypatch):
    def move():
        monkeypatch.setenv("TZ", "America/Los_Angeles")
        time.tzset()

    yield move
    monkeypatch.undo()
    time.tzset()


@pytest.mark.parametrize("seed", range(int(os.environ.get("CORPUS_SEEDS", ROUND))))
def test_the_audit_claims_only_what_replays(seed, ran, provider, cli, monkeypatch, move_west):
    job = decision_job(seed)
    modules, variables = job.modules(), {**VARIABLES, "PEOPLE": " ".join(job.people)}
    if job.proves:
        monkeypatch.delenv("TRACEBENCH_PROVE")
    plain = effects(ran(files=FILES, environment=variables | {"TRACEBENCH_AUTOLOG": ""}, **modules), provider)
    watched = ran(files=FILES, environment=variables, **modules)
    assert effects(watched, provider) == plain, "harmless"
    provider.shutdown()
    provider.server_close()
    move_west()

    audit = json.loads(cli("audit-run", watched.run, "--require", "365", "--format", "json").out)
    shown, verdict = watched.shown(), watched.replayed()
    assert audit["decisions"] == verdict["covered"] == len(job.people) * len(job.rules), "count"
    recorded = [each["output"]["value"] for each in shown]
    assert [each[1] if isinstance(each, list) else each for each in recorded] == answers(watched), "pair"

    failed = {each["decision"]: each for each in verdict["findings"] if each["verdict"] != "exact"}
    exact = verdict["counts"].get("exact", 0)
    assert exact + len(failed) == len(shown)
    unnoticed = {
        str(job.rules[at % len(job.rules)]): failed[each["id"]]
        for at, each in enumerate(shown)
        if each["id"] in failed and not each["gaps"]
    }
    story = "\n".join(map(str, [*job.rules, *audit["gaps"], *unnoticed.items()]))
    assert not (audit["gate"]["passed"] and failed), f"the gate passed\n{story}"
    if job.promise is not Promise.TRIED:
        assert not unnoticed and round(max(shares(audit)) * len(shown) / 100) <= exact, f"no gap\n{story}"
    if job.promise is Promise.EXACT:
        assert (audit["gaps"], shares(audit), audit["gate"]["passed"]) == ([], [100] * 3, job.proves), story
