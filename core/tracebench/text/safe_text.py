"""Masks secrets in text that is printed or stored, and escapes characters that a terminal would obey."""

import re
import unicodedata
from collections.abc import Callable
from functools import lru_cache, wraps
from os.path import commonprefix
from typing import TypeVar

from tracebench.text.secret_shapes import MASK as MASK
from tracebench.text.secret_shapes import SECRET_WORD, mask_shapes

_MAX_CACHED_LENGTH = 400
_T = TypeVar("_T")

_NAME_ENDING = 32
"""Only this many characters at the end of a name can make it a secret's."""
_SECRET_NAME = re.compile(rf"(?:{SECRET_WORD}|^token)$", re.IGNORECASE)
_SIGNS = (
    *("pass", "pw", "secret", "key", "credential", "auth", "bearer", "sig=", "signature="),
    *("sk-", "sk_", "hf_", "ghp_", "gho_", "ghu_", "ghs_", "ghr_", "glpat"),
    *("xox", "dapi", "akia", "aiza", "eyj"),
)
_TOKEN, _URL = re.compile(r"token(?!s|iz)"), re.compile(r"://\S+")
"""Lower-cased text has nothing to mask unless it has one of `_SIGNS`, a `_TOKEN`, or a `_URL` with an @ in it."""
_KEY_NAME = re.compile(r"(?:^|[_.-])(?:key|token|auth|pass|secret)$", re.IGNORECASE)
_AUTH_SHAPE = re.compile(r"(?![a-z_]*$)\S{8,}")
_KEY_SHAPE = re.compile(r"(?=\D*\d)[\w.~+/=-]{12,}")
_UNPRINTABLE = {"Cc", "Cf", "Cs", "Zl", "Zp"}


def _cached_if_short(function: Callable[[str], _T]) -> Callable[[str], _T]:
    """Cache a function's results for short texts, which a fleet's runs often repeat."""
    cached = lru_cache(4096)(function)
    return wraps(function)(lambda text: cached(text) if len(text) <= _MAX_CACHED_LENGTH else function(text))


@_cached_if_short
def is_secret_name(name: str) -> bool:
    return _SECRET_NAME.search(name[-_NAME_ENDING:]) is not None


def is_secret(name: str, value: str) -> bool:
    """Return whether a named value in a model's data is a credential.

    This is stricter than `is_secret_name`, since masking an ordinary value would change the model's answers.
    `prior_authorization`, for example, is a business term.
    """
    is_business_term = name.lower().endswith(("authorization", "credential", "credentials")) and re.fullmatch(
        r"[A-Za-z_ -]{0,30}", value
    )
    if name == "token" and re.fullmatch(r"\D{0,15}", value):  # A word from a tokenizer or tagger.
        return False
    shape = _AUTH_SHAPE if name.lower().endswith("auth") else _KEY_SHAPE
    is_key = _KEY_NAME.search(name[-_NAME_ENDING:]) and shape.fullmatch(
        value
    )  # `SORT_KEY = "name"` is no secret.
    return bool(is_key or (value and is_secret_name(name) and not is_business_term))


def has_signs_of_secrets(text: str) -> bool:
    """Rule out most text quickly, before the slow patterns run."""
    lower = text.lower()
    for sign in _SIGNS:
        if sign in lower:
            return True
    has_login = "@" in lower and "@" in "".join(_URL.findall(lower))
    return has_login or bool("token" in lower and _TOKEN.search(lower))


@_cached_if_short
def mask_secrets(text: str) -> str:
    return mask_shapes(text)


def without_secrets(value: object) -> object:
    """Mask the secrets in a JSON value, recognising them by their key, their shape or a preceding flag."""
    if isinstance(value, dict):
        return {key: MASK if is_secret_name(key) else without_secrets(item) for key, item in value.items()}
    if isinstance(value, list):
        is_flag = [str(item).startswith("-") and is_secret_name(str(item).lstrip("-")) for item in value]
        return [MASK if at and is_flag[at - 1] else without_secrets(item) for at, item in enumerate(value)]
    return mask_secrets(value) if isinstance(value, str) else value


def printable(text: str) -> str:
    """Escape control and text-direction characters, so that a terminal shows them and does not obey them."""
    if text.isprintable():
        return text
    return "".join(
        ascii(character)[1:-1] if unicodedata.category(character) in _UNPRINTABLE else character
        for character in text
    )


@_cached_if_short
def one_line(text: str) -> str:
    return printable(mask_secrets(" ".join(text.split())))


def shorten(text: str, width: int = 80) -> str:
    """Mask secrets, then cut to `width`. Cutting first could remove the @ that ends a URI's password."""
    text = mask_secrets(text)
    return text if len(text) <= width else text[: width - 1] + "…"


def where_they_differ(first: str, second: str, width: int = 80) -> tuple[str, str]:
    """Cut two texts to `width`, around their first difference."""
    first, second = mask_secrets(first), mask_secrets(second)
    same = len(commonprefix([first, second]))  # noqa: RUF071  These are not paths.
    start, mark = (same - width // 3, "…") if same > width * 2 // 3 else (0, "")
    return shorten(mark + first[start:], width), shorten(mark + second[start:], width)


def counted(number: int, noun: str) -> str:
    plural = noun + ("es" if noun.endswith("ch") else "s")
    return f"{number:,} {noun if number == 1 else plural}"
