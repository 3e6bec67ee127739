"""The comparisons that decide a torch replay's verdict, at their edges and with no model."""

import math
from types import SimpleNamespace

import pytest
from torch import tensor

from tracebench.replay.interface import Member, Result
from tracebench_torch.replay import judging
from tracebench_torch.replay.one_pass import RowCheck
from tracebench_torch.replay.tolerances import Tolerance


def rerun(elsewhere=True, **settings):
    return SimpleNamespace(
        differences=("torch",) * elsewhere,
        tolerance=Tolerance("float32", 0.5, 0.25, 0.01, ""),
        settings=lambda: settings,
    )


@pytest.mark.parametrize(
    ("then", "now", "expected"),
    [
        ([[1, 2], [3]], [[1, 2], [3, 0, 0]], None),
        ([[1, 2]], [[9, 2]], (0, 0)),
        ([[1, 2], [3, 4]], [[1, 2], [3]], (1, 1)),
        ([[1]], [[1, 0, 5]], (0, 2)),
    ],
)
def test_any_token_but_padding_is_a_difference(then, now, expected):
    assert judging._first_difference(then, now, 0) == expected


def tolerated(
    how, shortfall=0.0, moved=0.0, ends_right=True, covers_choices=True, recorded=True, checked=True
):
    """Of two rows, the first has the fault."""
    member = Member({}, {}, {"log_probabilities": [tensor([-1.0, -2.0])] * 2 if recorded else None})
    checks = [
        RowCheck(tensor([0.0, shortfall]), tensor([-1.0, -2.0 + moved]), ends_right),
        RowCheck(tensor([0.0, 0.0]), tensor([-1.0, -2.0]), True),
    ]
    return judging._tolerate(how, member, Result("diverged"), checks * checked, covers_choices)


@pytest.mark.parametrize(
    ("how", "facts", "is_within"),
    [
        (rerun(), {"shortfall": 0.5, "moved": -0.25}, True),
        (rerun(), {"shortfall": 0.51}, False),
        (rerun(), {"moved": -0.26}, False),
        (rerun(), {"moved": math.nan}, False),
        (rerun(), {"ends_right": False}, False),
        (rerun(), {"recorded": False}, False),
        (rerun(), {"checked": False}, False),
        (rerun(elsewhere=False), {}, False),
        (rerun(num_beams=2), {"shortfall": 9.0}, True),
    ],
)
def test_tokens_are_tolerated_only_elsewhere_and_within_both_bounds(how, facts, is_within):
    assert tolerated(how, **facts).outcome == ("within_tolerance" if is_within else "diverged")


def test_a_check_that_does_not_cover_the_choices_says_so():
    said = ["NOT checked" in tolerated(rerun(), covers_choices=each).notes[-1] for each in (True, False)]
    assert said == [False, True]


@pytest.mark.parametrize(
    ("then", "now", "expected"),
    [
        ({"logits": [1.0, 2.0]}, {"logits": [1.0, 2.0]}, "exact"),
        ({"logits": [1.0, 2.0]}, {"logits": [1.0, 2.02]}, "within_tolerance"),
        ({"logits": [1.0, 2.0], "more": [1.0]}, {"logits": [1.0, 2.0], "more": [1.1]}, "diverged"),
        ({"logits": [1.0, 1.001]}, {"logits": [1.001, 1.0]}, "diverged"),
        ({"logits": [1.0, 2.0], "output": [0.001]}, {"logits": [1.0, 2.0], "output": [0.0]}, "diverged"),
        ({"output": [0.501]}, {"output": [0.5]}, "diverged"),
        ({"output": 0.6}, {"output": 0.601}, "within_tolerance"),
        ({"logits": [1.0]}, {"logits": [math.nan]}, "diverged"),
        ({"ids": [1000]}, {"ids": [1001]}, "diverged"),
        ({"logits": [1.0]}, {"logits": [1.0, 1.0]}, "diverged"),
        ({"logits": [1.0]}, {"logits": [1.0], "more": [1.0]}, "diverged"),
        ({"logits": [1.0], "more": [1.0]}, {"logits": [1.0], "more": [1.0, 1.0]}, "diverged"),
        ({"logits": [1.0], "label": "yes"}, {"logits": [1.0], "label": "no"}, "diverged"),
    ],
)
def test_numbers_are_tolerated_only_elsewhere_and_if_no_choice_changes(then, now, expected):
    pair = [{name: v if name == "label" else tensor(v) for name, v in each.items()} for each in (then, now)]
    assert judging._compare(rerun(), *pair).outcome == expected
    here = judging._compare(rerun(elsewhere=False), *pair).outcome
    assert here == ("exact" if expected == "exact" else "diverged")


def test_a_verdict_states_the_worst_gap_and_what_it_could_not_compare():
    then = {"a": tensor([1.0]), "b": tensor([1.0]), "large.digest": b"then"}
    result = judging._compare(rerun(), then, {**then, "b": tensor([1.5])})
    assert "by up to 0.5" in result.reason and "only the largest were compared" in result.notes[0]
    assert "falls 0.75 logits short" in tolerated(rerun(), shortfall=0.75).reason
