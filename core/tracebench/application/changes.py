"""Decides what to do about a value that may have changed since start-up: record the keys that are read, or name a gap."""

import io
import re
import threading
from collections.abc import Collection, Iterator, Mapping
from contextvars import ContextVar
from types import ModuleType
from typing import Any, NamedTuple

from tracebench.application.fetches import accesses_within, first_fetch
from tracebench.application.keys import keys_read
from tracebench.application.usage import Usage
from tracebench.application.watches import CONTAINERS, HiddenPart, is_large
from tracebench.evidence.capture_gap import CaptureGap
from tracebench.source.accesses import RESULT, Access, Reading
from tracebench.source.modules import is_patch
from tracebench.source.ownership import is_user_object
from tracebench.text.safe_text import shorten

USE_IN_A_STEP = "do all that reads or changes it in functions with @tracebench.step above them"
_NO_STATE = {"werkzeug", "prometheus_client", "opentelemetry", "structlog", "tqdm", "mlflow", "wandb"}
"""What is read from Flask's `g` is a step, and the others only report."""
_CACHE_IN_A_STEP = "put @tracebench.step above the cache's decorator"


class CallDetails(NamedTuple):
    """The facts about one call that affect its snapshot."""

    object_arguments: Mapping[str, Any]
    """The arguments that are part of the application and not data, such as `self`."""
    subjects: Collection[str]
    data_arguments: Mapping[str, Any]

    def is_own_key(self, key: object) -> bool:
        """Whether a table's item belongs to this decision's subject. With no subject, each key that it brings is its own."""
        words = (rf"(?<![^\W_]){re.escape(each)}(?![^\W_])" for each in self.subjects)
        return not self.subjects or any(re.search(each, str(key), re.IGNORECASE) for each in words)


def is_data(value: object) -> bool:
    """Tell data from a library's working object, such as a tokenizer, whose inside is that library's own business."""
    is_plain = isinstance(value, (*CONTAINERS, tuple, frozenset, str, bytes, bytearray, int, float))
    return is_plain or hasattr(type(value), "shape") or (is_user_object(value) and not callable(value))


def is_watched_cache(value: object) -> bool:
    """Whether a value is one of cachetools' caches, each read of which is a step."""
    return any(each.__module__ == "cachetools" for each in type(value).__mro__)


