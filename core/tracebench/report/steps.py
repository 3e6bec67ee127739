"""Simplifies a step's request or result for people to read. The JSON reports keep every field."""

from contextlib import suppress
from typing import Any

from tracebench.capsule.read.dossier import StepReport
from tracebench.errors import Damaged
from tracebench.store import strict_json


def gist(step: StepReport, value: Any) -> Any:
    """Label a query's rows with their column names. Parse an HTTP body's JSON, and drop the headers."""
    if not isinstance(value, dict):
        return value
    if step.kind == "http":
        return {name: _parse_json(each) for name, each in value.items() if name != "headers"}
    if step.kind == "sql" and value is step.output and value.keys() >= {"columns", "rowcount", "rows"}:
        if not value["columns"]:
            return {"rows changed": value["rowcount"]} if value["rowcount"] not in (-1, None) else "done"
        names = [each[0] for each in value["columns"]]
        return [_label_row(names, row) for row in value["rows"]] or "no row was fetched"
    return value


def _label_row(names: list[str], row: Any) -> Any:
    is_bare = isinstance(row, list) and len(row) == len(names) == len(set(names))
    return dict(zip(names, row, strict=True)) if is_bare else row


def _parse_json(value: Any) -> Any:
    if isinstance(value, str) and value.startswith(("{", "[")):
        with suppress(Damaged):
            return strict_json.loads(value, "a body")
    return value
