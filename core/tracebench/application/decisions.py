"""`@tracebench.decision` and `@tracebench.step`. A fault of ours only warns: the function runs as it would without us."""

import inspect
import logging
from collections.abc import Awaitable, Callable, Hashable, Mapping
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, TypeVar, cast, overload
from weakref import WeakKeyDictionary

from tracebench.application.arguments import PLAIN, take_held
from tracebench.application.snapshot import Application, ApplicationSnapshot, CallDetails
from tracebench.application.writing import Made, encoded, write
from tracebench.capsule.format import objects, payloads
from tracebench.capsule.format.entry import Payload
from tracebench.capsule.write.recorder import open_writer
from tracebench.capture.blocks import UNNAMED, every_given_subject
from tracebench.capture.calls import SHARED_GENERATOR, is_inside_call, noting_overlap
from tracebench.capture.predictions import ids_in, named_in
from tracebench.capture.session import Session, current_session
from tracebench.capture.startup import autolog_if_asked
from tracebench.environment import rng
from tracebench.errors import BadInput
from tracebench.process import known_secrets
from tracebench.steps.functions import arguments_of, as_step, wrap_like
from tracebench.steps.recording_tape import RecordingTape
from tracebench.steps.replaying_tape import UnrecordedStep
from tracebench.steps.requests import described_error
from tracebench.steps.tape import TapePosition, arelay, idle, open_position, position, relay
from tracebench.store import instants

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
    if not idle:
        autolog_if_asked()
    return Decider(function, subject).wrapped()


def traced_decision(function: Callable[..., Any], is_root: Callable[[], bool]) -> Callable[..., Any]:
    """For a function that a tracker traces. A call at the root of a trace is a decision, unless it makes a declared one."""
    return Decider(function, None, is_root).wrapped()


def _require_function(name: str, function: object) -> None:
    if isinstance(function, type | staticmethod | classmethod) or not callable(function):
        advice = "; write subject= before an argument's name" if isinstance(function, str) else ""
        raise BadInput(
            f"@tracebench.{name} goes directly on a function, not on a {type(function).__name__}{advice}"
        )


def _subject_reader(function: Callable[..., Any], subject: Subject) -> Callable[..., object] | None:
    """A function of a call's named arguments, its positional ones and its keywords."""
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


@cache
def _say_off() -> None:
    logging.getLogger("tracebench").warning(
        "TraceBench is not recording decisions: call tracebench.autolog(), or set TRACEBENCH_AUTOLOG=1"
    )


class Decider:
    """One decorated function."""

    def __init__(
        self, function: Callable[..., Any], subject: Subject, is_root: Callable[[], bool] | None = None
    ) -> None:
        self.function, self.is_implied, self._is_root = function, is_root is not None, is_root
        self._given = function, subject, is_root
        self.named, self.subject = arguments_of(function), _subject_reader(function, subject)
        self._applications: WeakKeyDictionary[Session, dict[Hashable, Application]] = WeakKeyDictionary()
        if not idle and (session := current_session()).is_autologging:
            with session.faults.guard("watch a decision's steps", always=True):
                session.has_decisions = True
                session.watch_decisions()

    def wrapped(self) -> Callable[..., Any]:
        wrapper = wrap_like(self.function, lambda *args, **kwargs: self._call(args, kwargs))
        vars(wrapper)["tracebench_decision"] = True
        return wrapper

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle copies a script's functions whole, to send them to workers."""
        return Decider, self._given

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if idle and not (open_position() or self.is_implied):
            raise UnrecordedStep("start-up made a decision, and a replay runs none but the recorded one")
        making = None if idle else self._begin(args, kwargs)
        return making.run(args, kwargs) if making else self.function(*args, **kwargs)

    def _begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Making | None":
        session, outer = current_session(), open_position()
        tape = outer.tape if outer and isinstance(outer.tape, RecordingTape) else None
        if tape and tape.is_implied and not (self.is_implied or is_inside_call()):
            tape.is_superseded = True
        elif outer or is_inside_call():
            if tape:
                tape.subjects.update(
                    dict.fromkeys(self.subjects(session, self.named(args, kwargs), args, kwargs))
                )
            return None
        if not (session.is_autologging or open_writer()):
            return None if self.is_implied else _say_off()
        return Making(self, session, args, kwargs) if self._is_root is None or self._is_root() else None

    def subjects(self, session: Session, named: dict[str, Any], args: Any, kwargs: Any) -> list[str]:
        try:
            if self.subject:
                who = self.subject(named, args, kwargs)
                found = (
                    [who]
                    if type(who) is str and who
                    else list(ids_in(list(who) if isinstance(who, set) else who))
                )
                if not found:
                    session.faults.report(UNNAMED, f"a call of {self.function.__name__} has no subject")
                return found
            column = session.settings.subject_column
            plain = payloads.decode(objects.encode(named, [])) if column else None
            return every_given_subject() + (list(named_in(plain, column)) if column else [])
        except Exception as error:
            session.faults.report(UNNAMED, f"finding the subject raised {type(error).__name__}", always=True)
            return []

    def application(self, session: Session, held: Mapping[str, Any]) -> Application:
        known = self._applications.setdefault(session, {})
        key: Any = tuple((name, type(each)) for name, each in held.items()) if held else ()
        if key not in known:
            session.watch_decisions()
            known_secrets.remember_environment()
            known.setdefault(key, Application(self.function, session))
        return known[key]


