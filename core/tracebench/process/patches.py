"""Wraps a library's functions, now or as soon as it is imported, in a way that can be undone."""

import gc
import inspect
import operator
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from importlib.machinery import ModuleSpec, PathFinder
from types import MethodType
from typing import Any
from weakref import WeakSet

import wrapt

from tracebench.process.session import SessionState

Wrapper = Callable[[Callable[..., Any], Any, tuple[Any, ...], dict[str, Any]], Any]
"""Called with the bound original, the instance (or None), and the call's arguments."""

_ABSENT = object()
_TIME_MACHINE = "_time_machine"


class _LivePatches(SessionState):
    """Every `Patches` that has applied a patch, or is waiting for an import."""

    def __init__(self) -> None:
        self.all: WeakSet[Patches] = WeakSet()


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


def in_place_of(function: Any, call: Callable[..., Any]) -> Any:
    """Return an object that passes for a function, and pickles as that function, but whose calls go to `call`."""
    return _Patch(function, lambda _, __, args, kwargs: call(*args, **kwargs))


class NamedProxy:
    """Passes for a callable that binds as a function does and pickles by its name, as an `lru_cache` does.

    wrapt's proxy will not do: its `__wrapped__` would be the cache, and jobs call `__wrapped__` to get past that.
    """

    __slots__ = ("__dict__", "__weakref__", "_call", "_original")

    def __init__(self, original: Any, call: Callable[..., Any]) -> None:
        self._original, self._call, self.__dict__ = original, call, vars(original)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)

    def __repr__(self) -> str:
        return repr(self._original)

    def __reduce_ex__(self, protocol: object) -> Any:
        return self._original.__reduce__()

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: object) -> Any:
        return self


class Patches:
    """The patches that one instrumentor has applied, or will apply when a module is imported."""

    def __init__(self) -> None:
        self._wrappers: dict[tuple[Any, str], Wrapper] = {}
        self._applied: list[tuple[Any, str, object, object]] = []
        self._waiting: list[tuple[str, Callable[[Any], None]]] = []

    def wrap(self, owner: Any, name: str, wrapper: Wrapper) -> None:
        """Wrap a module's function or a class's method, unless this wrapper is the outermost one there already."""
        current, wrappers = inspect.getattr_static(owner, name), self._wrappers
        wrappers[owner, name] = wrapper
        if any(current is patch for *_, patch in self._applied):
            return
        patch = _Patch(current, wrapper, enabled=lambda: wrappers is self._wrappers)
        if inspect.ismodule(owner):
            patch._self_name = f"{owner.__name__}:{name}"
        self.replace(owner, name, patch)

    def wrapped(self) -> list[tuple[Any, str]]:
        """Return the owner and the name of each function that is wrapped."""
        return list(self._wrappers)

    def replace(self, owner: Any, name: str, value: object) -> None:
        """Set an attribute until `undo`."""
        self._applied.append((owner, name, _own_attribute(owner, name), value))
        _LivePatches.current().all.add(self)
        _assign(owner, name, value)

    def wrap_in_subclasses(self, base: type, wrappers: Mapping[str, Wrapper]) -> None:
        """Wrap these methods wherever a subclass defines them, now or later."""
        own = vars(base).get("__init_subclass__")

        def watch(cls: type) -> None:
            for name in vars(cls).keys() & wrappers.keys():
                if inspect.isfunction(vars(cls)[name]):
                    self.wrap(cls, name, wrappers[name])

        def subclassing(cls: Any, /, **options: Any) -> None:
            (own.__get__(None, cls) if own else super(base, cls).__init_subclass__)(**options)  # type: ignore[arg-type]
            watch(cls)

        self.replace(base, "__init_subclass__", classmethod(subclassing))
        waiting: list[type] = base.__subclasses__()
        for cls in waiting:
            waiting += cls.__subclasses__()
            watch(cls)

    def has_wrapped(self, owner: Any, name: str) -> bool:
        return (owner, name) in self._wrappers

    def wrappers_by_original(self) -> dict[int, Any]:
        """Map the id of each wrapped function of a module to its wrapper."""
        return {
            id(before): patch
            for owner, _, before, patch in self._applied
            if inspect.ismodule(owner) and type(patch) is _Patch
        }

    def hide_from_time_machine(self) -> None:
        """time-machine rewrites the clocks' C functions in place, and would crash if it took a wrapper for one.

        It looks them up as it is imported, or in older versions as it starts. Our wrappers then call its clocks.
        """

        def run_hidden(run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
            with _clocks_unwrapped():
                return run(*args, **kwargs)

        def wrap_switches(module: Any) -> None:
            for name in vars(module).keys() & {"patch", "unpatch", "patch_if_needed"}:
                self.wrap(module, name, run_hidden)

        self.when_imported(_TIME_MACHINE, wrap_switches)

    def when_imported(self, module: str, action: Callable[[Any], None]) -> None:
        self._waiting.append((module, action))
        _LivePatches.current().all.add(self)
        if _ImportHook not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), _ImportHook)
        _run_due_actions()

    def undo(self) -> None:
        """Put the originals back. A patch that someone has since wrapped or imported by name stays, and does nothing."""
        self._wrappers, self._waiting = {}, []
        while self._applied:
            owner, name, before, patch = self._applied.pop()
            if _own_attribute(owner, name) is patch:
                if before is _ABSENT:
                    delattr(owner, name)
                else:
                    _assign(owner, name, before)


