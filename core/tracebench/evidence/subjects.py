"""Normalise the name of a decision's subject, the person whom it is about."""

from typing import Any
from uuid import UUID

from tracebench.errors import BadInput


def subject_name(subject: Any) -> str | None:
    """Return the subject as a person would type it to `erase`.

    A value with no such spelling is refused, since it could never be erased.
    """
    if subject is None or type(subject) is str:
        return subject
    cell = subject.to_numpy() if hasattr(subject, "to_numpy") else subject
    if hasattr(cell, "item") and all(size == 1 for size in cell.shape):
        cell = cell.item()
    if isinstance(cell, bytes):
        return cell.decode(errors="surrogateescape")
    if isinstance(cell, float) and cell.is_integer():  # pandas casts ids to float if one is missing.
        return str(int(cell))
    if isinstance(cell, str | int | UUID):
        return str(cell)
    if cell is None or (isinstance(cell, float) and cell != cell):
        return None
    raise BadInput(f"a subject is text, a whole number or a UUID, not a {type(subject).__name__}")
