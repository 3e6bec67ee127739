from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracebench.evidence.record import ARTIFACTS, PAYLOADS, Component, Evidence, State
from tracebench.scoring.drift import Scenario
from tracebench.scoring.sufficiency import REPLAY, Cohort, Rules, counts, percent, score
from tracebench.store.instants import DAY


def found(state, **facts):
    return Evidence(State(state), "test", **facts)


@pytest.mark.parametrize(
    ("evidence", "horizon", "today", "expected"),
    [
        (found("reference"), 90 * DAY - 1, 0, True),
        (found("reference"), 90 * DAY, 0, False),
        (found("reference"), DAY, DAY, False),
        (found("reference", proved=True), 200 * DAY, 200 * DAY, True),
        (found("reference", moved=True), DAY, 0, False),
        (found("reference", since=-80 * DAY), 10 * DAY, 0, False),
        (found("reference", history=(0, 5 * DAY)), 30 * DAY, 0, True),
        (found("reference", history=(0, 5 * DAY, 10 * DAY)), 5 * DAY, 0, False),
        (found("reference", history=(-20 * DAY, -15 * DAY, -10 * DAY)), 5 * DAY - 1, 0, True),
        (found("lost", ends=60 * DAY), 30 * DAY, 0, False),
        (found("pinned", ends=30 * DAY), 30 * DAY - 1, 0, True),
        (found("pinned", ends=30 * DAY), 30 * DAY, 0, False),
        (found("lost"), 0, 90 * DAY, False),
        (found("lost", ends=60 * DAY), 30 * DAY, 90 * DAY, True),
        (found("preserved", collectable=True), DAY, DAY, True),
        (found("preserved", collectable=True), DAY + 1, DAY, False),
        (found("unknown"), 0, 0, False),
        (found("erased"), 0, 0, False),
    ],
)
def test_what_counts(evidence, horizon, today, expected):
    assert counts(Component.MODEL, evidence, 0, horizon, Rules(today)) is expected


def test_retention_outlasts_the_version():
    rules = Rules(0, Scenario(retention_days=10))
    assert [counts(Component.PROMPT, found("reference"), 0, d * DAY, rules) for d in (16, 17)] == [
        True,
        False,
    ]


def test_strict_counts_only_what_is_preserved():
    counted = [state for state in State if counts(Component.MODEL, found(state), 0, 1, Rules(0, strict=True))]
    assert counted == [State.PRESERVED]


def test_nearly_all_is_not_a_hundred():
    assert percent(Fraction(999_999, 1_000_000)) == 99.999
    assert percent(Fraction(1, 1_000_000)) == 0.001


def test_a_component_needs_every_part_and_only_one_shown_unneeded_is_left_out():
    needs = dict.fromkeys(Component, (found("preserved"),)) | {
        Component.MODEL: (found("preserved"), found("lost")),
        Component.PROMPT: (found("not_applicable"), found("stored")),
        Component.CONFIG: (),
        Component.INDEX: (found("not_applicable"),),
    }
    result = score([Cohort(needs, [0, 1, 2])], DAY, Rules(0))
    assert result.failing() == [Component.MODEL, Component.CONFIG]
    assert (result.coverage(ARTIFACTS), result.coverage([Component.INDEX])) == (Fraction(1, 3), 1)
    assert (result.complete(ARTIFACTS), result.complete(PAYLOADS)) == (0, 3)


def test_decisions_on_either_side_of_today_are_scored_apart():
    needs = {Component.MODEL: (found("preserved", collectable=True),)}
    result = score([Cohort(needs, [8, 9, 10, 11, 12])], 5, Rules(15))
    assert (result.complete([Component.MODEL]), result.failing([Component.MODEL])) == (3, [Component.MODEL])
    assert [score([Cohort(needs, [8, 12])], 5, Rules(today)).observed for today in (16, 17)] == [False, True]


days = st.integers(0, 120).map(lambda day: day * DAY)
parts = st.builds(
    found,
    st.sampled_from(State),
    ends=st.none() | days,
    since=st.none() | days,
    proved=st.booleans(),
    collectable=st.booleans(),
)
needs = st.dictionaries(st.sampled_from(Component), st.lists(parts, max_size=2).map(tuple))


@given(needs, st.lists(days, min_size=1, max_size=12).map(sorted), days, days)
def test_a_cohort_scores_as_its_decisions_do_one_by_one(needs, times, horizon, today):
    together = score([Cohort(needs, times)], horizon, Rules(today))
    assert together == score([Cohort(needs, [time]) for time in times], horizon, Rules(today))
    assert together.completeness(REPLAY) <= together.coverage(REPLAY)


@given(needs, days, days)
def test_a_forecast_never_improves_with_distance(needs, near, further):
    cohorts = [Cohort(needs, [DAY])]
    failing = [set(score(cohorts, horizon, Rules(0)).failing()) for horizon in (near, near + further)]
    assert failing[0] <= failing[1]
