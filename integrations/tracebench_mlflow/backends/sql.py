"""SQL queries that fetch a page of what MLflow's store gives only one at a time, or slowly."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from tracebench_mlflow.backends.interface import Trace, from_millis


def _rows(store: Any, statement: str, ids: Sequence[str] | None = None, **values: object) -> Iterator[Any]:
    import sqlalchemy

    query = sqlalchemy.text(statement).bindparams(**values)
    if ids is not None:
        if not ids:  # PostgreSQL would take an empty list for one of integers.
            return
        query = query.bindparams(sqlalchemy.bindparam("ids", list(ids), expanding=True))
    with store.ManagedSessionMaker() as session:
        yield from session.execute(query)


def model_inputs(store: Any, run_ids: Sequence[str]) -> dict[str, tuple[str, ...]]:
    statement = (
        "SELECT source_id, destination_id FROM inputs WHERE source_type = 'RUN_INPUT' "
        "AND destination_type = 'MODEL_INPUT' AND source_id IN :ids"
    )
    found: dict[str, tuple[str, ...]] = defaultdict(tuple)
    for run_id, model_id in _rows(store, statement, run_ids):
        found[run_id] += (model_id,)
    return found


def _has_links(store: Any) -> bool:
    """MLflow 3.1 cannot link a trace to a run, and has no table for that."""
    return hasattr(store, "link_traces_to_run")


def traced(store: Any, run_ids: Sequence[str]) -> set[str]:
    """Return the runs that have traces, whether made in the run or linked to it."""
    statements = [
        "SELECT DISTINCT m.value FROM trace_request_metadata m WHERE m.key = 'mlflow.sourceRun' AND m.value IN :ids"
    ]
    if _has_links(store):
        statements.append(
            "SELECT DISTINCT destination_id FROM entity_associations WHERE destination_id IN :ids"
        )
    return {run_id for statement in statements for [run_id] in _rows(store, statement, run_ids)}


def traces(store: Any, experiment: str, during: range | None, after: Trace | None, most: int) -> list[Trace]:
    """A page of an experiment's traces, newest first, that follows `after`."""
    import sqlalchemy
    from mlflow.store.tracking.dbmodels.models import SqlTraceInfo as Info

    # Newer schemas keep a trace's session in a column of its own.
    query = (
        sqlalchemy.select(sqlalchemy.text("*")).select_from(Info).where(Info.experiment_id == int(experiment))
    )
    if during:
        query = query.where(
            Info.timestamp_ms >= during.start // 1000, Info.timestamp_ms < during.stop // 1000
        )
    if after:
        time = after.time // 1000
        query = query.where(
            Info.timestamp_ms <= time, (Info.timestamp_ms < time) | (Info.request_id < after.id)
        )
    with store.ManagedSessionMaker() as session:
        rows = session.execute(
            query.order_by(Info.timestamp_ms.desc(), Info.request_id.desc()).limit(most)
        ).all()
    ids = [row.request_id for row in rows]
    metadata, tags = (_values(store, table, ids) for table in ("trace_request_metadata", "trace_tags"))
    for row in rows:
        if session_id := getattr(row, "session_id", None):
            metadata[row.request_id]["mlflow.trace.session"] = session_id
    return [
        Trace(
            name,
            experiment,
            from_millis(row.timestamp_ms),
            row.status != "IN_PROGRESS",
            metadata[name],
            tags[name],
        )
        for name, row in zip(ids, rows, strict=True)
    ]


def _values(store: Any, table: str, ids: Sequence[str]) -> dict[str, dict[str, str]]:
    found: dict[str, dict[str, str]] = defaultdict(dict)
    statement = f"SELECT t.request_id, t.key, t.value FROM {table} t WHERE t.request_id IN :ids"
    for trace_id, key, value in _rows(store, statement, ids):
        found[trace_id][key] = value
    return found


def links(store: Any, experiment: str) -> Iterator[tuple[str, str]]:
    """Each trace of the experiment that is linked to a run which is still there, with that run."""
    statement = (
        "SELECT a.source_id, a.destination_id FROM entity_associations a "
        "JOIN trace_info t ON t.request_id = a.source_id JOIN runs r ON r.run_uuid = a.destination_id "
        "WHERE t.experiment_id = :experiment ORDER BY a.created_time"
    )
    return _rows(store, statement, experiment=int(experiment)) if _has_links(store) else iter(())


def spans(store: Any, trace_ids: Sequence[str]) -> Iterator[tuple[str, str]]:
    return _rows(store, "SELECT trace_id, content FROM spans WHERE trace_id IN :ids", trace_ids)
