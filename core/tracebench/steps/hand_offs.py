"""Reports a gap when a call hands work to another process, or to a thread or a task that it did not start.

`concurrency.py` follows a call into its own threads and tasks. Nothing can follow it into those of others.
"""

import asyncio
import gc
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from tracebench.steps.audit_hook import PROCESS
from tracebench.steps.blame import Blame, notice, watching_tape
from tracebench.steps.callers import Caller, direct_caller
from tracebench.steps.interface import StepInstrumentor

_OTHER_PROCESS = "work that was handed to another process"
_OTHER_THREAD = "a result from a thread or a task that was already running"
_POOLS = {
    "concurrent.futures.process": ("ProcessPoolExecutor", "submit"),
    "joblib.externals.loky.process_executor": ("ProcessPoolExecutor", "submit"),
    "multiprocessing.pool": ("Pool", "_check_running"),
    "multiprocessing.managers": ("BaseProxy", "_callmethod"),
    "multiprocessing.queues": ("Queue", "get"),
    "multiprocessing.connection": ("_ConnectionBase", "recv"),
}
"""For each module, a class and the method that all its exchanges with other processes pass through."""
_WRAPT = "wrapt.wrappers"


class HandOffSteps(StepInstrumentor):
    """Sending to a queue and not waiting, as for a log, is harmless. Only a result that comes back is a gap."""

    def patch(self, library: Any) -> None:
        if self.is_replay:
            return
        self.patches.wrap(queue.Queue, "put", _put)
        self.patches.wrap(queue.Queue, "get", _get)
        self.patches.wrap(Future, "result", _wait)
        self.patches.wrap(threading.Event, "wait", _wait)
        self.patches.wrap(asyncio.Queue, "put_nowait", _put_for_task)
        self.patches.when_imported("multiprocessing.process", self._patch_process)
        for module in _POOLS:
            self.patches.when_imported(module, self._patch_pool)

    def _patch_process(self, module: Any) -> None:
        self.patches.wrap(module.BaseProcess, "start", _start_process)

    def _patch_pool(self, module: Any) -> None:
        class_name, name = _POOLS[module.__name__]
        if hasattr(owner := getattr(module, class_name, None), name):
            self.patches.wrap(owner, name, _use_pool)


def _start_process(run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    """Only a fork raises an audit event."""
    notice(PROCESS)
    return run(*args, **kwargs)


def _use_pool(run: Callable[..., Any], pool: object, args: Any, kwargs: Any) -> Any:
    """A library's own use of a pool, such as scikit-learn's, is no gap: a replay does the same work in one process."""
    if tape := watching_tape():
        if type(pool).__name__ != "ThreadPool":
            notice(_OTHER_PROCESS, Blame.USER, passed_over=("joblib.",))
        elif not tape.has_branches:
            notice(_OTHER_THREAD, Blame.USER)
    return run(*args, **kwargs)


def _put(run: Callable[..., Any], filled: object, args: Any, kwargs: Any) -> Any:
    if tape := watching_tape():
        tape.filled_queues.add(id(filled))
    return run(*args, **kwargs)


def _get(run: Callable[..., Any], source: object, args: Any, kwargs: Any) -> Any:
    item = run(*args, **kwargs)
    is_foreign = (tape := watching_tape()) and not (tape.has_branches or id(source) in tape.filled_queues)
    if is_foreign and direct_caller(("queue", _WRAPT))[1] is Caller.USER:
        notice(_OTHER_THREAD)
    return item


def _wait(run: Callable[..., Any], awaited: Any, args: Any, kwargs: Any) -> Any:
    """An event that is set already is only a flag, and a wait that times out is only a sleep."""
    is_event = isinstance(awaited, threading.Event)
    was_set = is_event and awaited.is_set()
    result = run(*args, **kwargs)
    is_foreign = (tape := watching_tape()) and not (tape.has_branches or was_set or (is_event and not result))
    if is_foreign and direct_caller((_WRAPT,))[1] is Caller.USER:
        notice(_OTHER_THREAD)
    return result


def _put_for_task(run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    """Awaiting a future cannot be wrapped, so look for the future that is sent along with the work."""
    if (tape := watching_tape()) and not tape.has_branches:
        parts = gc.get_referents(*args)
        parts += gc.get_referents(*(each for each in parts if type(each) is dict))
        if any(isinstance(each, asyncio.Future | asyncio.Event | asyncio.Queue) for each in parts):
            notice(_OTHER_THREAD, Blame.USER)
    return run(*args, **kwargs)
