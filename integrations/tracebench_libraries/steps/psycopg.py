"""psycopg 3, with its pools."""

from collections.abc import Awaitable, Callable
from functools import partial
from importlib import import_module
from typing import Any
from weakref import WeakKeyDictionary

from tracebench.adapter.steps import StepInstrumentor, library_tape, set_codec
from tracebench_libraries.steps.queries import Fetching, RecordedConnection, executed

_FETCHING = {"fetchone": True, "__next__": True, "__anext__": True, "fetchmany": False, "fetchall": False}
"""Whether each gives one row."""


class PsycopgSteps(StepInstrumentor):
    """Wraps the cursors in a recording, and `connect` in a replay."""

    ignored_modules = ("psycopg_pool",)

    def patch(self, library: Any) -> None:
        self._library = library
        self._fetching: WeakKeyDictionary[Any, Fetching] = WeakKeyDictionary()
        json = import_module("psycopg.types.json")
        for wrapper in (json.Json, json.Jsonb):
            set_codec(wrapper, lambda each: each.obj, lambda cls, data: cls(data))
        if self.is_replay:
            for holder in (library, library.Connection, library.AsyncConnection):
                self.patches.wrap(holder, "connect", partial(_connecting, holder is library.AsyncConnection))
            self.patches.when_imported("psycopg_pool", self._replace_pools)
            return
        for cls in (library.Cursor, library.ServerCursor, library.AsyncCursor, library.AsyncServerCursor):
            is_async = issubclass(cls, library.AsyncCursor)
            for name in vars(cls).keys() & {"execute", "executemany"}:
                self.patches.wrap(cls, name, partial(self._executing, is_async))
            for name in vars(cls).keys() & _FETCHING.keys():
                self.patches.wrap(
                    cls, name, partial(self._afetch if is_async else self._fetch, _FETCHING[name])
                )
            for name in vars(cls).keys() & {"copy", "stream"}:
                self.patches.wrap(cls, name, _unrecorded)

    def _replace_pools(self, module: Any) -> None:
        for name in (
            "ConnectionPool",
            "NullConnectionPool",
            "AsyncConnectionPool",
            "AsyncNullConnectionPool",
        ):
            self.patches.wrap(module, name, partial(_connecting, name.startswith("Async")))

    def _executing(self, is_async: bool, run: Callable[..., Any], cursor: Any, args: Any, kwargs: Any) -> Any:
        self._fetching.pop(cursor, None)
        if (tape := library_tape()) is None:
            return run(*args, **kwargs)
        return executed(
            tape, cursor, run, args, partial(self._fetching.__setitem__, cursor), is_async, **kwargs
        )

    def _fetch(self, is_one: bool, run: Callable[..., Any], cursor: Any, args: Any, kwargs: Any) -> Any:
        if (fetching := self._fetching.pop(cursor, None)) is None:  # One way to fetch may call another.
            return run(*args, **kwargs)
        try:
            return fetching.fetched(run(*args, **kwargs), is_one)
        finally:
            self._fetching[cursor] = fetching

    async def _afetch(
        self, is_one: bool, run: Callable[..., Awaitable[Any]], cursor: Any, args: Any, kwargs: Any
    ) -> Any:
        if (fetching := self._fetching.pop(cursor, None)) is None:
            return await run(*args, **kwargs)
        try:
            return fetching.fetched(await run(*args, **kwargs), is_one)
        finally:
            self._fetching[cursor] = fetching

    def describe(self, value: Any) -> dict[str, Any] | None:
        kind, library = type(value), self._library
        is_cursor = issubclass(kind, library.Cursor | library.AsyncCursor)
        is_pool = kind.__module__.startswith("psycopg_pool") and kind.__name__.endswith("Pool")
        if not (is_cursor or is_pool or issubclass(kind, library.BaseConnection)):
            return None
        return {
            "is_async": any(each.__name__.startswith("Async") for each in kind.__mro__),
            "is_cursor": is_cursor,
        }

    def stand_in(self, description: dict[str, Any]) -> Any:
        connection = RecordedConnection(description["is_async"])
        return connection.cursor() if description["is_cursor"] else connection


def _connecting(is_async: bool, *_: object) -> RecordedConnection:
    return RecordedConnection(is_async)


def _unrecorded(run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    if tape := library_tape():
        tape.gap(f"psycopg's {run.__name__}: make that call in a @tracebench.step")
    return run(*args, **kwargs)
