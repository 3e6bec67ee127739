"""Masks the secrets in Python source. Only strings and comments change, so the source still runs."""

import io
import tokenize
from collections.abc import Sequence
from itertools import accumulate

from tracebench.process import known_secrets
from tracebench.text.safe_text import MASK, is_secret


def mask_source(source: bytes) -> bytes:
    encoding = tokenize.detect_encoding(io.BytesIO(source).readline)[0]
    text = source.decode(encoding)
    tokens, replacements = list(tokenize.generate_tokens(io.StringIO(text).readline)), []
    for index, token in enumerate(tokens):
        value, preceding = token.string.strip("'\""), tokens[max(0, index - 4) : index]
        if token.type == tokenize.STRING and is_secret(_assigned_name(preceding), value):
            replacements.append((token, repr(MASK)))
            known_secrets.remember(value)
        elif tokenize.tok_name[token.type] in ("STRING", "COMMENT", "FSTRING_MIDDLE"):
            replacements.append((token, known_secrets.masked(token.string)))
    line_starts = [0, *accumulate(map(len, io.StringIO(text)))]
    for token, masked in reversed(replacements):
        if masked != token.string:
            start = line_starts[token.start[0] - 1] + token.start[1]
            text = text[:start] + masked + text[start + len(token.string) :]
    return text.encode(encoding)


def _assigned_name(preceding: Sequence[tokenize.TokenInfo]) -> str:
    """Return the name of the next value, as in `API_KEY = `, `API_KEY: str = `, `"password": ` or `getenv("API_KEY", `."""
    words = ["", "", "", "", *(token.string.strip("'\"") for token in preceding)]
    if words[-1] == "," and words[-4] in ("get", "getenv", "setdefault"):
        return words[-2]
    if words[-1] in ("=", ":"):
        return words[-4] if words[-3] == ":" else words[-2]
    return ""
