"""Check a database before MLflow opens it, since MLflow creates or migrates a schema that it does not recognise."""

import importlib
import os
import re
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from tracebench.errors import BadInput, Unreachable, import_extra
from tracebench.text.safe_text import shorten

SCHEMES = ("sqlite", "postgresql", "mysql", "mssql")
_CONNECT_SECONDS = 3
_MAGIC = b"SQLite format 3\0"


class CheckedStore(NamedTuple):
    """A store that MLflow can open without changing it."""

    uri: str
    engine: Any = None
    """Set for a database of another MLflow version. Open that through this engine, never by its URI."""


def _header(path: str | Path) -> bytes:
    with open(path, "rb") as stream:
        return stream.read(20)


def is_sqlite_file(path: str | Path) -> bool:
    return os.path.isfile(path) and _header(path).startswith(_MAGIC)


def sqlite_uri(file: str | Path) -> str:
    return "sqlite:///" + str(file).replace("%", "%25").replace("?", "%3F")


def _decodes_paths() -> bool:
    """Return whether SQLAlchemy percent-decodes SQLite paths, as it does from 2.1 on."""
    from sqlalchemy.engine import make_url

    return bool(make_url("sqlite:///%41").database == "A")


def sqlite_file(uri: str) -> Path | None:
    match = re.match(r"sqlite(?:\+\w+)?:///(?:file:)?([^?]+)", uri)
    if not match:
        return None
    path = match[1] if os.path.exists(match[1]) else unquote(match[1])
    return Path(path).expanduser().resolve()


def require_sqlite_file(uri: str) -> Path:
    file = sqlite_file(uri)
    if file is None:
        raise BadInput(f"'{uri}' is mistyped: write sqlite:///relative.db or sqlite:////absolute.db")
    if not os.path.exists(file):
        raise BadInput(f"the database {file} does not exist (an absolute path takes four slashes)")
    if not is_sqlite_file(file):
        raise BadInput(f"{file} is not a SQLite database")
    return file


def _read_only_uri(file: Path) -> str:
    # Slashes are encoded too, so that MLflow sees no folder to create. SQLite decodes them.
    encoded = quote(str(file), safe="")
    uri = f"sqlite:///file:{quote(encoded) if _decodes_paths() else encoded}?mode=ro&uri=true"
    is_idle_wal = _header(file)[18:19] == b"\2" and not Path(f"{file}-wal").exists()
    return f"{uri}&immutable=1" if is_idle_wal else uri  # Else a reader leaves -wal and -shm files.


def check(uri: str, write: bool) -> CheckedStore:
    sqlalchemy = import_extra("sqlalchemy", "mlflow", "reading a database")
    import_extra("alembic", "mlflow", "reading a database")
    file = require_sqlite_file(uri) if uri.startswith("sqlite") else None
    timeout = {"connect_timeout": _CONNECT_SECONDS} if uri.startswith(("postgresql", "mysql")) else {}
    try:
        engine = sqlalchemy.create_engine(_read_only_uri(file) if file else uri, connect_args=timeout)
    except ImportError as error:
        raise BadInput(f"the driver for {uri} is not installed: pip install {error.name}") from None
    except (sqlalchemy.exc.ArgumentError, ValueError):
        raise BadInput(f"'{uri}' is not a database URI: write it as postgresql://USER@HOST:PORT/DB") from None
    try:
        with engine.connect() as connection:
            missing = _check_schema(connection, str(file or uri), write)
    except sqlalchemy.exc.DBAPIError as error:
        cause = shorten(str(error.orig).splitlines()[0], 200)
        is_mistyped = re.search(r"database .* does not exist|Unknown database|malformed", cause)
        raise (BadInput if is_mistyped else Unreachable)(f"cannot open {file or uri}: {cause}") from None
    except ImportError as error:
        raise BadInput(f"the installed MLflow does not work with the installed SQLAlchemy: {error}") from None
    finally:
        engine.dispose()
    if missing is not None:
        from tracebench_mlflow.backends.other_schemas import adapt_queries

        adapt_queries(engine, missing)
        return CheckedStore(uri, engine)
    if file is None:
        return CheckedStore(uri)
    if not write:
        return CheckedStore(_read_only_uri(file))
    return CheckedStore(sqlite_uri(file) if _decodes_paths() else f"sqlite:///{file}")


@cache
def _migrations() -> Any:
    """Load the installed MLflow's migrations once, since that runs each of their files."""
    import mlflow
    from alembic.script import ScriptDirectory

    return ScriptDirectory(str(Path(mlflow.__file__).parent / "store" / "db_migrations"))


def _check_schema(connection: Any, name: str, write: bool) -> dict[str, list[Any]] | None:
    """Return None for the installed MLflow's schema. For another that can be read, return the columns it lacks."""
    import mlflow
    import sqlalchemy
    from mlflow.store.db.base_sql_model import Base

    from tracebench_mlflow.backends.other_schemas import LATER_TABLES, NEEDED_TABLES, missing_columns

    for store in ("tracking", "model_registry"):  # Importing them fills Base with the tables that they need.
        importlib.import_module(f"mlflow.store.{store}.sqlalchemy_store")

    tables = set(sqlalchemy.inspect(connection).get_table_names())
    if not {"alembic_version", "runs", "experiments"} <= tables:
        raise BadInput(f"{name} is not an MLflow database")
    version = connection.execute(sqlalchemy.text("SELECT version_num FROM alembic_version")).scalar()
    migrations = _migrations()
    expected = migrations.get_current_head()
    if version == expected:
        if absent := sorted(set(Base.metadata.tables) - tables):
            raise BadInput(f"{name} has schema {version} but lacks its table {absent[0]}")
        return None
    is_older = any(each.revision == version for each in migrations.walk_revisions())
    missing = missing_columns(connection)
    # A column that an older schema lacks did not exist yet. In a newer one its data has moved, and would be missed.
    needed = NEEDED_TABLES if is_older else (*NEEDED_TABLES, *LATER_TABLES)
    gone = [each for each in needed if each not in tables or (each in missing and not is_older)]
    if gone or write:
        why = "It can be read, but not written"
        if gone:
            why = f"Its table {gone[0]} differs too much to be read"
        raise BadInput(
            f"{name} has {'the older' if is_older else 'the newer or unknown'} schema {version}, and MLflow "
            f"{mlflow.__version__} has {expected}. {why}: install the MLflow that wrote it, or go through its server"
        )
    return missing
