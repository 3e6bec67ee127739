"""Clock readings as draws. Under time-machine or freezegun the job sees their time, and that is what is recorded."""

import datetime
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from tracebench.capsule.format.moments import as_standard, from_data, standard_class
from tracebench.process.patches import Wrapper
from tracebench.steps.draws import draw_wrapper, drawing_tape
from tracebench.steps.interface import StepInstrumentor

_DURATIONS = (
    *(f"{name}{unit}" for name in ("monotonic", "perf_counter", "process_time") for unit in ("", "_ns")),
    *("thread_time", "clock_gettime", "clock_gettime_ns"),
)
_READ_CLOCK_BY_DEFAULT = {"localtime": 0, "gmtime": 0, "ctime": 0, "asctime": 0, "strftime": 1}
"""Functions that read the clock when they are given no more than this many arguments."""
_DATETIME, _DATE = standard_class(datetime.datetime), standard_class(datetime.date)
_MOMENT_READERS = {"now": "datetime.now", "utcnow": "datetime.utcnow", "today": "date.today"}


def read_moment(name: str, run: Any, _: object, args: Any, kwargs: Any) -> Any:
    """Wrap a class method such as `datetime.now`. It is recorded as the standard class, whichever subclass called it."""
    tape, library = drawing_tape()
    if tape is None:
        return run(*args, **kwargs)
    if not tape.is_replay:
        moment = run(*args, **kwargs)
        if standard_class(type(moment)):  # A subclass's constructor may return anything.
            tape.draw("clock", name, library, partial(as_standard, moment))
        return moment
    if (drawn := tape.draw("clock", name, library, lambda: None)) is None:
        # Earlier releases recorded `today` as the `time.time` that it calls.
        seconds = tape.draw("clock", "time.time", library, lambda: None) if name == "date.today" else None
        return run(*args, **kwargs) if seconds is None else run.__self__.fromtimestamp(seconds)
    live = run(*args, **kwargs)  # It has the right class, attributes and `tzinfo` object.
    if getattr(live, "tzinfo", None):
        drawn = _DATETIME.astimezone(drawn, live.tzinfo)
    return from_data(type(live), (drawn, getattr(live, "__dict__", {})))


read_now = partial(read_moment, "datetime.now")


class DatetimeSteps(StepInstrumentor):
    """`now` and `today`. They are wrapped early, since a class that has one as a field's default keeps what it found."""

    is_early = True

    def patch(self, library: Any) -> None:
        self._wrap_readers(_DATETIME, _DATE)
        self.patches.hide_from_time_machine()

    def _wrap_readers(self, *classes: type) -> None:
        for cls in classes:
            for method in vars(cls).keys() & _MOMENT_READERS.keys():
                self.patches.wrap(cls, method, partial(read_moment, _MOMENT_READERS[method]))


def _encode_time(moment: time.struct_time) -> Any:
    return moment.__reduce__()[1]


def _decode_time(fields: Any) -> time.struct_time:
    return time.struct_time(*fields)


def _clock_wrappers() -> dict[str, Wrapper]:
    wrappers = {
        name: draw_wrapper("clock", f"time.{name}", only_for_user=name in _DURATIONS)
        for name in ("time", "time_ns", *_DURATIONS)
    }
    for name, most in _READ_CLOCK_BY_DEFAULT.items():
        encode, decode = (_encode_time, _decode_time) if name in ("localtime", "gmtime") else (None, None)
        wrappers[name] = draw_wrapper("clock", f"time.{name}", True, encode, decode, most)
    return wrappers


class ClockSteps(DatetimeSteps):
    """The `time` module, and freezegun's replacements for it and for `datetime`. A replay does not sleep."""

    is_early = False

    def patch(self, library: Any) -> None:
        self._wrappers = _clock_wrappers()
        for name, wrapper in self._wrappers.items():
            self.patches.wrap(time, name, wrapper)
        if self.is_replay:
            self.patches.wrap(time, "sleep", lambda run, *_: run(0))
        self.patches.hide_from_time_machine()
        self.patches.when_imported("freezegun.api", self._watch_freezegun)

    def _watch_freezegun(self, api: Any) -> None:
        """freezegun swaps each `real_NAME` for its `fake_NAME` in every module, and back. Both are to be our wrappers."""
        self._wrap_readers(api.FakeDatetime, api.FakeDate)
        self._real_wrappers: dict[int, Any] = {}
        for name, wrapper in self._wrappers.items():
            if not hasattr(api, f"fake_{name}"):
                continue
            self.patches.wrap(api, f"fake_{name}", wrapper)
            real, current = getattr(api, f"real_{name}"), getattr(time, name)
            original = getattr(real, "__wrapped__", real)
            if getattr(current, "__wrapped__", None) is original:
                self.patches.replace(api, f"real_{name}", current)
            else:  # Time is frozen now.
                self.patches.wrap(api, f"real_{name}", wrapper)
            self._real_wrappers[id(original)] = real = getattr(api, f"real_{name}")
            api._real_time_object_ids.update((id(original), id(real)))
        api._GLOBAL_MODULES_CACHE.clear()
        self.patches.wrap(api, "_get_cached_module_attributes", self._find_clocks)
        self.patches.wrap(api._freeze_time, "stop", self._thaw)
        # freezegun looks this many frames up for a module that it must not freeze, and our wrapper adds one.
        limit = api.call_stack_inspection_limit
        self.patches.replace(api, "call_stack_inspection_limit", limit and limit + 1)

    def _find_clocks(self, run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
        """A module that imported a clock before we wrapped it must be frozen too."""
        return [(name, self._real_wrappers.get(id(value), value)) for name, value in run(*args, **kwargs)]

    def _thaw(self, run: Callable[..., Any], freezer: Any, args: Any, kwargs: Any) -> Any:
        """A freeze that began before we came would put the unwrapped clocks back."""
        freezer.undo_changes = [
            (owner, name, self._real_wrappers.get(id(value), value))
            for owner, name, value in freezer.undo_changes
        ]
        return run(*args, **kwargs)
