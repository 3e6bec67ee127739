"""How a step's request and error are encoded. A recording and a replay must do it alike, or nothing would match."""

import re
from hashlib import sha256

from tracebench.capsule.format import objects, payloads
from tracebench.capsule.format.steps import Kind, Use
from tracebench.process import known_secrets
from tracebench.steps.tape import StepRequest

_MODEL_VALUE_LIMIT = 1 << 20
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def encoded_request(kind: Kind, ask: StepRequest) -> tuple[str, bytes, str, Use]:
    """An error that it raises has the step's name as `step`."""
    name = ask.name if kind == "step" else known_secrets.masked(ask.name)
    try:
        request = (model_value if kind == "model" else _lenient)(ask.request)
    except Exception as error:
        vars(error)["step"] = name
        raise
    return name, request, ask.where, ask.use


def _lenient(value: object) -> bytes:
    """A connection or a client among a step's arguments is noted by its class. The step's answer does not need it."""
    return objects.encode(value, [])


def model_value(value: object) -> bytes:
    """A model is run again, so what it was given and gave is only compared. A digest will do for a large value."""
    try:
        data = objects.encode(value, [])
    except payloads.Unsupported:
        return payloads.encode(f"a {type(value).__name__} that was not kept")
    return data if len(data) <= _MODEL_VALUE_LIMIT else payloads.encode(f"sha256:{sha256(data).hexdigest()}")


def described_error(error: BaseException) -> dict[str, str]:
    return {"raised": type(error).__name__, "message": _ADDRESS.sub("", str(error))}


def whole_answer(error: BaseException | None, items: list[object] | None) -> object:
    """What stands for the answer of a model that streamed these items, or raised, or both."""
    if error is None:
        return items
    raised = {name: known_secrets.masked(text) for name, text in described_error(error).items()}
    return raised if items is None else [*items, raised]


def encoded_error(error: BaseException) -> bytes:
    """The error as it is shown, and the exception that a replay raises."""
    try:
        return objects.encode({**described_error(error), "exception": error}, [])
    except payloads.Unsupported:  # It holds something that holds itself.
        bare = type(error).__new__(type(error))
        bare.args = (str(error),)
        return objects.encode({**described_error(error), "exception": bare})
