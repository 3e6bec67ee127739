"""The commands of the simulated benchmark: `demo`, `benchmark`, `generate` and `calibrate`."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from tracebench.cli.options import Horizons, OutputFolder, flag, option
from tracebench.cli.output import emit, tell
from tracebench.errors import BadInput

_CONFIG_HELP = "The scenario as JSON, or the output of `calibrate`."
Config = Annotated[Path, typer.Option("--config", metavar="FILE", help=_CONFIG_HELP)]
OptionalConfig = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", help=f"{_CONFIG_HELP} Default: the published demo's."),
]
Retention = Annotated[str, option("DAYS", "The artifact retention periods to compare.")]
Plots = Annotated[bool, flag("--plots", "Also plot the results. Needs the 'plots' extra.")]
OutputFile = Annotated[Path, option("FILE", "The file to write.")]
_RETENTIONS = "0,7,30,60,90,180,270,365"


class Regime(StrEnum):
    """How the requests of a simulated workload arrive."""

    POISSON = "poisson"
    BURST = "burst"


class DateOrder(StrEnum):
    """Whether the day or the month comes first in a trace's dates."""

    DMY = "dmy"
    MDY = "mdy"


def demo(
    output: OutputFolder = Path("results/demo"),
    config: OptionalConfig = None,
    horizons: Horizons = None,
    retention: Retention = _RETENTIONS,
    plots: Plots = False,
) -> None:
    """Reproduce the published table: five evidence policies on simulated requests.

    Example: tracebench demo --output results/demo
    """
    from tracebench.bench.results import run_benchmark
    from tracebench.bench.scenario import load_config
    from tracebench.settings.config import parse_day_list

    days = parse_day_list("30,90,365" if horizons is None else horizons, "--horizons")
    emit(run_benchmark(load_config(config), days, parse_day_list(retention, "--retention"), output, plots))
    tell("wrote", str(output))


def benchmark(
    config: Config,
    output: OutputFolder,
    horizons: Horizons = None,
    retention: Retention = _RETENTIONS,
    plots: Plots = False,
) -> None:
    """Score the five evidence policies on a scenario of your own.

    Example: tracebench benchmark --config scenario.json --output build/results --horizons 30 90 365
    """
    demo(output, config, horizons, retention, plots)


def generate(
    regime: Annotated[Regime, typer.Option(help="How requests arrive.")],
    output: OutputFile,
    config: OptionalConfig = None,
    force: Annotated[bool, flag("--force", "Replace the file if it exists.")] = False,
) -> None:
    """Write a seeded workload of simulated requests, as JSON Lines.

    Example: tracebench generate --regime burst --output burst.jsonl
    """
    from tracebench.bench.results import write_workload
    from tracebench.bench.scenario import load_config
    from tracebench.text.safe_text import counted

    scenario = load_config(config)
    write_workload(scenario, regime.value, output, force)
    emit(f"Wrote {counted(scenario.requests_per_regime, 'request')} to {output}\n")


def calibrate(
    output: OutputFile,
    burstgpt: Annotated[Path | None, option("FILE", "A trace with BurstGPT's columns.")] = None,
    azure_code: Annotated[Path | None, option("FILE", "A trace with Azure's columns.")] = None,
    azure_conversation: Annotated[Path | None, option("FILE", "A second Azure trace.")] = None,
    date_order: Annotated[
        DateOrder | None, typer.Option(help="How to read ambiguous dates such as 01/02/2024.")
    ] = None,
) -> None:
    """Derive a scenario's rates and token counts from one or more request traces.

    Example: tracebench calibrate --azure-code code.csv --output calibration.json
    """
    from tracebench.bench import calibration

    traces = {"burstgpt": burstgpt, "azure_code": azure_code, "azure_conversation": azure_conversation}
    if not (files := {key: file for key, file in traces.items() if file}):
        raise BadInput("give a trace, with --burstgpt, --azure-code or --azure-conversation")
    if output.resolve() in map(Path.resolve, files.values()):
        raise BadInput(f"{output} is one of the traces: name another file")
    result = calibration.calibrate(files, date_order.value if date_order else None)
    emit(json.dumps(result, indent=2, sort_keys=True) + "\n", output)
    for source in result["sources"]:
        emit(f"{source['name']}: {source['rows']:,} rows over {source['duration_s']:,.0f} s\n")
    emit("".join(f"  {name:<22}{value:g}\n" for name, value in result["derived_demo_parameters"].items()))
