"""Keeps other rows' values out of the form that a batch's rows share, and puts them back from the rows that remain.

The categories of a column list other rows' values, which must not outlive their erasure. So a category is replaced by a
placeholder unless the sealed model holds it anyway, and each row keeps its own category's place.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tracebench.capsule.format import rows
from tracebench.capsule.format.table import ContainerForm, Table

_MOST_LOOKED_UP = 1000


def _names_nobody(label: Any) -> bool:
    """A band or a small code. A long number may be an account's."""
    return hasattr(label, "left") or (isinstance(label, int | float) and abs(label) < 100_000)


def hide_categories(
    table: Table, subject_column: str | None, is_known: Callable[[str], bool]
) -> tuple[ContainerForm, list[list[int]]]:
    """The form without people, and the codes of each column that has placeholders.

    `is_known` says whether the model holds a text.
    """
    dtypes, hidden = list(table.form.get("dtypes", ())), []
    for at, codes in table.codes.items():
        labels, name = dtypes[at]["categories"], table.names[at] if table.names else table.form.get("name")
        is_subject = subject_column is not None and name == subject_column
        if not is_subject and all(map(_names_nobody, labels)):
            continue
        hides_all = is_subject or len(labels) > _MOST_LOOKED_UP
        shown = [
            f"\0{code}" if hides_all or not is_known(str(each)) else each for code, each in enumerate(labels)
        ]
        if shown != labels:
            dtypes[at] = {**dtypes[at], "categories": shown, "hidden": True}
            hidden.append(codes)
    return ({**table.form, "dtypes": dtypes} if hidden else table.form), hidden


def rebuild_input(form: ContainerForm, requests: Sequence[Any], details: Sequence[Mapping[str, Any]]) -> Any:
    """These rows as the model was given them. Each row's detail has its index `label` and its `codes`."""
    labels = [each["label"] for each in details] if "label" in details[0] else None
    if "codes" not in details[0]:
        return rows.from_rows(requests, form, labels)
    dtypes, columns = list(form["dtypes"]), rows.by_column(requests, form)
    hidden = [at for at, dtype in enumerate(dtypes) if isinstance(dtype, dict) and "hidden" in dtype]
    for at, codes in zip(hidden, zip(*(each["codes"] for each in details), strict=True), strict=True):
        known = dict(zip(codes, columns[at], strict=True))
        shown = [known.get(code, each) for code, each in enumerate(dtypes[at]["categories"])]
        is_mixed = any(each == f"\0{code}" for code, each in enumerate(shown)) and not all(
            type(each) is str for each in shown
        )
        dtypes[at] = {**dtypes[at], "categories": shown, **({"of": "|O"} if is_mixed else {})}
    return rows.from_rows(requests, {**form, "dtypes": dtypes}, labels)
