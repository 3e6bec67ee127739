import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracebench.capsule.format.pairing import (
    align_by_index,
    in_request_order,
    mentions_other_subject,
    split_answers,
)
from tracebench.capsule.format.rows import split


def paired(frame, result, subject="id"):
    asked, answers = split(frame), split_answers(result, len(frame), True)
    labels = None if asked.labels is None else list(asked.labels)
    return answers and in_request_order(asked.rows(), labels, result, answers[0].rows(), subject)


def people(count):
    return pd.DataFrame(
        {"id": [f"c-{n}" for n in range(count)], "income": [n * 37.0 % 101 for n in range(count)]}
    )


@given(
    st.data(),
    st.integers(2, 12),
    st.booleans(),
    st.sampled_from(["id", None]),
    st.sampled_from([["id", "score"], ["id", "income", "score"], ["score"]]),
)
def test_nobody_gets_anothers_answer_while_an_index_or_a_column_can_tell(
    data, count, is_renumbered, subject, columns
):
    frame = people(count).iloc[data.draw(st.permutations(range(count)))]
    result = frame.assign(score=frame.income + 0.5).iloc[data.draw(st.permutations(range(count)))][columns]
    if is_renumbered and len(columns) > 1:
        result = result.reset_index(drop=True)
    found = paired(frame, result, subject)
    if found is not None:
        assert [each["score"] for each in found] == list(frame.income + 0.5)
    assert found is not None or subject is None or len(columns) == 1


@pytest.mark.parametrize(
    "answer",
    [
        lambda rows: rows[rows.income > 50],
        lambda rows: rows.income.mean(),
        lambda rows: list(rows.sort_values("income").id),
        lambda rows: (
            rows.sort_values("income").rename(columns={"id": "account"})[["account"]].reset_index(drop=True)
        ),
        lambda rows: np.sort(rows.income.to_numpy()),
        lambda rows: rows.set_index("income").id.str.len(),
    ],
)
def test_answers_that_may_have_moved_are_not_paired(answer):
    assert not paired(people(20), answer(people(20)))


def test_a_frame_that_is_put_back_in_order_is_paired_by_its_index():
    frame = people(5).sample(frac=1, random_state=0)
    assert paired(frame, frame.income.sort_index()) == list(frame.income)


def test_a_new_frame_is_in_the_order_of_a_shuffled_input():
    frame = people(5).sample(frac=1, random_state=0)
    assert paired(frame, pd.Series(frame.income.to_numpy())) == list(frame.income)


def test_a_text_that_names_another_rows_subject_is_noticed():
    assert mentions_other_subject(["c-1", "c-2"], ["c-2: approved", "no"]) and not mentions_other_subject(
        ["c-1", "c-2"], ["c-1: yes", "no"]
    )


def test_recorded_frames_are_paired_by_their_labels():
    frame = people(5)
    assert list(align_by_index(frame, frame.sort_values("income")).id) == list(frame.id)
