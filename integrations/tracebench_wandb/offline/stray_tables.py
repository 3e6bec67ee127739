"""Find the tables that a killed run wrote and its log does not list.

The SDK writes a table's file at once, but buffers the log, so a kill loses the last records and not their files.
"""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from tracebench.errors import TraceBenchError
from tracebench.store.folder import FolderObjects
from tracebench_wandb.evidence.source import LoggedTable

_FOLDER = "media/table"
_NAME = re.compile(rf"{_FOLDER}/(?P<key>.+)_(?P<step>\d+|summary)_(?P<digest>[0-9a-f]{{20}})\.table\.json")


def stray_tables(folder: Path, listed: Sequence[LoggedTable], started: int) -> Iterator[LoggedTable]:
    """Yield the completely written tables in order of their step. They have no date, and their log mode is not known."""
    files = FolderObjects(folder / "files")
    known = {each.fields.get(name) for each in listed for name in ("path", "sha256")}
    with suppress(TraceBenchError):  # The run's gap already covers any table that is not found.
        names = [
            name for key, _ in files.walk(_FOLDER) if key not in known and (name := _NAME.fullmatch(key))
        ]
        for name in sorted(names, key=lambda each: (each["step"].zfill(20), each[0])):
            with suppress(OSError), files.open(name[0]) as stream:
                digest = hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[call-overload]
                if digest.startswith(name["digest"]) and digest not in known:
                    # Calling it mutable makes a table that only grew count once.
                    fields = {"_type": "table-file", "path": name[0], "sha256": digest, "log_mode": "MUTABLE"}
                    yield LoggedTable(name["key"], files, fields, started)
