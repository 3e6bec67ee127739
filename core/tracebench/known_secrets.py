"""The secrets that this process is known to hold, so that they are masked wherever they turn up, whatever their shape."""

import json
import os
from urllib.parse import quote

from tracebench.safe_text import MASK, has_signs_of_secrets, is_secret, mask_secrets

_SHORTEST = 8
_MOST_PASSING = 32
_lasting = {
    quote(MASK): quote(MASK).encode()
}  # In a replay the mask itself is the secret, and may be put in a URL.
_passing: dict[str, bytes] = {}
"""Each spelling of a secret, and how a payload would hold it."""


def remember(secret: str, is_passing: bool = False) -> None:
    """Of passing secrets, such as each user's own token, only the latest are remembered."""
    if len(secret) >= _SHORTEST and secret not in _lasting and secret not in _passing:
        known = _passing if is_passing else _lasting
        for spelling in (secret, quote(secret, safe="", errors="replace")):
            known[spelling] = json.dumps(spelling)[1:-1].encode() if spelling.isascii() else b""
        for oldest in list(_passing)[:-_MOST_PASSING]:
            _passing.pop(oldest, None)


def is_secret_variable(name: str, value: str) -> bool:
    """`PWD`, and a variable that names the file of a secret, hold only a path."""
    return is_secret(name, value) and not (value.startswith("/") and os.path.exists(value))


def remember_environment() -> None:
    for name, value in list(os.environ.items()):
        if is_secret_variable(name, value):
            remember(value)


def may_hold_secret(data: bytes) -> bool:
    return has_signs_of_secrets(data) or any(
        each in data or spelling.encode(errors="replace") in data
        for spelling, each in (*_lasting.items(), *_passing.items())
    )


def without_known(text: str) -> str:
    for secret in sorted((*_lasting, *_passing), key=len, reverse=True):
        text = text.replace(secret, MASK)
    return text


def masked(text: str) -> str:
    return mask_secrets(without_known(text))
