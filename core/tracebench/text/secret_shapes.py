"""Finds credentials in text by their shape, in a time that is linear in the text's length.

The text may be a megabyte of anything, in a live request. So the patterns keep to two rules. Each starts with a literal,
which `re` skips to a hundred times faster than it tries alternatives. And none reads the same stretch twice.

A pattern masks its last group that matched, or else its whole match. An empty group skips a stretch that holds no secret.
"""

import re
from collections.abc import Iterable

MASK = "***"

_KEY_KINDS = ("api", "access", "private", "account", "secret")
_TOKEN_KINDS = "api auth access refresh session security bearer hf hub github tracking".split()  # noqa: SIM905
_WHOLE_WORDS = (
    "password",
    "passwd",
    "passphrase",
    "pwd",
    "secret",
    "credential",
    "credentials",
    "authorization",
)
SECRET_WORD = (
    rf"(?:{'|'.join(_WHOLE_WORDS)}|(?<![a-z])pw"
    rf"|(?:{'|'.join(_KEY_KINDS)})[_.-]?key|(?:{'|'.join(_TOKEN_KINDS)})[_.-]?token)"
)
"""A name that says that its value is a credential."""


def _after_any(kinds: Iterable[str], word: str) -> str:
    """Look behind `word` for one of its kinds. The first check rules most text out by one letter."""
    last_letters = "".join(kind[-1] for kind in kinds)
    each_kind = "|".join(f"(?<={kind}{gap}{word})" for kind in kinds for gap in ("", "[_.-]"))
    return f"(?<=[{last_letters}_.-]{word})(?:{each_kind})"


_WORD_ENDINGS = tuple(
    (re.compile(rf"{word}(?=['\"]?\s{{0,3}}[=:]){condition}"), word[:-1] + "W")
    for word, condition in {
        **dict.fromkeys(_WHOLE_WORDS, ""),
        "pw": "(?<![a-z]pw)",
        "key": _after_any(_KEY_KINDS, "key"),
        "token": _after_any(_TOKEN_KINDS, "token"),
    }.items()
)
"""In a lower-cased copy of the text, each `SECRET_WORD` that is assigned to ends in `W`: one literal then finds them all."""
_AFTER_WORD = (
    re.compile(r"W['\"]?\s{0,3}[=:]\s{0,3}\"((?:[^\"\\\n]++|\\.)+)"),
    re.compile(r"W['\"]?\s{0,3}[=:]\s{0,3}'([^'\n]+)"),
    re.compile(r"W ?[=:] ?((?:bearer |basic )?[^\s&;,'\"]+)"),
)
_LOGINS = (
    # Greedy to the last @, since people leave @ and / unescaped in passwords.
    re.compile(r"://[^\s:/'\"]*+:(?!\d++/[^\s@/#?]*+[/#?])(?:(\S+)@|\S*+())"),
    re.compile(r"://([A-Za-z0-9_-]{20,}+)@"),
)
_PARAMETER_NAMES = ("token=", "key=", "sig=", "signature=")
_PARAMETER = re.compile(r"[?&;](?i:token|key|sig|signature|x-amz-signature)=([^\s&;'\"]+)")
_VENDOR_KEYS = tuple(
    re.compile(rf"{start}(?<!\w{start}){rest}[A-Za-z0-9_-]{{16,}}")
    for start, rest in {
        "sk": "(?:-|_live_|_test_)",
        "gh": "[pousr]_",
        "xox": "[bap]-",
        **dict.fromkeys(("hf_", "glpat-", "dapi", "AKIA", "AIza"), ""),
    }.items()
)
_ELEMENT_NAMES = (*_WHOLE_WORDS, "pw", "key", "token")
_ELEMENT = re.compile(rf"<(?=[\w:.-]{{2,}}+[ >])(?:\w++:)?{SECRET_WORD}(?: [^<>]*+)?>([^<]+)", re.IGNORECASE)
_TOKENS = (
    re.compile(r"Bearer (?<!\wBearer )(?=[A-Za-z_.~+/-]*+\d)([\w.~+/=-]{12,})"),
    re.compile(r"eyJ(?<!\weyJ)(?:[\w-]{8,}+\.eyJ[\w-]{8,}+\.[\w-]*+|[\w-]{8,}+())"),
    re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----([^-]+)"),
)
_Spans = list[tuple[int, int]]


def _find(pattern: re.Pattern[str], text: str) -> _Spans:
    return [match.span(match.lastindex or 0) for match in pattern.finditer(text)]


def _cut(text: str, spans: _Spans) -> str:
    """Mask each span, but for those that are empty or that an earlier one covers."""
    kept, at = [], 0
    for start, end in spans:
        if at <= start < end:
            kept.append(text[at:start])
            at = end
    return MASK.join([*kept, text[at:]]) if kept else text


def _lower(text: str) -> str:
    """Fold case as `re.IGNORECASE` does, with every character in its place."""
    return text.replace("\u0130", "i").lower().replace("\u0131", "i").replace("\u017f", "s")


def mask_shapes(text: str) -> str:
    for pattern in _LOGINS if "@" in text else ():
        text = _cut(text, _find(pattern, text))
    marked = _lower(text)
    if "=" in marked and any(map(marked.__contains__, _PARAMETER_NAMES)):
        marked = _lower(text := _cut(text, _find(_PARAMETER, text)))
    may_have_element = "<" in marked and any(map(marked.__contains__, _ELEMENT_NAMES))
    for pattern, ending in _WORD_ENDINGS:
        marked = pattern.sub(ending, marked)
    for pattern in _AFTER_WORD if "W" in marked else ():
        text = _cut(text, spans := _find(pattern, marked))
        if pattern is not _AFTER_WORD[-1]:  # The next pattern needs the copy in step with the text.
            marked = _cut(marked, spans)
    text = _cut(text, sorted(span for pattern in _VENDOR_KEYS for span in _find(pattern, text)))
    for pattern in (_ELEMENT, *_TOKENS) if may_have_element else _TOKENS:
        text = _cut(text, _find(pattern, text))
    return text
