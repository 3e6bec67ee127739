"""Splits a model's call into decisions: one for each row, paired with its answer, its subject and its steps."""

import dataclasses
import sys
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from tracebench.capsule.format import categories, pairing, payloads, rows, sharing
from tracebench.capsule.format.cells import Cells, listed
from tracebench.capsule.format.entry import Subject
from tracebench.capsule.format.packed import Columns
from tracebench.capsule.format.steps import Trail
from tracebench.capsule.format.table import WHOLE, ContainerForm, Table
from tracebench.capsule.write.faults import Faults
from tracebench.capture.pins import Pin
from tracebench.capture.subjects import (
    as_subject,
    given_subjects,
    name_of,
    names_in,
    report_no_subject,
    subjects_in_table,
    subjects_of_cells,
)
from tracebench.steps import batches
from tracebench.steps.recording_tape import RecordingTape

_REPEATED_UP_TO = 1024
"""Arguments of up to this many bytes are stored with every row, so that a row can be replayed without the first."""


def split_arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, list[Any], dict[str, Any]]:
    """Return a call's rows, its other positional arguments, and its other keywords."""
    options = dict(kwargs)
    data, *others = args or [options.pop(next(name for name in ("data", "X", *options) if name in options))]
    return data, others, options


class RequestBatch:
    """A copy of one call's rows and other arguments. It is made before the call, since a model may write to its input."""

    def __init__(
        self, pin: Pin, args: Sequence[Any], kwargs: Mapping[str, Any], column: str | None, keeps_order: bool
    ) -> None:
        """`column` is the name of the column of subjects."""
        self._pin, self._column, self._keeps_order = pin, column, keeps_order
        data, others, options = split_arguments(args, kwargs)
        self._table = rows.split(data)
        self._table.columns = list(map(_copy_cells, self._table.columns))
        shared = {"args": others, "kwargs": options, "numbers": pin.code.numbers() if pin.code else None}
        self._shared = {name: payloads.deep_copies([value])[0] for name, value in shared.items() if value}
        self.size = self._table.size
        self.unstored_types: list[str] = []
        """The types among the arguments that could not be encoded."""

    def to_decisions(
        self, result: Any, is_per_row: bool, faults: Faults
    ) -> tuple[Columns, ContainerForm, str]:
        """Return the decisions, the container that their requests came in, and the kind of their answers.

        If the answers cannot be paired with the rows, the whole call is one decision, about everyone in it.
        """
        table, subjects = self._table, self._subjects(faults)
        shared_bytes = len(payloads.encode(self._shared, self.unstored_types)) if self._shared else 0
        may_split = is_per_row and not self._has_personal_arguments(subjects)
        if not (may_split and (answers := self._pair_answers(result, subjects))):
            request = Table.of([rows.from_rows(table.rows(), table.form, self._row_labels())])
            everyone = as_subject(name for subject in subjects for name in names_in(subject))
            details = Table(1, [], shape="dict")
            return (
                Columns(request, Table.of([result]), [everyone], details, dict(self._shared)),
                WHOLE,
                "whole",
            )
        form, codes = categories.hide_categories(table, self._column, self._pin.contains_text)
        per_row: dict[str, Cells] = {}
        if table.labels is not None:
            per_row["label"] = table.labels
        if codes:
            numpy = sys.modules.get("numpy")
            per_row["codes"] = numpy.array(codes).T if numpy else list(map(list, zip(*codes, strict=True)))
        first_detail = {**self._shared, **{name: listed(cells[:1])[0] for name, cells in per_row.items()}}
        if shared_bytes <= _REPEATED_UP_TO:
            per_row = {**{name: [value] * self.size for name, value in self._shared.items()}, **per_row}
        details = Table(self.size, list(per_row.values()), shape="dict", names=list(per_row))
        return Columns(table, answers[0], subjects, details, first_detail), form, answers[1]

    def _has_personal_arguments(self, subjects: list[Subject]) -> bool:
        """Return whether an argument that all rows share names one of their subjects, or has a string for each row."""
        if self.size < 2 or not self._shared:
            return False
        if any(subjects) and _has_string_for_each_row(self._shared, self.size):
            return True
        names = {name for leaf in pairing.leaves(self._shared) if (name := name_of(leaf)) and len(name) > 2}
        return not names.isdisjoint(subjects)

    def _row_labels(self) -> list[Any] | None:
        return None if self._table.labels is None else listed(self._table.labels)

    def _pair_answers(self, result: Any, subjects: list[Subject]) -> tuple[Table, str] | None:
        if self._table.form is WHOLE or not self.size:
            return None
        if (not self._keeps_order or isinstance(result, Mapping)) and sharing.repeats_too_many_items(result):
            return None  # Pairing would walk through all of it. Writing it fails, and that is the gap.
        split = pairing.split_answers(result, self.size, self.size > 1)
        if not split or self._keeps_order or self.size == 1:
            return split
        paired = pairing.in_request_order(
            self._table.rows(), self._row_labels(), result, split[0].rows(), self._column
        )
        if paired is None or pairing.mentions_other_subject(subjects, paired):
            return None
        return Table.of(paired), split[1]

    def _subjects(self, faults: Faults) -> list[Subject]:
        if given := given_subjects(self.size, faults):
            return given
        if not (column := self._column):
            return [None] * self.size
        subjects = subjects_in_table(self._table, column)
        index = self._table.form.get("index", {"names": ()})
        if not any(subjects) and column in index["names"]:
            level, labels = index["names"].index(column), self._row_labels() or []
            subjects = subjects_of_cells([label[level] for label in labels] if index["levels"] else labels)
        if not any(subjects):
            report_no_subject(faults, f"the input has no column {column}, or it holds no ids")
        return subjects


def with_trails(batch: Columns, trail: Trail, tape: RecordingTape) -> Columns:
    """Give each row its share of the call's steps. A row with no subject is about the users of the call's traces."""
    subjects = [subject or as_subject(tape.subjects) for subject in batch.subjects]
    has_returned = trail.yielded is None and trail.ending == "returned"
    if has_returned and not (trail.steps or trail.draws or trail.session):
        return batch._replace(subjects=subjects)
    strings = [
        {
            *(leaf for leaf in pairing.leaves(row) if isinstance(leaf, str) and len(leaf) > 2),
            *names_in(subject),
        }
        for row, subject in zip(batch.requests.rows(), subjects, strict=True)
    ]
    trails, details = batches.split(trail, strings, tape.code_words), batch.details
    details = Table(details.size, [*details.columns, trails], shape="dict", names=[*details.names, "trail"])
    first_detail = {**batch.first_detail, "trail": trails[0]}
    return batch._replace(subjects=subjects, details=details, first_detail=first_detail)


def _has_string_for_each_row(value: Any, size: int) -> bool:
    if isinstance(value, Mapping):
        return any(_has_string_for_each_row(item, size) for item in value.values())
    items = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(items, list | tuple):
        return False
    is_aligned = len(items) == size and all(isinstance(item, str) for item in items)
    return is_aligned or any(_has_string_for_each_row(item, size) for item in items)


def _copy_cells(cells: Cells) -> Cells:
    """Copy a column deeply enough that the model cannot change it."""
    if type(cells) is not list:
        return cells.copy()
    is_mutable = any(
        hasattr(cls, "__setitem__")
        or not issubclass(cls, Hashable)
        or issubclass(cls, tuple)
        or dataclasses.is_dataclass(cls)
        for cls in set(map(type, cells))
    )
    return payloads.deep_copies(cells) if is_mutable else cells
