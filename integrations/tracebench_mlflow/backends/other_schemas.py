"""Read a database that another version of MLflow wrote. MLflow's stores would refuse it, or migrate it."""

import re
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import sqlalchemy
from mlflow import environment_variables
from mlflow.store.db.base_sql_model import Base
from mlflow.store.db.utils import _get_managed_session_maker
from sqlalchemy.orm import sessionmaker

NEEDED_TABLES = (
    *("experiments", "runs", "params", "tags", "latest_metrics", "inputs", "datasets", "logged_models"),
    *("trace_info", "trace_tags", "trace_request_metadata"),
    *("registered_models", "registered_model_aliases", "model_versions", "model_version_tags"),
)
"""The tables that hold evidence. MLflow 3.1 has them all."""
LATER_TABLES = ("spans", "entity_associations")
"""These hold evidence too. In an older schema that lacks them, they are read as empty."""


def missing_columns(connection: Any) -> dict[str, list[Any]]:
    """Return the columns that the installed MLflow knows and the database lacks, by table."""
    present = {
        table: {column["name"] for column in columns}
        for (_, table), columns in sqlalchemy.inspect(connection).get_multi_columns().items()
    }
    return {
        name: missing
        for name, table in Base.metadata.tables.items()
        if (missing := [column for column in table.columns if column.name not in present.get(name, ())])
    }


def _padded_table(engine: Any, name: str, missing: list[Any]) -> str:
    """Return a common table expression that pads a table's missing columns with their defaults."""
    added = (
        sqlalchemy.cast(sqlalchemy.literal(_default(each)), each.type).label(each.name) for each in missing
    )
    if len(missing) == len(Base.metadata.tables[name].columns):
        query = sqlalchemy.select(*added).where(sqlalchemy.false())
    else:
        table = sqlalchemy.table(name, schema=engine.dialect.default_schema_name)
        query = sqlalchemy.select(sqlalchemy.text("*"), *added).select_from(table)
    return f"{name} AS ({query.compile(engine, compile_kwargs={'literal_binds': True})})"


def _default(column: Any) -> object:
    return column.default.arg if column.default is not None and column.default.is_scalar else None


def adapt_queries(engine: Any, missing: Mapping[str, list[Any]]) -> None:
    """Make an engine read-only, and give its queries the columns that the installed MLflow expects.

    A common table expression hides the table of the same name, and leaves nothing behind in the database.
    """
    padded = {name: _padded_table(engine, name, columns) for name, columns in missing.items()}

    def adapted(_: Any, __: Any, statement: str, values: Any, *rest: Any) -> tuple[str, Any]:
        verb, _, body = statement.lstrip().partition(" ")
        if verb not in ("SELECT", "WITH", "PRAGMA"):
            raise PermissionError("a database of another MLflow version is read-only")
        used = [padded[name] for name in sorted(padded.keys() & re.findall(r"\w+", statement))]
        if not used:
            return statement, values
        return f"WITH {', '.join(used)}" + (f", {body}" if verb == "WITH" else f" {statement}"), values

    sqlalchemy.event.listen(engine, "before_cursor_execute", adapted, retval=True)


def open_store(kind: str, engine: Any) -> Any:
    """Make the `tracking` or `model_registry` store without its constructor, which migrates."""
    in_workspaces = getattr(environment_variables, "MLFLOW_ENABLE_WORKSPACES", None)
    if in_workspaces and in_workspaces.get():
        cls = import_module(f"mlflow.store.{kind}.sqlalchemy_workspace_store").WorkspaceAwareSqlAlchemyStore
    else:
        cls = import_module(f"mlflow.store.{kind}.sqlalchemy_store").SqlAlchemyStore
    store = cls.__new__(cls)
    store.engine, store.read_engine, store.db_type = engine, None, engine.dialect.name
    store.db_uri, store.artifact_root_uri, store._async_logging_queue = str(engine.url), None, None
    store._workspace_provider = store._workspace_store_uri = None
    store.ManagedSessionMaker = _get_managed_session_maker(sessionmaker(bind=engine), store.db_type)
    if hasattr(store, "_initialize_store_state"):  # It refuses to mix the rows of several workspaces.
        store._initialize_store_state()
    return store
