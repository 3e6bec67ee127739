"""Arguments and options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"


Run = Annotated[
    str,
    typer.Argument(
        metavar="RUN",
        help="A run's id or a unique prefix, runs:/ID, models:/NAME@ALIAS, a run's folder, or its URL.",
    ),
]
TrackingUri = Annotated[
    str | None, typer.Option(metavar="URI", help="The tracker. Default: MLFLOW_TRACKING_URI, or ./mlflow.db.")
]
ConfigFile = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="Default: tracebench.toml or pyproject.toml.")
]
FormatOption = Annotated[Format, typer.Option("--format", help="How to print the result.")]
