"""Which answer belongs to which request. A model's own code may sort or filter its rows, so position is not enough."""

import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from tracebench.capsule.format import rows
from tracebench.capsule.format.cells import Cells
from tracebench.capsule.format.table import Table

_WORD = re.compile(r"\w[\w.@+-]*\w")
_TOO_LONG_TO_BE_SORTED_BY_CHANCE = 10


def split_answers(result: Any, size: int, may_be_columns: bool) -> tuple[Table, str] | None:
    """A result as one answer for each of `size` rows, in the result's own order, and its kind. None if it is not that.

    A dict's values are columns. So are the items of a list or a tuple of arrays, as from a model with several outputs.
    """
    if isinstance(result, Mapping):
        parts = _split_parts(result.values(), size) if may_be_columns else None
        return (Table(size, parts, shape="dict", names=list(result)), "columns") if parts else None
    is_arrays = type(result) in (list, tuple) and all(getattr(each, "shape", None) for each in result)
    if is_arrays and may_be_columns and (parts := _split_parts(result, size)):
        # With as many arrays as rows, each could as well be one row's answer.
        is_doubtful = len(parts) == size and type(result) is list
        return None if is_doubtful else (Table(size, parts, shape="list"), "columns")
    answers = rows.split(result)
    is_rows = answers.size == size and answers.form["kind"] not in ("whole", "tuple", "parts")
    return (answers, answers.form["kind"]) if is_rows else None


def _split_parts(parts: Iterable[Any], size: int) -> list[Cells] | None:
    split = [split_answers(each, size, True) for each in parts]
    return [each[0].as_column() for each in split if each] if all(split) else None


def in_request_order(
    requests: Sequence[Any],
    labels: Sequence[Any] | None,
    result: Any,
    answers: list[Any],
    subject_column: str | None,
) -> list[Any] | None:
    """Each request's own answer, or None if the evidence leaves that in doubt.

    The result's index decides, if it has the requests' labels. Otherwise the input columns that it repeats decide. With
    neither, position does, as it does for a model library's own classes, unless the answers show that they were moved.
    """
    repeated = _repeated_columns(requests, answers)
    unique = [name for name, (asked, _) in repeated.items() if len(set(asked)) == len(asked)]
    key = subject_column if subject_column in unique else unique[0] if unique and len(repeated) > 1 else None
    order: Sequence[int] | None = range(len(requests))
    if (own := _labels(result)) is not None:
        order = _order(labels or range(len(requests)), own) or (
            _order(*repeated[key]) if key is not None else None
        )
    elif key is not None:
        order = _order(*repeated[key])
    elif hasattr(result, "iloc") and labels == list(reversed(range(len(requests)))):
        return None  # Reversed again, its index would look like a new one.
    if order is None or any([given[at] for at in order] != asked for asked, given in repeated.values()):
        return None
    paired = [answers[at] for at in order]
    is_by_position = own is None and key is None
    if _has_moved_column(requests, paired) or (
        is_by_position and not unique and _looks_sorted(requests, paired, subject_column)
    ):
        return None
    return paired


def _labels(result: Any) -> list[Any] | None:
    """The index of a frame or a series, unless it is the 0, 1, 2 of a new one."""
    pandas = sys.modules.get("pandas")
    if isinstance(result, Mapping | tuple):
        parts = result.values() if isinstance(result, Mapping) else result
        found = [each for each in map(_labels, parts) if each is not None]
        return (
            None
            if not found
            else found[0]
            if all(each == found[0] for each in found) and len(found) == len(result)
            else []
        )
    if pandas is None or not isinstance(result, pandas.DataFrame | pandas.Series):
        return None
    is_new = type(result.index) is pandas.RangeIndex and (result.index.start, result.index.step) == (0, 1)
    return None if is_new else list(result.index)


def _order(asked: Sequence[Any], given: Sequence[Any]) -> list[int] | None:
    """Where each of `asked` is in `given`, if there is just one way to tell."""
    if list(asked) == list(given):
        return list(range(len(asked)))
    places = {each: at for at, each in enumerate(given)}
    return (
        [places[each] for each in asked]
        if len(places) == len(asked) and places.keys() == set(asked)
        else None
    )


def _columns(values: Sequence[Any]) -> dict[Any, list[str]]:
    if not all(isinstance(each, Mapping) for each in values):
        return {}
    return {
        name: [repr(row[name]) for row in values] for name in values[0] if all(name in row for row in values)
    }


def _repeated_columns(
    requests: Sequence[Any], answers: Sequence[Any]
) -> dict[Any, tuple[list[str], list[str]]]:
    """The input columns whose values the answers hold under the same name, in any order."""
    given = _columns(answers)
    asked = _columns(requests) if given else {}
    return {
        name: (asked[name], given[name])
        for name in given
        if name in asked and Counter(asked[name]) == Counter(given[name])
    }


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for each in (*value, *value.values()) if isinstance(value, Mapping) else value:
            yield from leaves(each)
    else:
        yield value


def mentions_other_subject(subjects: Sequence[Any], answers: Sequence[Any]) -> bool:
    """Whether the text of an answer names another row's subject."""
    texts = {each for each in subjects if isinstance(each, str) and len(each) > 2}
    for own, answer in zip(subjects, answers, strict=True) if texts else ():
        said = {
            word for each in leaves(answer) if isinstance(each, str) for word in (each, *_WORD.findall(each))
        }
        if (said & texts) - {own}:
            return True
    return False


def _has_moved_column(requests: Sequence[Any], answers: Sequence[Any]) -> bool:
    """Whether the answers hold all of an input column's distinct values, under any name, beside the wrong rows."""

    def distinct_columns(values: Sequence[Any]) -> Iterator[list[str]]:
        for column in zip(*(_cells(each) for each in values), strict=False):
            texts = [str(each).removesuffix(".0") for each in column]
            if len(set(texts)) == len(texts) and (len(texts) > 2 or min(map(len, texts)) > 2):
                yield texts

    asked: dict[frozenset[str], list[list[str]]] = {}
    given = list(distinct_columns(answers))
    for column in distinct_columns(requests) if given else ():
        asked.setdefault(frozenset(column), []).append(column)
    return any(column not in asked.get(frozenset(column), [column]) for column in given)


def _cells(row: Any) -> Iterator[Any]:
    return leaves(list(row.values()) if isinstance(row, Mapping) else row)


def align_by_index(requests: Any, answers: Any) -> Any:
    """A frame or a series of answers in the order of the requests' frame, if their labels show that it is another."""
    order = (
        _order(list(requests.index), own)
        if hasattr(requests, "iloc") and hasattr(answers, "iloc") and (own := _labels(answers))
        else None
    )
    return answers if order is None else answers.iloc[order]


def _looks_sorted(requests: Sequence[Any], answers: Sequence[Any], subject_column: str | None) -> bool:
    """Whether the answers are in order of a number, when the requests are not."""

    def has_sorted_column(values: Sequence[Any]) -> bool:
        cells = [
            [each for each in leaves(_without(row, subject_column)) if type(each) in (int, float)]
            for row in values
        ]
        return any(
            len(set(column)) >= _TOO_LONG_TO_BE_SORTED_BY_CHANCE
            and (all(a <= b for a, b in pairwise(column)) or all(a >= b for a, b in pairwise(column)))
            for column in zip(*cells, strict=False)
        )

    return has_sorted_column(answers) and not has_sorted_column(requests)


def _without(row: Any, column: str | None) -> Any:
    return {name: cell for name, cell in row.items() if name != column} if isinstance(row, Mapping) else row
