"""Follows a decision or a model call into the threads, pools and asyncio tasks that it starts."""

import asyncio
import inspect
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

from tracebench.process.patches import Patches
from tracebench.steps.context import (
    at_position,
    current_branch,
    is_inside_call,
    model_call,
    open_position,
    position,
    thread,
)

_ENSURE_FUTURE = "_ensure_future" if sys.version_info < (3, 12) else "ensure_future"


def follow_threads(patches: Patches) -> None:
    """A new thread does not inherit the context, so its work is wrapped to restore ours."""
    patches.wrap(ThreadPoolExecutor, "submit", _submit)
    patches.wrap(threading.Thread, "start", _start_thread)


def follow_tasks(patches: Patches) -> None:
    """A new task inherits the context, and needs only a branch of its own."""
    patches.wrap(asyncio, "create_task", _create_task)
    patches.wrap(asyncio.TaskGroup, "create_task", _create_task)
    patches.wrap(asyncio.tasks, _ENSURE_FUTURE, _create_task)


def _with_context(work: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap work so that, in any thread, it is inside the decision and the model call that are running now."""
    here, scope = open_position(), model_call.get()
    branch = here.tape.new_branch(current_branch(), work) if here and not here.inside_step else ""
    if scope:
        scope.uses_threads = True

    def run(*args: Any, **kwargs: Any) -> Any:
        token, thread.branch = model_call.set(scope), branch
        try:
            with at_position(here):
                return work(*args, **kwargs)
        finally:
            model_call.reset(token)
            thread.branch = ""

    return run


def _submit(submit: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    if not (args and (open_position() or is_inside_call())):
        return submit(*args, **kwargs)
    outside = copy_context()  # The pool may start a thread now, which will serve other callers too.
    outside.run(position.set, None)
    outside.run(model_call.set, None)
    return outside.run(submit, _with_context(args[0]), *args[1:], **kwargs)


def _start_thread(start: Callable[..., Any], new_thread: Any, args: Any, kwargs: Any) -> Any:
    if open_position() or is_inside_call():
        new_thread.run = _with_context(new_thread.run)
    return start(*args, **kwargs)


def _create_task(create: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    here = open_position()
    if not here or here.inside_step or not (args and inspect.iscoroutine(args[0])):
        return create(*args, **kwargs)
    with at_position(here._replace(branch=here.tape.new_branch(current_branch(), args[0]))):
        return create(*args, **kwargs)
