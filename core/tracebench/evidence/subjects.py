"""Whom a decision is about."""

from typing import Any
from uuid import UUID

from tracebench.errors import BadInput


def subject_name(subject: Any) -> str | None:
    """As a person would type it to `erase`. What has no such spelling is refused, as it could never be erased."""
    if subject is None or type(subject) is str:
        return subject
    cell = subject.to_numpy() if hasattr(subject, "to_numpy") else subject
    if hasattr(cell, "item") and all(size == 1 for size in cell.shape):
        cell = cell.item()
    if isinstance(cell, bytes):
        return cell.decode(errors="surrogateescape")
    if isinstance(cell, float) and cell.is_integer():  # pandas makes floats of ids beside a gap.
        return str(int(cell))
    if isinstance(cell, str | int | UUID):
        return str(cell)
    if cell is None or (isinstance(cell, float) and cell != cell):
        return None
    raise BadInput(f"a subject is text, a whole number or a UUID, not a {type(subject).__name__}")
