"""Records the files that pyarrow, polars and `pandas.read_parquet` read.

Those libraries open files from C, so we first open each file in Python, which makes it a file step.
"""

import io
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tracebench.adapter.steps import StepInstrumentor, library_tape, unrecorded, user_path

_READERS = {
    "pyarrow.parquet": ("read_table",),
    "pyarrow.csv": ("read_csv",),
    "pyarrow.feather": ("read_table", "read_feather"),
    "polars": tuple(
        f"{how}_{kind}" for how in ("read", "scan") for kind in ("csv", "parquet", "ipc", "ndjson")
    ),
}
_NO_FILE = "a table that is not one local file"


def _is_file(source: Any) -> bool:
    with unrecorded():
        return not isinstance(source, list) and os.path.isfile(source)


class PyarrowSteps(StepInstrumentor):
    """Installed early, to see the tables that start-up reads."""

    versions = "pyarrow>=10"
    is_early = True

    def patch(self, library: Any) -> None:
        for name in _READERS[self.name]:
            self.patches.wrap(library, name, self._read_table)

    def _read_table(self, run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
        source = args[0] if args else kwargs.get("source")
        if not (isinstance(source, list) or user_path(source)):
            return run(*args, **kwargs)
        if self.is_replay:
            with suppress(OSError, TypeError), open(source, "rb") as file:
                args = io.BytesIO(file.read()), *args[1:]
                kwargs = {name: each for name, each in kwargs.items() if name not in ("source", "filesystem")}
        elif _is_file(source):
            with suppress(OSError), open(source, "rb") as file:
                file.fileno()  # A file whose descriptor is taken is stored whole.
        elif tape := library_tape():
            tape.gap(_NO_FILE, blocks=False)
        return run(*args, **kwargs)


class PolarsSteps(PyarrowSteps):
    """polars' readers take their source in the same way."""

    versions = "polars>=0.20"
