"""Bulk SQL queries, for records that MLflow's store returns only one at a time, or slowly."""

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
    by_id: dict[str, tuple[str, ...]] = defaultdict(tuple)
    for run_id, model_id in _rows(store, statement, run_ids):
        by_id[run_id] += (model_id,)
    return by_id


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


def traces(store: Any, experiment: str, during: range | None, after: Trace | None, limit: int) -> list[Trace]:
    """Return the page of an experiment's traces that follows `after`, newest first."""
    import sqlalchemy
    from mlflow.store.tracking.dbmodels.models import SqlTraceInfo as Info

    # Select every column, since only newer schemas have one for a trace's session.
    query = sqlalchemy.select(sqlalchemy.text("*")).select_from(Info)
    query = query.where(Info.experiment_id == int(experiment))
    started = Info.timestamp_ms
    if during:
        query = query.where(started >= during.start // 1000, started < during.stop // 1000)
    if after:
        time = after.time // 1000
        query = query.where(started <= time, (started < time) | (Info.request_id < after.id))
    with store.ManagedSessionMaker() as session:
        rows = session.execute(query.order_by(started.desc(), Info.request_id.desc()).limit(limit)).all()
    ids = [row.request_id for row in rows]
    metadata, tags = (_key_values(store, table, ids) for table in ("trace_request_metadata", "trace_tags"))
    page = []
    for trace_id, row in zip(ids, rows, strict=True):
        if session_id := getattr(row, "session_id", None):
            metadata[trace_id]["mlflow.trace.session"] = session_id
        time, finished = from_millis(row.timestamp_ms), row.status != "IN_PROGRESS"
        page.append(Trace(trace_id, experiment, time, finished, metadata[trace_id], tags[trace_id]))
    return page


def _key_values(store: Any, table: str, ids: Sequence[str]) -> dict[str, dict[str, str]]:
    by_id: dict[str, dict[str, str]] = defaultdict(dict)
    statement = f"SELECT t.request_id, t.key, t.value FROM {table} t WHERE t.request_id IN :ids"
    for trace_id, key, value in _rows(store, statement, ids):
        by_id[trace_id][key] = value
    return by_id


def links(store: Any, experiment: str) -> Iterator[tuple[str, str]]:
    """Yield (trace, run) for each of the experiment's traces that is linked to an existing run."""
    statement = (
        "SELECT a.source_id, a.destination_id FROM entity_associations a "
        "JOIN trace_info t ON t.request_id = a.source_id JOIN runs r ON r.run_uuid = a.destination_id "
        "WHERE t.experiment_id = :experiment ORDER BY a.created_time"
    )
    return _rows(store, statement, experiment=int(experiment)) if _has_links(store) else iter(())


def spans(store: Any, trace_ids: Sequence[str]) -> Iterator[tuple[str, str]]:
    return _rows(store, "SELECT trace_id, content FROM spans WHERE trace_id IN :ids", trace_ids)
