"""SQL queries that fetch for a page of runs what MLflow's store gives only one run at a time."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any


def _rows(store: Any, statement: str, run_ids: Sequence[str]) -> list[Any]:
    import sqlalchemy

    query = sqlalchemy.text(statement).bindparams(sqlalchemy.bindparam("runs", list(run_ids), expanding=True))
    with store.ManagedSessionMaker() as session:
        return list(session.execute(query))


def model_inputs(store: Any, run_ids: Sequence[str]) -> dict[str, tuple[str, ...]]:
    statement = (
        "SELECT source_id, destination_id FROM inputs WHERE source_type = 'RUN_INPUT' "
        "AND destination_type = 'MODEL_INPUT' AND source_id IN :runs"
    )
    found: dict[str, tuple[str, ...]] = defaultdict(tuple)
    for run_id, model_id in _rows(store, statement, run_ids):
        found[run_id] += (model_id,)
    return found


def traced(store: Any, run_ids: Sequence[str]) -> set[str]:
    """Return the runs that have traces, whether made in the run or linked to it."""
    statements = (
        "SELECT DISTINCT m.value FROM trace_request_metadata m WHERE m.key = 'mlflow.sourceRun' AND m.value IN :runs",
        "SELECT DISTINCT destination_id FROM entity_associations WHERE destination_id IN :runs",
    )
    return {run_id for statement in statements for [run_id] in _rows(store, statement, run_ids)}
