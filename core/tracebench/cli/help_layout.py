"""How `--help` is laid out."""

import inspect
from collections.abc import Callable

import typer


def group(*commands: Callable[..., None]) -> typer.Typer:
    """Build a Typer app.

    Each command is named after its function, whose docstring is a summary and an example.
    """
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    for command in commands:
        text = inspect.getdoc(command) or ""
        # \b keeps the example on one line, so that it can be pasted.
        whole = text.replace("Example:", "\b\nExample:")
        app.command(
            command.__name__.strip("_").replace("_", "-"), help=whole, short_help=text.splitlines()[0]
        )(command)
    return app


def print_help_if_alone(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        print(context.get_help())
