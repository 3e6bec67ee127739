"""Each row of a model's call becomes a decision."""

import dataclasses
import json
import sys
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, cast

from tracebench.capsule.format import categories, pairing, payloads, rows
from tracebench.capsule.format.cells import Cells, listed
from tracebench.capsule.format.entry import Subject
from tracebench.capsule.format.packed import Columns
from tracebench.capsule.format.steps import Trail
from tracebench.capsule.format.table import WHOLE, ContainerForm, Table
from tracebench.capture import trails
from tracebench.capture.blocks import UNNAMED, every_given_subject, given_subjects
from tracebench.capture.calls import SHARED_GENERATOR, CallWriter, Parts, held
from tracebench.capture.pins import Pin
from tracebench.environment import rng
from tracebench.environment.variables import variables_for
from tracebench.errors import BadInput
from tracebench.evidence.record import Component
from tracebench.evidence.subjects import subject_name
from tracebench.steps import batches
from tracebench.steps.recording_tape import RecordingTape
from tracebench.steps.requests import whole_answer
from tracebench.store.ingest import Ingest
from tracebench.text.safe_text import without_secrets

_REPEATED_UP_TO = 1024
"""Arguments of up to this many bytes are kept with every row, so that a row can be replayed without the first."""


def _arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, list[Any], dict[str, Any]]:
    """A call's rows, and its other positional and keyword arguments."""
    options = dict(kwargs)
    data, *others = args or [
        options.pop(next((name for name in ("data", "X") if name in options), next(iter(options))))
    ]
    return data, others, options


def rows_in(args: Sequence[Any], kwargs: Mapping[str, Any]) -> int:
    """How many decisions a call made, for when it could not be prepared."""
    return rows.count(_arguments(args, kwargs)[0]) if args or kwargs else 1


