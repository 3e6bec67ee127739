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
        help="A run's folder or URL; MLflow's id or a unique prefix, a trace's id, runs:/ID or models:/NAME@ALIAS; or W&B's ENTITY/PROJECT/ID.",
    ),
]
TrackingUri = Annotated[
    str | None,
    typer.Option(
        metavar="URI",
        help="MLflow's store. Default: MLFLOW_TRACKING_URI, else ./mlruns or ./mlflow.db. For W&B, set WANDB_BASE_URL.",
    ),
]


def _use_config(context: typer.Context, file: Path | None) -> Path | None:
    """Name the file for all of the command's code and workers, since any of them may need the key store."""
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
        help="Settings. Default: the nearest tracebench.toml or pyproject.toml.",
    ),
]
Horizons = Annotated[
    str | None,
    typer.Option(metavar="DAYS", help="Days after each decision, such as 30,90,365 (the default) or 6m 10y."),
]
AsOf = Annotated[str | None, typer.Option(metavar="DATE", help="Score as if today were DATE.")]
Profile = Annotated[
    str | None, typer.Option(metavar="NAME", help="auto, generic, tabular, classifier, llm or rag.")
]
Strict = Annotated[bool | None, typer.Option("--strict/--no-strict", help="Count only what is preserved.")]
Require = Annotated[
    str | None, typer.Option(metavar="DAYS", help="Exit 1 unless every decision holds at DAYS.")
]
Level = Annotated[
    str | None,
    typer.Option(
        "--level",
        metavar="LEVEL",
        help="What --require asks for: replayable (the default) or reconstructable.",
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
    bool, typer.Option("--trust-code", help="Run a capsule's source code and pickles, in the clean room.")
]
NoIsolation = Annotated[
    bool,
    typer.Option(
        "--no-isolation",
        help="Run trusted code outside the clean room, with its side effects. It is no proof.",
    ),
]
Proved = Annotated[
    bool | None, typer.Option("--proved", help="With --require, also need the proof state `proved`.")
]
Payloads = Annotated[
    bool,
    typer.Option(
        "--payloads", help="With --replay, quote what differs in the HTML and JSON. It is never attached."
    ),
]
OutputFolder = Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")]
FormatOption = Annotated[Format, typer.Option("--format", help="How to print the result.")]
Target = Annotated[
    str, typer.Argument(metavar="TARGET", help="A run, as audit-run takes it, or an exported capsule file.")
]
Searched = Annotated[
    str | None,
    typer.Argument(
        metavar="TARGET",
        help="A run, as audit-run takes it, or an exported file. With --subject also a SCOPE, as audit takes it, "
        "or nothing, to search the stores and the trackers.",
    ),
]
Since = Annotated[str | None, typer.Option(metavar="DATE", help="Only decisions made on or after it (UTC).")]
Until = Annotated[str | None, typer.Option(metavar="DATE", help="Only decisions made before it (UTC).")]
TimestampRoot = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="The root certificates of the timestamp authorities that you trust."),
]
Subject = Annotated[
    str | None, typer.Option(metavar="TEXT", help="Whom it is about, exactly as it was recorded.")
]
DecisionId = Annotated[str | None, typer.Option("--decision", metavar="ID", help="One decision, by its id.")]
Device = Annotated[
    str | None, typer.Option(metavar="NAME", help="cpu, cuda or cuda:N. Default: as recorded, if it is here.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would be done, and change nothing.")]
KeyFiles = Annotated[
    list[Path] | None,
    typer.Option("--key", metavar="FILE", help="Also trust this public key, for this command."),
]


def connect(
    tracking_uri: str | None, config: Path | None, write: bool = False
) -> tuple["Settings", "AccessOptions"]:
    from tracebench.settings.config import load_settings
    from tracebench.trackers.interface import AccessOptions

    settings = load_settings(config, tracking_uri=tracking_uri)
    return settings, AccessOptions(settings.tracking_uri, write, own_process=True)
