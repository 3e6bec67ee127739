"""The Merkle tree of RFC 9162, section 2.1."""

from collections.abc import Sequence
from hashlib import sha256


def leaf(data: bytes) -> bytes:
    return sha256(b"\0" + data).digest()


def _parents(level: Sequence[bytes]) -> list[bytes]:
    pairs = zip(level[::2], level[1::2], strict=False)
    return [sha256(b"\1" + left + right).digest() for left, right in pairs] + list(level[len(level) & ~1 :])


def root(level: Sequence[bytes]) -> bytes:
    """Compute the root from leaves, or from the roots of equal subtrees whose size is a power of two."""
    while len(level) > 1:
        level = _parents(level)
    return level[0] if level else sha256().digest()


def proof(level: Sequence[bytes], position: int) -> list[bytes]:
    path = []
    while len(level) > 1:
        if position ^ 1 < len(level):
            path.append(level[position ^ 1])
        level, position = _parents(level), position // 2
    return path


def root_from_proof(node: bytes, position: int, size: int, path: Sequence[bytes]) -> bytes | None:
    """Return the root that a proof implies, or None if its length does not fit the position and size."""
    if not 0 <= position < size:
        return None
    siblings = iter(path)
    while size > 1:
        if position ^ 1 < size:
            if (sibling := next(siblings, None)) is None:
                return None
            node = sha256(b"\1" + (sibling + node if position & 1 else node + sibling)).digest()
        position, size = position // 2, (size + 1) // 2
    return node if next(siblings, None) is None else None
