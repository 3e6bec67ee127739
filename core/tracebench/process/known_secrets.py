"""Remembers the secret values that this process uses, and masks them wherever they appear, whatever their shape."""

import json
import os
import re
from urllib.parse import quote

from tracebench.process.session import SessionState
from tracebench.text.safe_text import MASK, has_signs_of_secrets, is_secret, mask_secrets

_MIN_LENGTH = 8
_MAX_TRANSIENT = 32
_UTF_16 = {b"\xff\xfe": "utf-16-le", b"\xfe\xff": "utf-16-be"}
_ASSIGNMENT = re.compile(r"""\b([\w.-]{1,80}+)["']?[ \t]*+[=:][ \t]*+["']?([^\s"',]+)""")


class _Secrets(SessionState):
    """The remembered secrets, oldest first."""

    def __init__(self) -> None:
        # In a replay the mask takes a secret's place, and the code may put it into a URL.
        self.permanent = dict.fromkeys((quote(MASK), quote(quote(MASK))))
        self.transient: dict[str, None] = {}
        self.encoded = set(self.permanent)
        """Each secret's bytes in a payload, plain and JSON-escaped, as Latin-1 strings."""


def remember(secret: str, is_transient: bool = False) -> None:
    """Mask `secret` from now on. Of transient secrets, such as per-user tokens, only the newest are kept."""
    known = _Secrets.current()
    if len(secret) < _MIN_LENGTH or secret in known.permanent or secret in known.transient:
        return
    group = known.transient if is_transient else known.permanent
    group.update(dict.fromkeys((secret, quote(secret, safe="", errors="replace"))))
    for oldest in list(known.transient)[:-_MAX_TRANSIENT]:
        known.transient.pop(oldest, None)
    known.encoded = {
        text.encode(errors="replace").decode("latin-1")
        for each in (*known.permanent, *known.transient)
        for text in (each, json.dumps(each, ensure_ascii=False)[1:-1])
    }


def is_secret_variable(name: str, value: str) -> bool:
    """Return whether a variable holds a secret. A path, such as `PWD` or the name of a key file, is not one."""
    return is_secret(name, value) and not (value.startswith("/") and os.path.exists(value))


def remember_environment() -> None:
    for name, value in list(os.environ.items()):
        if is_secret_variable(name, value):
            remember(value)


def may_hold_secret(data: bytes) -> bool:
    text = data.decode("latin-1")  # Searching a string is several times quicker than searching bytes.
    return has_signs_of_secrets(text) or any(map(text.__contains__, _Secrets.current().encoded))


def mask_known(text: str) -> str:
    known = _Secrets.current()
    for secret in sorted((*known.permanent, *known.transient), key=len, reverse=True):
        text = text.replace(secret, MASK)
    return text


def masked(text: str) -> str:
    """Mask the remembered secrets, and any text that looks like a credential."""
    return mask_secrets(mask_known(text))


def masked_file(data: bytes, path: str, is_transient: bool = False) -> bytes:
    """Mask the secrets in a text file, keeping its encoding. Return a binary file unchanged."""
    if data[:2] in _UTF_16:
        encoding, errors, is_binary = _UTF_16[data[:2]], "surrogatepass", len(data) % 2 == 1
    else:
        encoding, errors, is_binary = "utf-8", "surrogateescape", b"\0" in data
    if is_binary:
        return data
    text = data.decode(encoding, errors)
    if not may_hold_secret(text.encode(errors="replace")):
        return data
    for name, value in _ASSIGNMENT.findall(text):
        if is_secret_variable(name, value):
            remember(value, is_transient)
    clean = masked(text)
    if path.endswith((".yaml", ".yml")):  # A bare `***` is not valid YAML, so quote it.
        clean = re.sub(r"(?m)([:-] )\*\*\*(?=\s*(?:#.*)?$)", r"\1'***'", clean)
    return clean.encode(encoding, errors)
