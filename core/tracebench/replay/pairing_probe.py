"""Checks that a batch's recorded answers belong to their rows, by running some of the rows alone.

A row may rightly get another answer alone, as from a model that ranks or normalises its batch. So a difference is
a mispairing only if the model is also seen to move its answers about.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from tracebench.capsule.format import payloads
from tracebench.capsule.format.verdicts import Trait
from tracebench.replay.predictions import is_close

_ROWS_PROBED = (8, 256)
"""A few yes-or-no answers may match by luck, so a model that moves its answers is given more rows."""
_TOLERANCE = 1e-5
"""Rounding depends on a batch's shape."""

AnswerRows = Callable[[Sequence[int]], list[Any]]
"""Runs the rows at these positions as one batch, and returns the answers as plain data."""


def pairing_trait(recorded: list[Any], answer: AnswerRows, may_reorder: bool) -> Trait | None:
    """Return None if the rows depend on each other, and nothing shows that their answers were moved."""
    size = len(recorded)

    @cache
    def rotated() -> list[Any]:
        return answer([*range(1, size), 0])

    def moves_answers() -> bool:
        """A model that keeps its rows' order gives rotated answers for rotated rows, whatever else it does."""
        is_rotated = is_close([*recorded[1:], recorded[0]], rotated(), _TOLERANCE)
        return not is_rotated and _is_permutation(recorded, rotated())

    for count in _ROWS_PROBED:
        rows = _varied_rows(recorded, count)
        alone = [answer([row])[0] for row in rows]
        if not is_close([recorded[row] for row in rows], alone, _TOLERANCE):
            break
        if not may_reorder or len(rows) == size or count == _ROWS_PROBED[-1] or not moves_answers():
            return Trait.INDEPENDENT_ROWS
    if may_reorder and len(rows) == size and _is_permutation(recorded, alone):
        return Trait.MISPAIRED
    if not (may_reorder and moves_answers()):
        return None
    if len(rows) < size and _is_permutation(answer(rows), alone):
        return Trait.MISPAIRED
    # Answers that depend on the rows, and not on the rows' order, were sorted.
    ignores_order = is_close(recorded, rotated(), _TOLERANCE)
    return Trait.MISPAIRED if ignores_order and _depends_on_rows(recorded, rows, answer) else None


def _depends_on_rows(recorded: list[Any], rows: list[int], answer: AnswerRows) -> bool:
    """A model that draws lots gives the same answers for any rows."""
    return not all(_is_permutation(recorded, answer([row] * len(recorded))) for row in (rows[0], rows[-1]))


def _varied_rows(recorded: list[Any], count: int) -> list[int]:
    """Choose the ends of the batch, then rows with different answers, then rows that are spread over the rest."""
    size = len(recorded)
    by_answer: dict[bytes, int] = {}
    for row, each in enumerate(recorded):
        by_answer.setdefault(payloads.encode(each), row)
        if len(by_answer) == count // 2:
            break
    spread = range(0, size, max(1, size // count))
    return sorted(list(dict.fromkeys([0, size - 1, *by_answer.values(), *spread]))[:count])


def _is_permutation(first: list[Any], second: list[Any]) -> bool:
    return is_close(sorted(first, key=_sort_key), sorted(second, key=_sort_key), _TOLERANCE)


def _sort_key(value: Any) -> tuple[str, Any]:
    """Order any plain values, and numbers by size, so that rounding hardly changes the order."""
    if isinstance(value, dict | list):
        return "list", list(map(_sort_key, value.values() if isinstance(value, dict) else value))
    return ("number", value) if isinstance(value, int | float) else ("text", str(value))
