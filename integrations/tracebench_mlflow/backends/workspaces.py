"""Keep a server's workspace in its address, as http://HOST?workspace=NAME, so that a run can be found again."""

import os
import sys
from contextlib import AbstractContextManager, nullcontext

from tracebench.errors import BadInput

_MARK = "?workspace="


def split_workspace(address: str) -> tuple[str, str | None]:
    server, _, workspace = address.partition(_MARK) if address.startswith("http") else (address, "", "")
    return server, workspace or None


def with_workspace(uri: str) -> str:
    """Add the workspace that MLflow would use now, if the URI is a server's and names none."""
    context = sys.modules.get("mlflow.utils.workspace_context")
    active = context.get_request_workspace() if context else os.environ.get("MLFLOW_WORKSPACE", "").strip()
    if not uri.startswith("http") or _MARK in uri or not active:
        return uri
    return uri.rstrip("/") + _MARK + active


def in_workspace(workspace: str | None) -> AbstractContextManager[object]:
    """Send this thread's requests to a workspace. The job's other threads keep their own."""
    if workspace is None:
        return nullcontext()
    try:
        from mlflow.utils.workspace_context import ServerWorkspaceContext
    except ImportError:
        raise BadInput(f"the installed MLflow is too old to open the workspace {workspace}") from None
    return ServerWorkspaceContext(workspace)  # type: ignore[no-any-return]
