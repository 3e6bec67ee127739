"""The tally reads a run's decisions at once, and leaves the tracker's evidence as it was."""

import tracemalloc

import pytest

from tests.support.recordings import recorded
from tracebench.audit.capsules import SealedEvidence, open_capsules
from tracebench.audit.tally import Tally
from tracebench.capsule.crypto import keys
from tracebench.capsule.format.verdicts import summarise_verdicts
from tracebench.capsule.read.integrity import BlobChecker
from tracebench.capsule.read.untracked import untracked_run
from tracebench.evidence.record import Component, Decision, RunEvidence, Signal


def capsules_with(decisions):
    run = untracked_run(recorded(decisions)[0].run_id).open()
    return open_capsules(run, keys.load_trust())


def tally_of(evidence, capsules):
    return Tally(
        evidence, capsules, SealedEvidence(evidence, BlobChecker(), summarise_verdicts([], []), ()), None
    )


@pytest.mark.parametrize("sealed", [0, 3])
def test_the_results_are_complete_at_once_and_the_evidence_is_unchanged(sealed):
    def logged():
        yield Decision(1, {}, "trace-1", signals=frozenset([Signal.RETRIEVAL]))
        evidence.notes.append("noted by the tracker after its last decision")

    evidence = RunEvidence(0, {}, logged())
    tally = tally_of(evidence, capsules_with(sealed))

    assert (tally.sealed, tally.is_watched, tally.uses_recorder) == (sealed, True, bool(sealed))
    assert tally.signals == {Signal.RETRIEVAL}
    assert tally.notes == evidence.notes == ["noted by the tracker after its last decision"]
    assert (Component.MODEL in tally.needs) == (not sealed)
    assert (evidence.needs, evidence.signals) == ({}, set())
    assert tally.cohorts() == tally.cohorts()
    assert sum(len(cohort.times) for cohort in tally.cohorts()) == sealed + 1


def test_a_decision_costs_only_its_time_in_memory():
    count, needs = 100_000, {}
    evidence = RunEvidence(
        0, {}, (Decision(time, needs, request="x" * time.bit_length()) for time in range(count))
    )
    tracemalloc.start()
    try:
        tally = tally_of(evidence, None)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert peak < 20 * count
    assert [len(cohort.times) for cohort in tally.cohorts()] == [count]
