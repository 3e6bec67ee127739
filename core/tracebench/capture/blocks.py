"""The blocks in which a job says more about its model calls: `subjects` and `exclude`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tracebench.capsule.format.entry import Subject
from tracebench.capsule.write.faults import Faults
from tracebench.capture.calls import outermost_call
from tracebench.evidence.subjects import subject_name

UNNAMED = "name whom decisions are about, so `erase --subject` will miss them"
_given: ContextVar[str | list[str | None] | None] = ContextVar("tracebench_subjects", default=None)


@contextmanager
def subjects(ids: Any) -> Iterator[None]:
    """Say whom the model calls inside are about: one id for each row of a call, or one id for all."""
    plain = ids.tolist() if hasattr(ids, "tolist") else ids.to_pylist() if hasattr(ids, "to_pylist") else ids
    is_one = isinstance(plain, str | bytes) or not isinstance(plain, Iterable)
    token = _given.set(
        subject_name(plain)
        if is_one
        else [None if str(each) == "<NA>" else subject_name(each) for each in plain]
    )
    try:
        yield
    finally:
        _given.reset(token)


@contextmanager
def exclude() -> Iterator[None]:
    """The model calls inside, such as a warm-up, are not decisions."""
    with outermost_call():
        yield


def given_subjects(rows: int, faults: Faults) -> list[Subject] | None:
    """The subject of each row of a call, if an enclosing `subjects` block can tell."""
    if not isinstance(given := _given.get(), list):
        return [given] * rows if given else None
    if len(given) == rows:
        return list(given)
    if rows == 1:
        return [tuple(dict.fromkeys(filter(None, given)))]
    faults.report(UNNAMED, f"subjects() has {len(given):,} ids, and the call has {rows:,} rows", always=True)
    return None


def every_given_subject() -> list[str]:
    """Everyone whom an enclosing `subjects` block names."""
    given = _given.get()
    return list(filter(None, given if isinstance(given, list) else [given]))
