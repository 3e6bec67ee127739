"""Builds groups of commands, and lays out their `--help`."""

import inspect
from collections.abc import Callable
from typing import Any

import typer
from typer.core import TyperGroup


class _GroupWithHeadings(TyperGroup):
    """Lists commands under their headings. Typer does so only with rich, which is slow to import."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for name, command in self.commands.items():
            heading = getattr(command, "rich_help_panel", None)
            rows = sections.setdefault(heading if isinstance(heading, str) else "Commands", [])
            rows.append((name, (command.help or "").splitlines()[0]))
        for heading, rows in sections.items():
            with formatter.section(heading):
                formatter.write_dl(rows)


def group(*commands: Callable[..., None]) -> typer.Typer:
    app = typer.Typer(
        cls=_GroupWithHeadings, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
    )
    add_commands(app, *commands)
    return app


def add_commands(app: typer.Typer, *commands: Callable[..., None], heading: str | None = None) -> None:
    """Add each function as a command of the same name. Its docstring holds a summary and an example."""
    for command in commands:
        name = command.__name__.strip("_").replace("_", "-")
        # \b keeps the example on one line, so that it can be pasted.
        text = (inspect.getdoc(command) or "").replace("Example:", "\b\nExample:")
        app.command(name, help=text, rich_help_panel=heading)(command)


def print_help_if_no_command(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        print(context.get_help())
