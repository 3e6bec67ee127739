"""Records and replays a query as a step, for any driver. Only the rows that the job fetched are stored."""

from collections import deque, namedtuple
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, Self

from tracebench.adapter.steps import (
    OpenStep,
    ResultCodec,
    StepRequest,
    Tape,
    Unsupported,
    as_async,
    at_position,
    current_tape,
    library_tape,
    open_position,
    unrecorded,
)
from tracebench.process import known_secrets
from tracebench.text.safe_text import MASK, is_secret

Column = namedtuple(
    "Column",
    "name type_code display_size internal_size precision scale null_ok",
    defaults=(None, None, None, None, None),
)
_ARGUMENT_NAMES = ("query", "params", "params_seq")
_MAX_LAZY_ROWS = 1_000_000
_NO_RESULT = {"columns": None, "rowcount": 0, "lastrowid": None}


def query_request(statement: Any, parameters: Any) -> StepRequest:
    if hasattr(statement, "as_string"):
        statement = statement.as_string(None)
    return StepRequest(
        statement.decode() if isinstance(statement, bytes) else str(statement), parameters or None
    )


class RowRecorder:
    """Records the rows that the job fetches after one query."""

    def __init__(self, cursor: Any, step: OpenStep) -> None:
        self._step = step
        self.columns = cursor.description and [
            [each[0], each[1] if type(each[1]) is int else None] for each in cursor.description
        ]
        self._secret_columns = [
            (at, name) for at, (name, _) in enumerate(self.columns or ()) if is_secret(name, "secret-123456")
        ]
        self.output = {
            "columns": self.columns,
            "rowcount": cursor.rowcount,
            "lastrowid": getattr(cursor, "lastrowid", None),
        }

    def record_rows(self, result: Any, is_one: bool) -> Any:
        rows = result if not is_one else [] if result is None else [result]
        for at, name in self._secret_columns:
            for row in rows:  # Once it is known, it is masked wherever it goes next.
                cell = (
                    row.get(name)
                    if isinstance(row, dict)
                    else row[at]
                    if hasattr(row, "__getitem__")
                    else None
                )
                if isinstance(cell, str) and is_secret(name, cell):
                    known_secrets.remember(cell, is_transient=True)
        if rows:
            self._step.add_item([self._masked(row) for row in rows] if self._secret_columns else list(rows))
        return result

    def _masked(self, row: Any) -> Any:
        if type(row) is not tuple:  # Any other row has its columns' names, by which it is masked.
            return row
        hidden = {
            at for at, name in self._secret_columns if isinstance(row[at], str) and is_secret(name, row[at])
        }
        return tuple(MASK if at in hidden else cell for at, cell in enumerate(row))


def run_query_as_step(
    tape: Tape,
    cursor: Any,
    run: Callable[..., Any],
    args: Sequence[Any],
    on_result: Callable[[RowRecorder], None],
    is_async: bool = False,
    **options: Any,
) -> Any:
    """Run a query on a real cursor, as a step. `on_result` gets the `RowRecorder` for its rows."""

    def record(result: Any, step: OpenStep) -> tuple[Any, object]:
        on_result(row_recorder := RowRecorder(cursor, step))
        return result, row_recorder.output

    statement, parameters = _arguments_of(args, options)
    if isinstance(parameters, Iterator):
        rows = _LazyRows(tape, parameters)
        options = {name: each for name, each in options.items() if name not in _ARGUMENT_NAMES}
        run_live = partial(run, statement, rows, *args[2:], **options)
        return (rows.arecord if is_async else rows.record)(statement, run_live, ResultCodec(record))
    call = tape.acall if is_async else tape.call
    return call(
        "sql",
        partial(query_request, statement, parameters),
        partial(run, *args, **options),
        ResultCodec(record),
    )


