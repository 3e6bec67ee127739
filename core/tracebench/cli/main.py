"""The `tracebench` program: it lists the commands, and turns errors into messages and exit codes."""

import atexit
import gc
import io
import re
import sys
import traceback
from collections.abc import Sequence
from functools import cache
from typing import Annotated

import typer

from tracebench.cli import audit_run, benchmark, capsules, erase, experiment, fleet, keys, replay, store
from tracebench.cli.help_layout import add_commands, group, print_help_if_no_command
from tracebench.cli.output import tell
from tracebench.errors import TraceBenchError
from tracebench.process.mode import Mode
from tracebench.text.safe_text import mask_secrets

app = group(
    audit_run.audit_run,
    fleet.audit,
    capsules.seal,
    capsules.verify,
    capsules.export,
    capsules.show,
    replay.replay,
    replay.compare,
    erase.erase,
)
add_commands(
    app,
    benchmark.demo,
    benchmark.benchmark,
    benchmark.generate,
    benchmark.calibrate,
    experiment.gpu_run,
    experiment.gpu_analyze,
    experiment.gpu_compare,
    heading="Benchmarks and experiments",
)
app.add_typer(keys.app, name="keys", callback=print_help_if_no_command, invoke_without_command=True)
app.add_typer(store.app, name="store", callback=print_help_if_no_command, invoke_without_command=True)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Audit, seal and replay the decisions of MLflow and W&B runs.

    Example: tracebench audit-run 99f975e2

    Exit codes: 0 done, 1 a gate failed, 2 bad input, 3 a tracker or store could not be reached, 70 a bug.
    """
    if version:
        from importlib.metadata import version as installed

        print(f"tracebench {installed('tracebench')}")
        raise typer.Exit
    print_help_if_no_command(context)


def _join_horizons(arguments: Sequence[str]) -> list[str]:
    """Rewrite `--horizons 30 90 365` as `30,90,365`. A number of six digits or more may be a run's id."""
    joined: list[str] = []
    for argument in arguments:
        if joined[-2:-1] in (["--horizons"], ["--retention"]) and re.fullmatch(r"\d{1,5}[dwmy]?,?", argument):
            joined[-1] += f",{argument}"
        else:
            joined.append(argument)
    return joined


_build_commands = cache(typer.main.get_command)
"""Cached, since building the commands takes longer than running most of them."""


def run(arguments: Sequence[str]) -> int:
    try:
        return int(
            _build_commands(app)(_join_horizons(arguments), prog_name="tracebench", standalone_mode=False)
            or 0
        )
    except TraceBenchError as error:
        tell("error", str(error))
        return error.exit_code
    except typer.Abort:
        return 130
    except OSError as error:
        tell("error", str(error))
        return 2
    except Exception as error:
        # typer has no public name for its usage errors.
        if not hasattr(error, "format_message"):
            # Python would exit with 1, which means a failed gate, and its traceback could show a password.
            print(mask_secrets(traceback.format_exc()), file=sys.stderr, end="")
            return 70
        message, context = error.format_message(), getattr(error, "ctx", None)
        command = context.command_path if context else "tracebench"
        tell("error", f"{message}{'' if message.endswith(('.', '?')) else '.'} See `{command} --help`.")
        return 2


def main() -> None:
    gc.set_threshold(50_000)  # Importing a tracker makes many objects and little garbage.
    atexit.register(gc.freeze)  # Exit without collecting them.
    Mode.current().start_replaying()  # The predictions of `replay` and `compare` are not new decisions.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    sys.exit(run(sys.argv[1:]))
