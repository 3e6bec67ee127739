"""Records each query of sqlite3 as a step."""

import sqlite3
from collections.abc import Callable
from functools import partial
from typing import Any

from tracebench.adapter.steps import (
    Caller,
    StepInstrumentor,
    current_tape,
    find_caller,
    library_tape,
    set_codec,
)
from tracebench_libraries.steps.queries import RecordedCursor, RowRecorder, run_query_as_step

_connect, _cursor_of = sqlite3.connect, sqlite3.Connection.cursor


class Cursor(sqlite3.Cursor):
    """A cursor whose queries are steps while a decision runs."""

    _row_recorder: RowRecorder | None = None

    def _run(self, run: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        self._row_recorder = None
        if (tape := library_tape()) is None:
            return run(*args)
        return run_query_as_step(tape, self, run, args, partial(setattr, self, "_row_recorder"))

    def execute(self, *args: Any) -> Any:
        return self._run(super().execute, args)

    def executemany(self, *args: Any) -> Any:
        return self._run(super().executemany, args)

    def executescript(self, *args: Any) -> Any:
        return self._run(super().executescript, args)

    def _record_rows(self, result: Any, is_one: bool = False) -> Any:
        return self._row_recorder.record_rows(result, is_one) if self._row_recorder else result

    def fetchone(self) -> Any:
        return self._record_rows(super().fetchone(), is_one=True)

    def fetchmany(self, *args: Any, **kwargs: Any) -> Any:
        return self._record_rows(super().fetchmany(*args, **kwargs))

    def fetchall(self) -> Any:
        return self._record_rows(super().fetchall())

    def __next__(self) -> Any:
        return self._record_rows(super().__next__(), is_one=True)


def _row(_: type, cells: list[dict[str, Any]]) -> sqlite3.Row:
    """Rebuild a `Row`. Only a real cursor can give it its column names."""
    names = ", ".join('null as "{}"'.format(name.replace('"', '""')) for cell in cells for name in cell)
    cursor = _cursor_of(_connect(":memory:")).execute(f"select {names}")
    return sqlite3.Row(cursor, tuple(value for cell in cells for value in cell.values()))


class SqliteSteps(StepInstrumentor):
    """It is installed early, since a job may keep a cursor from its first lines on."""

    is_early = True
    covered_events = ("sqlite3.connect",)

    def patch(self, library: Any) -> None:
        set_codec(
            sqlite3.Row, lambda row: [{name: cell} for name, cell in zip(row.keys(), row, strict=True)], _row
        )
        self.patches.wrap(sqlite3.Connection, "cursor", self._create_cursor)
        for name in ("execute", "executemany", "executescript"):
            self.patches.wrap(sqlite3.Connection, name, self._execute)
        for module in (sqlite3, library.dbapi2) if self.is_replay else ():
            self.patches.wrap(module, "connect", lambda *_: self.stand_in({}))

    def _create_cursor(self, run: Callable[..., Any], connection: Any, args: Any, kwargs: Any) -> Any:
        if self.is_replay:
            return RecordedCursor(connection)
        if (args or kwargs) and (tape := library_tape()):
            tape.gap("the queries of a sqlite3 cursor of another class", blocks=False)
        is_watched = not (args or kwargs) and (current_tape() or find_caller() is Caller.USER)
        return run(Cursor) if is_watched else run(*args, **kwargs)

    def _execute(self, run: Callable[..., Any], connection: Any, args: Any, kwargs: Any) -> Any:
        if current_tape():
            return getattr(connection.cursor(), run.__name__)(*args, **kwargs)
        if type(connection) is not sqlite3.Connection:
            return run(*args, **kwargs)
        # Python 3.11 would call `cursor()` here, and a loop over a plain cursor's rows is quicker.
        return getattr(_cursor_of(connection), run.__name__)(*args, **kwargs)

    def describe(self, value: Any) -> dict[str, Any] | None:
        return {"is_cursor": type(value) is Cursor} if type(value) in (Cursor, sqlite3.Connection) else None

    def stand_in(self, description: dict[str, Any]) -> Any:
        connection = _connect(":memory:", check_same_thread=False)
        return RecordedCursor(connection) if description.get("is_cursor") else connection
