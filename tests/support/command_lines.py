"""Checks a command line against the program's options, without running it."""

import re
import shlex

import typer.main

from tracebench.cli.main import _join_horizons, app

PROGRAM = typer.main.get_command(app)


def parse(line, is_whole=True):
    """Raises what the program would, and runs nothing. A mention in a sentence may leave out arguments."""
    line = re.sub(r"\[(--[^\]]*)\]", r"\1", re.split(r" (?:[|>&]|2>)", line)[0])
    command, words = PROGRAM, _join_horizons(shlex.split(line, comments=True)[1:])
    while words and hasattr(command, "commands") and not words[0].startswith("-"):
        assert words[0] in command.commands, line
        command = command.commands[words.pop(0)]
    flags = {"--help"}.union(*({*each.opts, *each.secondary_opts} for each in command.params))
    assert {word.split("=")[0] for word in words if word.startswith("--")} <= flags, line
    if is_whole and "--help" not in words:
        command.make_context("tracebench", words)
