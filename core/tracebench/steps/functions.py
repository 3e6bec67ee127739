"""Wraps a user's function as a step. The function may be plain or async, or a generator of either sort."""

import inspect
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping, Sequence
from enum import Enum
from functools import partial, wraps
from types import CodeType, FunctionType, NoneType
from typing import Any

from tracebench.capsule.format.steps import Kind
from tracebench.process.session import SessionState
from tracebench.steps.context import current_tape, position_inside_step
from tracebench.steps.streams import as_async, relay
from tracebench.steps.tape import OpenStep, ResultCodec, StepRequest, Tape

_IMMUTABLE = (str, bytes, int, float, Enum, NoneType)


class StepFunctions(SessionState):
    """The functions that are steps. A replay never runs them, so the values that they use need not be stored."""

    def __init__(self) -> None:
        self.by_code: dict[CodeType, tuple[Kind, str]] = {}
        """Each function's kind of step, and its name."""


def application_object_ids(values: Iterable[object]) -> frozenset[int]:
    """For `Tape.application_ids`. Python shares equal numbers, strings and tuples, so their ids are left out."""
    return frozenset(id(value) for value in values if not isinstance(value, (*_IMMUTABLE, tuple)))


def changeable_among(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """For `StepRequest.changeable`."""
    return {name: each for name, each in arguments.items() if not isinstance(each, _IMMUTABLE)}


def argument_namer(function: Callable[..., Any]) -> Callable[[Any, dict[str, Any]], dict[str, Any]]:
    """Return a function that maps a call's arguments to their names. It is ten times quicker than `Signature.bind`."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    rest = next((each.name for each in parameters if each.kind is each.VAR_POSITIONAL), "args")

    def name_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        named = dict(zip(names, args, strict=False))
        if len(args) > len(names):
            named[f"*{rest}"] = args[len(names) :]
        return named | kwargs if kwargs else named

    return name_arguments


def call_by_name(
    function: Callable[..., Any], arguments: Mapping[str, Any], positional: Sequence[str]
) -> Any:
    """Undo `argument_namer`. `positional` names the arguments that were given by position."""
    left = dict(arguments)
    args = [item for name in positional for item in (left.pop(name) if name[0] == "*" else [left.pop(name)])]
    return function(*args, **left)


def _record_result(kind: Kind, result: Any, step: OpenStep) -> tuple[Any, object]:
    if (is_async := inspect.isasyncgen(result)) or inspect.isgenerator(result):
        relayed = relay(result, position_inside_step(kind), step.add_item, step.end)
        return relayed, {"$yields": "async" if is_async else "plain"}
    return result, result


def _restore_result(output: Any, items: Any) -> Any:
    if type(output) is dict and "$yields" in output:
        return as_async(items) if output["$yields"] == "async" else items
    return output


def result_codec_for(kind: Kind) -> ResultCodec:
    """Return the codec for a function's result, which may be a generator."""
    return ResultCodec(partial(_record_result, kind), _restore_result)


def wrap_like(function: Callable[..., Any], call: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `call` so that frameworks take it for the same sort of function as `function`, with the same signature."""

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        return (yield from call(*args, **kwargs))

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        source = call(*args, **kwargs)
        resume, sent = source.asend, None
        while True:
            try:
                item = await resume(sent)
            except StopAsyncIteration:
                return
            try:
                resume, sent = source.asend, (yield item)
            except BaseException as error:
                resume, sent = source.athrow, error

    sorts = (
        (inspect.iscoroutinefunction, coroutine),
        (inspect.isgeneratorfunction, generator),
        (inspect.isasyncgenfunction, async_generator),
    )
    return wraps(function)(next((wrapper for is_sort, wrapper in sorts if is_sort(function)), call))


def is_generator_function(function: Callable[..., Any]) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


def wrap_eagerly(function: Callable[..., Any], call: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `call`, which returns a generator, so that it passes for a generator function like `function`.

    A real generator function would run nothing until it is read. `inspect` tells one by a flag on its code, while the
    interpreter goes by its first instruction, so a plain function that has the flag still runs at once.
    """

    def plain(*args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs)

    flag = inspect.CO_ASYNC_GENERATOR if inspect.isasyncgenfunction(function) else inspect.CO_GENERATOR
    code = plain.__code__.replace(co_flags=plain.__code__.co_flags | flag)
    return wraps(function)(FunctionType(code, plain.__globals__, closure=plain.__closure__))


def as_step(function: Callable[..., Any], kind: Kind, name: str) -> Callable[..., Any]:
    """Wrap a function so that each call inside a decision is a step."""
    name_arguments, codec, inner = argument_namer(function), result_codec_for(kind), inspect.unwrap(function)
    is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(inner)
    if code := getattr(inner, "__code__", None):
        StepFunctions.current().by_code[code] = kind, name

    def request(tape: Tape, args: tuple[Any, ...], kwargs: dict[str, Any]) -> StepRequest:
        arguments = {
            key: value
            for key, value in name_arguments(args, kwargs).items()
            if key not in ("self", "cls") and id(value) not in tape.application_ids
        }
        return StepRequest(name, arguments, changeable=changeable_among(arguments))

    def call(*args: Any, **kwargs: Any) -> Any:
        if (tape := current_tape()) is None:
            return function(*args, **kwargs)
        take_step = tape.acall if is_async else tape.call
        return take_step(
            kind, partial(request, tape, args, kwargs), partial(function, *args, **kwargs), codec
        )

    return wrap_like(function, call)
