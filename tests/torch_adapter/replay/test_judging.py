"""The comparisons that decide a torch replay's verdict, at their edges and with no model."""

import math

import pytest
from torch import tensor

from tracebench.replay.interface import Result
from tracebench_torch.replay import judge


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
    assert judge._first_difference(then, now, 0) == expected


@pytest.mark.parametrize(
    ("then", "now", "expected"),
    [
        ({"logits": [1.0, 2.0]}, {"logits": [1.0, 2.0]}, "exact"),
        ({"logits": [1.0, 2.0]}, {"logits": [1.0, 2.02]}, "rounding"),
        ({"logits": [1.0, 1.001]}, {"logits": [1.001, 1.0]}, "diverged"),
        ({"logits": [1.0, 2.0], "output": [0.001]}, {"logits": [1.0, 2.0], "output": [0.0]}, "diverged"),
        ({"output": [0.501]}, {"output": [0.5]}, "diverged"),
        ({"output": 0.6}, {"output": 0.601}, "rounding"),
        ({"logits": [1.0]}, {"logits": [math.nan]}, "diverged"),
        ({"ids": [1000]}, {"ids": [1001]}, "diverged"),
        ({"logits": [1.0]}, {"logits": [1.0, 1.0]}, "diverged"),
        ({"logits": [1.0]}, {"logits": [1.0], "more": [1.0]}, "diverged"),
        ({"logits": [1.0], "more": [1.0]}, {"logits": [1.0], "more": [1.0, 1.0]}, "diverged"),
        ({"logits": [1.0], "label": "yes"}, {"logits": [1.0], "label": "no"}, "diverged"),
    ],
)
def test_numbers_may_be_rounding_only_if_no_choice_changes(then, now, expected):
    pair = [{name: v if name == "label" else tensor(v) for name, v in each.items()} for each in (then, now)]
    result, may_be_rounding = judge._compare(*pair)
    assert (result.outcome, may_be_rounding) == (
        expected.replace("rounding", "diverged"),
        expected == "rounding",
    )


def test_a_verdict_states_the_worst_gap_and_what_it_could_not_compare():
    then = {"a": tensor([1.0]), "b": tensor([1.0]), "large.digest": b"then"}
    result, _ = judge._compare(then, {**then, "b": tensor([1.5])})
    assert "by up to 0.5" in result.reason and "only the largest were compared" in result.notes[0]


def test_a_call_with_no_one_pass_check_stays_diverged():
    result = judge._judge_across_runtimes(None, None, Result("diverged"), None, None)
    assert result.outcome == "diverged" and "no check across runtimes" in result.reason
