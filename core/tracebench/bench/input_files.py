"""Reads the files that the user gives to the benchmarks: a config, a plan or a trace."""

from pathlib import Path

from tracebench.errors import BadInput
from tracebench.text.user_files import decode


def read_input(file: Path, kind: str, limit: int) -> tuple[bytes, str]:
    """Return a file's bytes and its text. `kind` names the file in errors."""
    if not file.exists():
        raise BadInput(f"the {kind} {file} does not exist")
    if not file.is_file():
        raise BadInput(f"the {kind} {file} is not a regular file")
    if file.stat().st_size > limit:
        raise BadInput(f"the {kind} {file} is over the limit of {limit:,} bytes")
    data = file.read_bytes()
    try:
        return data, decode(data)
    except UnicodeError as error:
        raise BadInput(f"cannot read the {kind} {file}: {error}") from None
