"""The errors that reach a user. Each is one line, and carries the exit code of its kind."""

import importlib
from contextlib import suppress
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


def _how_to_install(extra: str) -> str:
    """From where TraceBench itself came (PEP 610). The name alone is another project's on PyPI."""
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


def import_extra(module: str, extra: str, what: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        # A library that is there, and broken, is not mended by the same install.
        cause = "" if isinstance(error, ModuleNotFoundError) else f" (importing it failed: {error})"
        raise BadInput(f"{what} needs the '{extra}' extra{cause}: {_how_to_install(extra)}") from error


class Damaged(TraceBenchError):
    """Evidence is not what was sealed. The message starts with the place."""

    exit_code = 1
