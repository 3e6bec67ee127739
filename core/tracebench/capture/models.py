"""Watches a model's call. Inside a decision the call is one step. Outside any, each of its rows is a decision."""

import json
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, cast

from tracebench.capsule.format import payloads, rows
from tracebench.capsule.write.losses import Loss
from tracebench.capture import step_parts
from tracebench.capture.call_writer import CallWriter, Parts, files_part
from tracebench.capture.interface import ModelKind
from tracebench.capture.job import JobCapture
from tracebench.capture.pins import Pin
from tracebench.capture.predictions import RequestBatch, split_arguments, with_trails
from tracebench.capture.subjects import every_given_subject, names_in, subjects_in_table
from tracebench.capture.uncounted import AS_A_DECISION, at_users_line
from tracebench.capture.watched_call import WatchedCall
from tracebench.environment.variables import variables_for
from tracebench.errors import BadInput
from tracebench.evidence.capture_gap import CaptureGap
from tracebench.evidence.record import Component
from tracebench.process.activity import note_call
from tracebench.steps.context import ModelCallScope, TapePosition, open_position, outermost_call, unrecorded
from tracebench.steps.recording_tape import RecordingTape
from tracebench.steps.replaying_tape import ReplayingTape
from tracebench.steps.requests import stream_or_error_answer
from tracebench.steps.tape import StepRequest
from tracebench.store.ingest import Ingest
from tracebench.text.safe_text import without_secrets


@contextmanager
def exclude() -> Iterator[None]:
    """Keep the model calls inside this block, such as a warm-up, from being recorded as decisions."""
    note_call()
    with outermost_call():
        yield


class ModelCall(NamedTuple):
    """A call that a wrapper has intercepted. `run` is the model's original bound method."""

    kind: ModelKind
    model: Any
    method: str
    run: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    def watch(self, writer: CallWriter | None = None) -> Any:
        """Make the call and record it. With no `writer`, a call outside a decision is recorded only under autologging."""
        with outermost_call() as scope:
            if scope and not (capture := JobCapture.current()).is_training_or_explaining():
                if here := open_position():
                    return _run_as_step(self, here, capture)
                if writer or capture.is_autologging:
                    return _Prediction(self, scope, writer).run(self.run, self.args, self.kwargs)
            return self.run(*self.args, **self.kwargs)

    def watch_stream(self) -> Any:
        """Make a call that returns an iterator, and record it. Inside a decision it is only more of that decision's code."""
        with outermost_call() as scope:
            if scope and JobCapture.current().is_autologging and not open_position():
                (prediction := _Prediction(self, scope, None)).may_stream = True
                return prediction.run(
                    lambda: _stream_inside_call(self.run(*self.args, **self.kwargs)), (), {}
                )
        return self.run(*self.args, **self.kwargs)


def _stream_inside_call(stream: Iterable[Any]) -> Generator[Any, Any, None]:
    """Relay a model's stream. The call counts as running only while it makes an item, since its reader may call models."""
    source, ended, is_finalizing = iter(stream), object(), sys.is_finalizing
    try:
        while True:
            with outermost_call():
                item = next(source, ended)
            if item is ended:
                return
            yield item
    finally:
        if not is_finalizing():  # By then this module's globals may be cleared, and the source closes itself.
            with outermost_call():
                getattr(source, "close", list)()


def _step_request(call: ModelCall, pin: Pin | None = None) -> StepRequest:
    try:
        args, kwargs, _ = call.kind.to_plain_call(call.model, call.args, call.kwargs)
    except BadInput:  # A replay runs the model again, so it does not need the stored input.
        args, kwargs = (), {}
    request = args[0] if len(args) == 1 and not kwargs else {"args": list(args), **kwargs}
    name = f"{type(call.model).__name__}.{call.method}"
    return StepRequest(name, request, details=pin and pin.labels(call.model, request))


