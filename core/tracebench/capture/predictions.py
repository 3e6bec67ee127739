"""Each row of a model's call becomes a decision."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tracebench.capsule.format import pairing, payloads, rows
from tracebench.capsule.format.entry import Subject
from tracebench.capture.blocks import UNNAMED, given_subjects
from tracebench.capture.calls import SHARED_GENERATOR, CallWriter, Parts, held
from tracebench.capture.pins import Pin
from tracebench.environment import rng
from tracebench.errors import BadInput
from tracebench.evidence.record import Component
from tracebench.evidence.subjects import subject_name
from tracebench.safe_text import without_secrets
from tracebench.store.ingest import Ingest

_REPEATED_UP_TO = 1024
"""Arguments of up to this many bytes are kept with every row, so that a row can be replayed without the first."""


class Prediction:
    """One call of a model. It is made before the call runs, since a model may write to its input."""

    def __init__(
        self, pin: Pin, call: Mapping[str, Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        """`call` has the `method`, the libraries' `settings`, the `subject_column`, and whether the model `keeps_order`."""
        self._pin, self._call = pin, call
        options = dict(kwargs)
        data, *others = args or [
            options.pop(next((name for name in ("data", "X") if name in options), next(iter(options))))
        ]
        self._requests, self._own_form = rows.to_rows(data)
        if rows.may_share_cells(self._requests, self._own_form):
            self._requests = _copied(self._requests)
        self._labels = rows.index_of(data) if self._own_form != rows.WHOLE else None
        self._index = data.index if self._labels else None
        self._form, self._codes = rows.without_people(self._own_form, data, call["subject_column"])
        self._shared = {
            "args": others,
            "kwargs": options,
            "numbers": pin.code.numbers() if pin.code else None,
        }
        [self._shared] = _copied([{name: value for name, value in self._shared.items() if value}])
        self._rng = rng.states()
        self.drawn: dict[str, Any] = {}
        self.size = len(self._requests)

    def ran(self) -> None:
        """Note the state that each global generator had, if the call drew from it."""
        after = rng.states()
        self.drawn = {name: state for name, state in self._rng.items() if after[name] != state}

    def record(
        self, writer: CallWriter, result: Any, prompts: Sequence[Pin], has_overlapped: bool = False
    ) -> None:
        pin, requests, form, subjects = self._pin, self._requests, self._form, self._subjects(writer)
        shared = payloads.encode(self._shared) if self._shared else b""
        is_shared_personal = self.size > 1 and not set(map(_name, pairing.leaves(self._shared))).isdisjoint(
            each for each in subjects if isinstance(each, str) and len(each) > 2
        )
        answers, kind = (None if is_shared_personal else self._answers(result)) or (None, "whole")
        if answers is None:  # One decision, about everyone in it.
            whole = rows.from_rows(requests, self._own_form)
            everyone = tuple(
                dict.fromkeys(
                    name for each in subjects for name in ((each,) if isinstance(each, str) else each or ())
                )
            )
            requests, answers, subjects = (
                [whole.set_axis(self._index) if self._labels else whole],
                [result],
                [_as_subject(everyone)],
            )
            form, details = rows.WHOLE, [dict(self._shared)]
        else:
            details = [self._detail(at, at == 0 or len(shared) <= _REPEATED_UP_TO) for at in range(self.size)]
        if self.drawn:
            details[0]["rng"] = self.drawn
        call = json.dumps(
            without_secrets({**self._call, **pin.call, "output": kind}), sort_keys=True
        ).encode()
        files = {"call.json": call, **({"input.bin": payloads.encode(form)} if writer.keeps_payloads else {})}

        def store(ingest: Ingest) -> Parts:
            return {
                Component.MODEL: pin.parts(),
                Component.CONFIG: (held(ingest, f"the call of {self._call['method']}", files),),
                **({Component.PROMPT: tuple(each.part for each in prompts)} if prompts else {}),
            }

        blockers = [
            *(pin.code.blockers if pin.code else ()),
            *([SHARED_GENERATOR] if self.drawn and has_overlapped else []),
        ]
        context = writer.context(
            pin.replayer, (pin.parts(), *files.values(), *prompts), store, blockers[:5], pin.signals
        )
        seed = f"rng-state:{'+'.join(self.drawn)}" if self.drawn else "no global RNG was drawn from"
        writer.add(
            context,
            list(zip(requests, answers, subjects, strict=True)),
            seed,
            [each or None for each in details],
        )

    def _answers(self, result: Any) -> tuple[list[Any], str] | None:
        if self._own_form == rows.WHOLE or not (
            split := pairing.split_answers(result, self.size, self.size > 1)
        ):
            return None
        if self._call["keeps_order"] or self.size == 1:
            return split
        paired = pairing.in_request_order(
            self._requests, self._labels, result, split[0], self._call["subject_column"]
        )
        return None if paired is None else (paired, split[1])

    def _detail(self, at: int, with_shared: bool) -> dict[str, Any]:
        detail = dict(self._shared) if with_shared else {}
        if self._labels:
            detail["label"] = self._labels[at]
        if self._codes:
            detail["codes"] = {name: codes[at] for name, codes in self._codes.items()}
        return detail

    def _subjects(self, writer: CallWriter) -> list[Subject]:
        if given := given_subjects(self.size, writer.run.faults):
            return given
        if not (column := self._call["subject_column"]):
            return [None] * self.size
        subjects = [_as_subject(tuple(dict.fromkeys(_named_in(row, column)))) for row in self._requests]
        if not any(subjects) and self._index is not None and column in self._index.names:
            subjects = list(map(_name, self._index.get_level_values(column).tolist()))
        if not any(subjects):
            writer.run.faults.report(UNNAMED, f"the input has no column {column}", always=True)
        return subjects


def _named_in(value: Any, column: str) -> Iterator[str]:
    """The subjects in a request, however deep it holds their column."""
    if hasattr(value, "keys") and column in value:
        cell = value[column]
        cells = cell.tolist() if hasattr(cell, "tolist") else cell
        yield from filter(
            None, map(_name, pairing.leaves(list(cells.values()) if isinstance(cells, Mapping) else cells))
        )
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            if not isinstance(each, str | int | float):
                yield from _named_in(each, column)


def _name(cell: Any) -> str | None:
    try:
        return subject_name(cell)
    except BadInput:
        return None if str(cell) in ("<NA>", "NaT") else str(cell)


def _as_subject(names: tuple[str, ...]) -> Subject:
    return names if len(names) > 1 else names[0] if names else None


def _copied(values: list[Any]) -> list[Any]:
    try:
        return list(payloads.decode(payloads.encode(values)))
    except payloads.Unsupported:
        return values  # The recorder will say which of them it cannot keep.