class Prediction:
    """One call of a model. It is made before the call runs, since a model may write to its input."""

    def __init__(
        self,
        pin: Pin,
        call: Mapping[str, Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        may_draw: bool = True,
    ) -> None:
        """`call` has the `method`, the libraries' `settings`, the `subject_column`, and whether the model `keeps_order`."""
        self._pin, self._call = pin, call
        data, others, options = _arguments(args, kwargs)
        self._requests = table = rows.split(data)
        table.columns = list(map(_copied, table.columns))
        shared = {"args": others, "kwargs": options, "numbers": pin.code.numbers() if pin.code else None}
        self._shared = {name: payloads.deep_copies([value])[0] for name, value in shared.items() if value}
        self._blockers = pin.blockers()
        self._rng = rng.states() if may_draw else {}
        self.drawn: dict[str, Any] = {}
        self.size = table.size
        self.tape: RecordingTape | None = None
        """What the model asked of the world, if it is code that may."""

    def ran(self, in_threads: bool) -> None:
        """Note the state that each global generator had, if the call drew from it.

        Threads are noted too, since a replay may have none: joblib runs serially in the clean room.
        """
        if in_threads:
            self._call = {**self._call, "threads": True}
        self._trail = self.tape.close() if self.tape else None
        after = rng.states() if self._rng else {}
        self.drawn = {name: state for name, state in self._rng.items() if after[name] != state}

    def ended(self, error: BaseException | None, items: list[Any] | None) -> Any:
        """The answer of a call that raised, or that streamed these items. It is one decision, whatever its rows."""
        assert self._trail
        self._trail.yielded = None if items is None else len(items)
        if error is not None:
            self._trail.ending = "raised" if isinstance(error, Exception) else "stopped"
        return whole_answer(error if isinstance(error, Exception) else None, items)

    def record(
        self, writer: CallWriter, result: Any, prompts: Sequence[Pin], has_overlapped: bool = False
    ) -> None:
        if not self.size and (result is None or not rows.count(result)):
            return
        pin, lost = self._pin, list[str]()
        shared = payloads.encode(self._shared, lost) if self._shared else b""
        batch, form, kind = self._batch(self._subjects(writer), result, len(shared) <= _REPEATED_UP_TO)
        tape, stepping = self.tape, dict[str, Any]()
        if tape and self._trail:
            batch = _with_trail(batch, self._trail, tape)
            stepping = {"variables": variables_for(tape.words, sys.modules.keys() & tape.words)}
        generators = payloads.encode(self.drawn) if self.drawn and len(batch.subjects) > 1 else None
        if (
            self.drawn and not generators
        ):  # A batch's goes in its context, so that it outlives any row's erasure.
            batch.first_detail["rng"] = self.drawn
        call = json.dumps(
            {**cast(Any, without_secrets({**self._call, **pin.call, "output": kind})), **stepping},
            sort_keys=True,
        ).encode()
        files = {
            "call.json": call,
            **({"input.bin": payloads.encode(form, lost)} if writer.keeps_payloads else {}),
        }

        def store(ingest: Ingest) -> Parts:
            parts: Parts = {
                Component.MODEL: pin.parts(),
                Component.CONFIG: (held(ingest, f"the call of {self._call['method']}", files),),
                **({Component.PROMPT: tuple(each.part for each in prompts)} if prompts else {}),
                **(
                    {
                        Component.SEED: (
                            held(ingest, "the state of the global generators", {"rng.bin": generators}),
                        )
                    }
                    if generators
                    else {}
                ),
            }
            return trails.with_steps(parts, tape, writer.run, ingest) if tape and has_steps else parts

        has_steps = bool(tape and (tape.gaps or any(each.use != "optional" for each in tape.steps)))
        blockers = [
            *(trails.blockers_of(tape) if tape else ()),
            *self._blockers,
            *([SHARED_GENERATOR] if self.drawn and has_overlapped else []),
            *(f"a {each} among its arguments or dtypes" for each in lost[:1]),
        ]
        context = writer.context(
            pin.replayer,
            (
                pin.parts(),
                *files.values(),
                generators,
                *prompts,
                tape and has_steps and trails.shape_of(tape),
            ),
            store,
            blockers[:5],
            pin.signals,
        )
        seed = f"rng-state:{'+'.join(self.drawn)}" if self.drawn else "no global RNG was drawn from"
        writer.add_columns(context, batch, seed, list(tape.traces) if tape else ())

    def _batch(
        self, subjects: list[Subject], result: Any, repeats_shared: bool
    ) -> tuple[Columns, ContainerForm, str]:
        """The call's decisions, the form that their requests share, and the kind of their answers."""
        table, size = self._requests, self.size
        if (
            (self.tape and self._trail and _streamed_or_raised(self._trail))
            or self._is_shared_personal(subjects)
            or not (answers := self._answers(result, subjects))
        ):
            # One decision, about everyone in it.
            everyone = dict.fromkeys(name for each in subjects for name in _listed(each))
            whole = Table.of([rows.from_rows(table.rows(), table.form, self._labels())])
            about = [as_subject(tuple(everyone))]
            return (
                Columns(whole, Table.of([result]), about, Table(1, [], shape="dict"), dict(self._shared)),
                WHOLE,
                "whole",
            )
        form, codes = categories.hide_categories(table, self._call["subject_column"], self._pin.holds)
        own: dict[str, Cells] = {}
        if table.labels is not None:
            own["label"] = table.labels
        if codes:
            numpy = sys.modules.get("numpy")
            own["codes"] = numpy.array(codes).T if numpy else list(map(list, zip(*codes, strict=True)))
        first = {**self._shared, **{name: listed(cells[:1])[0] for name, cells in own.items()}}
        if repeats_shared:
            own = {**{name: [value] * size for name, value in self._shared.items()}, **own}
        details = Table(size, list(own.values()), shape="dict", names=list(own))
        return Columns(table, answers[0], subjects, details, first), form, answers[1]

    def _is_shared_personal(self, subjects: list[Subject]) -> bool:
        """Whether an argument that all rows share names one of their subjects, or has a text for each row."""
        if self.size < 2 or not self._shared:
            return False
        if any(subjects) and _has_text_for_each(self._shared, self.size):
            return True
        named = {name for each in pairing.leaves(self._shared) if (name := _name(each)) and len(name) > 2}
        return not named.isdisjoint(subjects)

    def _labels(self) -> list[Any] | None:
        return None if self._requests.labels is None else listed(self._requests.labels)

    def _answers(self, result: Any, subjects: list[Subject]) -> tuple[Table, str] | None:
        if self._requests.form is WHOLE or not self.size:
            return None
        split = pairing.split_answers(result, self.size, self.size > 1)
        if not split or self._call["keeps_order"] or self.size == 1:
            return split
        paired = pairing.in_request_order(
            self._requests.rows(), self._labels(), result, split[0].rows(), self._call["subject_column"]
        )
        return (
            None
            if paired is None or pairing.mentions_other_subject(subjects, paired)
            else (Table.of(paired), split[1])
        )

    def _subjects(self, writer: CallWriter) -> list[Subject]:
        if given := given_subjects(self.size, writer.run.faults):
            return given
        if not (column := self._call["subject_column"]):
            return [None] * self.size
        table = self._requests
        subjects = _subjects_in(table, column)
        index = table.form.get("index", {"names": ()})
        if not any(subjects) and column in index["names"]:
            at, labels = index["names"].index(column), self._labels() or []
            subjects = list(_names([each[at] for each in labels] if index["levels"] else labels))
        if not any(subjects):
            writer.run.faults.report(UNNAMED, f"the input has no column {column}", always=True)
        return subjects


def _streamed_or_raised(trail: Trail) -> bool:
    return trail.yielded is not None or trail.ending != "returned"


def _with_trail(batch: Columns, trail: Trail, tape: RecordingTape) -> Columns:
    """Give each row its steps. A row that names nobody is about the users of the call's traces."""
    subjects = [each or as_subject(tuple(tape.subjects)) for each in batch.subjects]
    if not (trail.steps or trail.draws or trail.session or _streamed_or_raised(trail)):
        return batch._replace(subjects=subjects)
    texts = [
        {
            *(each for each in pairing.leaves(row) if isinstance(each, str) and len(each) > 2),
            *_listed(subject),
        }
        for row, subject in zip(batch.requests.rows(), subjects, strict=True)
    ]
    own, details = batches.split(trail, texts, tape.words), batch.details
    columns = Table(
        details.size,
        [*details.columns, own],
        shape="dict",
        names=[*details.names, "trail"],
    )
    return batch._replace(
        subjects=subjects, details=columns, first_detail={**batch.first_detail, "trail": own[0]}
    )


def subjects_of_call(args: Sequence[Any], kwargs: Mapping[str, Any], column: str | None) -> list[str]:
    """Whom a model's call inside a decision is about, so that erasing any of them erases that decision."""
    named = every_given_subject()
    if column and (args or kwargs):
        for each in _subjects_in(rows.split(_arguments(args, kwargs)[0]), column):
            named += _listed(each)
    return named


def _has_text_for_each(value: Any, size: int) -> bool:
    items = (
        list(value.values())
        if isinstance(value, Mapping)
        else value.tolist()
        if hasattr(value, "tolist")
        else value
    )
    if not isinstance(items, list | tuple):
        return False
    is_aligned = (
        len(items) == size and all(isinstance(each, str) for each in items) and not isinstance(value, Mapping)
    )
    return is_aligned or any(_has_text_for_each(each, size) for each in items)


def _subjects_in(table: Table, column: str) -> list[Subject]:
    """Whom each row is about. The usual case, one column of plain ids, takes no pass over the other columns."""
    found = [listed(cells) for name, cells in zip(table.names, table.columns, strict=False) if name == column]
    if len(found) == 1 and set(map(type, found[0])) <= {str, int, float, type(None)}:
        return list(_names(found[0]))
    nested = [each for each in table.columns if type(each) is list]
    requests = (
        [{column: list(each)} for each in zip(*found, strict=True)] if found else zip(*nested, strict=True)
    )
    return [as_subject(tuple(dict.fromkeys(named_in(row, column)))) for row in requests] or [
        None
    ] * table.size


def _names(cells: list[Any]) -> Iterator[str | None]:
    return map(str, cells) if set(map(type, cells)) == {int} else (_name(each) or None for each in cells)


def named_in(value: Any, column: str) -> Iterator[str]:
    """The subjects in a request, however deep it holds their column."""
    if hasattr(value, "keys") and column in value:
        yield from ids_in(value[column])
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            if not isinstance(each, str | int | float):
                yield from named_in(each, column)


def ids_in(cell: Any) -> Iterator[str]:
    cells = table.rows() if (table := rows.split_container(cell)) else cell
    if isinstance(cells, Mapping | list | tuple):
        for each in cells.values() if isinstance(cells, Mapping) else cells:
            yield from ids_in(each)
    elif not isinstance(cells, payloads.Unkept) and (name := _name(cells)):
        yield name


def _name(cell: Any) -> str | None:
    try:
        return subject_name(cell)
    except BadInput:
        return None if str(cell) in ("<NA>", "NaT") else str(cell)


def _listed(subject: Subject) -> tuple[str, ...]:
    return (subject,) if isinstance(subject, str) else subject or ()


def as_subject(names: tuple[str, ...]) -> Subject:
    return names if len(names) > 1 else names[0] if names else None


def _copied(cells: Cells) -> Cells:
    """Cells that the model cannot change."""
    if type(cells) is not list:
        return cells.copy()
    is_changeable = any(
        hasattr(kind, "__setitem__")
        or not issubclass(kind, Hashable)
        or issubclass(kind, tuple)
        or dataclasses.is_dataclass(kind)
        for kind in set(map(type, cells))
    )
    return payloads.deep_copies(cells) if is_changeable else cells
