"""Arguments and options that several commands share."""

import os
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from tracebench.settings.config import Settings
    from tracebench.trackers.interface import AccessOptions

_CONFIG_VARIABLE = "TRACEBENCH_CONFIG"


class Format(StrEnum):
    """The formats in which most commands can print their result."""

    TABLE = "table"
    JSON = "json"


Run = Annotated[
    str,
    typer.Argument(
        metavar="RUN",
        help="A run's folder or URL. For MLflow, also a run id or its unique prefix, a trace id, runs:/ID or models:/NAME@ALIAS. For W&B, ENTITY/PROJECT/ID.",
    ),
]
TrackingUri = Annotated[
    str | None,
    typer.Option(
        metavar="URI",
        help="MLflow's tracking store. Default: MLFLOW_TRACKING_URI, else ./mlruns or ./mlflow.db. For W&B, set WANDB_BASE_URL.",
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
    typer.Option(
        metavar="DAYS",
        help="Days after each decision at which to score it, as in 6m 10y. Default: 30,90,365.",
    ),
]
AsOf = Annotated[str | None, typer.Option(metavar="DATE", help="Score as if today were DATE.")]
Profile = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="The run's type, which sets the required components: auto, generic, tabular, classifier, llm or rag.",
    ),
]
Strict = Annotated[
    bool | None, typer.Option("--strict/--no-strict", help="Count stored evidence only, not references.")
]
Require = Annotated[
    str | None,
    typer.Option(metavar="DAYS", help="Exit 1 unless every decision still meets --level after DAYS."),
]
Level = Annotated[
    str | None,
    typer.Option(
        "--level", metavar="LEVEL", help="For --require: replayable (the default) or reconstructable."
    ),
]
Replay = Annotated[
    bool,
    typer.Option(
        "--replay", help="Also replay the capsules. Exit 1 if a decision diverges or cannot be replayed."
    ),
]
Sample = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Replay N decisions of a run, drawn at random.")
]
TrustCode = Annotated[
    bool,
    typer.Option("--trust-code", help="Run a capsule's code and pickles, in a sandbox (the clean room)."),
]
NoIsolation = Annotated[
    bool,
    typer.Option(
        "--no-isolation",
        help="With --trust-code, skip the sandbox. Side effects are real, and the replay proves nothing.",
    ),
]
Proved = Annotated[
    bool | None,
    typer.Option("--proved", help="With --require, also exit 1 unless a replay has proved the run."),
]
Payloads = Annotated[
    bool,
    typer.Option(
        "--payloads",
        help="With --replay, quote the differing data in HTML and JSON reports. Quotes are never attached.",
    ),
]
OutputFolder = Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")]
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
Since = Annotated[
    str | None, typer.Option(metavar="DATE", help="Only decisions made on or after DATE (UTC).")
]
Until = Annotated[str | None, typer.Option(metavar="DATE", help="Only decisions made before DATE (UTC).")]
TimestampRoot = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="The root certificates of the timestamp authorities that you trust."),
]
Subject = Annotated[
    str | None,
    typer.Option(metavar="TEXT", help="The person that the decisions are about, spelt as recorded."),
]
DecisionId = Annotated[str | None, typer.Option("--decision", metavar="ID", help="One decision, by its id.")]
Device = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="cpu, cuda or cuda:N. Default: the recorded device, if available."),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would be done, and change nothing.")]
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
