"""The global random generators of Python, NumPy and torch, as far as the job has imported them."""

import importlib
import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any


def states() -> dict[str, Any]:
    found: dict[str, Any] = {"random": random.getstate()}
    if numpy := sys.modules.get("numpy"):
        found["numpy"] = tuple(
            each.tolist() if hasattr(each, "tolist") else each for each in numpy.random.get_state()
        )
    if torch := sys.modules.get("torch"):
        found["torch"] = torch.get_rng_state().numpy().tobytes()
    return found


def _set(name: str, state: Any) -> None:
    library = importlib.import_module(name)
    if name == "torch":
        library.set_rng_state(library.frombuffer(bytearray(state), dtype=library.uint8))
    elif name == "numpy":
        library.random.set_state(state)
    else:
        random.setstate(state)


@contextmanager
def restored(recorded: Mapping[str, Any]) -> Iterator[None]:
    before = states()
    for name in ("random", "numpy", "torch"):
        if name in recorded:
            _set(name, recorded[name])
    try:
        yield
    finally:
        for name, state in before.items():
            _set(name, state)
