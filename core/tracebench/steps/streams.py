"""Relays a generator to its reader, item by item, while we observe it.

The generator is at its tape position only while it computes an item, since its reader may be in another decision.
A generator that the job still holds is closed after Python has cleared the modules, so the loops read no global.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator
from typing import Any

from tracebench.steps.context import TapePosition, at_position

OnItem = Callable[[Any], object]
OnResume = Callable[[], object]
OnEnd = Callable[[BaseException | None], object]


def relay(
    source: Any, here: TapePosition | None, on_item: OnItem, on_end: OnEnd, on_resume: OnResume = tuple
) -> Any:
    """Return a generator like `source`, plain or async, that also calls `on_resume`, `on_item` and `on_end`."""
    return (_relay_async if hasattr(source, "asend") else _relay_plain)(
        source, here, on_item, on_end, on_resume
    )


def _relay_plain(
    source: Generator[Any, Any, Any],
    here: TapePosition | None,
    on_item: OnItem,
    on_end: OnEnd,
    on_resume: OnResume,
) -> Generator[Any, Any, Any]:
    resume: Callable[[Any], Any] = source.send
    sent, in_call = None, at_position(here)
    while True:
        on_resume()
        try:
            with in_call:
                item = resume(sent)
        except StopIteration as stop:
            on_end(None)
            return stop.value
        except BaseException as error:
            on_end(error)
            raise
        on_item(item)
        try:
            resume, sent = source.send, (yield item)
        except BaseException as error:
            resume, sent = source.throw, error


async def _relay_async(
    source: AsyncGenerator[Any, Any],
    here: TapePosition | None,
    on_item: OnItem,
    on_end: OnEnd,
    on_resume: OnResume,
) -> AsyncGenerator[Any, Any]:
    resume: Callable[[Any], Awaitable[Any]] = source.asend
    sent, in_call = None, at_position(here)
    while True:
        on_resume()
        try:
            with in_call:
                item = await resume(sent)
        except StopAsyncIteration:
            on_end(None)
            return
        except BaseException as error:
            on_end(error)
            raise
        on_item(item)
        try:
            resume, sent = source.asend, (yield item)
        except BaseException as error:
            resume, sent = source.athrow, error


async def as_async(items: Iterator[Any]) -> AsyncGenerator[Any, Any]:
    for item in items:
        yield item