def _own_attribute(owner: Any, name: str) -> object:
    return vars(owner).get(name, _ABSENT) if hasattr(owner, "__dict__") else getattr(owner, name)


def _assign(owner: Any, name: str, value: object) -> None:
    """Set an attribute, also of a class that is written in C, such as `datetime`, which refuses `setattr`."""
    try:
        setattr(owner, name, value)
    except TypeError:
        import ctypes

        gc.get_referents(vars(owner))[0][name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))


@contextmanager
def _clocks_unwrapped() -> Iterator[None]:
    """Put the original functions of `time` and `datetime` in place within this block."""
    wrapped = {
        (owner, name): value
        for patches in list(_LivePatches.current().all)
        for owner, name in list(patches._wrappers)
        if getattr(owner, "__name__", "") in ("time", "date", "datetime")
        and type(value := vars(owner)[name]) is _Patch
    }
    for (owner, name), value in wrapped.items():
        while type(value) is _Patch:
            value = value.__wrapped__
        _assign(owner, name, value)
    try:
        yield
    finally:
        for (owner, name), value in wrapped.items():
            _assign(owner, name, value)


def wrap_again(owner: object) -> None:
    """Reapply our patches to a class after another library has replaced its methods, perhaps with unpatched ones."""
    for patches in list(_LivePatches.current().all):
        for (each, name), wrapper in list(patches._wrappers.items()):
            if each is owner:
                patches.wrap(owner, name, wrapper)


def _run_due_actions(executed: str | None = None) -> None:
    for patches in list(_LivePatches.current().all):
        for name, action in list(patches._waiting):
            module = sys.modules.get(name)
            # A lazily loaded module has a stand-in there, with no file, and any attribute of it would load it.
            fields = object.__getattribute__(module, "__dict__") if module is not None else {}
            is_whole = name == executed or not getattr(fields.get("__spec__"), "_initializing", False)
            if "__file__" in fields and is_whole and (name, action) in patches._waiting:
                patches._waiting.remove((name, action))
                action(module)


class _ImportHook:
    """An import hook that runs the `when_imported` actions.

    wrapt's own hook would fire too early, for a lazy stand-in or a half-imported module. It stands in for `PathFinder`
    alone, behind the job's other hooks, such as that of `mlflow.autolog()`, which would else never see these modules.
    """

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        _run_due_actions()  # For a module that was in mid-import when it was asked for.
        # An awaited module's packages count too, since its action may ask for one that is still being imported.
        is_awaited = any(
            f"{awaited}.".startswith(f"{name}.")
            for patches in list(_LivePatches.current().all)
            for awaited, _ in patches._waiting
        )
        spec = PathFinder.find_spec(name, path) if is_awaited else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                with _clocks_unwrapped() if name == _TIME_MACHINE else nullcontext():
                    execute(module)
                _run_due_actions(module.__name__)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec
