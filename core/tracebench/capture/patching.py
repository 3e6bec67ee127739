"""Wraps a library's functions, now or as soon as it is imported."""

import inspect
import sys
from collections.abc import Callable, Sequence
from functools import wraps
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

Around = Callable[..., Any]
"""Called with the original function, then its arguments."""

_waiting: dict[str, list[Callable[[Any], None]]] = {}


def patch(holder: Any, name: str, around: Around) -> None:
    found = inspect.getattr_static(holder, name)
    kind = type(found) if isinstance(found, staticmethod | classmethod) else None
    original = found.__func__ if kind else found

    @wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    if inspect.ismodule(holder):  # pickle finds a function by these.
        patched.__module__, patched.__qualname__ = holder.__name__, name
    setattr(holder, name, kind(patched) if kind else patched)


def _run_ready() -> None:
    for name in list(_waiting):
        module = sys.modules.get(name)
        # MLflow puts a stand-in with no file there, for a module that it loads lazily.
        fields = object.__getattribute__(module, "__dict__") if module is not None else {}
        if "__file__" in fields and not getattr(fields.get("__spec__"), "_initializing", False):
            for action in _waiting.pop(name, ()):
                action(module)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        _run_ready()  # For a module that was in mid-import when it was asked for.
        spec = PathFinder.find_spec(name, path) if name in _waiting else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                for action in _waiting.pop(name, ()) if module.__name__ == name else ():
                    action(module)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def when_imported(name: str, action: Callable[[Any], None]) -> None:
    _waiting.setdefault(name, []).append(action)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    _run_ready()
