"""A step's request or result as a person would read it. JSON reports have all of it."""

from contextlib import suppress
from typing import Any

from tracebench.capsule.read.dossier import StepReport
from tracebench.errors import Damaged
from tracebench.store import strict_json


def gist(step: StepReport, value: Any) -> Any:
    """A query's rows under their columns' names, and an HTTP exchange with its JSON opened and without its headers."""
    if not isinstance(value, dict):
        return value
    if step.kind == "http":
        return {name: _opened(each) for name, each in value.items() if name != "headers"}
    if step.kind == "sql" and value is step.output and value.keys() >= {"columns", "rowcount", "rows"}:
        if not value["columns"]:
            return {"rows changed": value["rowcount"]} if value["rowcount"] not in (-1, None) else "done"
        names = [each[0] for each in value["columns"]]
        return [_named(names, row) for row in value["rows"]] or "no row was fetched"
    return value


def _named(names: list[str], row: Any) -> Any:
    is_bare = isinstance(row, list) and len(row) == len(names) == len(set(names))
    return dict(zip(names, row, strict=True)) if is_bare else row


def _opened(value: Any) -> Any:
    if isinstance(value, str) and value.startswith(("{", "[")):
        with suppress(Damaged):
            return strict_json.loads(value, "a body")
    return value
