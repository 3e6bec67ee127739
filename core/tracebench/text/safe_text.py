"""Masks secrets in text that is printed or stored, and escapes characters that a terminal would obey."""

import re
import unicodedata
from collections.abc import Callable
from functools import lru_cache, wraps
from os.path import commonprefix
from typing import TypeVar

MASK = "***"
_MAX_CACHED_LENGTH = 400
_T = TypeVar("_T")

_SECRET_WORD = (
    r"(?:pass(?:word|wd|phrase)|pwd|(?<![a-z])pw|secret(?:[_.-]?key)?|(?:api|access|private|account)[_.-]?key"
    r"|(?:api|auth|access|refresh|session|security|bearer|hf|hub|github|tracking)[_.-]?token"
    r"|credentials?|authorization)"
)
_SECRET_NAME = re.compile(rf"(?:{_SECRET_WORD}|^token)$", re.IGNORECASE)
_SECRETS = (
    # Greedy to the last @, since people leave @ and / unescaped in passwords.
    re.compile(r"(://[^\s:/'\"]*:)(?!\d+/[^\s@]*[/#?])[^\s]+(?=@)"),
    re.compile(r"(://)[A-Za-z0-9_-]{20,}(?=@)"),
    re.compile(r"([?&;](?:token|key|sig|signature|x-amz-signature)=)[^\s&;'\"]+", re.IGNORECASE),
    re.compile(rf"({_SECRET_WORD}['\"]?\s{{0,3}}[=:]\s{{0,3}}\")(?:[^\"\\\n]|\\.)+", re.IGNORECASE),
    re.compile(rf"({_SECRET_WORD}['\"]?\s{{0,3}}[=:]\s{{0,3}}')[^'\n]+", re.IGNORECASE),
    re.compile(rf"({_SECRET_WORD}[ ]?[=:][ ]?)(?:Bearer |Basic )?[^\s&;,'\"]+", re.IGNORECASE),
    re.compile(
        r"()\b(?:sk-|sk_live_|sk_test_|hf_|gh[pousr]_|glpat-|xox[bap]-|dapi|AKIA|AIza)[A-Za-z0-9_-]{16,}"
    ),
    re.compile(rf"(<(?:\w+:)?{_SECRET_WORD}(?: [^<>]*)?>)[^<]+", re.IGNORECASE),
    re.compile(r"(\bBearer )(?=[A-Za-z_.~+/-]*\d)[\w.~+/=-]{12,}"),
    re.compile(r"()\beyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*"),
    re.compile(r"(-----BEGIN [A-Z ]*PRIVATE KEY-----)[^-]+"),
)
_SIGNS = (
    *("pass", "pw", "secret", "key", "credential", "auth", "bearer", "sig=", "signature="),
    *("sk-", "sk_", "hf_", "ghp_", "gho_", "ghu_", "ghs_", "ghr_", "glpat"),
    *("xox", "dapi", "akia", "aiza", "eyj"),
)
_TOKEN, _LOGIN = re.compile(r"token(?!s|iz)"), re.compile(r"://\S*@")
"""If lower-cased text has none of `_SIGNS` and matches neither of these, no pattern in `_SECRETS` can match it."""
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
    return _SECRET_NAME.search(name) is not None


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
    is_key = _KEY_NAME.search(name) and shape.fullmatch(value)  # `SORT_KEY = "name"` is no secret.
    return bool(is_key or (value and is_secret_name(name) and not is_business_term))


def has_signs_of_secrets(text: str) -> bool:
    """Rule out most text quickly, before the slow patterns run."""
    lower = text.lower()
    for sign in _SIGNS:
        if sign in lower:
            return True
    return bool(("token" in lower and _TOKEN.search(lower)) or ("@" in lower and _LOGIN.search(lower)))


@_cached_if_short
def mask_secrets(text: str) -> str:
    for pattern in _SECRETS:
        text = pattern.sub(rf"\g<1>{MASK}", text)
    return text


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
