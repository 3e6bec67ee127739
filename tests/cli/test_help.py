"""`--help` and usage errors."""

import re
import subprocess
import sys

import pytest

from tests.support.command_lines import PROGRAM, parse


def command_paths(command=PROGRAM, path=()):
    yield path
    for name, inner in getattr(command, "commands", {}).items():
        yield from command_paths(inner, (*path, name))


@pytest.mark.parametrize("path", list(command_paths()), ids=" ".join)
def test_each_help_has_an_example_that_can_be_pasted(cli, path):
    printed = cli(*path, "--help").out
    [example] = re.findall(r"Example: (.*)\n\n", printed)
    assert example.startswith(" ".join(["tracebench", *path])) and "...\n" not in printed.partition("\n")[2]
    parse(example)


@pytest.mark.parametrize("path", [(), ("keys",), ("store",)])
def test_a_group_on_its_own_prints_its_help(cli, path):
    assert cli(*path) == cli(*path, "--help")


def test_a_usage_error_names_the_help_to_read(cli):
    cli("store", "hold").refused(2, "--reason", "`tracebench store hold --help`")


@pytest.mark.slow
def test_help_loads_no_tracker_and_no_torch():
    imported = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tracebench", "audit-run", "--help"],
        capture_output=True,
        text=True,
    )
    modules = {line.split("|")[-1].strip() for line in imported.stderr.splitlines()}
    assert "Example:" in imported.stdout and "typer" in modules
    assert not modules & {"mlflow", "wandb", "torch", "pandas", "numpy"}


def test_the_benchmarks_have_a_heading_of_their_own(cli):
    product, benchmarks = (
        re.findall(r"(?m)^  ([a-z][\w-]*)  ", section)
        for section in cli("--help").out.partition("\nCommands:")[2].split("\nBenchmarks and experiments:")
    )
    assert benchmarks == [
        "demo",
        "benchmark",
        "generate",
        "calibrate",
        "gpu-run",
        "gpu-analyze",
        "gpu-compare",
    ]
    assert {"audit-run", "replay", "keys", "store"} <= set(product) and not set(product) & set(benchmarks)
