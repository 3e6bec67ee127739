"""The decorators `@tracebench.decision` and `@tracebench.step`. `decision_call.py` records each call."""

import inspect
import logging
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, TypeVar, cast, overload
from weakref import WeakKeyDictionary

from tracebench.application.decision_call import DecisionInProgress
from tracebench.application.snapshot import Application
from tracebench.capsule.format import objects, payloads
from tracebench.capsule.write.recorder import open_writer
from tracebench.capsule.write.writer import RunWriter
from tracebench.capture.call_writer import CallWriter
from tracebench.capture.job import JobCapture
from tracebench.capture.proof_hooks import prove_on_close
from tracebench.capture.startup import autolog_if_asked
from tracebench.capture.subjects import every_given_subject, ids_in, report_no_subject, subjects_in_request
from tracebench.capture.watched_call import DroppedCall, WatchedCall
from tracebench.errors import BadInput
from tracebench.process import known_secrets
from tracebench.process.activity import note_call
from tracebench.process.mode import Mode
from tracebench.process.session import SessionState
from tracebench.steps.context import TapePosition, is_inside_call, open_position
from tracebench.steps.functions import argument_namer, as_step, is_generator_function, wrap_eagerly, wrap_like
from tracebench.steps.recording_tape import RecordingTape
from tracebench.steps.tape import UnrecordedStep

_Function = TypeVar("_Function", bound=Callable[..., Any])
Subject = str | Callable[..., object] | None


def step(function: _Function) -> _Function:
    """Mark a function that touches the outside world. A replay gets its recorded result. See docs/decisions.md."""
    _require_function("step", function)
    return cast(_Function, as_step(function, "step", getattr(function, "__name__", type(function).__name__)))


@overload
def decision(function: _Function, /, *, subject: Subject = None) -> _Function: ...
@overload
def decision(*, subject: Subject = None) -> Callable[[_Function], _Function]: ...
def decision(function: Callable[..., Any] | None = None, /, *, subject: Subject = None) -> Any:
    """Record each call of a function as one decision. `subject` is an argument's name, or a function of the arguments."""
    if function is None:
        return partial(decision, subject=subject)
    _require_function("decision", function)
    autolog_if_asked()
    return DecisionFunction(function, subject).wrapper()


def traced_decision(function: Callable[..., Any], is_root: Callable[[], bool]) -> Callable[..., Any]:
    """Wrap a function that a tracker traces. A call at the root of a trace is a decision, unless it calls a declared one."""
    return DecisionFunction(function, None, is_root).wrapper()


def _require_function(name: str, function: object) -> None:
    if isinstance(function, type | staticmethod | classmethod) or not callable(function):
        advice = "; write subject= before an argument's name" if isinstance(function, str) else ""
        raise BadInput(
            f"@tracebench.{name} goes directly on a function, not on a {type(function).__name__}{advice}"
        )


