"""The progress bar of the commands that take long."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tracebench.cli.output import tell


@contextmanager
def progress_bar(title: str, resumes: bool = True) -> Iterator[Callable[[int | None, int | None], None]]:
    """Show a progress bar, and yield `advance(done, total)`. `total` may be None; `done=None` removes the bar."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns, is_hidden = (*Progress.get_default_columns(), MofNCompleteColumn()), not sys.stderr.isatty()
    console = Console(stderr=True, quiet=is_hidden)  # An older rich prints a line even for a disabled bar.
    with Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=is_hidden) as bar:
        task = bar.add_task(title, total=None)

        def advance(done: int | None, total: int | None) -> None:
            if done is None:
                return bar.live.stop()
            if resumes and done and bar.tasks[0].total is None:
                tell("resuming", f"{done:,} of {total:,} were done before")
            return bar.update(task, completed=done, total=total)

        yield advance
