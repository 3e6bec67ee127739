"""Results go to stdout; progress, warnings and errors to stderr."""

import sys
from pathlib import Path

from tracebench.errors import BadInput
from tracebench.safe_text import one_line
from tracebench.store import durable


def tell(kind: str, message: str) -> None:
    print(f"{kind}: {one_line(message)}", file=sys.stderr)


def emit(text: str, output: Path | None = None) -> None:
    if output is None:
        sys.stdout.write(text)
        return
    try:
        if output.exists() and not output.is_file():  # A pipe or a device cannot be replaced.
            output.write_bytes(text.encode())
        else:
            durable.write(output.resolve(), text.encode())
    except OSError as error:
        raise BadInput(f"cannot write {output}: {error.strerror}") from None
