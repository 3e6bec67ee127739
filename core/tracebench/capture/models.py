"""A model's call: one decision for each row, or one step of the decision that it is made in."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from tracebench.capsule.format import payloads
from tracebench.capsule.format.manifest import Part
from tracebench.capture.calls import CallWriter, inside_call, noting_overlap, outermost_call, work_shared_out
from tracebench.capture.interface import Capturing, Instrumentor, ModelInstrumentor, ModelKind
from tracebench.capture.labels import labels_of
from tracebench.capture.pins import Pin
from tracebench.capture.predictions import Prediction, rows_in, subjects_of_call
from tracebench.errors import BadInput
from tracebench.evidence.record import Component, State
from tracebench.steps.installed import Steps
from tracebench.steps.recording_tape import RecordingTape
from tracebench.steps.tape import StepRequest, TapePosition, open_position, position, relay, unrecorded
from tracebench.store import versions
from tracebench.trackers.runs import ActiveRun


class _Session(Capturing, Protocol):
    """What a model's call needs of the session, beyond what instrumentors get."""

    steps: Steps

    def watchers(self) -> list[Instrumentor]: ...

    def calling(self, run: ActiveRun, pin: Pin) -> None: ...


def model_ask(
    model: Any,
    method: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    library: ModelKind,
    pin: Pin | None = None,
) -> StepRequest:
    """What a model is asked, as a step."""
    try:
        args, kwargs, _ = library.restate(model, args, kwargs)
    except BadInput:  # It is run again, so it need not be kept whole.
        args, kwargs = (), {}
    request = args[0] if len(args) == 1 and not kwargs else {"args": list(args), **kwargs}
    return StepRequest(
        f"{type(model).__name__}.{method}", request, details=pin and labels_of(model, pin, request)
    )


class Models:
    """Pins the models that a job calls, and records their calls."""

    def __init__(self, session: _Session) -> None:
        self._session = session

    def predict(
        self,
        model: Any,
        method: str,
        run: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        library: ModelKind,
        writer: CallWriter | None = None,
    ) -> Any:
        """Run a model's call, and record it: with `writer` if there is one, and else only when autologging."""
        with outermost_call() as is_outermost:
            if is_outermost and not self._session.is_undeciding():
                if here := open_position():
                    return self._step(here, model, method, run, args, kwargs, library)
                if writer or self._session.is_autologging:
                    return _Call(self._session, model, method, args, kwargs, library, writer).answer(run)
            return run(*args, **kwargs)

    def stream(
        self,
        model: Any,
        method: str,
        run: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        library: ModelKind,
    ) -> Any:
        """Run a call that gives its answer bit by bit. Inside a decision it is only that decision's code."""
        with outermost_call() as is_outermost:
            if is_outermost and self._session.is_autologging and not open_position():
                return _Call(self._session, model, method, args, kwargs, library, None).stream(run)
        return run(*args, **kwargs)

    def _step(
        self,
        here: TapePosition,
        model: Any,
        method: str,
        run: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        library: ModelKind,
    ) -> Any:
        session, tape = self._session, here.tape
        if (
            not isinstance(tape, RecordingTape) or here.within == "retrieval"
        ):  # Its passages stand for its encoder too.
            return run(*args, **kwargs)
        with session.faults.guard("keep a model"), unrecorded():
            if id(model) not in tape.pinned:
                tape.models[self.pin(model, library)] = None
            tape.subjects.update(
                dict.fromkeys(subjects_of_call(args, kwargs, session.settings.subject_column))
            )
        try:
            return tape.model(
                partial(model_ask, model, method, args, kwargs, library, session.pins.latest(model)),
                partial(run, *args, **kwargs),
            )
        finally:
            with session.faults.guard("keep a model"):
                _keep_pin(session, model, session.pins.latest(model), library)

    def pinned(self, value: object) -> tuple[ModelKind, Pin] | None:
        """The kind and the pin of a value, if it is a model that we can seal."""
        kind = next(filter(None, (each.kind_of(value) for each in self._session.watchers())), None)
        if kind is None:
            return None
        with unrecorded():
            return kind, self.pin(value, kind)

    def pin(self, model: Any, library: ModelKind) -> Pin:
        """The pin of a model as it is now. It is stored, unless it is known in this state."""
        pins = self._session.pins
        if pin := pins.of_model(model, library.state(model)):
            return pin
        call = {"schema": versions.newest(versions.MODEL_CALL), "library": library.name}
        pin = Pin(Component.MODEL, Part(state=State.MISSING, source=""), signals=library.signals, call=call)
        try:
            pin = replace(pin, part=pins.store_snapshot(model, library.snapshot))
            pin = pins.with_code(pin, model) if library.needs_code else pin
        except Exception as error:
            self._session.faults.report("keep a model", error)
            why = (
                str(error) if isinstance(error, BadInput) else f"could not be stored ({type(error).__name__})"
            )
            pin = replace(pin, part=Part(state=State.MISSING, source=f"{type(model).__name__} {why}"))
        return pins.attach(model, pin, library.state(model))  # Saving a model can change its attributes.


