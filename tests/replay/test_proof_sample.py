"""The sample that TraceBench draws, and the verdict that stores it."""

import random

import numpy as np
from sklearn.linear_model import LogisticRegression

import tracebench
from tests.support.cli import ROOT
from tests.support.recordings import home
from tracebench.capsule.crypto.envelope import open_envelope
from tracebench.capsule.format.verdicts import Reason, Trait, Verdict
from tracebench.capsule.read.targets import open_target
from tracebench.process.session import SESSION
from tracebench.replay import runner
from tracebench.replay.interface import ReplayOptions
from tracebench.replay.predictions import PredictionReplayer
from tracebench.replay.proof_sample import draw, replay_sample
from tracebench.trackers.interface import AccessOptions

ROWS = np.linspace(0, 1, 8).reshape(4, 2)


def contents_of(job):
    tracebench.autolog()
    job(LogisticRegression().fit(ROWS, [0, 0, 1, 1]))
    SESSION.stop()
    [run] = home().glob("store/runs/*")
    return runner.verified_contents(open_target(str(run), AccessOptions()).locations)


def test_every_sample_has_both_ends_and_a_rare_model_and_any_decision_can_be_drawn():
    rare = LogisticRegression().fit(ROWS, [1, 0, 1, 0])

    def job(model):
        model.predict(np.tile(ROWS, (20, 1)))
        rare.predict(ROWS[:1])
        model.predict(np.tile(ROWS, (20, 1)))

    segments = contents_of(job).segments
    samples = [set(*draw(segments, random.Random(seed)).values()) for seed in range(100)]
    assert set.intersection(*samples) >= {0, 80, 160} and all(20 <= len(each) <= 24 for each in samples)
    assert set().union(*samples) == set(range(161))


def test_a_model_that_keeps_state_is_replayed_in_order_and_a_changed_one_still_diverges(monkeypatch):
    contents = contents_of(lambda model: [model.predict_proba([[n, 0]]) for n in range(60)])
    load = PredictionReplayer.load

    def needing_order(*arguments):
        model, calls = load(*arguments), iter(range(1000))
        real = model.predict_proba
        model.predict_proba = lambda rows: real(rows) + (rows[0][0] != next(calls))
        return model

    monkeypatch.setattr(PredictionReplayer, "load", needing_order)
    assert replay_sample(contents, ReplayOptions()).verdict == "exact"
    monkeypatch.setattr(PredictionReplayer, "load", lambda *_: LogisticRegression().fit(ROWS, [1, 1, 0, 1]))
    assert replay_sample(contents, ReplayOptions()).verdict == "diverged"


def test_a_verdict_of_version_3_opens():
    verdict = open_envelope((ROOT / "tests/draft/verdict-v3.json").read_bytes(), Verdict, "sample").predicate
    assert (verdict.drawn, list(verdict.traits)) == (True, [Trait.MISPAIRED])
    assert len(verdict.decisions_with(Reason.MISPAIRED)) == 5 and not verdict.proves()
