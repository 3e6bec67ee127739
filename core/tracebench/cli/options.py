"""Arguments and options that several commands share."""

import os
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from tracebench.settings.config import Settings
    from tracebench.trackers.interface import AccessOptions

_CONFIG_VARIABLE = "TRACEBENCH_CONFIG"


class Format(StrEnum):
    """The formats in which most commands can print their result."""

    TABLE = "table"
    JSON = "json"


def option(metavar: str, help_text: str) -> Any:
    return typer.Option(metavar=metavar, help=help_text)


def flag(name: str, help_text: str) -> Any:
    return typer.Option(name, help=help_text)


Run = Annotated[
    str,
    typer.Argument(
        metavar="RUN",
        help="A run's folder or URL. For MLflow, also a run id or its unique prefix, a trace id, runs:/ID or models:/NAME@ALIAS. For W&B, ENTITY/PROJECT/ID.",
    ),
]
TrackingUri = Annotated[
    str | None,
    option(
        "URI",
        "MLflow's tracking store. Default: MLFLOW_TRACKING_URI, else ./mlruns or ./mlflow.db. For W&B, set WANDB_BASE_URL.",
    ),
]


def _use_config(context: typer.Context, file: Path | None) -> Path | None:
    """Put the file in TRACEBENCH_CONFIG until the command ends, since any code or worker may need `key_store`."""
    if file:
        before = os.environ.get(_CONFIG_VARIABLE, "")
        os.environ[_CONFIG_VARIABLE] = str(file)
        context.call_on_close(lambda: os.environ.update({_CONFIG_VARIABLE: before}))
    return file


ConfigFile = Annotated[
    Path | None,
    typer.Option(
        "--config",
        callback=_use_config,
        metavar="FILE",
        help="The settings file. Default: the nearest tracebench.toml or pyproject.toml.",
    ),
]
Horizons = Annotated[
    str | None,
    option("DAYS", "Days after each decision at which to score it, as in 6m 10y. Default: 30,90,365."),
]
AsOf = Annotated[str | None, option("DATE", "Score as if today were DATE.")]
Profile = Annotated[
    str | None,
    option(
        "NAME",
        "The run's type, which sets the required components: auto, generic, tabular, classifier, llm or rag.",
    ),
]
Strict = Annotated[bool | None, flag("--strict/--no-strict", "Count stored evidence only, not references.")]
Require = Annotated[
    str | None, option("DAYS", "Exit 1 unless every decision still meets --level after DAYS.")
]
Level = Annotated[
    str | None,
    typer.Option(
        "--level", metavar="LEVEL", help="For --require: replayable (the default) or reconstructable."
    ),
]
Replay = Annotated[
    bool, flag("--replay", "Also replay the capsules. Exit 1 if a decision diverges or cannot be replayed.")
]
Sample = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Replay N decisions of a run, drawn at random.")
]
TrustCode = Annotated[
    bool, flag("--trust-code", "Run a capsule's code and pickles, in a sandbox (the clean room).")
]
NoIsolation = Annotated[
    bool,
    flag(
        "--no-isolation",
        "With --trust-code, skip the sandbox. Side effects are real, and the replay proves nothing.",
    ),
]
Proved = Annotated[
    bool | None, flag("--proved", "With --require, also exit 1 unless a replay has proved the run.")
]
Payloads = Annotated[
    bool,
    flag(
        "--payloads",
        "With --replay, quote the differing data in HTML and JSON reports. Quotes are never attached.",
    ),
]
OutputFolder = Annotated[Path, option("DIR", "The folder to write.")]
FormatOption = Annotated[Format, typer.Option("--format", help="How to print the result.")]
Target = Annotated[
    str, typer.Argument(metavar="TARGET", help="A run (see audit-run) or an exported capsule file.")
]
SearchTarget = Annotated[
    str | None,
    typer.Argument(
        metavar="TARGET",
        help="A run (see audit-run) or an exported capsule file. With --subject, also a SCOPE (see audit); "
        "leave it out to search all stores and trackers.",
    ),
]
Since = Annotated[str | None, option("DATE", "Only decisions made on or after DATE (UTC).")]
Until = Annotated[str | None, option("DATE", "Only decisions made before DATE (UTC).")]
TimestampRoot = Annotated[
    Path | None, option("FILE", "The root certificates of the timestamp authorities that you trust.")
]
Subject = Annotated[str | None, option("TEXT", "The person that the decisions are about, spelt as recorded.")]
DecisionId = Annotated[str | None, typer.Option("--decision", metavar="ID", help="One decision, by its id.")]
Device = Annotated[
    str | None, option("NAME", "cpu, cuda or cuda:N. Default: the recorded device, if available.")
]
DryRun = Annotated[bool, flag("--dry-run", "Say what would be done, and change nothing.")]
KeyFiles = Annotated[
    list[Path] | None,
    typer.Option("--key", metavar="FILE", help="Also trust this public key, for this command only."),
]


def connect(
    tracking_uri: str | None, config: Path | None, write: bool = False
) -> tuple["Settings", "AccessOptions"]:
    """Load the settings, and say how the command may access the tracker."""
    from tracebench.settings.config import load_settings
    from tracebench.trackers.interface import AccessOptions

    settings = load_settings(config, tracking_uri=tracking_uri)
    return settings, AccessOptions(settings.tracking_uri, write, own_process=True)
