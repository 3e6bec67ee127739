"""A map that stays in memory while it is small, and moves to a temporary file as it grows."""

import os
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # Importing it can turn autologging on, which must not happen while we are half imported.
    import sqlite3

_IN_MEMORY = 5000
_ADD = "INSERT OR IGNORE INTO items VALUES (?, ?)"


class ScratchMap:
    """Maps texts to numbers, texts or bytes, in flat memory. Its file has no name, and goes with it."""

    def __init__(self) -> None:
        self._items: dict[str, Any] = {}
        self._cursor: sqlite3.Cursor | None = None
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def add(self, key: str, value: object = 1) -> bool:
        """Return whether the key is new. If it is not, it keeps its value."""
        if self._cursor:
            is_new = self._cursor.execute(_ADD, (os.fsencode(key), value)).rowcount > 0
        elif is_new := key not in self._items:
            self._items[key] = value
            if len(self._items) > _IN_MEMORY:
                self._move_to_file()
        self._size += is_new
        return is_new

    def _move_to_file(self) -> None:
        import sqlite3

        database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, database.close).atexit = False  # A run may be sealed as the process exits.
        self._cursor = cursor = sqlite3.Cursor(database)
        cursor.executescript("PRAGMA journal_mode = OFF; CREATE TABLE items (key BLOB PRIMARY KEY, value)")
        cursor.executemany(_ADD, ((os.fsencode(key), value) for key, value in self._items.items()))
        self._items = {}

    def get(self, key: str) -> Any:
        if not self._cursor:
            return self._items.get(key)
        row = self._cursor.execute("SELECT value FROM items WHERE key = ?", (os.fsencode(key),)).fetchone()
        return row and row[0]

    def pop(self, key: str) -> Any:
        if (value := self.get(key)) is not None:
            self._size -= 1
            if self._cursor:
                self._cursor.execute("DELETE FROM items WHERE key = ?", (os.fsencode(key),))
            else:
                del self._items[key]
        return value

    def values(self) -> Iterator[Any]:
        """In the order in which they were added."""
        if not self._cursor:
            return iter(self._items.values())
        rows = type(self._cursor)(self._cursor.connection).execute("SELECT value FROM items ORDER BY rowid")
        return (value for [value] in rows)
