"""Wraps a library's functions, now or as soon as it is imported, in a way that can be undone."""

import inspect
import operator
import pkgutil
import sys
from collections.abc import Callable, Sequence
from copy import deepcopy
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any
from weakref import WeakSet

import wrapt

Wrapper = Callable[[Callable[..., Any], Any, tuple[Any, ...], dict[str, Any]], Any]
"""Called with the bound original, the instance (or None), and the call's arguments."""

_ABSENT = object()
_live: "WeakSet[Patches]" = WeakSet()


class _BoundPatch(wrapt.BoundFunctionWrapper):  # type: ignore[type-arg]
    """A wrapped method. Jobs pickle these, as in `pool.map(model.predict, chunks)`."""

    def __reduce_ex__(self, protocol: object) -> Any:
        return getattr, (
            self._self_owner if self._self_instance is None else self._self_instance,
            self.__name__,
        )

    @property
    def __func__(self) -> Any:
        """Accelerate binds this anew for mixed precision, and the patch must stay on it."""
        getattr(self.__wrapped__, "__func__")  # noqa: B009  (It raises unless the method is bound.)
        return self._self_parent.__get__(None, self._self_owner)

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: object) -> Any:
        return getattr(*deepcopy(self.__reduce_ex__(4)[1], memo))  # type: ignore[arg-type]


class _Patch(wrapt.FunctionWrapper):  # type: ignore[type-arg]
    """A wrapped function. It pickles as the original does, so nothing of ours gets into the job's files."""

    __bound_function_wrapper__ = _BoundPatch
    _self_name: str | None = None

    def __reduce_ex__(self, protocol: object) -> Any:
        return (
            (pkgutil.resolve_name, (self._self_name,))
            if self._self_name
            else (operator.getitem, ([self.__wrapped__], 0))
        )

    def __deepcopy__(self, memo: object) -> Any:
        return self


class Patches:
    """The patches that one instrumentor has applied, or will apply when a module is imported."""

    def __init__(self) -> None:
        self._wanted: dict[tuple[Any, str], Wrapper] = {}
        self._applied: list[tuple[Any, str, object, _Patch]] = []
        self._waiting: list[tuple[str, Callable[[Any], None]]] = []

    def wrap(self, holder: Any, name: str, wrapper: Wrapper) -> None:
        """Wrap a module's function or a class's method, unless this wrapper is the outermost one there already."""
        found, wanted = inspect.getattr_static(holder, name), self._wanted
        wanted[holder, name] = wrapper
        if any(found is patch for *_, patch in self._applied):
            return
        patch = _Patch(found, wrapper, enabled=lambda: wanted is self._wanted)
        if inspect.ismodule(holder):
            patch._self_name = f"{holder.__name__}:{name}"
        self._applied.append((holder, name, vars(holder).get(name, _ABSENT), patch))
        _live.add(self)
        wrapt.apply_patch(holder, name, patch)

    def when_imported(self, module: str, action: Callable[[Any], None]) -> None:
        self._waiting.append((module, action))
        _live.add(self)
        if _Finder not in sys.meta_path:
            sys.meta_path.insert(0, _Finder)
        _run_ready()

    def undo(self) -> None:
        """Put the originals back. A patch that someone has since wrapped or imported by name stays, and does nothing."""
        self._wanted, self._waiting = {}, []
        while self._applied:
            holder, name, before, patch = self._applied.pop()
            if vars(holder).get(name) is patch:
                delattr(holder, name) if before is _ABSENT else setattr(holder, name, before)


def wrap_again(holder: object) -> None:
    """Reapply our patches to a class after another library has replaced its methods, perhaps with unpatched ones."""
    for patches in list(_live):
        for (each, name), wrapper in list(patches._wanted.items()):
            if each is holder:
                patches.wrap(holder, name, wrapper)


def _run_ready(executed: str | None = None) -> None:
    for patches in list(_live):
        for name, action in list(patches._waiting):
            module = sys.modules.get(name)
            # A lazily loaded module has a stand-in there, with no file, and any attribute of it would load it.
            fields = object.__getattribute__(module, "__dict__") if module is not None else {}
            is_whole = name == executed or not getattr(fields.get("__spec__"), "_initializing", False)
            if "__file__" in fields and is_whole and (name, action) in patches._waiting:
                patches._waiting.remove((name, action))
                action(module)


class _Finder:
    """An import hook that runs the `when_imported` actions.

    wrapt's own hook would fire too early, for a lazy stand-in or a half-imported module.
    """

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        _run_ready()  # For a module that was in mid-import when it was asked for.
        is_awaited = any(name == awaited for patches in list(_live) for awaited, _ in patches._waiting)
        spec = PathFinder.find_spec(name, path) if is_awaited else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                _run_ready(module.__name__)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec
