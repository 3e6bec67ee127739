"""Open a backend for a tracking URI, without letting MLflow create, migrate or wait for anything."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from tracebench.adapter.trackers import AccessOptions
from tracebench.errors import BadInput, Unreachable, import_extra
from tracebench.text.safe_text import mask_secrets, shorten
from tracebench_mlflow.backends import databases
from tracebench_mlflow.backends.artifact_paths import local_path
from tracebench_mlflow.backends.databases import CheckedStore
from tracebench_mlflow.backends.folder import FolderBackend
from tracebench_mlflow.backends.interface import ListingBackend
from tracebench_mlflow.backends.workspaces import in_workspace, split_workspace, with_workspace

_FIRST_REPLY_SECONDS = 4
_NETWORK_ERROR = re.compile("Connection refused|timed out|Failed to resolve|certificate verify failed")
_OWN_PROCESS_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "0",
}
_PATIENT_DEFAULTS = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "5", "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1"}


def address_of(uri: str) -> str:
    """Return the store's URI, absolute and without its password."""
    if (path := local_path(uri)) is not None:
        return os.path.abspath(path)
    file = databases.sqlite_file(uri)
    return databases.sqlite_uri(file) if file else mask_secrets(uri).replace(":***@", "@")


def connect(uri: str, access: AccessOptions, in_job: bool = False) -> ListingBackend:
    """Open a backend. `in_job` skips the schema and path checks, since the job already logs to this store."""
    uri = with_workspace(uri.strip())
    if access.own_process:
        for name, value in (_OWN_PROCESS_DEFAULTS | (_PATIENT_DEFAULTS if access.many_runs else {})).items():
            os.environ.setdefault(name, value)
    if (path := local_path(uri)) is not None:
        if not databases.is_sqlite_file(path := os.path.expanduser(path)):
            return _open_folder(Path(path))
        uri = databases.sqlite_uri(path)
    checked = CheckedStore(uri) if in_job and not uri.startswith("http") else _check(uri, access)
    from tracebench_mlflow.backends.client import ClientBackend

    registry = partial(_check_registry, uri, checked, access)
    file = databases.sqlite_file(uri)
    return ClientBackend(checked, address_of(uri), registry, file.parent if file else None, in_job)


def _check_registry(uri: str, tracking: CheckedStore, access: AccessOptions) -> CheckedStore:
    other = with_workspace(registry_of(uri))
    if local_path(other) is not None:
        raise Unreachable("MLFLOW_REGISTRY_URI names a folder, which is read only as a tracking store")
    if other.startswith(("databricks-uc", "uc:")):
        _require_escaped_password(other.removeprefix("uc:"))
        return CheckedStore(other)
    return tracking if other == uri else _check(other, replace(access, write=False))


@contextmanager
def safe_client_uris(uri: str, access: AccessOptions) -> Iterator[tuple[str, str]]:
    """Yield a tracking and a registry URI that MLflow's own client can open without migrating them."""
    backend = connect(uri, access)
    if isinstance(backend, FolderBackend):
        yield uri, uri
        return
    uri = with_workspace(uri.strip()) if local_path(uri) is None else backend.address
    tracking = _check(uri, access)
    registry = _check_registry(uri, tracking, access)
    if tracking.engine or registry.engine:
        raise BadInput(
            "fetching a model would migrate this database of another MLflow version: go through its server"
        )
    server, workspace = split_workspace(tracking.uri)
    with in_workspace(workspace):
        yield server, split_workspace(registry.uri)[0]


def registry_of(uri: str) -> str:
    """Return the registry that MLflow would use with this tracking URI. On Databricks that is Unity Catalog."""
    is_databricks = uri.partition(":")[0] == "databricks"
    default = uri.replace("databricks", "databricks-uc", 1) if is_databricks else uri
    return os.environ.get("MLFLOW_REGISTRY_URI") or default


def _open_folder(folder: Path) -> ListingBackend:
    if not os.path.isdir(folder):
        raise BadInput(f"the tracking store {folder} does not exist")
    for candidate in (folder, folder / "mlruns"):
        if any(candidate.glob("*/meta.yaml")) or any(candidate.glob("*/*/meta.yaml")):
            if any(candidate.glob("*/params")) or (candidate / "mlruns").is_dir():
                continue  # One level too deep, or too high.
            return FolderBackend(candidate)
    raise BadInput(f"{folder} is not an mlruns folder: it holds no experiment")


def _require_escaped_password(uri: str) -> None:
    """Refuse a password with unescaped delimiters.

    Libraries would split it in the wrong place, and print part of it as a host name.
    """
    login = re.match(r"(?:[^:]*:/+|(?![^:]*:/))[^:/]*:(.*)@", uri, re.DOTALL)
    delimiter = r"[\s/?#]" if uri.startswith("http") else r"[\s/@]"
    if login and (re.search(delimiter, login[1]) or "://" not in uri):
        raise BadInput("the tracking URI is malformed: check its ://, and percent-encode its password")


def _check(uri: str, access: AccessOptions) -> CheckedStore:
    if not uri.startswith("sqlite"):
        _require_escaped_password(uri)
    scheme = re.split(r"[:+]", uri)[0].lower()
    if scheme in ("databricks-uc", "uc"):
        raise BadInput(f"'{uri}' is a registry, and holds no runs: set it as MLFLOW_REGISTRY_URI")
    if scheme not in ("http", "https", "databricks", *databases.SCHEMES):
        raise BadInput(
            f"'{uri}' is not a tracking URI: use sqlite:///FILE, postgresql://…, http://… or a folder"
        )
    if scheme == "sqlite":
        databases.require_sqlite_file(uri)
    import_extra("mlflow", "mlflow", f"reading {mask_secrets(uri)}")
    if access.own_process:
        for library in ("mlflow", "urllib3", "alembic"):  # They log URIs whole, with their passwords.
            logging.getLogger(library).setLevel(logging.CRITICAL)
        # Older MLflow resets these levels when it opens a database. It leaves filters alone.
        for logger in ("alembic.runtime.migration", "mlflow.store.db.utils"):
            logging.getLogger(logger).addFilter(_drop_record)
    if scheme in databases.SCHEMES:
        return databases.check(uri, access.write)
    if scheme != "databricks":
        _ping_server(split_workspace(uri)[0], access)
    return CheckedStore(uri)


def _drop_record(_: logging.LogRecord) -> bool:
    return False


def _ping_server(uri: str, access: AccessOptions) -> None:
    """Check quickly that an MLflow server answers. MLflow would retry a closed port for four minutes."""
    from mlflow.utils.credentials import get_default_host_creds
    from mlflow.utils.rest_utils import http_request

    try:
        parts = urlsplit(uri)
        host = f"{parts.hostname}:{parts.port}" if parts.port else parts.hostname
    except ValueError:
        host = None
    if not host:
        raise BadInput(f"'{uri}' is not a server's address: write it as http://HOST:PORT")
    timeout = os.environ.get("MLFLOW_HTTP_REQUEST_TIMEOUT", "")
    try:
        reply = http_request(
            get_default_host_creds(uri),
            "/api/2.0/mlflow/experiments/get?experiment_id=0",
            "GET",
            max_retries=0,
            raise_on_status=False,
            timeout=int(timeout) if timeout.isdigit() else _FIRST_REPLY_SECONDS,
        )
    except Exception as error:
        cause = known[0] if (known := _NETWORK_ERROR.search(str(error))) else shorten(str(error), 200)
        raise Unreachable(f"cannot reach {host}: {cause}") from error
    if reply.status_code in (200, 404) and not reply.text.lstrip().startswith("{"):
        raise BadInput(f"{uri} answers, but not as an MLflow server")
    if access.own_process:
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
