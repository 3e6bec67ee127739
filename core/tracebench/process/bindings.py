"""Gives our wrappers to code that took hold of a function before it was wrapped, as `default_factory=time.time` does."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from types import BuiltinFunctionType, CellType, FunctionType, ModuleType
from typing import Any, get_args

from pydantic import BaseModel

from tracebench.process.patches import Patches

_PYDANTIC_PARTS = (
    "__pydantic_core_schema__",
    "__pydantic_validator__",
    "__pydantic_serializer__",
    "__pydantic_complete__",
)


def rebind(module: ModuleType, all_patches: Iterable[Patches]) -> None:
    """Rebind a module's names, and the defaults, attributes and fields of the functions and classes that it defines."""
    for patches in all_patches:
        _Rebinder(module, patches).run()


class _Rebinder:
    """Puts one instrumentor's wrappers into one module."""

    def __init__(self, module: ModuleType, patches: Patches) -> None:
        self._module, self._patches, self._wrappers = module, patches, patches.wrappers_by_original()
        self._rebuilt_models: list[type] = []

    def run(self) -> None:
        self._rebind_attributes(self._module, self._module.__name__)

    def _wrapped(self, value: Any) -> Any:
        """Return the wrapper for a function, or else the value itself."""
        if type(value) is BuiltinFunctionType and isinstance(cls := value.__self__, type):
            # Each use of a class method such as `datetime.now` makes a new object, so its id tells nothing.
            is_wrapped = any(self._patches.has_wrapped(each, value.__name__) for each in cls.__mro__)
            return getattr(cls, value.__name__) if is_wrapped else value
        return self._wrappers.get(id(value), value)

    def _rebind_attributes(self, owner: Any, module: str, prefix: str = "") -> None:
        for name, value in list(vars(owner).items()):
            inner = value.__func__ if type(value) in (staticmethod, classmethod) else value
            if (wrapper := self._wrapped(inner)) is not inner:
                self._patches.replace(owner, name, wrapper if inner is value else type(value)(wrapper))
            elif type(inner) is FunctionType and inner.__module__ == module:
                self._rebind_function(inner)
            elif issubclass(type(value), type) and _is_defined_as(value, module, prefix + name):
                self._rebind_class(value, module)  # Other names for a class may form a circle.

    def _rebind_class(self, cls: type, module: str) -> None:
        self._rebind_attributes(cls, module, f"{cls.__qualname__}.")
        for field in vars(cls).get("__dataclass_fields__", {}).values():  # A later subclass copies these.
            field.default_factory = self._wrapped(field.default_factory)
        if BaseModel in cls.__mro__ and vars(cls).get("__pydantic_complete__"):
            self._rebind_model(cls)

    def _rebind_function(self, function: FunctionType) -> None:
        """A dataclass's `__init__` has its factories in its closure, and that of an attrs class in its own globals."""
        if function.__defaults__:
            function.__defaults__ = tuple(map(self._wrapped, function.__defaults__))
        keywords = function.__kwdefaults__ or {}
        keywords.update({name: self._wrapped(value) for name, value in keywords.items()})
        for cell in function.__closure__ or ():
            if (
                cell != CellType()
                and (wrapper := self._wrapped(cell.cell_contents)) is not cell.cell_contents
            ):
                cell.cell_contents = wrapper
        for name in function.__code__.co_names:
            if name.startswith("__attr_factory_"):
                function.__globals__[name] = self._wrapped(function.__globals__[name])

    def _rebind_model(self, model: Any) -> None:
        """pydantic compiles each factory into the validators of the model, and of the models that contain it."""
        is_stale = False
        for field in model.model_fields.values():
            factory, field.default_factory = field.default_factory, self._wrapped(field.default_factory)
            is_stale |= factory is not field.default_factory or self._has_rebuilt_model(field.annotation)
        if is_stale:
            self._rebuilt_models.append(model)
            _rebuild_or_keep(model, model.model_rebuild)

    def _has_rebuilt_model(self, annotation: Any) -> bool:
        is_rebuilt = any(annotation is each for each in self._rebuilt_models)
        return is_rebuilt or any(map(self._has_rebuilt_model, get_args(annotation)))


def _is_defined_as(cls: type, module: str, name: str) -> bool:
    return (cls.__module__, cls.__qualname__) == (module, name)


def _rebuild_or_keep(model: type, rebuild: Callable[..., object]) -> None:
    """A rebuild that fails leaves a model unusable, so its old validator is then put back."""
    before = {name: vars(model)[name] for name in _PYDANTIC_PARTS}
    with suppress(Exception):
        rebuild(force=True)
        return
    for name, part in before.items():
        setattr(model, name, part)
