"""Finds whom a decision is about: from a `subjects()` block, or from the `subject_column` of its request."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tracebench.capsule.format import payloads, rows
from tracebench.capsule.format.cells import listed
from tracebench.capsule.format.entry import Subject
from tracebench.capsule.format.table import Table
from tracebench.capsule.write.faults import Faults
from tracebench.capture.job import JobCapture
from tracebench.capture.uncounted import at_users_line
from tracebench.errors import BadInput
from tracebench.evidence.subjects import subject_name
from tracebench.process.activity import Block
from tracebench.steps.context import is_inside_call, open_position
from tracebench.store import instants

_given: ContextVar[str | list[str | None] | None] = ContextVar("tracebench_subjects", default=None)
_NOTHING_RECORDED = "a subjects() block recorded no decision, as when its model's library is not watched"
_AS_A_DECISION = (
    "move the model's call into a function with @tracebench.decision above it, and call that in the block"
)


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
    block, began = Block(), instants.now()
    try:
        yield
        has_ids = bool(every_given_subject())
    finally:
        has_call = block.end()
        _given.reset(token)
    if has_ids and not (has_call or is_inside_call() or open_position()):
        _report_empty_block(began)


def _report_empty_block(began: int) -> None:
    """The job says that it has decided about these people, so it made calls that were not seen."""
    if (capture := JobCapture.current()).is_autologging:
        with capture.faults.guard("count every decision"):
            if not capture.runs.have_workers_recorded(began):
                capture.runs.lose(gap := at_users_line(_NOTHING_RECORDED, _AS_A_DECISION))
                capture.faults.report("count every decision", gap.sentence(), advice=f"Fix: {gap.fix}")


def report_no_subject(faults: Faults, why: str, always: bool = True) -> None:
    faults.report("name whom decisions are about", why, always, "`erase --subject` will miss them")


def given_subjects(size: int, faults: Faults) -> list[Subject] | None:
    """Return the subject of each row of a call, if an enclosing `subjects` block gives them."""
    if not isinstance(given := _given.get(), list):
        return [given] * size if given else None
    if len(given) == size:
        return list(given)
    if size == 1:
        return [tuple(dict.fromkeys(filter(None, given)))]
    report_no_subject(faults, f"subjects() has {len(given):,} ids, and the call has {size:,} rows")
    return None


def every_given_subject() -> list[str]:
    """List everyone whom an enclosing `subjects` block names."""
    given = _given.get()
    return list(filter(None, given if isinstance(given, list) else [given]))


def subjects_in_table(table: Table, column: str) -> list[Subject]:
    """Return each row's subject. The usual case, one column of plain ids, does not read the other columns."""
    matches = [
        listed(cells) for name, cells in zip(table.names, table.columns, strict=False) if name == column
    ]
    if len(matches) == 1 and set(map(type, matches[0])) <= {str, int, float, type(None)}:
        return subjects_of_cells(matches[0])
    requests: Iterable[Any] = zip(*(cells for cells in table.columns if type(cells) is list), strict=True)
    if matches:
        requests = [{column: list(cells)} for cells in zip(*matches, strict=True)]
    return [as_subject(subjects_in_request(row, column)) for row in requests] or [None] * table.size


def subjects_of_cells(cells: list[Any]) -> list[Subject]:
    if set(map(type, cells)) == {int}:
        return list(map(str, cells))
    return [name_of(cell) or None for cell in cells]


def subjects_in_request(request: Any, column: str) -> Iterator[str]:
    """Yield the ids under the key `column`, however deeply the request nests it."""
    if hasattr(request, "keys") and column in request:
        yield from ids_in(request[column])
    elif isinstance(request, Mapping | list | tuple):
        for item in request.values() if isinstance(request, Mapping) else request:
            if not isinstance(item, str | int | float):
                yield from subjects_in_request(item, column)


def ids_in(cell: Any) -> Iterator[str]:
    """Yield a single id, or each id in a container."""
    cells = table.rows() if (table := rows.split_container(cell)) else cell
    if isinstance(cells, Mapping | list | tuple):
        for item in cells.values() if isinstance(cells, Mapping) else cells:
            yield from ids_in(item)
    elif not isinstance(cells, payloads.Unkept) and (name := name_of(cells)):
        yield name


def name_of(cell: Any) -> str | None:
    try:
        return subject_name(cell)
    except BadInput:
        return None if str(cell) in ("<NA>", "NaT") else str(cell)


def as_subject(names: Iterable[str]) -> Subject:
    """Return an entry's subject: None, one name, or a tuple of several."""
    distinct = tuple(dict.fromkeys(names))
    return distinct if len(distinct) > 1 else next(iter(distinct), None)


def names_in(subject: Subject) -> tuple[str, ...]:
    """Undo `as_subject`."""
    return (subject,) if isinstance(subject, str) else subject or ()
