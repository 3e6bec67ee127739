"""Pairs each answer with its request. A model's own code may sort or filter its rows, so position is not enough."""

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
_MIN_SORTED_VALUES = 10
"""This many distinct values are unlikely to be in order by chance."""


def split_answers(result: Any, size: int, may_be_columns: bool) -> tuple[Table, str] | None:
    """Split a result into `size` answers, in the result's own order, and name its kind. Return None if it has other rows.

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
    """Return the answers in the order of their requests, or None if the pairing is in doubt.

    Pair by the result's index, if it has the requests' labels, or else by the input columns that the answers repeat. With
    neither, pair by position, as for a model library's own classes, unless the answers show signs of having been moved.
    """
    repeated = _repeated_columns(requests, answers)
    unique = [name for name, (values, _) in repeated.items() if len(set(values)) == len(values)]
    key = unique[0] if unique and len(repeated) > 1 else None
    if subject_column in unique:
        key = subject_column
    by_key = None if key is None else _positions(*repeated[key])
    order: Sequence[int] | None = range(len(requests))
    if (result_labels := _index_labels(result)) is not None:
        order = _positions(labels or range(len(requests)), result_labels) or by_key
    elif key is not None:
        order = by_key
    elif hasattr(result, "iloc") and labels == list(reversed(range(len(requests)))):
        return None  # If the model reversed these rows again, their index would look like a new one.
    if order is None or any([moved[at] for at in order] != values for values, moved in repeated.values()):
        return None
    paired = [answers[at] for at in order]
    is_by_position = result_labels is None and key is None and not unique
    if _has_moved_column(requests, paired):
        return None
    return None if is_by_position and _looks_sorted(requests, paired, subject_column) else paired


def _index_labels(result: Any) -> list[Any] | None:
    """Return the index of a frame or a series, or None for a default 0, 1, 2. Outputs whose indexes disagree give []."""
    pandas = sys.modules.get("pandas")
    if isinstance(result, Mapping | tuple):
        parts = result.values() if isinstance(result, Mapping) else result
        if not (indexes := [each for each in map(_index_labels, parts) if each is not None]):
            return None
        all_agree = len(indexes) == len(result) and all(each == indexes[0] for each in indexes)
        return indexes[0] if all_agree else []
    if pandas is None or not isinstance(result, pandas.DataFrame | pandas.Series):
        return None
    is_new = type(result.index) is pandas.RangeIndex and (result.index.start, result.index.step) == (0, 1)
    return None if is_new else list(result.index)


def _positions(wanted: Sequence[Any], values: Sequence[Any]) -> list[int] | None:
    """Return the position of each of `wanted` in `values`, or None if that is ambiguous."""
    if list(wanted) == list(values):
        return list(range(len(wanted)))
    positions = {each: at for at, each in enumerate(values)}
    is_permutation = len(positions) == len(wanted) and positions.keys() == set(wanted)
    return [positions[each] for each in wanted] if is_permutation else None


def _columns(values: Sequence[Any]) -> dict[Any, list[str]]:
    if not all(isinstance(each, Mapping) for each in values):
        return {}
    names = [name for name in values[0] if all(name in row for row in values)]
    return {name: [repr(row[name]) for row in values] for name in names}


def _repeated_columns(
    requests: Sequence[Any], answers: Sequence[Any]
) -> dict[Any, tuple[list[str], list[str]]]:
    """Find the input columns that the answers repeat under the same name, in any order. Return both orders of each."""
    in_answers = _columns(answers)
    in_requests = _columns(requests) if in_answers else {}
    pairs = {name: (in_requests[name], values) for name, values in in_answers.items() if name in in_requests}
    return {name: pair for name, pair in pairs.items() if Counter(pair[0]) == Counter(pair[1])}


def leaves(value: Any) -> Iterator[Any]:
    """Yield every key and scalar in a nest of mappings, lists and tuples."""
    if isinstance(value, Mapping | list | tuple):
        for each in (*value, *value.values()) if isinstance(value, Mapping) else value:
            yield from leaves(each)
    else:
        yield value


def mentions_other_subject(subjects: Sequence[Any], answers: Sequence[Any]) -> bool:
    """Return whether the text of an answer names another row's subject."""
    texts = {each for each in subjects if isinstance(each, str) and len(each) > 2}
    for own, answer in zip(subjects, answers, strict=True) if texts else ():
        strings = [each for each in leaves(answer) if isinstance(each, str)]
        words = {word for each in strings for word in (each, *_WORD.findall(each))}
        if (words & texts) - {own}:
            return True
    return False


def _has_moved_column(requests: Sequence[Any], answers: Sequence[Any]) -> bool:
    """Return whether the answers repeat an input column of distinct values, under any name, on the wrong rows."""

    def distinct_columns(values: Sequence[Any]) -> Iterator[list[str]]:
        for column in zip(*(_cells(each) for each in values), strict=False):
            texts = [str(each).removesuffix(".0") for each in column]
            if len(set(texts)) == len(texts) and (len(texts) > 2 or min(map(len, texts)) > 2):
                yield texts

    in_requests: dict[frozenset[str], list[list[str]]] = {}
    in_answers = list(distinct_columns(answers))
    for column in distinct_columns(requests) if in_answers else ():
        in_requests.setdefault(frozenset(column), []).append(column)
    return any(column not in in_requests.get(frozenset(column), [column]) for column in in_answers)


def _cells(row: Any) -> Iterator[Any]:
    return leaves(list(row.values()) if isinstance(row, Mapping) else row)


def align_by_index(requests: Any, answers: Any) -> Any:
    """Reorder a frame or a series of answers to match the requests' index, if it has the same labels."""
    if not (hasattr(requests, "iloc") and hasattr(answers, "iloc") and (labels := _index_labels(answers))):
        return answers
    order = _positions(list(requests.index), labels)
    return answers if order is None else answers.iloc[order]


def _looks_sorted(requests: Sequence[Any], answers: Sequence[Any], subject_column: str | None) -> bool:
    """Return whether the answers are sorted by some number, while the requests are not."""

    def has_sorted_column(values: Sequence[Any]) -> bool:
        without_subject = (_without_column(row, subject_column) for row in values)
        cells = [[each for each in leaves(row) if type(each) in (int, float)] for row in without_subject]
        return any(
            len(set(column)) >= _MIN_SORTED_VALUES
            and (all(a <= b for a, b in pairwise(column)) or all(a >= b for a, b in pairwise(column)))
            for column in zip(*cells, strict=False)
        )

    return has_sorted_column(answers) and not has_sorted_column(requests)


def _without_column(row: Any, column: str | None) -> Any:
    return {name: cell for name, cell in row.items() if name != column} if isinstance(row, Mapping) else row
