"""The secrets that this process is known to hold, so that they are masked wherever they turn up, whatever their shape."""

import json
import os
import re
from urllib.parse import quote

from tracebench.text.safe_text import MASK, has_signs_of_secrets, is_secret, mask_secrets

_SHORTEST = 8
_MOST_PASSING = 32
_UTF_16 = {b"\xff\xfe": "utf-16-le", b"\xfe\xff": "utf-16-be"}
_ASSIGNED = re.compile(r"""\b([\w.-]{1,80})["']?[ \t]*[=:][ \t]*["']?([^\s"',]+)""")
_lasting: dict[str, None] = {}
_passing: dict[str, None] = {}
_spellings: list[str] = []
"""How a payload would hold each secret."""


def remember(secret: str, is_passing: bool = False) -> None:
    """Of passing secrets, such as each user's own token, only the latest are remembered."""
    if len(secret) >= _SHORTEST and secret not in _lasting and secret not in _passing:
        (_passing if is_passing else _lasting).update(
            dict.fromkeys((secret, quote(secret, safe="", errors="replace")))
        )
        for oldest in list(_passing)[:-_MOST_PASSING]:
            _passing.pop(oldest, None)
        texts = (
            each
            for known in (*_lasting, *_passing)
            for each in (known, json.dumps(known, ensure_ascii=False)[1:-1])
        )
        _spellings[:] = {each.encode(errors="replace").decode("latin-1") for each in texts}


remember(quote(MASK))  # In a replay the mask stands for the secret, and may be put into a URL.


def is_secret_variable(name: str, value: str) -> bool:
    """`PWD`, and a variable that names the file of a secret, hold only a path."""
    return is_secret(name, value) and not (value.startswith("/") and os.path.exists(value))


def remember_environment() -> None:
    for name, value in list(os.environ.items()):
        if is_secret_variable(name, value):
            remember(value)


def may_hold_secret(data: bytes) -> bool:
    text = data.decode("latin-1")  # Searching a text is several times quicker than searching bytes.
    return has_signs_of_secrets(text) or any(map(text.__contains__, _spellings))


def without_known(text: str) -> str:
    for secret in sorted((*_lasting, *_passing), key=len, reverse=True):
        text = text.replace(secret, MASK)
    return text


def masked(text: str) -> str:
    return mask_secrets(without_known(text))


def masked_file(data: bytes, path: str, is_passing: bool = False) -> bytes:
    """A text file with its secrets masked, in the encoding that it had. Any other file stays as it is."""
    encoding, errors = (
        _UTF_16.get(data[:2], "utf-8"),
        "surrogatepass" if data[:2] in _UTF_16 else "surrogateescape",
    )
    if len(data) % 2 if data[:2] in _UTF_16 else b"\0" in data:
        return data
    text = data.decode(encoding, errors)
    if not may_hold_secret(text.encode(errors="replace")):
        return data
    for name, value in _ASSIGNED.findall(text):
        if is_secret_variable(name, value):
            remember(value, is_passing)
    clean = masked(text)
    if path.endswith((".yaml", ".yml")):  # It must still parse, and there a bare `***` would not.
        clean = re.sub(r"(?m)([:-] )\*\*\*(?=\s*(?:#.*)?$)", r"\1'***'", clean)
    return clean.encode(encoding, errors)
