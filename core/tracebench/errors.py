"""The errors that users see. Each has a one-line message, and an exit code for the command line."""

import importlib
from contextlib import suppress
from types import ModuleType

from tracebench.text.safe_text import one_line


class TraceBenchError(Exception):
    """The base of every error that TraceBench raises on purpose."""

    exit_code = 2

    def __init__(self, message: str) -> None:
        super().__init__(one_line(message))


class BadInput(TraceBenchError, ValueError):
    """An argument, setting or file cannot be used as given."""


class NoSuchRun(BadInput):
    """The tracker says that the run does not exist."""


class Unreachable(TraceBenchError):
    """Evidence could not be checked, because of a timeout, denied access or a store on another machine."""

    exit_code = 3


class Damaged(TraceBenchError):
    """Stored evidence has changed since it was sealed. The message starts with its location."""

    exit_code = 1


def _how_to_install(extra: str) -> str:
    """Give the command that installs an extra from TraceBench's own source (PEP 610).

    On PyPI, the name `tracebench` belongs to another project.
    """
    import json
    from importlib.metadata import distribution

    with suppress(ImportError, ValueError, KeyError):
        origin = json.loads(distribution("tracebench").read_text("direct_url.json") or "{}")
        if repository := origin.get("vcs_info"):
            url = f"{repository['vcs']}+{origin['url']}@{repository['commit_id']}"
            return f"run pip install 'tracebench[{extra}] @ {url}'"
        if "archive_info" in origin:
            return f"run pip install 'tracebench[{extra}] @ {origin['url']}'"
    return f"in your TraceBench checkout, run pip install '.[{extra}]'"


def import_extra(module: str, extra: str, feature: str) -> ModuleType:
    """Import an optional dependency. If it is missing, say how to install the `extra` that `feature` needs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        # If the library is installed but broken, installing it again will not help, so show the cause.
        cause = "" if isinstance(error, ModuleNotFoundError) else f" (importing it failed: {error})"
        raise BadInput(f"{feature} needs the '{extra}' extra{cause}: {_how_to_install(extra)}") from error
