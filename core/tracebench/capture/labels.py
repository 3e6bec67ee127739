"""A model's own names for its features and classes, so that a reader is not shown bare numbers."""

from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from tracebench.capsule.format import payloads
from tracebench.capture.pins import Pin

_MOST_NAMES = 1000
_ATTRIBUTES = {
    "features": ("feature_names_in_", "feature_names", "feature_names_"),
    "classes": ("classes_",),
}
_known: "WeakKeyDictionary[Pin, dict[str, list[Any]]]" = WeakKeyDictionary()


def labels_of(model: Any, pin: Pin, rows: object) -> dict[str, list[Any]]:
    """Rows that name their own columns need no features."""
    if (found := _known.get(pin)) is None:
        found = _known[pin] = {}
        for what, attributes in _ATTRIBUTES.items():
            for attribute in attributes:
                with suppress(
                    Exception
                ):  # A property may raise anything, as for a model that has no such names.
                    if 0 < len(names := getattr(model, attribute)) <= _MOST_NAMES:
                        found.setdefault(what, payloads.plain(list(names)))
    return {
        what: names for what, names in found.items() if what != "features" or not hasattr(rows, "columns")
    }
