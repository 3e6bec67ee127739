"""Encodes a step's request and error. Recording and replaying share this code, so that equal requests match."""

import re
from hashlib import sha256

from tracebench.capsule.format import objects, payloads, sharing
from tracebench.capsule.format.steps import Kind
from tracebench.process import known_secrets
from tracebench.process.mode import Mode

_MODEL_VALUE_LIMIT = 1 << 20
_MEMORY_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def mask_step_name(kind: Kind, name: str) -> str:
    """A function's name holds no secret, but a statement or a URL may. A file's name may not be valid Unicode."""
    return name if kind == "step" else known_secrets.masked(name).encode(errors="backslashreplace").decode()


def encode_request(kind: Kind, request: object) -> bytes:
    """An argument that cannot be stored, such as a connection, is stored as its class name. A replay does not need it."""
    return encode_model_value(request) if kind == "model" else objects.encode(request, [])


def encode_replayed(value: object) -> bytes:
    """Encode an answer or a request as its recording did: `__file__` and the working folder were not in a mirror then."""
    return objects.encode_without(value, Mode.current().mirror_root)


def encode_model_value(value: object) -> bytes:
    """Encode a local model's input or output. A replay only compares these, so a digest will do for a large one."""
    try:
        data = objects.encode(value, [])
    except payloads.Unsupported:
        return payloads.encode(f"a {type(value).__name__} that was not kept")
    return data if len(data) <= _MODEL_VALUE_LIMIT else payloads.encode(f"sha256:{sha256(data).hexdigest()}")


def describe_error(error: BaseException) -> dict[str, str]:
    message = "" if sharing.repeats_too_many_items(error.args) else str(error)
    return {"raised": type(error).__name__, "message": _MEMORY_ADDRESS.sub("", message)}


def stream_or_error_answer(error: BaseException | None, items: list[object] | None) -> object:
    """Return the value that is stored as the answer of a model that streamed `items`, raised `error`, or did both."""
    if error is None:
        return items
    raised = {name: known_secrets.masked(text) for name, text in describe_error(error).items()}
    return raised if items is None else [*items, raised]


def encode_error(error: BaseException) -> bytes:
    """Encode an error's description for readers, with the exception that a replay raises."""
    try:
        return objects.encode({**describe_error(error), "exception": error}, [])
    except payloads.Unsupported:  # One of its attributes has a reference cycle.
        bare = type(error).__new__(type(error))
        bare.args = (describe_error(error)["message"],)
        return objects.encode({**describe_error(error), "exception": bare})