def _run_as_step(call: ModelCall, here: TapePosition, capture: JobCapture) -> Any:
    kind, model, method, run, args, kwargs = call
    if isinstance(tape := here.tape, ReplayingTape):
        candidate = tape.find_candidate and tape.find_candidate(model, method, kind.name)
        return tape.call_model(partial(_step_request, call), partial(candidate or run, *args, **kwargs))
    assert isinstance(tape, RecordingTape)
    if (
        here.inside_step == "retrieval"
    ):  # The retrieved passages are recorded, so their encoder is not needed.
        return run(*args, **kwargs)
    with capture.faults.guard("store a model"), unrecorded():
        if id(model) not in tape.pinned_ids:
            tape.model_pins[capture.pins.pin_model(model, kind)] = None
        # The decision is about everyone in these rows, so that erasing any of them erases it.
        tape.subjects.update(dict.fromkeys(every_given_subject()))
        if (column := capture.settings.subject_column) and (args or kwargs):
            for subject in subjects_in_table(rows.split(split_arguments(args, kwargs)[0]), column):
                tape.subjects.update(dict.fromkeys(names_in(subject)))
    try:
        request = partial(_step_request, call, capture.pins.latest(model))
        return tape.call_model(request, partial(run, *args, **kwargs))
    finally:
        with capture.faults.guard("store a model"):
            _keep_pin(capture, call, capture.pins.latest(model))


