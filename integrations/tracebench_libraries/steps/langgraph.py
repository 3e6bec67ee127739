"""Records each read of a LangGraph checkpointer or store as a step, so that one turn of a conversation replays alone."""

import inspect
import re
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from tracebench.adapter.steps import (
    StepInstrumentor,
    StepRequest,
    current_tape,
    set_codec,
    step_wrapper,
    unrecorded,
)

_READ_METHODS = ("get_tuple", "list", "get_delta_channel_history")
_WRITE_METHODS = ("put", "put_writes", "delete_thread", "setup")
_TASK_ID = re.compile(r":[0-9a-f-]{36}")


def _checkpoint_request(name: str, saver: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> StepRequest:
    config = ((args[0] if args else kwargs.get("config")) or {}).get("configurable", {})
    graph = _TASK_ID.sub("", config.get("checkpoint_ns", ""))
    return StepRequest(
        f"checkpoint.{name}",
        {"thread_id": str(config.get("thread_id")), **({"graph": graph} if graph else {})},
    )


def _store_request(store: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> StepRequest:
    return StepRequest("store", args[0] if args and isinstance(args[0], list | tuple) else None)


def _slots(value: Any) -> dict[str, Any]:
    names = (name for cls in type(value).__mro__ for name in getattr(cls, "__slots__", ()))
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def _from_slots(cls: Any, data: dict[str, Any]) -> Any:
    instance = cls.__new__(cls)
    for name, value in data.items():
        setattr(instance, name, value)
    return instance


class LanggraphSteps(StepInstrumentor):
    """Writes are not recorded. A replay recomputes them, and the next turn records its own read."""

    versions = "langgraph-checkpoint>=2,<5"

    def patch(self, library: Any) -> None:
        self._saver, self._store = library.BaseCheckpointSaver, import_module("langgraph.store.base")
        wrappers = {
            name: step_wrapper("memory", partial(_checkpoint_request, name)) for name in _READ_METHODS
        }
        wrappers |= {
            f"a{name}": step_wrapper("memory", partial(_checkpoint_request, name), name != "list")
            for name in _READ_METHODS
        }
        wrappers |= {f"{prefix}{name}": self._write for name in _WRITE_METHODS for prefix in ("", "a")}
        self.patches.wrap_in_subclasses(self._saver, wrappers)
        batches = {
            "batch": step_wrapper("memory", _store_request),
            "abatch": step_wrapper("memory", _store_request, is_async=True),
        }
        self.patches.wrap_in_subclasses(self._store.BaseStore, batches)
        set_codec(self._store.Item, _slots, _from_slots)
        self.patches.when_imported(
            "langgraph.types", lambda types: set_codec(types.Send, _slots, _from_slots)
        )

    def _write(self, run: Callable[..., Any], saver: Any, args: Any, kwargs: Any) -> Any:
        if current_tape() is None:
            return run(*args, **kwargs)
        if inspect.iscoroutinefunction(run):
            return self._write_async(run, args, kwargs)
        with unrecorded():
            return _config(args, kwargs) if self.is_replay else run(*args, **kwargs)

    async def _write_async(self, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with unrecorded():
            return _config(args, kwargs) if self.is_replay else await run(*args, **kwargs)

    def describe(self, value: Any) -> dict[str, Any] | None:
        is_store = issubclass(type(value), self._store.BaseStore)
        return {"is_store": is_store} if is_store or issubclass(type(value), self._saver) else None

    def stand_in(self, description: dict[str, Any]) -> Any:
        if description["is_store"]:
            return import_module("langgraph.store.memory").InMemoryStore()
        return import_module("langgraph.checkpoint.memory").InMemorySaver()


def _config(args: Any, kwargs: Any) -> Any:
    return args[0] if args else kwargs.get("config")
