"""A map that stays in memory while it is small, and moves to a temporary file as it grows."""

import os
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # Importing sqlite3 can start autologging, which must wait until TraceBench is imported.
    import sqlite3

_IN_MEMORY = 5000
_ADD = "INSERT OR IGNORE INTO items VALUES (?, ?)"


class ScratchMap:
    """A map from strings to numbers, strings or bytes, in bounded memory. Its file is deleted with it."""

    def __init__(self) -> None:
        self._items: dict[str, Any] = {}
        self._cursor: sqlite3.Cursor | None = None
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def add(self, key: str, value: object = 1) -> bool:
        """Add a key, and return whether it is new. An existing key keeps its value."""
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
        """Iterate over the values in insertion order."""
        if not self._cursor:
            return iter(self._items.values())
        rows = type(self._cursor)(self._cursor.connection).execute("SELECT value FROM items ORDER BY rowid")
        return (value for [value] in rows)
