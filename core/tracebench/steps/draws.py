"""Draws: the clock readings, random numbers and UUIDs that a decision gets. A replay gets the recorded values."""

import datetime
import random
import time
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

import wrapt

from tracebench.capsule.format.steps import Kind
from tracebench.process.patches import Wrapper
from tracebench.steps.callers import Caller, direct_caller
from tracebench.steps.context import position, unrecorded
from tracebench.steps.interface import StepInstrumentor

_SKIPPED_CALLERS = {"random", "uuid", "wrapt.wrappers", "tracebench.capture.startup"}
_DURATIONS = ("monotonic", "monotonic_ns", "perf_counter", "perf_counter_ns", "process_time")
_READ_CLOCK_BY_DEFAULT = {"localtime": 0, "gmtime": 0, "ctime": 0, "asctime": 0, "strftime": 1}
"""Functions that read the clock when they are given no more than this many arguments."""


def draw_wrapper(
    kind: Kind,
    name: str,
    only_for_user: bool = False,
    encode: Callable[[Any], Any] | None = None,
    decode: Callable[[Any], Any] | None = None,
    most_arguments: int = 9,
) -> Wrapper:
    """Return a wrapper that records a function's results as draws. With `only_for_user`, libraries' calls stay live."""

    def draw(run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
        here = position.get()
        if here is None or here.inside_step or not here.tape.is_open or len(args) > most_arguments:
            return run(*args, **kwargs)
        frame, caller = direct_caller(_SKIPPED_CALLERS)
        if caller is not Caller.USER and (only_for_user or caller is not Caller.LIBRARY):
            return run(*args, **kwargs)
        library = "" if caller is Caller.USER else str(frame.f_globals.get("__name__"))
        if encode is None or decode is None:
            return here.tape.draw(kind, name, library, partial(run, *args, **kwargs))
        with unrecorded():  # The function may read another clock itself.
            result = run(*args, **kwargs)
        drawn = here.tape.draw(kind, name, library, partial(encode, result))
        return decode(drawn) if here.tape.is_replay else result

    return draw


read_now = draw_wrapper("clock", "datetime.now")


class DatetimeSteps(StepInstrumentor):
    """`datetime.now`. It is wrapped early, since a class that has it as a field's default keeps the function that it found."""

    is_early = True

    def patch(self, library: Any) -> None:
        for name in ("now", "utcnow"):
            self.patches.wrap(datetime.datetime, name, draw_wrapper("clock", f"datetime.{name}"))
        # time-machine rewrites these functions in C, and would crash on a wrapper.
        self.patches.when_imported("time_machine", lambda _: self.patches.undo())


def _encode_time(moment: time.struct_time) -> Any:
    return moment.__reduce__()[1]


def _decode_time(fields: Any) -> time.struct_time:
    return time.struct_time(*fields)


class ClockSteps(StepInstrumentor):
    """The `time` module, on which `date.today()` depends too. A replay does not sleep."""

    def patch(self, library: Any) -> None:
        for name in ("time", "time_ns", *_DURATIONS):
            self.patches.wrap(
                time, name, draw_wrapper("clock", f"time.{name}", only_for_user=name in _DURATIONS)
            )
        for name, most in _READ_CLOCK_BY_DEFAULT.items():
            encode, decode = (_encode_time, _decode_time) if name in ("localtime", "gmtime") else (None, None)
            self.patches.wrap(time, name, draw_wrapper("clock", f"time.{name}", True, encode, decode, most))
        if self.is_replay:
            self.patches.wrap(time, "sleep", lambda run, *_: run(0))
        self.patches.when_imported("time_machine", lambda _: self.patches.undo())


class RandomSteps(StepInstrumentor):
    """The `random` module, whose functions all call `random` or `getrandbits`. `secrets` has a generator of its own, and is left alone."""

    def patch(self, library: Any) -> None:
        for name in ("random", "getrandbits"):
            wrapper = draw_wrapper("random", f"random.{name}")
            self.patches.wrap(random, name, wrapper)
            self.patches.replace(vars(random)["_inst"], name, getattr(random, name))
        self.patches.when_imported("numpy.random.bit_generator", self._watch_seeds)

    def _watch_seeds(self, module: Any) -> None:
        """A NumPy generator that is given no seed takes one from here."""
        self.patches.wrap(module, "randbits", draw_wrapper("random", "numpy.random.SeedSequence"))


class _OsOfUuid(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """The `os` module as `uuid` sees it. A `uuid4` that was imported by name still comes here for its bytes."""

    urandom = wrapt.FunctionWrapper(vars(uuid)["os"].urandom, draw_wrapper("uuid", "uuid.uuid4"))


class UuidSteps(StepInstrumentor):
    """`uuid1` and `uuid4`, which frameworks call to give messages their ids."""

    def patch(self, library: Any) -> None:
        self.patches.replace(uuid, "os", _OsOfUuid(vars(uuid)["os"]))
        self.patches.wrap(uuid, "uuid1", draw_wrapper("uuid", "uuid.uuid1", False, str, uuid.UUID))
