"""Keeps other rows' values out of the form that a batch's rows share, and puts them back from the rows that remain.

The categories of a column list other rows' values, which must not outlive their erasure. A category that could identify
someone is replaced by a placeholder, and each row keeps its own category's place.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from tracebench.capsule.format import rows
from tracebench.capsule.format.table import Form, Table

_FEW_CATEGORIES = 64


def shared_form(table: Table, subject_column: str | None) -> tuple[Form, list[list[int]]]:
    """The form without people, and the codes of each column that has placeholders."""
    dtypes, hidden = list(table.form.get("dtypes", ())), []
    for at, codes in table.codes.items():
        labels, name = dtypes[at]["categories"], table.names[at] if table.names else table.form.get("name")
        is_subject = subject_column is not None and name == subject_column
        if not is_subject and all(isinstance(each, int | float) or hasattr(each, "left") for each in labels):
            continue
        hides_all, uses = is_subject or len(labels) > _FEW_CATEGORIES, Counter(codes)
        shown = [
            f"\0{code}" if hides_all or uses[code] == 1 < table.size else each
            for code, each in enumerate(labels)
        ]
        if shown != labels:
            dtypes[at] = {**dtypes[at], "categories": shown, "hidden": True}
            hidden.append(codes)
    return ({**table.form, "dtypes": dtypes} if hidden else table.form), hidden


def rebuilt(form: Form, requests: Sequence[Any], details: Sequence[Mapping[str, Any]]) -> Any:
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
