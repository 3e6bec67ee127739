"""Results go to stdout; progress, warnings and errors to stderr."""

import json
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from tracebench.cli.options import Format
from tracebench.errors import BadInput
from tracebench.safe_text import one_line, printable
from tracebench.store import durable

if TYPE_CHECKING:
    from pydantic import BaseModel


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


def print_result(
    result: "BaseModel | Mapping[str, object]", lines: Iterable[str], output_format: Format
) -> None:
    if output_format is Format.JSON:
        emit(
            json.dumps(result if isinstance(result, Mapping) else result.model_dump(mode="json"), indent=2)
            + "\n"
        )
    else:
        emit("".join(f"{printable(line)}\n" for line in lines))


def exit_on(problem_kinds: Iterable[str]) -> None:
    if kinds := set(problem_kinds):
        raise typer.Exit(3 if kinds == {"unreachable"} else 1)
