"""Makes a step of a function: a plain or async one, or a generator of either sort."""

import inspect
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping, Sequence
from enum import Enum
from functools import partial, wraps
from types import CodeType
from typing import Any

from tracebench.capsule.format.steps import Kind
from tracebench.steps.tape import (
    OpenStep,
    ResultCodec,
    StepRequest,
    Tape,
    arelay,
    as_async,
    current_tape,
    position_inside_step,
    relay,
)

Arguments = Callable[[tuple[Any, ...], dict[str, Any]], dict[str, Any]]
_OWNERS = ("self", "cls")
step_codes: dict[CodeType, tuple[Kind, str]] = {}
"""The code of each function that is a step, with its kind and name. A replay never runs it, nor needs what it uses."""


def application_object_ids(values: Iterable[object]) -> frozenset[int]:
    """For `Tape.held`. Python shares equal numbers, texts and tuples, so their ids tell nothing."""
    return frozenset(
        id(each) for each in values if not isinstance(each, str | bytes | int | float | tuple | Enum | None)
    )


def arguments_of(function: Callable[..., Any]) -> Arguments:
    """Return a function that names a call's arguments. It is ten times quicker than `Signature.bind`."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    rest = next((each.name for each in parameters if each.kind is each.VAR_POSITIONAL), "args")

    def named(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        found = dict(zip(names, args, strict=False))
        if len(args) > len(names):
            found[f"*{rest}"] = args[len(names) :]
        return found | kwargs if kwargs else found

    return named


def call_by_name(
    function: Callable[..., Any], arguments: Mapping[str, Any], positional: Sequence[str]
) -> Any:
    """Undo `arguments_of`. `positional` names the arguments that were given by position."""
    left = dict(arguments)
    args = [item for name in positional for item in (left.pop(name) if name[0] == "*" else [left.pop(name)])]
    return function(*args, **left)


def _keep(kind: Kind, result: Any, step: OpenStep) -> tuple[Any, object]:
    if inspect.isgenerator(result):
        return relay(result, position_inside_step(kind), step.add, step.end), {"$yields": "plain"}
    if inspect.isasyncgen(result):
        return arelay(result, position_inside_step(kind), step.add, step.end), {"$yields": "async"}
    return result, result


def _restore(output: Any, items: Any) -> Any:
    if type(output) is dict and "$yields" in output:
        return as_async(items) if output["$yields"] == "async" else items
    return output


def result_codec_for(kind: Kind) -> ResultCodec:
    """The form of a function's result, which may be a generator."""
    return ResultCodec(partial(_keep, kind), _restore)


def wrap_like(function: Callable[..., Any], call: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `call` so that frameworks take it for the same sort of function as `function`, with the same signature."""

    async def awaiting(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    def yielding(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        return (yield from call(*args, **kwargs))

    async def yielding_async(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        source = call(*args, **kwargs)
        resume, given = source.asend, None
        while True:
            try:
                item = await resume(given)
            except StopAsyncIteration:
                return
            try:
                resume, given = source.asend, (yield item)
            except BaseException as error:
                resume, given = source.athrow, error

    sorts = (
        (inspect.iscoroutinefunction, awaiting),
        (inspect.isgeneratorfunction, yielding),
        (inspect.isasyncgenfunction, yielding_async),
    )
    return wraps(function)(next((each for is_sort, each in sorts if is_sort(function)), call))


def as_step(function: Callable[..., Any], kind: Kind, name: str) -> Callable[..., Any]:
    named, form, inner = arguments_of(function), result_codec_for(kind), inspect.unwrap(function)
    is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(inner)
    if code := getattr(inner, "__code__", None):
        step_codes[code] = kind, name

    def ask(tape: Tape, args: tuple[Any, ...], kwargs: dict[str, Any]) -> StepRequest:
        given = named(args, kwargs).items()
        return StepRequest(
            name, {key: each for key, each in given if key not in _OWNERS and id(each) not in tape.held}
        )

    def call(*args: Any, **kwargs: Any) -> Any:
        if (tape := current_tape()) is None:
            return function(*args, **kwargs)
        take = tape.acall if is_async else tape.call
        return take(kind, partial(ask, tape, args, kwargs), partial(function, *args, **kwargs), form)

    return wrap_like(function, call)
