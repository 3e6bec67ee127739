"""The versions of each stored format that can be read.

A format is named `tracebench/NAME/vN`, and is listed as a `Literal` of its versions, oldest first. Writers use the
last one. No version ever leaves a list: each has a sample in `tests/frozen`.
"""

from typing import Any, Literal, get_args

from tracebench.text.safe_text import shorten

CAPSULE = Literal["tracebench/capsule/v1", "tracebench/capsule/v2", "tracebench/capsule/v3"]
TOMBSTONE = Literal["tracebench/tombstone/v1"]
VERDICT = Literal["tracebench/verdict/v1", "tracebench/verdict/v2", "tracebench/verdict/v3"]
UNSIGNED_EXPORT = Literal["tracebench/export/v1"]
EXPORT = Literal["tracebench/export/v2"]
MLFLOW_CALL = Literal["tracebench/mlflow-call/v1", "tracebench/mlflow-call/v2"]
RUNTIME = Literal["tracebench/runtime/v1", "tracebench/runtime/v2"]
CODE = Literal["tracebench/code/v1"]
APPLICATION = Literal["tracebench/application/v1", "tracebench/application/v2"]
SERVER = Literal["tracebench/server/v1"]
MODEL_CALL = Literal["tracebench/model-call/v1"]
TORCH_CALL = Literal["tracebench/torch-call/v1", "tracebench/torch-call/v2"]
TORCH_MODEL = Literal["tracebench/torch-model/v1", "tracebench/torch-model/v2"]
TORCH_RUNTIME = Literal["tracebench/torch-runtime/v1"]


def newest(versions: object) -> Any:
    """Return the version that writers use."""
    return get_args(versions)[-1]


def why_unreadable(document: object, versions: object) -> str | None:
    """Explain why a document's `schema` is not among `versions`. Return None if it is."""
    schema, known = document.get("schema") if isinstance(document, dict) else None, get_args(versions)
    if schema in known:
        return None
    is_other_version = str(schema).rpartition("/")[0] == known[0].rpartition("/")[0]
    advice = "; it needs a newer TraceBench" if is_other_version else ""
    return f"its format is {shorten(str(schema))}, not {' or '.join(known)}{advice}"
