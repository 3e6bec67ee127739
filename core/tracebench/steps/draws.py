"""Draws: the clock readings, random numbers and UUIDs that a decision gets. A replay gets the recorded values."""

import random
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
from tracebench.steps.tape import Tape

_SKIPPED_CALLERS = {"random", "uuid", "wrapt.wrappers", "tracebench.capture.startup", __name__}


def drawing_tape(only_for_user: bool = False) -> tuple[Tape | None, str]:
    """For a wrapper: return the tape if the wrapped call is a draw, and the calling library's module if there is one."""
    here = position.get()
    if here is None or here.inside_step or not here.tape.is_open:
        return None, ""
    frame, caller = direct_caller(_SKIPPED_CALLERS, depth=3)
    if caller is Caller.USER:
        return here.tape, ""
    if only_for_user or caller is not Caller.LIBRARY:
        return None, ""
    return here.tape, str(frame.f_globals.get("__name__"))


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
        if position.get() is None or len(args) > most_arguments:
            return run(*args, **kwargs)
        tape, library = drawing_tape(only_for_user)
        if tape is None:
            return run(*args, **kwargs)
        if encode is None or decode is None:
            result = run(*args, **kwargs)
            return tape.draw(kind, name, library, lambda: result)
        with unrecorded():  # The function may read another clock itself.
            result = run(*args, **kwargs)
        drawn = tape.draw(kind, name, library, partial(encode, result))
        return decode(drawn) if tape.is_replay else result

    return draw


def _call_method(generator: random.Random, name: str, built_in: Callable[..., Any], *args: Any) -> Any:
    """Call the method that the generator's class has now. Our wrapper on the instance would hide a test's patch."""
    method = vars(type(generator)).get(name, built_in)
    if hasattr(type(method), "__get__"):
        method = method.__get__(generator, type(generator))
    return method(*args)


def _draw_gauss(run: Any, _: object, args: Any, kwargs: Any) -> Any:
    """`gauss` makes two numbers at a time, and keeps one for its next call, which may be another decision's."""
    if tape := drawing_tape()[0]:
        generator = run.__self__
        generator.gauss_next = tape.draw("random", "random.gauss", __name__, lambda: generator.gauss_next)
    return run(*args, **kwargs)


class RandomSteps(StepInstrumentor):
    """The `random` module, whose functions all call `random` or `getrandbits`. `secrets` has a generator of its own, and is left alone."""

    def patch(self, library: Any) -> None:
        for name in ("random", "getrandbits"):
            wrapper, generator = draw_wrapper("random", f"random.{name}"), vars(random)["_inst"]
            built_in = getattr(super(random.Random, generator), name)
            self.patches.wrap(random, name, wrapper)
            method = partial(_call_method, generator, name, built_in)
            self.patches.replace(generator, name, wrapt.FunctionWrapper(method, wrapper))
        self.patches.wrap(random, "gauss", _draw_gauss)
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
