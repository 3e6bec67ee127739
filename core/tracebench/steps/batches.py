"""The steps of a call that decides for many rows at once. Erasing one row must erase every step that could be about it.

A step that names one row, and no other, goes into that row's entry. The rest are encrypted with a key of which every
row's entry holds a share, so they can be read only while no row is erased.
"""

import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from hashlib import sha256

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec.structs import replace

from tracebench.capsule.format import steps
from tracebench.capsule.format.steps import Step, Trail

_MOST_SEARCHES = 2_000_000
_NONCE = bytes(12)  # Each key encrypts one message.
_DRAWS = ("clock", "random", "uuid")


def _row_of(step: Step, marks: Sequence[Collection[bytes]]) -> int | None:
    asked = step.name.encode(errors="replace") + step.request
    whole = b"".join((asked, step.output, step.error, *step.items))
    named = [row for row, each in enumerate(marks) if any(mark in whole for mark in each)]
    return named[0] if len(named) == 1 and any(mark in asked for mark in marks[named[0]]) else None


def split(trail: Trail, marks: Sequence[Collection[bytes]]) -> list[bytes]:
    """Each row's own trail. `marks` has the texts that only that row holds."""
    if len(marks) == 1 or all(each.kind in _DRAWS for each in trail.steps):
        return [steps.encode(trail), *(b"" for _ in marks[1:])]
    rows = [Trail(share=os.urandom(16), seconds=trail.seconds, session=trail.session) for _ in marks]
    shared, may_search = replace(trail, steps=[]), len(marks) * len(trail.steps) <= _MOST_SEARCHES
    for step in trail.steps:
        row = _row_of(step, marks) if may_search and step.kind not in _DRAWS else None
        (shared if row is None else rows[row]).steps.append(step)
    rows[0].shared = _cipher(rows).encrypt(_NONCE, steps.encode(shared), None)
    return list(map(steps.encode, rows))


def _cipher(rows: Sequence[Trail]) -> AESGCM:
    return AESGCM(sha256(b"".join(each.share for each in rows)).digest())


def joined(rows: Sequence[Trail]) -> Trail:
    """The trail of the rows that are here, with the shared steps if they all are."""
    whole = replace(rows[0], steps=[])
    with suppress(InvalidTag):
        whole = steps.decode(_cipher(rows).decrypt(_NONCE, rows[0].shared, None))
    whole.steps = sorted(
        (step for each in (whole, *rows) for step in each.steps), key=lambda step: step.number
    )
    return whole