def _subject_reader(function: Callable[..., Any], subject: Subject) -> Callable[..., object] | None:
    """Return a function that gets a call's subject from its arguments by name, its `args` and its `kwargs`."""
    if subject is None:
        return None
    parameters = inspect.signature(function).parameters
    defaults = {name: each.default for name, each in parameters.items() if each.default is not each.empty}
    if isinstance(subject, str):
        if subject not in parameters and all(
            each.kind is not each.VAR_KEYWORD for each in parameters.values()
        ):
            raise BadInput(
                f"{function.__name__} has no argument '{subject}'; it has {', '.join(parameters) or 'none'}"
            )
        return lambda named, *_: named.get(subject, defaults.get(subject))
    if not callable(subject):
        raise BadInput(f"subject is an argument's name or a function, not a {type(subject).__name__}")
    wanted = inspect.signature(subject).parameters.values()
    names = [each.name for each in wanted if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    if names and parameters.keys() >= set(names):
        return lambda named, *_: subject(**{name: named.get(name, defaults.get(name)) for name in names})
    # A web framework passes every argument by keyword, whatever the function of the subject calls them.
    if all(each.kind is not each.VAR_KEYWORD for each in wanted):
        return lambda named, *_: subject(*(named.get(name, defaults.get(name)) for name in parameters))
    return lambda _, args, kwargs: subject(*args, **kwargs)


class _DecisionState(SessionState):
    """The state that all decision functions share."""

    def __init__(self) -> None:
        self.applications: WeakKeyDictionary[DecisionFunction, dict[Hashable, Application]] = (
            WeakKeyDictionary()
        )
        self._writers: dict[RunWriter, CallWriter] = {}
        self._has_warned = False

    def writer_for(self, recorder: RunWriter) -> CallWriter:
        if (writer := self._writers.get(recorder)) is None:
            still_open = {key: each for key, each in list(self._writers.items()) if key.is_open}
            self._writers = {**still_open, recorder: (writer := CallWriter(recorder))}
            prove_on_close(recorder)
        return writer

    def warn_not_recording(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            logging.getLogger("tracebench").warning(
                "TraceBench is not recording decisions: call tracebench.autolog(), or set TRACEBENCH_AUTOLOG=1"
            )


class DecisionFunction:
    """One decorated function. With `is_root` it is an implied decision: a function that a tracker traces."""

    def __init__(
        self, function: Callable[..., Any], subject: Subject, is_root: Callable[[], bool] | None = None
    ) -> None:
        self._function, self._subject, self._is_root = function, subject, is_root
        self._name_arguments, self._read_subject = (
            argument_namer(function),
            _subject_reader(function, subject),
        )
        if (capture := JobCapture.current()).is_autologging:
            with capture.faults.guard("watch a decision's steps", always=True):
                capture.has_decisions = True
                capture.watch_decisions()

    def wrapper(self) -> Callable[..., Any]:
        wrapper = wrap_like(self._function, lambda *args, **kwargs: self._call(args, kwargs))
        if is_generator_function(self._function) and not self._is_root:
            wrapper = wrap_eagerly(self._function, partial(self._open_stream, wrapper))
        vars(wrapper)["tracebench_decision"] = True
        return wrapper

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle copies a script's functions whole, to send them to workers."""
        return DecisionFunction, (self._function, self._subject, self._is_root)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if Mode.current().answers_steps:
            if not (open_position() or self._is_root):
                raise UnrecordedStep("start-up made a decision, and a replay runs none but the recorded one")
        elif call := self._begin(args, kwargs):
            return call.run(self._function, args, kwargs)
        return self._function(*args, **kwargs)

    def _open_stream(self, lazy: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a generator function. Its decision counts from now, even if the stream is never read."""
        if Mode.current().answers_steps or not (call := self._begin(args, kwargs)):
            return lazy(*args, **kwargs)  # It may yet be a decision, where it is read.
        note_call()
        return call.follow(self._function(*args, **kwargs), TapePosition(call.tape) if call.tape else None)

    def _begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> WatchedCall | None:
        """Return None if this call is not a decision of its own, or if nothing is being recorded."""
        outer, is_implied = open_position(), self._is_root is not None
        outer_tape = outer.tape if outer and isinstance(outer.tape, RecordingTape) else None
        if outer_tape and outer_tape.is_implied and not (is_implied or is_inside_call()):
            outer_tape.is_superseded = True
        elif outer or is_inside_call():
            if outer_tape:
                named = self._name_arguments(args, kwargs)
                outer_tape.subjects.update(dict.fromkeys(self._subjects(named, args, kwargs)))
            return None
        if not ((recorder := open_writer()) or JobCapture.current().is_autologging):
            if not is_implied:
                _DecisionState.current().warn_not_recording()
            return None
        writer = _DecisionState.current().writer_for(recorder) if recorder else None
        try:
            if self._is_root and not self._is_root():
                return None
            named = self._name_arguments(args, kwargs)
            subjects = self._subjects(named, args, kwargs)
            call = DecisionInProgress(writer, self._application, named, len(kwargs), subjects)
        except Exception as error:
            return DroppedCall(writer, error)
        call.tape.is_implied, call.tape.function = is_implied, self._function
        return call

    def _subjects(self, named: dict[str, Any], args: Any, kwargs: Any) -> list[str]:
        capture = JobCapture.current()
        try:
            if self._read_subject is None:
                if not (column := capture.settings.subject_column):
                    return every_given_subject()
                request = payloads.decode(objects.encode(named, []))
                return [*every_given_subject(), *subjects_in_request(request, column)]
            if type(subject := self._read_subject(named, args, kwargs)) is str and subject:
                return [subject]
            if not (ids := list(ids_in(list(subject) if isinstance(subject, set) else subject))):
                report_no_subject(
                    capture.faults, f"a call of {self._function.__name__} has no subject", always=False
                )
            return ids
        except Exception as error:
            why = f"finding the subject raised {type(error).__name__}"
            report_no_subject(capture.faults, why)
            return []

    def _application(self, object_arguments: Mapping[str, Any]) -> Application:
        """Each combination of classes among the object arguments, such as `self`, is an application of its own."""
        applications = _DecisionState.current().applications.setdefault(self, {})
        key: Any = (
            tuple((name, type(value)) for name, value in object_arguments.items()) if object_arguments else ()
        )
        if key not in applications:
            (capture := JobCapture.current()).watch_decisions()
            known_secrets.remember_environment()
            applications.setdefault(key, Application(self._function, capture))
        return applications[key]
