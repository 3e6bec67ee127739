"""The loaded models whose calls are decisions, and the wrappers on their classes."""

import copy
import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial, wraps
from typing import Any

from tracebench.evidence.record import Component
from tracebench_mlflow.autolog.pinning import Loaded, unstored

ESTIMATOR_METHODS = ("predict", "predict_proba", "predict_log_proba", "decision_function")
_CHANGING_METHODS = ("fit", "partial_fit", "fit_transform", "fit_predict", "set_params")

Around = Callable[[Any, str, Callable[..., Any], Sequence[Any], Mapping[str, Any]], Any]
"""Called with the object, the method's name, the bound original, and its arguments."""


class WatchedModels:
    def __init__(self, predict: Around, lose_sight: Callable[[str], None]) -> None:
        self._predict, self._lose_sight = predict, lose_sight
        self._models: dict[int, Loaded] = {}  # By id: a pyfunc model cannot be hashed.
        self._parts: dict[int, Loaded] = {}
        self._methods: dict[type, dict[str, Around]] = {}

    def get(self, model: Any) -> Loaded | None:
        return self._models.get(id(model))

    @property
    def has_had_any(self) -> bool:
        return bool(self._methods)

    def add(self, model: Any, flavor: str, loaded: Loaded) -> None:
        if flavor == "pyfunc":
            _remember(self._models, model, loaded)
            self._wrap(type(model), dict.fromkeys(("__reduce_ex__", "predict_stream"), self._unseen))
            # MLflow's evaluators, like some jobs, call the estimator inside it.
            if model.metadata.flavors["python_function"].get("loader_module") == "mlflow.sklearn":
                self.add(model.get_raw_model(), "sklearn", loaded)
        elif flavor == "sklearn":
            _remember(self._models, model, replace(loaded, call={"flavor": "sklearn", "model_config": None}))
            methods = dict.fromkeys(ESTIMATOR_METHODS, self._predict)
            self._wrap(type(model), {**methods, "__reduce_ex__": self._unseen})
            for part in _parts_of(model):
                _remember(self._parts, part, loaded)
                self._wrap(type(part), dict.fromkeys(_CHANGING_METHODS, self._change))

    def wrap_again(self, owner: object) -> None:
        """MLflow's own autologging puts back the methods that it found, which may be from before ours."""
        if isinstance(owner, type) and owner in self._methods:
            self._wrap(owner, {})

    def _wrap(self, owner: type, methods: Mapping[str, Around]) -> None:
        self._methods[owner] = {**self._methods.get(owner, {}), **methods}
        for name, around in self._methods[owner].items():
            _wrap_method(owner, name, around)

    def _change(
        self, part: Any, _: str, run: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """An estimator that is fitted again is no longer the one whose bytes we hold."""
        if loaded := self._parts.get(id(part)):
            changed = unstored(Component.MODEL, loaded.uris, loaded.run, "was then changed by the job")
            self._models.update(
                {key: changed for key, each in list(self._models.items()) if each.part is loaded.part}
            )
        return run(*args, **kwargs)

    def _unseen(
        self, model: Any, name: str, run: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if id(model) in self._models:
            self._lose_sight(
                "a loaded model's predict_stream is not recorded"
                if name == "predict_stream"
                else "a loaded model was copied or pickled, and calls on a copy are not seen"
            )
        return run(*args, **kwargs)


def _remember(by_id: dict[int, Loaded], thing: Any, loaded: Loaded) -> None:
    by_id[id(thing)] = loaded
    weakref.finalize(thing, by_id.pop, id(thing), None).atexit = False


def _parts_of(estimator: Any) -> list[Any]:
    """It, and the estimators inside it."""
    inner = estimator.get_params(deep=True).values() if hasattr(estimator, "get_params") else ()
    return [estimator, *(each for each in inner if hasattr(each, "fit") and not isinstance(each, type))]


def _wrap_method(owner: type, name: str, around: Around) -> None:
    """On the class, since on an instance it would get into the job's own pickles.

    It stays the kind of attribute that it was, or MLflow's own autologging would pass it over.
    """
    found = inspect.getattr_static(owner, name, None)
    original: Any = getattr(found, "fn", found)  # scikit-learn's `available_if` holds the method there.
    is_method = inspect.isfunction(original) or original is object.__reduce_ex__
    if is_method and not getattr(original, "tracebench_watched", False):
        watched = _watched(original, name, _EmptyWhenPickled([around]))
        if original is not found:
            vars(found := copy.copy(found))["fn"] = watched
        setattr(owner, name, found if hasattr(found, "fn") else watched)


class _EmptyWhenPickled(list[Around]):
    """cloudpickle copies a class of the job's own whole, with our wrappers and all that they refer to."""

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        return list, ()


def _watched(original: Callable[..., Any], name: str, around: list[Around]) -> Callable[..., Any]:
    @wraps(original)
    def watched(estimator: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = partial(original, estimator)
        return around[0](estimator, name, run, args, kwargs) if around else run(*args, **kwargs)

    vars(watched)["tracebench_watched"] = True
    return watched
