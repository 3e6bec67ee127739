"""Listens to Python's audit events.

The interpreter holds an audit hook to its very end. So this module imports nothing of ours, and the hook holds its listener
weakly: else it would keep the job's objects alive, and the files that the job left open would never be flushed.
"""

import sys
from collections.abc import Callable
from weakref import ref


def listen(listener: Callable[[str, tuple[object, ...]], None]) -> None:
    """Call `listener` with each event and its arguments, for as long as it lives. It must never raise."""
    reference = ref(listener)

    def hook(event: str, arguments: tuple[object, ...]) -> None:
        # Nearly all events are these three, which reach nothing outside.
        if event not in {"builtins.id", "sys._getframe", "object.__getattr__"} and (alive := reference()):
            alive(event, arguments)

    sys.addaudithook(hook)
