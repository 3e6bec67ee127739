"""What replays add up to, with a replayer that answers as it is told."""

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

import tracebench
from tests.support.recordings import bind_all, flip, recorded
from tracebench.capsule.crypto import keys
from tracebench.capsule.format.verdicts import spans_of
from tracebench.evidence.record import Component, Evidence, State
from tracebench.replay import batches
from tracebench.replay.interface import Replayer, ReplayOptions, Result
from tracebench.report.build import gate_report
from tracebench.scoring.sufficiency import Cohort, Rules
from tracebench.store.instants import DAY


@pytest.fixture
def replay(cli, monkeypatch):
    def run(capsule, outcomes, *flags):
        class Told(Replayer):
            def replay(self, artifacts, batch):
                return [Result(outcome, "why") for outcome in outcomes.split()[: len(batch)]]

        monkeypatch.setattr(batches.Replay, "_replayer", lambda *_: Told(ReplayOptions()))
        code = cli("replay", capsule, "--attach", *flags).code
        return code, (capsule.path / "labels/replay").read_text()

    return run


def standing(cli, capsule, code):
    found = cli.audit(capsule, "--require", "30", code=code)["replay"]
    return found["verdict"], found["diverged"]


@pytest.mark.parametrize(
    ("outcomes", "flags", "expected"),
    [
        ("exact exact exact", ["--strict"], (0, "exact")),
        ("exact within_tolerance exact", [], (0, "within_tolerance")),
        ("exact within_tolerance exact", ["--strict"], (1, "within_tolerance")),
        ("not_replayable within_tolerance exact", [], (1, "not_replayable")),
        ("not_replayable exact diverged", [], (1, "diverged")),
    ],
)
def test_a_verdict_is_its_worst_outcome(replay, outcomes, flags, expected):
    assert replay(recorded()[0], outcomes, *flags) == expected


def test_only_a_later_exact_replay_of_the_same_decision_clears_a_divergence(cli, replay):
    capsule, ids = recorded()
    replay(capsule, "exact exact exact")
    replay(capsule, "within_tolerance diverged diverged")
    findings = cli.audit(capsule)["replay"]["findings"]
    assert [each["decision"] for each in findings] == [ids[1], ids[2], ids[0]]
    assert replay(capsule, "exact within_tolerance exact") == (0, "diverged")
    assert replay(capsule, "exact exact exact", "--decision", ids[0]) == (0, "diverged")
    assert standing(cli, capsule, 1) == ("diverged", 1)
    assert replay(capsule, "exact exact exact", "--decision", ids[1]) == (0, "exact on 1 of 3")
    assert standing(cli, capsule, 0) == ("exact", 0)


def test_a_strangers_divergence_is_heard_and_a_strangers_exact_is_not(cli, replay, monkeypatch):
    capsule, _ = recorded(1)
    with monkeypatch.context() as patch:
        patch.setattr(keys, "signing_key", Ed25519PrivateKey.generate)
        replay(capsule, "diverged")
        replay(capsule, "exact")
    assert standing(cli, capsule, 1) == ("diverged", 1) and cli("verify", capsule).code == 0


@pytest.mark.parametrize("damage", [flip, lambda file: file.unlink()])
def test_a_verdict_that_is_damaged_or_gone_fails_the_gate(cli, replay, damage):
    capsule, _ = recorded(1)
    replay(capsule, "diverged")
    damage(next(capsule.path.glob("verdicts/*")))
    assert "damaged or gone" in cli.audit(capsule, "--require", "30", code=1)["gate"]["reasons"][0]


def test_part_of_a_batch_is_exact_if_it_is_equal_and_never_diverges(cli, replay):
    erased, ids = recorded()
    cli("erase", "--decision", ids[0])
    assert replay(erased, "exact exact exact") == (0, "exact on 2 of 3")
    assert replay(erased, "exact exact exact", "--decision", ids[0]) == (1, "not_replayable on 1 of 3")
    assert replay(erased, "diverged diverged exact") == (1, "not_replayable on 2 of 3")
    assert cli.audit(erased)["proof"]["state"] != "failed"


def test_what_is_digested_is_not_replayed(replay):
    assert replay(recorded(payloads="digests")[0], "exact " * 3) == (1, "not_replayable")


def test_a_replay_of_no_decision_is_not_exact(replay):
    with tracebench.record() as empty:
        bind_all(empty)
    assert replay(empty.capsule, "") == (1, "not_replayable")


def test_spans_are_half_open_and_as_few_as_can_be():
    assert spans_of([4, 0, 1, 2, 6, 7]) == [(0, 3), (4, 5), (6, 8)]


@pytest.mark.parametrize(
    ("component", "part", "level", "phrases"),
    [
        (Component.SEED, Evidence(State.MISSING, ""), "reconstructable", []),
        (Component.SEED, Evidence(State.MISSING, ""), "replayable", ["would not count"]),
        (Component.MODEL, Evidence(State.LOST, "", ends=60 * DAY), "replayable", ["is lost today"]),
        (Component.MODEL, Evidence(State.LOST, ""), "replayable", ["would not count"]),
        (Component.MODEL, Evidence(State.STORED, "", untrusted=True), "replayable", ["not trusted"]),
    ],
)
def test_the_gate_gives_each_reason_once(component, part, level, phrases):
    needs = dict.fromkeys(Component, (Evidence(State.PRESERVED, ""),)) | {component: (part,)}
    gate = gate_report(30, level, [Cohort(needs, [0])], Rules(90 * DAY), None)
    assert gate.passed == (not phrases)
    assert all(phrase in reason for phrase, reason in zip(phrases, gate.reasons, strict=True))
