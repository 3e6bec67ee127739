"""Runs work in threads, or serially during interpreter exit, when many jobs seal and no thread can start."""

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
                pass  # The interpreter is exiting.
            else:
                return [future.result() for future in futures]
    return list(map(work, items))


def wait_for_workers() -> None:
    """Wait for multiprocessing's workers from an exit hook, since its own hook may run after ours."""
    if exit_function := getattr(sys.modules.get("multiprocessing.util"), "_exit_function", None):
        exit_function()
