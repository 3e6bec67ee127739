"""A connection to SQLite or PostgreSQL. No transaction is left open, so a paused client holds no lock."""

import os
import re
import sqlite3
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tracebench.errors import BadInput, Unreachable, import_extra
from tracebench.store import durable
from tracebench.text.safe_text import mask_secrets, shorten

_BUSY_SECONDS = 120
_TRIES = 3


def absolute_address(address: str) -> str:
    if address.startswith(("postgresql://", "postgres://")):
        login = re.match(r"[^:]*://[^:/]*:(?!\d+/[^@]*\?)(.*)@", address, re.DOTALL)
        # The driver would quote such a password, or a part of it, in its error.
        if re.search(r"%(?![0-9a-fA-F]{2})", address) or (login and re.search(r"[@/?\s]", login[1])):
            raise BadInput("in the queue's URI, write each of % @ / ? and space in a password as %XX")
        return address
    if re.search(r"(?:^|\s)(?:host|dbname|user|password)=", address):
        raise BadInput("write the queue as postgresql://USER@HOST/DB, not as keys and values")
    if re.match(r"[\w.+@-]{2,}:", address) and not address.startswith("sqlite:///"):
        raise BadInput(f"'{address}' is not a queue: give a file, or postgresql://USER@HOST/DB")
    return os.path.abspath(os.path.expanduser(address.removeprefix("sqlite:///")))


class Database:
    """A connection to SQLite or PostgreSQL that reconnects when a statement fails."""

    def __init__(self, address: str, create: bool = False) -> None:
        self._address, self._create, self._lock = absolute_address(address), create, threading.Lock()
        self.is_postgres = "://" in self._address
        self.name = mask_secrets(self._address)
        self._driver: Any = (
            import_extra("psycopg", "fleet", "a PostgreSQL queue") if self.is_postgres else sqlite3
        )
        self._connection: Any = None
        self.now = (
            "CAST(extract(epoch FROM clock_timestamp()) * 1000 AS BIGINT)"
            if self.is_postgres
            else "CAST((julianday('now') - 2440587.5) * 86400000 AS BIGINT)"
        )
        """SQL for the time in milliseconds on the database's clock, which all machines share."""

    def _connect(self) -> Any:
        if self.is_postgres:
            return self._driver.connect(
                self._address, autocommit=True, connect_timeout=10, prepare_threshold=None
            )
        if self._create:
            durable.make_folder(Path(self._address).parent, 0o700)
        elif not os.path.isfile(self._address):
            raise BadInput(
                f"the queue {self.name} is not on this worker's machine: pass --queue postgresql://…"
            )
        uri = f"file:{quote(self._address)}"
        connection = sqlite3.connect(
            uri, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True
        )
        tables = [name for [name] in connection.execute("SELECT name FROM sqlite_master LIMIT 50")]
        if tables and "tracebench_formats" not in tables:
            connection.close()
            raise BadInput(f"{self.name} is another program's database: give the queue a file of its own")
        # A power cut may lose the last reports, whose work is then done again.
        connection.executescript(
            "PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL; PRAGMA secure_delete=ON"
        )
        return connection

    def run(self, statement: str, values: Sequence[object] = ()) -> list[Any]:
        """Run a statement and return its rows. It must be idempotent, since it is retried after an error."""
        statement = statement.replace("?", "%s") if self.is_postgres else statement
        with self._lock:
            for tries_left in reversed(range(_TRIES)):
                try:
                    self._connection = self._connection or self._connect()
                    cursor = self._connection.execute(statement, values)
                    return list(cursor.fetchall()) if cursor.description else []
                except self._driver.Error as error:
                    self._close()
                    if not tries_left:
                        cause = shorten(str(error).splitlines()[0], 200)
                        raise Unreachable(f"cannot use the database {self.name}: {cause}") from None
        raise AssertionError

    def _close(self) -> None:
        with suppress(AttributeError, self._driver.Error):
            self._connection.close()
        self._connection = None

    def close(self) -> None:
        with self._lock:
            self._close()

    def prepare(self, name: str, versions: Sequence[int], tables: Sequence[str]) -> None:
        """Create the tables. Refuse a database whose format is from a newer TraceBench."""
        self.run(
            "CREATE TABLE IF NOT EXISTS tracebench_formats (name TEXT PRIMARY KEY, version INTEGER NOT NULL)"
        )
        self.run("INSERT INTO tracebench_formats VALUES (?, ?) ON CONFLICT DO NOTHING", [name, versions[-1]])
        [[version]] = self.run("SELECT version FROM tracebench_formats WHERE name = ?", [name])
        if version not in versions:
            raise BadInput(
                f"{self.name} has {name} format {version}, not {versions[-1]}; it needs a newer TraceBench"
            )
        for table in tables:
            self.run(table)


def flatten(rows: Sequence[Sequence[object]]) -> list[object]:
    return [value for row in rows for value in row]


def placeholders(rows: int, columns: int = 1) -> str:
    """Return the `?` placeholders for an SQL list of values or of rows."""
    row = "?" if columns == 1 else f"({', '.join('?' * columns)})"
    return ", ".join([row] * rows)
