"""Records each query of psycopg 3 as a step, with or without a pool."""

from collections.abc import Awaitable, Callable
from functools import partial
from importlib import import_module
from typing import Any
from weakref import WeakKeyDictionary

from tracebench.adapter.steps import StepInstrumentor, library_tape, set_codec
from tracebench_libraries.steps.queries import RecordedConnection, RowRecorder, run_query_as_step

_FETCH_METHODS = {
    "fetchone": True,
    "__next__": True,
    "__anext__": True,
    "fetchmany": False,
    "fetchall": False,
}
"""The methods that fetch rows, and whether each returns a single row."""


class PsycopgSteps(StepInstrumentor):
    """Wraps the cursors in a recording, and `connect` in a replay."""

    versions = "psycopg>=3.1,<4"
    ignored_modules = ("psycopg_pool",)

    def patch(self, library: Any) -> None:
        self._library = library
        self._row_recorders: WeakKeyDictionary[Any, RowRecorder] = WeakKeyDictionary()
        json = import_module("psycopg.types.json")
        for wrapper in (json.Json, json.Jsonb):
            set_codec(wrapper, lambda each: each.obj, lambda cls, data: cls(data))
        if self.is_replay:
            for owner in (library, library.Connection, library.AsyncConnection):
                self.patches.wrap(
                    owner, "connect", partial(_connect_to_record, owner is library.AsyncConnection)
                )
            self.patches.when_imported("psycopg_pool", self._replace_pools)
            return
        for cls in (library.Cursor, library.ServerCursor, library.AsyncCursor, library.AsyncServerCursor):
            is_async = issubclass(cls, library.AsyncCursor)
            for name in vars(cls).keys() & {"execute", "executemany"}:
                self.patches.wrap(cls, name, partial(self._execute, is_async))
            for name in vars(cls).keys() & _FETCH_METHODS.keys():
                self.patches.wrap(
                    cls, name, partial(self._afetch if is_async else self._fetch, _FETCH_METHODS[name])
                )
            for name in vars(cls).keys() & {"copy", "stream"}:
                self.patches.wrap(cls, name, _report_gap)

    def _replace_pools(self, module: Any) -> None:
        for name in (
            "ConnectionPool",
            "NullConnectionPool",
            "AsyncConnectionPool",
            "AsyncNullConnectionPool",
        ):
            self.patches.wrap(module, name, partial(_connect_to_record, name.startswith("Async")))

    def _execute(self, is_async: bool, run: Callable[..., Any], cursor: Any, args: Any, kwargs: Any) -> Any:
        self._row_recorders.pop(cursor, None)
        if (tape := library_tape()) is None:
            return run(*args, **kwargs)
        return run_query_as_step(
            tape, cursor, run, args, partial(self._row_recorders.__setitem__, cursor), is_async, **kwargs
        )

    def _fetch(self, is_one: bool, run: Callable[..., Any], cursor: Any, args: Any, kwargs: Any) -> Any:
        if (
            row_recorder := self._row_recorders.pop(cursor, None)
        ) is None:  # One way to fetch may call another.
            return run(*args, **kwargs)
        try:
            return row_recorder.record_rows(run(*args, **kwargs), is_one)
        finally:
            self._row_recorders[cursor] = row_recorder

    async def _afetch(
        self, is_one: bool, run: Callable[..., Awaitable[Any]], cursor: Any, args: Any, kwargs: Any
    ) -> Any:
        if (row_recorder := self._row_recorders.pop(cursor, None)) is None:
            return await run(*args, **kwargs)
        try:
            return row_recorder.record_rows(await run(*args, **kwargs), is_one)
        finally:
            self._row_recorders[cursor] = row_recorder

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


def _connect_to_record(is_async: bool, *_: object) -> RecordedConnection:
    return RecordedConnection(is_async)


def _report_gap(run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    if tape := library_tape():
        tape.gap(f"psycopg's {run.__name__}")
    return run(*args, **kwargs)