class _Call:
    """A model's call that is in no decision, from its rows to its answers."""

    def __init__(
        self,
        session: _Session,
        model: Any,
        method: str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        library: ModelKind,
        writer: CallWriter | None,
    ) -> None:
        self._session, self._model, self._library, self._writer = session, model, library, writer
        self._args, self._kwargs, self._running = args, kwargs, ExitStack()
        self._overlapping = self._running.enter_context(noting_overlap())
        self._pin: Pin | None = None
        self._prediction: Prediction | None = None
        self._tape: RecordingTape | None = None
        self._items: list[Any] | None = None
        self._fault: Exception = RuntimeError()
        self._is_threaded = False
        try:
            self._prepare(method)
        except Exception as error:
            self._fault = error
        self._here = TapePosition(self._tape) if self._tape else position.get()

    def _prepare(self, method: str) -> None:
        session, model, library = self._session, self._model, self._library
        # While another thread is in it, a model that changes itself is between two states.
        busy = session.pins.latest(model) if self._overlapping else None
        pin = self._pin = busy if busy and _changes_itself(busy, library) else session.pin(model, library)
        call = {"method": method, "keeps_order": library.keeps_order(model), **_call_settings(session)}
        restated = self._restated = library.restate(model, self._args, self._kwargs)
        call |= labels_of(model, pin, restated.args[0] if restated.args else None)
        self._prediction = Prediction(pin, call, restated.args, restated.kwargs, library.may_draw)
        if library.has_steps(model):
            session.steps.watch_all()
            self._tape = self._prediction.tape = RecordingTape()
            self._tape.words = pin.code.words if pin.code else ()

    def _start(self, run: Callable[..., Any]) -> Any:
        token, shared_out = position.set(self._here), work_shared_out()
        try:
            try:
                return run(*self._args, **self._kwargs)
            finally:
                position.reset(token)
                self._is_threaded = work_shared_out() > shared_out
        except BaseException as error:
            self._end(error)
            raise

    def answer(self, run: Callable[..., Any]) -> Any:
        self._end(None, result := self._start(run))
        return result

    def stream(self, run: Callable[..., Any]) -> Iterator[Any]:
        source, self._items = inside_call(self._start(run)), []
        return relay(source, self._here, self._gave, self._end)

    def _gave(self, item: object) -> None:
        assert self._items is not None
        try:
            self._items += payloads.deep_copies([item])
        except Exception as error:
            self._prediction, self._fault = None, error

    def _end(self, error: BaseException | None, result: Any = None) -> None:
        """A model that only computes has decided nothing if it raises. One that is code may have acted by then."""
        session, prediction, pin = self._session, self._prediction, self._pin
        with self._running, session.faults.guard("record a prediction"):
            if self._tape:
                session.steps.ending(self._tape)
            _keep_pin(session, self._model, pin, self._library)
            if prediction:
                prediction.ran(self._is_threaded)
        if error and self._items is None and not (self._tape and isinstance(error, Exception)):
            return
        with session.faults.guard("record a prediction"):
            writer = self._writer or session.writer()
            try:
                if prediction is None:
                    raise self._fault
                loaded = session.pins.of_run(session.active_key())
                prompts = [each for each in loaded if each.component is Component.PROMPT]
                is_plain = error is None and self._items is None
                answers = self._restated.answers(result) if is_plain else prediction.ended(error, self._items)
                prediction.record(writer, answers, prompts, bool(self._overlapping))
            except Exception as fault:
                writer.run.drop(prediction.size if prediction else rows_in(self._args, self._kwargs), fault)
            if pin and pin.uris:
                session.calling(writer.run.run, pin)


def _call_settings(session: _Session) -> dict[str, Any]:
    libraries = (each for each in session.watchers() if isinstance(each, ModelInstrumentor))
    settings = {each.name: found for each in libraries if (found := each.settings())}
    return {"settings": settings, "subject_column": session.settings.subject_column}


def _keep_pin(session: _Session, model: Any, pin: Pin | None, library: ModelKind) -> None:
    if pin and _changes_itself(pin, library):
        session.pins.attach(model, pin, library.state(model))


def _changes_itself(pin: Pin, library: ModelKind) -> bool:
    """The user's own code may keep a cache of requests. Sealing the model again would copy those."""
    return library.changes_itself or bool(pin.code and (pin.code.modules or pin.code.unimportable))