class _Prediction(WatchedCall):
    """A model's call outside any decision."""

    _requests: RequestBatch | None = None
    _has_steps = False
    _variables: Mapping[str, str] = {}

    def __init__(self, call: ModelCall, scope: ModelCallScope, writer: CallWriter | None) -> None:
        super().__init__(writer)
        self._call, self._scope = call, scope

    def prepare(self) -> None:
        capture, (kind, model, method, _, args, kwargs) = self.capture, self._call
        self._has_steps = kind.has_steps(model)
        self.watch_overlaps()
        # While another thread is inside a model that changes itself, the model is between two states.
        pin = capture.pins.latest(model) if self.has_overlapped else None
        if not (pin and _changes_itself(pin, kind)):
            pin = capture.pins.pin_model(model, kind)
        self.pins = (pin,)
        args, kwargs, self._answers_of = kind.to_plain_call(model, args, kwargs)
        column, keeps_order = capture.settings.subject_column, kind.keeps_order(model)
        self._description: dict[str, Any] = {
            "method": method,
            "keeps_order": keeps_order,
            "settings": {
                each.name: values for each in capture.instrumentors() if (values := each.settings())
            },
            "subject_column": column,
            **pin.labels(model, args[0] if args else None),
        }
        self._requests = RequestBatch(pin, args, kwargs, column, keeps_order)
        self._blockers = pin.blockers()
        if kind.may_draw:
            self.watch_generators()
        self.has_own_code = _has_own_code(pin)
        if self._has_steps:
            capture.steps.install_all()
            self.tape = RecordingTape()
            self.tape.code_words = pin.code.words if pin.code else ()

    def copy_item(self, item: object) -> Any:
        return payloads.deep_copies([item])[0]

    def stop_watching(self, error: BaseException | None) -> None:
        super().stop_watching(error)
        for pin in self.pins:
            _keep_pin(self.capture, self._call, pin)

    def has_decided(self, error: BaseException | None) -> bool:
        """Record a failed call only if it streamed, or if it has steps, since its code may have had side effects."""
        return error is None or self.items is not None or (self._has_steps and isinstance(error, Exception))

    def count_dropped(self) -> Loss:
        if self._requests:
            return self._requests.size
        try:
            args, kwargs, _ = self._call.kind.to_plain_call(
                self._call.model, self._call.args, self._call.kwargs
            )
        except BadInput as error:  # The rows are in a file, or in a container that cannot be read.
            return at_users_line(f"a call of {self._call.method} is not recorded: {error}", AS_A_DECISION)
        return rows.count(split_arguments(args, kwargs)[0]) if args or kwargs else 1

    def write(self, writer: CallWriter, result: Any, error: BaseException | None) -> None:
        requests = self._requests
        assert requests
        [pin], tape = self.pins, self.tape
        if is_per_row := error is None and self.items is None:
            answers = self._answers_of(result)
        else:
            assert tape
            answers = stream_or_error_answer(error if isinstance(error, Exception) else None, self.items)
        if not requests.size and (answers is None or not rows.count(answers)):
            return
        batch, form, answer_kind = requests.to_decisions(answers, is_per_row, writer.faults)
        if tape:
            batch = with_trails(batch, self.trail, tape)
            self._variables = variables_for(tape.code_words, sys.modules.keys() & tape.code_words)
        generators = None
        if self.drawn and len(batch.subjects) > 1:  # In the context, they outlive the erasure of any row.
            generators = payloads.encode(self.drawn)
        elif self.drawn:
            batch.first_detail["rng"] = self.drawn
        files = {"call.json": self._call_file(pin, answer_kind)}
        if writer.keeps_payloads:
            files["input.bin"] = payloads.encode(form, requests.unstored_types)
        context_id = self._context_id(writer, pin, files, generators, requests.unstored_types)
        seed = f"rng-state:{'+'.join(self.drawn)}" if self.drawn else "no global RNG was drawn from"
        writer.add_columns(context_id, batch, seed, list(tape.traces) if tape else ())

    def _call_file(self, pin: Pin, answer_kind: str) -> bytes:
        fields = cast(
            dict[str, Any], without_secrets({**self._description, **pin.call, "output": answer_kind})
        )
        if self._scope.uses_threads:  # A replay may have no threads: joblib runs serially in the clean room.
            fields["threads"] = True
        if self.tape:
            fields["variables"] = self._variables
        return json.dumps(fields, sort_keys=True).encode()

    def _context_id(
        self,
        writer: CallWriter,
        pin: Pin,
        files: dict[str, bytes],
        generators: bytes | None,
        unstored: list[str],
    ) -> str:
        pins, tape = self.capture.pins, self.tape
        prompts: tuple[Pin, ...] = ()
        if pins.loaded:
            loaded = pins.of_run(self.capture.runs.active_key())
            prompts = tuple(self.capture.loads.prompts(loaded, tape.loaded_versions if tape else ()))
        if tape and not tape.gaps and all(step.use == "optional" for step in tape.steps):
            tape = None

        def store_parts(ingest: Ingest) -> Parts:
            config = files_part(ingest, f"the call of {self._call.method}", files)
            parts = {Component.MODEL: pin.parts(), Component.CONFIG: (config,)}
            if prompts:
                parts[Component.PROMPT] = tuple(prompt.part for prompt in prompts)
            if generators:
                source = "the state of the global generators"
                parts[Component.SEED] = (files_part(ingest, source, {"rng.bin": generators}),)
            return step_parts.with_steps(parts, tape, writer.run_writer, ingest) if tape else parts

        gaps: list[CaptureGap | str] = [
            *self.gap_tape.all_gaps(self._variables),
            *self._blockers,
            *self.generator_blockers(self.drawn),
            *(f"a {name} among its arguments or dtypes" for name in unstored[:1]),
        ]
        state = pin.parts(), *files.values(), generators, prompts, tape and step_parts.cache_key(tape)
        return writer.context_id(pin.replayer, state, store_parts, gaps, pin.signals)


def _keep_pin(capture: JobCapture, call: ModelCall, pin: Pin | None) -> None:
    """Keep a model's pin valid, although the call may have changed the model."""
    if pin and _changes_itself(pin, call.kind):
        capture.pins.attach(call.model, pin, call.kind.state(call.model))


def _changes_itself(pin: Pin, kind: ModelKind) -> bool:
    """The user's own code may keep a cache of requests. Storing the model again would copy those requests."""
    return kind.changes_itself or _has_own_code(pin)


def _has_own_code(pin: Pin) -> bool:
    return bool(pin.code and (pin.code.modules or pin.code.unimportable))