class _LazyRows:
    """Hands a generator's rows to `executemany` one at a time, since each may depend on those written before it.

    The generator is the decision's own code, with steps of its own. The query's step follows those, with the rows
    that the driver took.
    """

    def __init__(self, tape: Tape, source: Iterator[Any]) -> None:
        self._tape, self._source, self._position = tape, source, open_position()
        self._rows: list[Any] = []
        # A driver stops at a row that it rejects, so the number of its requests is recorded, in a list that is
        # filled in as they come. Earlier releases recorded no number, and took every row.
        self._requests = tape.draw("sql", "executemany", __name__, lambda: [None if tape.is_replay else 0])

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if not self._tape.is_replay:
            self._requests[0] += 1
        with at_position(self._position):
            row = next(self._source)
        if len(self._rows) <= _MAX_LAZY_ROWS:
            self._rows.append(row.copy() if type(row) in (list, dict) else row)  # It may be used again.
        return row

    def request(self, statement: Any) -> StepRequest:
        if len(self._rows) > _MAX_LAZY_ROWS:
            raise Unsupported(f"it has over {_MAX_LAZY_ROWS:,} rows")
        return query_request(statement, self._rows)

    def record(self, statement: Any, run: Callable[[], Any], codec: ResultCodec) -> Any:
        outcome: Future[Any] = Future()
        try:
            with unrecorded():
                outcome.set_result(run())
        except BaseException as error:
            outcome.set_exception(error)
        return self._tape.call("sql", partial(self.request, statement), outcome.result, codec)

    async def arecord(self, statement: Any, run: Callable[[], Awaitable[Any]], codec: ResultCodec) -> Any:
        outcome: Future[Any] = Future()
        try:
            with unrecorded():
                outcome.set_result(await run())
        except BaseException as error:
            outcome.set_exception(error)
        return self._tape.call("sql", partial(self.request, statement), outcome.result, codec)

    def take_again(self, statement: Any) -> None:
        """In a replay, take as many rows as the driver did. If the generator raises, that error ends the step."""
        try:
            deque(islice(self, self._requests[0]), maxlen=0)
        except Exception:
            with suppress(Exception):
                self._tape.call("sql", partial(self.request, statement), list)
            raise


def _arguments_of(args: Sequence[Any], options: dict[str, Any]) -> tuple[Any, Any]:
    statement = args[0] if args else options.get("query")
    return statement, args[1] if len(args) > 1 else options.get("params", options.get("params_seq"))


class _Inert:
    """Accepts any call that a driver's object might get, such as `commit`, and does nothing."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *_, **__: self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        pass

    def __await__(self) -> Iterator[Any]:
        yield from ()
        return self  # type: ignore[return-value]


class RecordedCursor(_Inert):
    """In a replay, a cursor that reaches no database. At start-up every query finds nothing."""

    arraysize = 1

    def __init__(self, connection: Any = None) -> None:
        self.connection = connection
        self._restore(_NO_RESULT, iter(()))

    def _restore(self, output: Any, fetches: Iterator[Any]) -> Self:
        self.description = output["columns"] and [Column(*each) for each in output["columns"]]
        self.rowcount, self.lastrowid = output["rowcount"], output["lastrowid"]
        self._rows = deque(row for rows in fetches for row in rows)
        return self

    def _step(self, args: Sequence[Any], options: dict[str, Any]) -> tuple[Any, ...] | None:
        if (tape := library_tape()) is None or tape.is_start_up:
            self._restore({**_NO_RESULT, "columns": [["", None]]}, iter(()))
            return None
        statement, parameters = _arguments_of(args, options)
        request: Callable[[], StepRequest] = partial(query_request, statement, parameters)
        if isinstance(parameters, Iterator):
            (rows := _LazyRows(tape, parameters)).take_again(statement)
            request = partial(rows.request, statement)
        return "sql", request, list, ResultCodec(restore=self._restore)

    def execute(self, *args: Any, **options: Any) -> Any:
        tape, step = current_tape(), self._step(args, options)
        return tape.call(*step) if tape and step else self

    executemany = executescript = execute

    def fetchone(self) -> Any:
        return self._rows.popleft() if self._rows else None

    def fetchmany(self, size: int = 0) -> Any:
        return [self._rows.popleft() for _ in range(min(size or self.arraysize, len(self._rows)))]

    def fetchall(self) -> Any:
        return RecordedCursor.fetchmany(self, len(self._rows))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if not self._rows:
            raise StopIteration
        return self._rows.popleft()


class RecordedAsyncCursor(RecordedCursor):
    """A `RecordedCursor` with psycopg's async interface."""

    async def execute(self, *args: Any, **options: Any) -> Any:
        tape, step = current_tape(), self._step(args, options)
        return await tape.acall(*step) if tape and step else self

    executemany = execute

    async def fetchone(self) -> Any:
        return super().fetchone()

    async def fetchmany(self, size: int = 0) -> Any:
        return super().fetchmany(size)

    async def fetchall(self) -> Any:
        return super().fetchall()

    def __aiter__(self) -> AsyncIterator[Any]:
        return as_async(self)


class RecordedConnection(_Inert):
    """In a replay, a connection or a pool that reaches no database."""

    closed = broken = False
    notices = ()

    def __init__(self, is_async: bool = False) -> None:
        self.is_async = is_async

    def cursor(self, *_: Any, **__: Any) -> RecordedCursor:
        return (RecordedAsyncCursor if self.is_async else RecordedCursor)(self)

    def execute(self, *args: Any, **options: Any) -> Any:
        return self.cursor().execute(*args, **options)
