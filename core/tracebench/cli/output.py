"""Prints results to stdout or a file, and warnings and errors to stderr."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import typer

from tracebench.cli.options import Format
from tracebench.errors import BadInput
from tracebench.store import durable
from tracebench.text.safe_text import one_line, printable

if TYPE_CHECKING:
    from pydantic import BaseModel
    from rich.text import Text


def tell(kind: str, message: str) -> None:
    print(f"{kind}: {one_line(message)}", file=sys.stderr)


@contextmanager
def open_output(output: Path | None, is_private: bool = False) -> Iterator[BinaryIO]:
    """Open `output`, or stdout if it is None. A regular file appears only once it is complete."""
    if output is None:
        yield sys.stdout.buffer
        return
    try:
        is_special = output.exists() and not output.is_file()  # A pipe or a device cannot be replaced.
        with (
            output.open("wb")
            if is_special
            else durable.replacing(output.resolve(), 0o600 if is_private else 0o666) as stream
        ):
            yield stream
    except OSError as error:
        raise BadInput(f"cannot write {output}: {error.strerror}") from None


def emit_chunks(chunks: Iterable[str], output: Path | None, is_private: bool = False) -> None:
    if output is None:
        sys.stdout.writelines(chunks)
        return
    with open_output(output, is_private) as stream:
        stream.writelines(chunk.encode() for chunk in chunks)


def emit(text: str, output: Path | None = None, is_private: bool = False) -> None:
    emit_chunks([text], output, is_private)


def print_lines(lines: Callable[[int | None], Iterable["Text"]], output: Path | None) -> None:
    """Print or save styled lines. `lines` is called with the terminal's width, or None if there is none."""
    if output:
        return emit_chunks((f"{line.plain}\n" for line in lines(None)), output)
    from rich.console import Console

    console = Console(soft_wrap=True)
    for line in lines(console.width if console.is_terminal or "COLUMNS" in os.environ else None):
        console.print(line)
    return None


def print_result(
    result: "BaseModel | Mapping[str, object]", lines: Iterable[str], output_format: Format
) -> None:
    if output_format is Format.JSON:
        document = result if isinstance(result, Mapping) else result.model_dump(mode="json")
        emit(json.dumps(document, indent=2) + "\n")
    else:
        emit("".join(f"{printable(line)}\n" for line in lines))


def exit_on(problem_kinds: Iterable[str]) -> None:
    """Exit if there are problems: with 3 if each is an unreachable place, and otherwise with 1."""
    if kinds := set(problem_kinds):
        raise typer.Exit(3 if kinds == {"unreachable"} else 1)
