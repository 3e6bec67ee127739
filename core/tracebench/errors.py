"""The errors that reach a user. Each is one line, and carries the exit code of its kind."""

import importlib
from types import ModuleType

from tracebench.safe_text import one_line


class TraceBenchError(Exception):
    """The base of every error that TraceBench raises on purpose."""

    exit_code = 2

    def __init__(self, message: str) -> None:
        super().__init__(one_line(message))


class BadInput(TraceBenchError, ValueError):
    """What was asked for cannot be done as asked."""


class NoSuchRun(BadInput):
    """The tracker answered, and has no such run."""


class Unreachable(TraceBenchError):
    """We could not look: a timeout, a refusal, a store that is not on this machine."""

    exit_code = 3


def missing_extra(what: str, extra: str) -> BadInput:
    return BadInput(
        f"{what} needs the '{extra}' extra: in your TraceBench checkout, run pip install '.[{extra}]'"
    )


def import_extra(module: str, extra: str, what: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(what, extra) from error


class Damaged(TraceBenchError):
    """Evidence is not what was sealed. The message starts with the place."""

    exit_code = 1
