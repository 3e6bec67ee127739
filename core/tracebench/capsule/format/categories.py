"""Hides the categories of a categorical column in the form that a batch's rows share, and restores them for a replay.

Categories list other rows' values, which must not outlive those rows' erasure. So a category is replaced by a
placeholder unless the stored model contains it anyway, and each row keeps the code of its own category.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tracebench.capsule.format import rows
from tracebench.capsule.format.table import ContainerForm, Table

_MAX_LOOKUPS = 1000


def _is_impersonal(label: Any) -> bool:
    """Return whether a category is an interval or a small number. A long number may be an account number."""
    return hasattr(label, "left") or (isinstance(label, int | float) and abs(label) < 100_000)


def hide_categories(
    table: Table, subject_column: str | None, in_model: Callable[[str], bool]
) -> tuple[ContainerForm, list[list[int]]]:
    """Return the table's form with placeholders for personal categories, and the codes of each column that has any.

    `in_model` says whether the stored model contains a text.
    """
    dtypes, hidden = list(table.form.get("dtypes", ())), []
    for at, codes in table.codes.items():
        labels, name = dtypes[at]["categories"], table.names[at] if table.names else table.form.get("name")
        is_subject = subject_column is not None and name == subject_column
        if not is_subject and all(map(_is_impersonal, labels)):
            continue
        hides_all = is_subject or len(labels) > _MAX_LOOKUPS
        shown = [
            f"\0{code}" if hides_all or not in_model(str(each)) else each for code, each in enumerate(labels)
        ]
        if shown != labels:
            dtypes[at] = {**dtypes[at], "categories": shown, "hidden": True}
            hidden.append(codes)
    return ({**table.form, "dtypes": dtypes} if hidden else table.form), hidden


def rebuild_input(form: ContainerForm, requests: Sequence[Any], details: Sequence[Mapping[str, Any]]) -> Any:
    """Rebuild the model's input from the rows that remain. Each row's detail has its index `label` and its `codes`."""
    labels = [each["label"] for each in details] if "label" in details[0] else None
    if "codes" not in details[0]:
        return rows.from_rows(requests, form, labels)
    dtypes, columns = list(form["dtypes"]), rows.by_column(requests, form)
    hidden = [at for at, dtype in enumerate(dtypes) if isinstance(dtype, dict) and "hidden" in dtype]
    for at, codes in zip(hidden, zip(*(each["codes"] for each in details), strict=True), strict=True):
        by_code = dict(zip(codes, columns[at], strict=True))
        categories = [by_code.get(code, each) for code, each in enumerate(dtypes[at]["categories"])]
        has_placeholder = any(each == f"\0{code}" for code, each in enumerate(categories))
        is_mixed = has_placeholder and not all(type(each) is str for each in categories)
        dtypes[at] = {**dtypes[at], "categories": categories, **({"of": "|O"} if is_mixed else {})}
    return rows.from_rows(requests, {**form, "dtypes": dtypes}, labels)
