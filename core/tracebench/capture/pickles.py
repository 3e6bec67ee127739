"""Pickles a model that its library's own safe format cannot hold. A pickle replays only with `--trust-code`."""

import pickletools
from importlib import import_module
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

from tracebench.errors import BadInput
from tracebench.text.safe_text import is_secret, mask_secrets

_BOOKKEEPING = ("MEMOIZE", "FRAME")


def cloudpickle() -> Any:
    """Return the module, or joblib's copy of it."""
    return import_module("cloudpickle" if find_spec("cloudpickle") else "joblib.externals.cloudpickle")


def pickled(model: object) -> bytes:
    return without_secret(cloudpickle().dumps(model))


def without_secret(data: bytes) -> bytes:
    """A pickle copies the attributes and the globals that a model uses, so one that holds a secret is refused."""
    values = (value for step, value, _ in pickletools.genops(data) if step.name not in _BOOKKEEPING)
    for before, text in pairwise(values):
        if (
            isinstance(text, str)
            and text
            and (mask_secrets(text) != text or (isinstance(before, str) and is_secret(before, text)))
        ):
            raise BadInput("holds what may be a secret, so it was not stored")
    return data
