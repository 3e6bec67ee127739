"""Threads where they can be had: while the interpreter exits, which is when many jobs seal, they cannot."""

import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

_In = TypeVar("_In")
_Out = TypeVar("_Out")


def parallel_map(work: Callable[[_In], _Out], items: Sequence[_In], threads: int) -> list[_Out]:
    if len(items) > 1:
        with ThreadPoolExecutor(threads) as pool:
            try:
                futures = [pool.submit(copy_context().run, work, item) for item in items]
            except RuntimeError:
                pass
            else:
                return [future.result() for future in futures]
    return list(map(work, items))


def wait_for_workers() -> None:
    """For an exit hook: multiprocessing waits for its workers in one that may come later."""
    getattr(sys.modules.get("multiprocessing.util"), "_exit_function", list)()
