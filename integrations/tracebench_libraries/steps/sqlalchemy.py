"""Records each query of SQLAlchemy as a step, over any driver. In a replay SQLAlchemy builds the same statements, and maps the recorded rows."""

import pkgutil
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import wrapt

from tracebench.adapter.steps import StepInstrumentor, current_tape, library_tape, set_codec, unrecorded
from tracebench_libraries.steps.queries import (
    RecordedConnection,
    RecordedCursor,
    RowRecorder,
    run_query_as_step,
)


class _RecordingCursor(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A proxy for a driver's cursor, which records one statement and its rows."""

    _self_row_recorder: RowRecorder | None = None

    def _run(self, name: str, *args: Any, **options: Any) -> Any:
        run = getattr(self.__wrapped__, name)
        if (tape := current_tape()) is None:
            return run(*args, **options)
        return run_query_as_step(
            tape, self.__wrapped__, run, args, partial(setattr, self, "_self_row_recorder"), **options
        )

    def _fetch(self, name: str, *args: Any, **options: Any) -> Any:
        result = getattr(self.__wrapped__, name)(*args, **options)
        if self._self_row_recorder and result is not None:  # A driver may have its own class of row.
            self._self_row_recorder.record_rows(
                list(map(tuple, [result] if name == "fetchone" else result)), False
            )
        return result

    def __getattr__(self, name: str) -> Any:
        if name in ("execute", "executemany"):
            return partial(self._run, name)
        if name in ("fetchone", "fetchmany", "fetchall"):
            return partial(self._fetch, name)
        return getattr(self.__wrapped__, name)


class _AwaitingCursor(RecordedCursor):
    """In a replay, an async driver's cursor as SQLAlchemy sees it. Other tasks run while it waits for its turn."""

    def execute(self, *args: Any, **options: Any) -> Any:
        tape, step = current_tape(), self._step(args, options)
        return import_module("sqlalchemy.util").await_only(tape.acall(*step)) if tape and step else self

    executemany = execute


class _AwaitingConnection(RecordedConnection):
    """The connection of an `_AwaitingCursor`."""

    def cursor(self, *_: Any, **__: Any) -> RecordedCursor:
        return _AwaitingCursor(self)


class SqlalchemySteps(StepInstrumentor):
    """The queries that an engine makes as it connects, such as for the server's version, are not steps."""

    versions = "sqlalchemy>=2,<3"

    def patch(self, library: Any) -> None:
        self._library = library
        set_codec(library.Row, lambda row: row._asdict(), self._row)
        self.patches.wrap(library.Engine, "raw_connection", self._connect)
        if not self.is_replay:
            context = import_module("sqlalchemy.engine.default").DefaultExecutionContext
            self.patches.wrap(context, "create_cursor", _create_cursor)

    def _row(self, _: type, cells: dict[str, Any]) -> Any:
        return self._library.engine.result_tuple(list(cells))(tuple(cells.values()))

    def _connect(self, run: Callable[..., Any], engine: Any, args: Any, kwargs: Any) -> Any:
        if self.is_replay:
            engine.dialect.is_disconnect = lambda *_: False  # It would ask the driver about a recorded error.
            kind = _AwaitingConnection if engine.dialect.is_async else RecordedConnection
            return self._library.NullPool(kind).connect()
        with unrecorded():
            return run(*args, **kwargs)

    def describe(self, value: Any) -> dict[str, Any] | None:
        names = {each.__name__ for each in type(value).__mro__ if each.__module__.startswith("sqlalchemy.")}
        if names & {"Engine", "AsyncEngine"} and not value.get_execution_options():
            return {"url": value.url.render_as_string(hide_password=True), "is_async": "AsyncEngine" in names}
        if "Connection" in names:
            return {"engine": value.engine}
        if names & {"Session", "AsyncSession"} and value.bind is not None:
            inner = getattr(value, "sync_session", value)
            options = {"autoflush": inner.autoflush, "expire_on_commit": inner.expire_on_commit}
            return {
                "class": f"{type(value).__module__}:{type(value).__name__}",
                "bind": value.bind,
                **options,
            }
        return None

    def stand_in(self, description: dict[str, Any]) -> Any:
        if "engine" in description:
            return description["engine"].connect()
        if "class" in description:  # A `sessionmaker` makes a subclass with its base's name.
            return pkgutil.resolve_name(description.pop("class"))(**description)
        if description["is_async"]:
            return import_module("sqlalchemy.ext.asyncio").create_async_engine(description["url"])
        return self._library.create_engine(description["url"])


def _create_cursor(run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    if library_tape() is None:
        return run(*args, **kwargs)
    with unrecorded():
        return _RecordingCursor(run(*args, **kwargs))
