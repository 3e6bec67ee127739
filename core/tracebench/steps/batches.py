"""Divides the steps of a pyfunc's call among its rows, so that erasing a row erases every step that could be about it.

If a step mentions exactly one row, it is stored with that row. A step that mentions nobody is repeated in every row.
The rest are encrypted with a key of which every row holds a share, so they can be read only while no row is erased.
"""

import json
import os
import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from hashlib import sha256

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec.structs import replace

from tracebench.capsule.format import pairing, payloads, steps
from tracebench.capsule.format.steps import DRAWS, Step, Trail

_MAX_SEARCHES = 2_000_000
_REPEATED_UP_TO = 4096
_NONCE = bytes(12)  # Each key encrypts one message.
_WORD = re.compile(r"[^\W_]+")
_PROTOCOL_WORDS = {"GET", "read", "stat", "lstat", "listdir", "scandir"}


def _unique_strings(texts: Sequence[Collection[str]]) -> list[set[bytes]]:
    """For each row, return the strings that no other row has, in each spelling that a step may give them."""
    counts = Counter(text for each in texts for text in each)

    def spellings(text: str) -> set[bytes]:
        once = json.dumps(text, ensure_ascii=False)[1:-1]
        twice = (json.dumps(each, ensure_ascii=False)[1:-1] for each in (once, json.dumps(text)[1:-1]))
        return {each.encode(errors="replace") for each in (text, once, *twice)}

    return [{each for text in row if counts[text] == 1 for each in spellings(text)} for row in texts]


def _is_about_nobody(step: Step, words: Collection[str]) -> bool:
    """Return whether a step only wrote a file, or its request has only words that appear in the model's code."""
    asked = (step.name, *pairing.leaves(payloads.decode(step.request or b"s")))
    is_write = step.kind == "file" and asked[1:] == ("write",)
    return is_write or all(
        word in words for each in asked if each is not None for word in _WORD.findall(str(each))
    )


def split(trail: Trail, texts: Sequence[Collection[str]], code: Collection[str]) -> list[bytes]:
    """Return each row's encoded trail. `texts` has each row's subject and strings, and `code` the words in the model's code."""
    if len(texts) == 1:
        return [steps.encode(trail)]
    unique = _unique_strings(texts) if len(texts) * len(trail.steps) <= _MAX_SEARCHES else None
    words = _PROTOCOL_WORDS | {word for each in code for word in _WORD.findall(each)}
    rows = [Trail(seconds=trail.seconds, session=trail.session) for _ in texts]
    common, shared = Trail(draws=trail.draws), Trail()
    for step in trail.steps:
        asked = step.name.encode(errors="replace") + step.request
        whole = b"".join((asked, step.output, step.error, *step.items))
        named = [at for at, each in enumerate(unique or ()) if any(mark in whole for mark in each)]
        if step.kind in DRAWS or (unique and not named and _is_about_nobody(step, words)):
            common.steps.append(step)
        elif unique and len(named) == 1 and any(mark in asked for mark in unique[named[0]]):
            rows[named[0]].steps.append(step)
        else:
            shared.steps.append(step)
    if len(repeated := steps.encode(common)) > _REPEATED_UP_TO:
        repeated, shared = b"", replace(common, steps=common.steps + shared.steps)
    for row in rows:
        row.common, row.share = repeated, os.urandom(16) if shared.steps or shared.draws else b""
    if rows[0].share:
        rows[0].shared = _cipher(rows).encrypt(_NONCE, steps.encode(shared), None)
    return list(map(steps.encode, rows))


def _cipher(rows: Sequence[Trail]) -> AESGCM:
    return AESGCM(sha256(b"".join(each.share for each in rows)).digest())


def joined(rows: Sequence[Trail]) -> Trail:
    """Undo `split`. The encrypted steps are included only if every row is present."""
    parts = [*rows, *([steps.decode(rows[0].common)] if rows[0].common else [])]
    with suppress(InvalidTag):
        parts += [steps.decode(_cipher(rows).decrypt(_NONCE, rows[0].shared, None))] if rows[0].shared else []
    every = sorted((step for each in parts for step in each.steps), key=lambda step: step.number)
    return replace(
        rows[0], steps=every, draws={name: drawn for each in parts for name, drawn in each.draws.items()}
    )