class Making:
    """One decision, from its call to its answer."""

    def __init__(
        self, decider: Decider, session: Session, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._decider, self._session, self._time = decider, session, instants.now()
        self._recorder, self._tape = open_writer(), RecordingTape()
        self._moment: ApplicationSnapshot | None = None
        self._items: list[bytes] | None = None
        self._overlap: ExitStack | None = None
        tape = self._tape
        tape.is_implied = decider.is_implied
        named = decider.named(args, kwargs)
        self._positional = list(named)[: len(named) - len(kwargs)]
        tape.subjects.update(dict.fromkeys(decider.subjects(session, named, args, kwargs)))
        self._call = CallDetails({}, tape.subjects)
        try:
            if not PLAIN.issuperset(map(type, named.values())):
                session.watch_decisions()
                self._call = CallDetails(take_held(session, named), tape.subjects)
            self._application = decider.application(session, self._call.object_arguments)
            self._moment = moment = self._application.snapshot(self._call)
            tape.words, tape.pinned, tape.held = moment.stored.words, moment.model_ids, moment.object_ids
            if moment.may_draw:
                self._overlap = ExitStack()
                self._others = self._overlap.enter_context(noting_overlap())
                self._generators = rng.states(of_python=False)
        except Exception as error:
            session.faults.report("seal the application", error, always=True)
            tape.gap(f"the application, since sealing it raised {type(error).__name__}")
        self._request = encoded(named, tape, "its arguments")

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        here = TapePosition(self._tape)
        token = position.set(here)
        try:
            try:
                result = self._decider.function(*args, **kwargs)
            finally:
                position.reset(token)
        except BaseException as error:
            self._end(error)
            raise
        if type(result) not in PLAIN:
            if inspect.iscoroutine(result):
                return self._awaited(result, here)
            if inspect.isgenerator(result) or inspect.isasyncgen(result):
                self._items = []
                passing: Any = relay if inspect.isgenerator(result) else arelay
                return passing(result, here, self._yielded, self._end)
        self._end(None, result)
        return result

    async def _awaited(self, work: Awaitable[Any], here: TapePosition) -> Any:
        before = position.get()
        position.set(here)
        try:
            try:
                result = await work
            finally:
                position.set(before)
        except BaseException as error:
            self._end(error)
            raise
        self._end(None, result)
        return result

    def _yielded(self, item: object) -> None:
        assert self._items is not None
        self._items.append(encoded(item, self._tape, "its answer")[1] or payloads.encode(None))

    def _end(self, error: BaseException | None, result: object = None) -> None:
        try:
            self._record(error, result)
        except Exception as fault:
            self._session.faults.report("record a decision", fault)
        finally:
            self._tape.is_open = False

    def _record(self, error: BaseException | None, result: object) -> None:
        tape, items, session = self._tape, self._items, self._session
        session.steps.ending(tape)
        trail = tape.close()
        trail.positional = self._positional
        if self._overlap:
            self._overlap.close()
            after = rng.states(of_python=False)
            if drawn := {name: state for name, state in self._generators.items() if after[name] != state}:
                trail.generators = payloads.encode(drawn)
                tape.gaps.update({SHARED_GENERATOR: True} if self._others else {})
        if tape.is_superseded:
            return
        if error is not None:
            trail.ending = "raised" if isinstance(error, Exception | SystemExit) else "stopped"
        if items is not None:
            trail.yielded = len(items)
            last = [objects.encode(described_error(error))] if error and trail.ending == "raised" else []
            output: Payload = "full", payloads.encode_list([*items, *last])
        else:
            output = encoded(result if error is None else described_error(error), tape, "its answer")

        values = (
            self._request[1],
            *(each for step in trail.steps for each in (step.output, step.error, *step.items)),
        )
        moment = self._moment and self._application.update_snapshot(
            self._moment, tape.models, values, self._call
        )
        write(session, self._recorder, Made(self._time, self._request, output, trail, tape, moment))
