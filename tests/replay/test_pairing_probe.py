"""A model that moves its answers is found. One whose rows only depend on each other, or on rounding, is not."""

import random
from itertools import accumulate

import pytest

from tracebench.capsule.format.verdicts import Trait
from tracebench.replay.pairing_probe import pairing_trait


def centred(rows):
    return [each - sum(rows) / len(rows) for each in rows]


def lots(rows):
    source = random.Random(1)
    return [source.random() for _ in rows]


MOVING = {
    "sorts by its answer": lambda rows: sorted(2 * each for each in rows),
    "sorts, and answers yes or no": lambda rows: [each > 0.5 for each in sorted(rows, reverse=True)],
    "reverses": lambda rows: [{"score": each} for each in reversed(rows)],
    "groups": lambda rows: [each for each in rows if each > 0.5] + [each for each in rows if each <= 0.5],
    "sorts, with rounding": lambda rows: [each + 1e-9 * len(rows) for each in sorted(rows)],
    "centres, and sorts": lambda rows: sorted(centred(rows)),
}
KEEPING = {
    "rounds by the batch's size": lambda rows: [each + 1e-9 * len(rows) for each in rows],
    "rounds coarsely": lambda rows: [each + 1e-3 * len(rows) for each in rows],
    "centres": centred,
    "ranks": lambda rows: [sorted(rows).index(each) for each in rows],
    "approves the best ten": lambda rows: [each in sorted(rows)[-10:] for each in rows],
    "approves the best half": lambda rows: [each >= sorted(rows)[len(rows) // 2] for each in rows],
    "adds up": lambda rows: list(accumulate(rows)),
    "numbers its rows": lambda rows: list(range(len(rows))),
    "draws lots": lots,
}


def probed(model, rows):
    return pairing_trait(model(rows), lambda positions: model([rows[at] for at in positions]), True)


def batches():
    source = random.Random(0)
    return [[source.random() for _ in range(size)] for size in (3, 5, 8, 9, 20, 100) for _ in range(10)]


@pytest.mark.parametrize("name", MOVING)
def test_moved_answers_are_found(name):
    model = MOVING[name]
    for rows in batches():
        is_moved = model(rows) != [model([each])[0] for each in rows] and rows != sorted(rows)
        if is_moved:
            assert probed(model, rows) is Trait.MISPAIRED, rows


@pytest.mark.parametrize("name", KEEPING)
def test_a_model_that_keeps_its_order_is_never_called_mispaired(name):
    assert Trait.MISPAIRED not in {probed(KEEPING[name], rows) for rows in batches()}


def test_only_rows_that_answer_alike_alone_are_independent():
    rows = batches()[-1]
    assert probed(KEEPING["rounds by the batch's size"], rows) is Trait.INDEPENDENT_ROWS
    assert probed(MOVING["sorts, with rounding"], sorted(rows)) is Trait.INDEPENDENT_ROWS
    assert probed(centred, rows) is None