class ChangeRules:
    """Answers by a value's label. Until an application's first slice is made, there is no `usage`, and nothing changes."""

    def __init__(self) -> None:
        self.usage: Usage | None = None
        self.changed: set[str] = set()
        """The labels of the hidden parts that were seen to change."""

    def _writers(self, label: str) -> list[Access]:
        return self.usage.writers(label) if self.usage else []

    def _readers(self, label: str, value: object) -> list[Access]:
        """A call whose result is dropped, such as a gauge's `inc()`, takes nothing from a library's object."""
        readers = self.usage.readers(label, value) if self.usage else []
        return (
            readers if not readers or is_data(value) else [each for each in readers if not each.is_discarded]
        )

    def may_change(self, label: str) -> bool:
        return label in self.changed or bool(self._writers(label))

    def is_read(self, label: str, value: object) -> bool:
        return bool(self.usage and (self.usage.is_introspective or self._readers(label, value)))

    def is_read_whole(self, label: str, value: object) -> bool:
        """Whether the code may reach a value's parts without naming them."""
        return not all(map(_names_a_part, self._readers(label, value)))

    def is_written_whole(self, label: str, value: object) -> bool:
        """Whether code that a replay's start-up does not run may replace a value's parts without naming them."""
        usage = self.usage
        return any(
            usage and not usage.is_also_start_up(each)
            for each in self._writers(label)
            if each.rebinds or (each.changes and not _names_a_part(each))
        ) and not self.is_built_on_demand(label, value)

    def is_write_only(self, label: str, value: object) -> bool:
        return bool(self.usage and label in self.usage.mentions) and not self.is_read(label, value)

    def is_read_by_start_up(self, label: str) -> bool:
        return bool(self.usage and self.usage.is_read_by_start_up(label))

    def keys_read(self, label: str, table: object, call: CallDetails) -> list[Any] | None:
        """Return None for a small dict whose keys are all spelt out in the code, since those are recorded anyway."""
        is_by_name = isinstance(table, dict) and not (is_large(table) or self.is_read_whole(label, table))
        if (
            not self.usage
            or self.usage.is_introspective
            or is_by_name
            or not (readers := self._readers(label, table))
        ):
            return None
        return keys_read(self.usage, readers, {**call.data_arguments, **call.object_arguments})

    def is_built_on_demand(self, label: str, value: object) -> bool:
        """Whether a replay that lacks the value builds the same one, as after `if tokenizer is None`."""
        usage, writers = self.usage, self._writers(label)
        if not (usage and writers):
            return False
        for each in writers:
            if not (each.guard and usage.is_replayed(each)):
                return False
            inside = accesses_within(each.scope, each.guard)
            if each.rebinds and any(
                not use.is_shared and use.name != "self" and use.reading for use in inside
            ):
                return False
            sample = next(iter(value.values()), None) if isinstance(value, dict) and each.changes else value
            if (is_data(sample) and each.changes) or first_fetch(usage, inside, or_file=is_data(sample)):
                return False
        return True

    def fetches(self, function: str, or_file: bool = False) -> bool:
        """Whether the functions of this name may take a step."""
        usage = self.usage
        accesses = (each for scope in (usage.functions[function] if usage else ()) for each in scope.accesses)
        return bool(usage and first_fetch(usage, accesses, or_file))

    def is_result_changed(self, function: str) -> bool:
        return bool(self.usage and (function, RESULT) in self.usage.changed_slots)

    def is_changed_from_outside(self, label: str) -> bool:
        """Whether a change during a decision would be one that its replay does not make."""
        usage, writers = self.usage, self._writers(label)
        return bool(usage and writers) and (
            any(map(usage.is_in_step, writers)) or not any(map(usage.is_replayed, writers))  # type: ignore[union-attr]
        )

    def is_changed_by_decision(self, label: str) -> bool:
        return any(self.usage and self.usage.is_replayed(each) for each in self._writers(label))

    def gap_for(self, part: HiddenPart, is_local: bool) -> CaptureGap | None:
        """Return the gap, if a decision may depend on a hidden part that a replay would not have as it is now."""
        label, value = part.label, part.value
        if type(value).__module__.partition(".")[0] in _NO_STATE:
            return None
        is_kept_elsewhere = label in self.changed and self.is_read_by_start_up(label)
        if not (part.is_exposed or is_kept_elsewhere or self.is_read(label, value)):
            return None
        if _is_unwatched_cache(value) and self.fetches(value.__name__, or_file=True):
            return self.gap(label, f"what the cache on {shorten(label, 40)} holds", _CACHE_IN_A_STEP)
        if is_local:
            return self.changed_gap(label) if part.is_partial else None
        is_changed = part.is_changed or label in self.changed or _is_used_up(value) or self._is_written(part)
        if not is_changed or is_watched_cache(value) or self.is_built_on_demand(label, value):
            return None
        return self.changed_gap(label)

    def _is_written(self, part: HiddenPart) -> bool:
        """Whether the source leaves open that a part was changed before the baseline was taken, or where it is not watched."""
        usage, value = self.usage, part.value
        assert usage
        writers = self._writers(part.label)
        if isinstance(value, ModuleType):
            return False
        if isinstance(value, str | bytes):
            writers = [each for each in writers if each.rebinds]
        if isinstance(value, ContextVar | threading.local):
            return any(each.changes for each in writers) and not self.is_changed_by_decision(part.label)
        if not is_data(value):
            return not callable(value) and any(
                each.changes and not usage.is_also_start_up(each) for each in writers
            )
        return any(
            not usage.is_also_start_up(each)
            or (each.changes and (is_large(value) or not isinstance(value, CONTAINERS)))
            for each in writers
        )

    def changed_gap(self, label: str) -> CaptureGap:
        return self.gap(label, f"the contents of {shorten(label, 40)}, which can change after start-up")

    def gap(self, label: str, what: str, fix: str = USE_IN_A_STEP) -> CaptureGap:
        """Make a gap at the line that reads a value."""
        mentions = self.usage.mentions.get(label, []) if self.usage else []
        first = min(mentions, key=lambda each: bool(each.blind_for or not each.reading), default=None)
        file, line = self.usage.line_of(first) if self.usage and first else (None, None)
        return CaptureGap(what=what, fix=fix, file=file, line=line)


def _names_a_part(access: Access) -> bool:
    return access.reading is Reading.ATTRIBUTE or isinstance(getattr(access.key, "value", None), str)


def _is_used_up(value: object) -> bool:
    """Reading an iterator changes it. So does reading a file that is already open, which is no step."""
    if isinstance(value, io.IOBase):  # A file that is open for writing is taken for a log.
        return (
            not value.closed
            and value.readable()
            and (not value.writable() or "r" in str(getattr(value, "mode", "")))
        )
    return issubclass(type(value), Iterator)


def _is_unwatched_cache(value: object) -> bool:
    return hasattr(type(value), "cache_clear") and not is_patch(value) and hasattr(value, "__name__")
