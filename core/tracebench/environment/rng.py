"""Saves and restores the global random generators of Python, and of NumPy and tensor libraries once imported."""

import importlib
import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tracebench.process.plugins import tensor_libraries


def states(of_python: bool = True) -> dict[str, Any]:
    saved: dict[str, Any] = {"random": random.getstate()} if of_python else {}
    if numpy := sys.modules.get("numpy"):
        state = numpy.random.get_state()
        saved["numpy"] = tuple(each.tolist() if hasattr(each, "tolist") else each for each in state)
    for name, tensors in tensor_libraries().items():
        if name in sys.modules:
            saved[name] = tensors.random_state(sys.modules[name])
    return saved


def _set(states: Mapping[str, Any]) -> None:
    for name, state in states.items():
        if name == "random":
            random.setstate(state)
        elif name == "numpy":
            importlib.import_module(name).random.set_state(state)
        else:
            tensor_libraries()[name].set_random_state(importlib.import_module(name), state)


@contextmanager
def restored(recorded: Mapping[str, Any]) -> Iterator[None]:
    """Run a block with the recorded states, then put the earlier ones back."""
    before = states()
    _set(recorded)
    try:
        yield
    finally:
        _set(before)
