"""Finds the user's own caches, those of `functools` and of `cachetools`, and hands each read to the decision's `CacheReads`.

`lru_cache` is written in C and cannot be patched, so each of the user's is replaced by a proxy wherever a module, a class or
a closure holds it. That also serves those that were made before TraceBench was imported.
"""

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Iterator, MutableMapping
from functools import partial
from types import FrameType, ModuleType
from typing import Any

from tracebench.application.cache_reads import Lookup
from tracebench.application.changes import USE_IN_A_STEP
from tracebench.application.function_state import cells_of, closure_of, functions_behind
from tracebench.application.state import ABSENT
from tracebench.process.patches import NamedProxy, Patches
from tracebench.process.session import SessionState
from tracebench.source.ownership import is_user_file
from tracebench.steps.callers import Caller, direct_caller
from tracebench.steps.context import current_tape, unrecorded
from tracebench.steps.tape import StepRequest

_LRU_CACHE: Any = type(functools.cache(abs))
_ITEM_READS = ("__getitem__", "get", "pop", "setdefault")
_DEFAULT_TO_NONE = ("get", "setdefault")
_PLAIN_STEPS = ("__contains__", "__len__", "__delitem__", "popitem")
_WRAPPERS = ("wrapt.wrappers",)
_VIEWS = (*_WRAPPERS, "collections.abc")  # `keys`, `values` and `items` iterate from there.
_METHODS = (*_ITEM_READS, *_PLAIN_STEPS, "__setitem__", "__iter__")


class UserCaches(SessionState):
    """The patches on the user's caches."""

    def __init__(self) -> None:
        self._patches = Patches()
        self._proxies: dict[int, NamedProxy] = {}  # By the id of the cache, so that all its names share one.
        self._has_cachetools = False

    def watch(self, module: ModuleType) -> None:
        if not self._has_cachetools:
            self._has_cachetools = True
            self._patches.when_imported("cachetools", self._patch_cachetools)
        owners: list[Any] = [module]
        for owner in owners:
            for name, value in list(vars(owner).items()):
                if (
                    issubclass(type(value), type)
                    and value.__module__ == module.__name__
                    and value not in owners
                ):
                    owners.append(value)
                elif (replacement := self._replacement(value)) is not None:
                    self._patches.replace(owner, name, replacement)
                self._watch_closures(value)

    def _replacement(self, value: Any) -> Any:
        if type(value) in (staticmethod, classmethod) and (proxy := self._replacement(value.__func__)):
            return type(value)(proxy)
        if type(value) is property and (proxy := self._replacement(value.fget)):
            return value.getter(proxy)
        if type(value) is not _LRU_CACHE or value.cache_info().maxsize == 0 or not _is_made_by_user(value):
            return None
        return self._proxies.setdefault(id(value), NamedProxy(value, partial(_call_cached, value)))

    def _watch_closures(self, value: object) -> None:
        for function in functions_behind(value):
            cells, contents = cells_of(function), closure_of(function)
            for name, each in contents.items():
                if (replacement := self._replacement(each)) is not None:
                    self._patches.replace(cells[name], "cell_contents", replacement)
            is_decorator = str(function.__globals__.get("__name__")).startswith("cachetools")
            if is_decorator and isinstance(contents.get("cache"), dict) and _is_users(contents.get("func")):
                self._patches.replace(cells["cache"], "cell_contents", _DictAsCache(contents["cache"]))

    def _patch_cachetools(self, library: Any) -> None:
        classes = [_DictAsCache, library.Cache]
        for cls in classes:
            classes += (each for each in cls.__subclasses__() if each.__module__ == library.__name__)
            for name in vars(cls).keys() & _METHODS:
                self._patches.wrap(cls, name, partial(_use_cache_object, name))

    def stop(self) -> None:
        self._patches.undo()


def _is_users(function: Any) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return bool(code and is_user_file(code.co_filename))


def _is_made_by_user(cache: Any) -> bool:
    """The user may cache a library's function. A library's own cache is found in that library under its name."""
    home = getattr(sys.modules.get(getattr(cache, "__module__", "")), "__dict__", {})
    is_named_there = home.get(getattr(cache, "__name__", "")) is cache.__wrapped__
    return _is_users(cache) or (is_named_there and all(each is not cache for each in list(home.values())))


def _name_of(function: object) -> str:
    return str(getattr(function, "__qualname__", "partial"))


def _call_cached(cache: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (tape := current_tape()) is None or (reads := tape.cache_reads) is None:
        return cache(*args, **kwargs)

    def read() -> tuple[bool, Any]:
        before, steps = cache.cache_info(), len(getattr(tape, "steps", ()))
        result, after = cache(*args, **kwargs), cache.cache_info()
        # Other threads move the counts too. If in doubt it is a hit, unless the function has taken steps.
        is_in_doubt = after.hits > before.hits and steps == len(getattr(tape, "steps", ()))
        return after.misses == before.misses or is_in_doubt, result

    arguments, compute = (*args, *kwargs.items()), partial(cache.__wrapped__, *args, **kwargs)
    return reads.read(Lookup(_name_of(cache), (id(cache), arguments), arguments, read, compute, compute))


def _use_cache_object(method: str, run: Callable[..., Any], cache: Any, args: Any, kwargs: Any) -> Any:
    if (tape := current_tape()) is None or (reads := tape.cache_reads) is None:
        return run(*args, **kwargs)
    frame, caller = direct_caller(_VIEWS if method == "__iter__" else _WRAPPERS)
    function, compute = _decorated_call(frame)
    if caller is not Caller.USER and function is None:
        return run(*args, **kwargs)
    name, live = _name_of(function or type(cache)), partial(run, *args, **kwargs)
    if method == "__iter__":
        tape.gap(f"the keys of a {name}, which may be other people's", USE_IN_A_STEP)
        return live()
    if method in _PLAIN_STEPS:
        return tape.call("memory", partial(StepRequest, f"{name}.{method.strip('_')}", list(args)), live)
    key = args[0] if args else kwargs.get("key")
    if method == "__setitem__":
        reads.remember((id(cache), key), args[1])
        with unrecorded():
            return None if tape.is_replay else live()
    default = args[1] if args[1:] else kwargs.get("default", None if method in _DEFAULT_TO_NONE else ABSENT)

    def read() -> tuple[bool, Any]:
        with unrecorded():
            return (result := live()) is not default, result

    def miss() -> Any:
        if default is ABSENT:
            raise KeyError(key)
        return default

    parts = tuple(key) if isinstance(key, tuple) else (key,)
    result = reads.read(Lookup(name, (id(cache), key), parts, read, miss, compute))
    if method == "setdefault":
        reads.remember((id(cache), key), result)
    return result


def _decorated_call(frame: FrameType) -> tuple[Any, Callable[[], Any] | None]:
    """If a frame is cachetools' wrapper of one of the user's functions, return that function and its call."""
    if not str(frame.f_globals.get("__name__")).startswith("cachetools"):
        return None, None
    values = frame.f_locals
    function: Any = values.get("func") or values.get("method")
    if not _is_users(function):
        return None, None
    owner = [] if "func" in values else [getattr(values["self"], "__dict__", {}).get("_obj", values["self"])]
    return function, partial(function, *owner, *values["args"], **values["kwargs"])


class _DictAsCache(MutableMapping[Any, Any]):
    """Stands between `@cached({})` and its dict, whose own methods cannot be patched."""

    def __init__(self, items: dict[Any, Any]) -> None:
        self._items = items

    def __getitem__(self, key: Any) -> Any:
        return self._items[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._items[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._items[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return self._items.setdefault(key, default)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self._items], 0)
