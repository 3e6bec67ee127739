"""A model's call: one decision for each row, or one step of the decision that it is made in."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from tracebench import versions
from tracebench.capsule.format.manifest import Part
from tracebench.capture.calls import CallWriter, noting_overlap, outermost_call, work_shared_out
from tracebench.capture.interface import Capturing, Instrumentor, ModelInstrumentor, ModelKind
from tracebench.capture.labels import labels_of
from tracebench.capture.pins import Pin
from tracebench.capture.predictions import Prediction, rows_in, subjects_of_call
from tracebench.errors import BadInput
from tracebench.evidence.record import Component, State
from tracebench.evidence.runs import ActiveRun
from tracebench.steps.installed import Steps
from tracebench.steps.recording import RecordingTape
from tracebench.steps.tape import Ask, Place, open_place, place, unrecorded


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
) -> Ask:
    """What a model is asked, as a step."""
    try:
        args, kwargs, _ = library.restate(model, args, kwargs)
    except BadInput:  # It is run again, so it need not be kept whole.
        args, kwargs = (), {}
    request = args[0] if len(args) == 1 and not kwargs else {"args": list(args), **kwargs}
    return Ask(f"{type(model).__name__}.{method}", request, details=pin and labels_of(model, pin, request))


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
                if here := open_place():
                    return self._step(here, model, method, run, args, kwargs, library)
                if writer or self._session.is_autologging:
                    return self._decide(model, method, run, args, kwargs, library, writer)
            return run(*args, **kwargs)

    def _step(
        self,
        here: Place,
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
                self._keep_pin(model, session.pins.latest(model), library)

    def _keep_pin(self, model: Any, pin: Pin | None, library: ModelKind) -> None:
        if pin and _changes_itself(pin, library):
            self._session.pins.attach(model, pin, library.state(model))

    def _decide(
        self,
        model: Any,
        method: str,
        run: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        library: ModelKind,
        writer: CallWriter | None,
    ) -> Any:
        session = self._session
        with noting_overlap() as overlapping, ExitStack() as taping:
            prediction, pin, fault, tape = None, None, None, None
            try:
                # While another thread is in it, a model that changes itself is between two states.
                busy = session.pins.latest(model) if overlapping else None
                pin = busy if busy and _changes_itself(busy, library) else self.pin(model, library)
                call = {"method": method, "keeps_order": library.keeps_order(model), **self._call_settings()}
                restated = library.restate(model, args, kwargs)
                call |= labels_of(model, pin, restated.args[0] if restated.args else None)
                prediction = Prediction(pin, call, restated.args, restated.kwargs, library.may_draw)
                if library.has_steps(model):
                    session.steps.watch_all()
                    tape = prediction.tape = RecordingTape()
                    tape.words = pin.code.words if pin.code else ()
                    taping.callback(place.reset, place.set(Place(tape)))
            except Exception as error:
                fault = error
            shared_out = work_shared_out()
            try:
                result = run(*args, **kwargs)
            finally:
                with session.faults.guard("record a prediction"):
                    taping.close()
                    if tape:
                        session.steps.ending(tape)
                    self._keep_pin(model, pin, library)
                    if prediction:
                        prediction.ran(in_threads=work_shared_out() > shared_out)
        with session.faults.guard("record a prediction"):
            writer = writer or session.writer()
            try:
                if prediction is None:
                    raise fault or RuntimeError
                loaded = session.pins.of_run(session.active_key())
                prompts = [each for each in loaded if each.component is Component.PROMPT]
                prediction.record(writer, restated.answers(result), prompts, bool(overlapping))
            except Exception as error:
                writer.run.drop(prediction.size if prediction else rows_in(args, kwargs), error)
            if pin and pin.uris:
                session.calling(writer.run.run, pin)
        return result

    def _call_settings(self) -> dict[str, Any]:
        libraries = (each for each in self._session.watchers() if isinstance(each, ModelInstrumentor))
        settings = {each.name: found for each in libraries if (found := each.settings())}
        return {"settings": settings, "subject_column": self._session.settings.subject_column}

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


def _changes_itself(pin: Pin, library: ModelKind) -> bool:
    """The user's own code may keep a cache of requests. Sealing the model again would copy those."""
    return library.changes_itself or bool(pin.code and (pin.code.modules or pin.code.unimportable))
