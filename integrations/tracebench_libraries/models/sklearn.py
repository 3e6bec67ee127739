"""scikit-learn's estimators, and others that follow its interface."""

import inspect
from collections.abc import Callable
from pathlib import Path
from types import MethodType
from typing import Any
from weakref import WeakKeyDictionary

from tracebench.adapter import import_extra
from tracebench.adapter.capture import ModelInstrumentor, Pin, Wrapper
from tracebench.adapter.replay import NotReplayable, Reason

_CHANGING_METHODS = ("fit", "partial_fit", "fit_transform", "fit_predict", "set_params")
_DATA_ONLY_TYPES = {"sklearn.tree._tree.Tree", "numpy.dtype"}
_FILE = "model.skops"


class SklearnInstrumentor(ModelInstrumentor):
    """Records the predictions of estimators that a tracker has pinned, until the job changes them."""

    methods: tuple[str, ...] = ("predict", "predict_proba", "predict_log_proba", "decision_function")

    def patch(self) -> None:
        self._pin_of_part: WeakKeyDictionary[Any, Pin] = WeakKeyDictionary()

    def watch_model(self, model: Any, pin: Pin) -> None:
        """Patches go on the class, since on an instance they would get into the job's own pickles."""
        self.session.pins.attach(model, pin)
        self.watch_class(type(model))
        self.patches.wrap(type(model), "__reduce_ex__", self._copying)
        inner = model.get_params(deep=True).values() if hasattr(model, "get_params") else ()
        for part in (model, *(each for each in inner if hasattr(each, "fit") and not isinstance(each, type))):
            self._pin_of_part[part] = pin
            for name in _CHANGING_METHODS:
                self.wrap_method(type(part), name, self._changing)

    def wrap_method(self, cls: type, name: str, wrapper: Wrapper) -> None:
        """`available_if` keeps a method in a descriptor's `fn`, where other libraries expect to find it."""
        if hasattr(found := inspect.getattr_static(cls, name, None), "fn"):
            self.patches.wrap(
                found,
                "fn",
                lambda run, _, args, kwargs: wrapper(MethodType(run, args[0]), args[0], args[1:], kwargs),
            )
        else:
            super().wrap_method(cls, name, wrapper)

    def _predicting(self, run: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
        return self.session.predict(model, run.__name__, run, args, kwargs)

    def _changing(self, run: Callable[..., Any], part: Any, args: Any, kwargs: Any) -> Any:
        if part is not None and (pin := self._pin_of_part.get(part)):
            self.session.pins.changed(pin)
        return run(*args, **kwargs)

    def _copying(self, run: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
        if self.session.pins.of_model(model):
            self.session.count_unseen(
                "a loaded model was copied or pickled, and calls on a copy are not seen"
            )
        return run(*args, **kwargs)

    def snapshot(self, model: Any, folder: Path) -> None:
        _skops().dump(model, folder / _FILE)

    def load(self, folder: Path, trust_code: bool) -> Any:
        if not trust_code and (types := types_needing_trust(folder / _FILE)):
            raise NotReplayable(
                Reason.NEEDS_TRUST, f"loading it would run {', '.join(types)}: pass --trust-code"
            )
        return _skops().load(folder / _FILE, _skops().get_untrusted_types(file=folder / _FILE))


def _skops() -> Any:
    return import_extra("skops.io", "mlflow", "a skops file")


def types_needing_trust(file: Path) -> list[str]:
    """The types in a skops file whose loading could run code."""
    return sorted(set(_skops().get_untrusted_types(file=file)) - _DATA_ONLY_TYPES)
