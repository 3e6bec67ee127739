"""Translate MLflow's errors into `Unreachable`, with a message that says what to do."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from tracebench.errors import Unreachable
from tracebench.store import dependencies
from tracebench.text.safe_text import mask_secrets, shorten
from tracebench_mlflow.backends.workspaces import in_workspace, split_workspace

_T = TypeVar("_T")
_NEEDS_READ = "this user may not read that, or it is not there"


@contextmanager
def mlflow_request(uri: str, workspace: str | None = None, if_denied: str = _NEEDS_READ) -> Iterator[None]:
    """Make requests in the URI's workspace, and raise any error as `Unreachable`."""
    with in_workspace(workspace or split_workspace(uri)[1]):
        try:
            yield
        except Exception as error:
            dependencies.saw_volatile()  # The next audit may get an answer.
            raise Unreachable(f"{mask_secrets(uri)} {_describe(error, if_denied)}") from error


def none_if_absent(uri: str, request: Callable[[], _T]) -> _T | None:
    from mlflow.exceptions import MlflowException

    with mlflow_request(uri):
        try:
            return request()
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
    return None


def _describe(error: Exception, if_denied: str) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    code = getattr(error, "error_code", None)
    if status == 401 or code in ("UNAUTHENTICATED", "CUSTOMER_UNAUTHORIZED"):
        return (
            "refused the login (401): set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, "
            "or MLFLOW_TRACKING_TOKEN"
        )
    if status == 403 or code == "PERMISSION_DENIED":
        return f"denied the request (403): {if_denied}"
    # A presigned URL's query is a credential.
    return "did not answer: " + shorten(re.sub(r"\?\S*(?i:signature|sig=)\S*", "", str(error)), 240)
