"""Records the predictions of scikit-learn's estimators, and of others that follow its interface."""

import inspect
import sys
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from types import MethodType
from typing import Any, cast
from weakref import WeakSet

from tracebench.adapter.models import (
    ModelInstrumentor,
    ModelKind,
    NotReplayable,
    Reason,
    outermost_call,
    pickled,
    state_of,
)
from tracebench.errors import BadInput, import_extra
from tracebench.process.patches import Wrapper
from tracebench.source.model_code import ModelCode
from tracebench.source.ownership import is_user_object
from tracebench.text.safe_text import is_secret_name
from tracebench_libraries.models.boosting import library_of

_FIT_METHODS = ("fit", "partial_fit", "fit_transform", "fit_predict")
_STAGED = {"staged_predict", "staged_predict_proba", "staged_decision_function"}
_DATA_ONLY_TYPES = {"sklearn.tree._tree.Tree", "numpy.dtype"}
_SETTINGS = {
    "transform_output": "default",
    "enable_metadata_routing": False,
    "assume_finite": False,
    "array_api_dispatch": False,
    "sparse_interface": "spmatrix",
}
"""scikit-learn's global settings that can change an answer, with their defaults."""
_PARALLEL = "calls under sklearn.utils.parallel are taken for training"
_SAFE, _PICKLED = "model.skops", "model.pkl"


class SklearnInstrumentor(ModelInstrumentor):
    """Records the predictions of every estimator, wherever it came from."""

    versions = "scikit-learn>=1.3"
    methods: tuple[str, ...] = (
        "predict",
        "predict_proba",
        "predict_log_proba",
        "decision_function",
        "score_samples",
    )
    non_deciding_callers = ("sklearn", "shap", "lime", "eli5")

    saved_files = rb"PK|\x80|x[\x01^\x9c\xda]|\x1f\x8b|BZh|\xfd7zXZ|\x04.M\x18"  # skops, a pickle, or joblib's compressors.

    def patch(self) -> None:
        """Patches go on classes, since on an instance they would get into the job's own pickles."""
        self._watched: WeakSet[type] = WeakSet()
        self.patches.when_imported("sklearn.base", self._watch_estimators)
        self.patches.when_imported(
            "sklearn.utils.parallel",
            lambda module: self.patches.wrap(
                module.Parallel, "__call__", self.uncounted(_PARALLEL, "use joblib.Parallel instead")
            ),
        )

    def on_predict(self, run: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
        """A boosting library's own instrumentor stores its estimators in a format that needs no trust."""
        on_predict = super().on_predict
        if library := library_of(model):
            with suppress(BadInput):  # Its version is not supported, and that has been reported.
                on_predict = self.capture.instrumentor(library).on_predict
        return on_predict(run, model, args, kwargs)

    def kind_of(self, value: object) -> ModelKind | None:
        if type(value) not in self._watched or not (
            hasattr(value, "get_params") or self.capture.pins.latest(value)
        ):
            return None
        if library := library_of(value):
            with suppress(BadInput):
                return cast(ModelKind, self.capture.instrumentor(library))
        return self

    def _watch_estimators(self, module: Any) -> None:
        def init_subclass(run: Callable[..., Any], cls: type, args: Any, kwargs: Any) -> None:
            run(*args, **kwargs)
            with self.capture.faults.guard("watch the predictions of an estimator"):
                self.watch_class(cls)

        self.patches.wrap(module.BaseEstimator, "__init_subclass__", init_subclass)
        self.patches.wrap(module.BaseEstimator, "__getstate__", self.capture.on_pickle)
        waiting = [module.BaseEstimator]
        for cls in waiting:
            waiting += cls.__subclasses__()
            self.watch_class(cls)

    def watch_class(self, cls: type) -> None:
        """Each method is wrapped in the class that defines it, which may be a mixin."""
        for owner in set(cls.__mro__).difference(self._watched):
            self._watched.add(owner)
            # scikit-learn's own `fit` needs no wrapper, since the stack shows it.
            wraps_fit = not owner.__module__.startswith("sklearn.")
            for name in vars(owner).keys() & {*self.methods, *(_FIT_METHODS if wraps_fit else ())}:
                self._wrap(owner, name, self.on_predict if name in self.methods else _fit)
            for name in vars(owner).keys() & _STAGED:
                self._wrap(owner, name, self.uncounted("an ensemble's staged predictions are not recorded"))

    def _wrap(self, cls: type, name: str, wrapper: Wrapper) -> None:
        """`available_if` keeps a method in a descriptor's `fn`, where other libraries expect to find it."""
        if hasattr(found := vars(cls)[name], "fn"):
            self.patches.wrap(
                found,
                "fn",
                lambda run, _, args, kwargs: wrapper(MethodType(run, args[0]), args[0], args[1:], kwargs),
            )
        elif inspect.isfunction(found):
            self.patches.wrap(cls, name, wrapper)

    def state(self, model: Any) -> Hashable:
        return state_of(model, lambda part: hasattr(part, "get_params") or is_user_object(part))

    def keeps_order(self, model: Any) -> bool:
        final = model.steps[-1][1] if hasattr(model, "steps") else model
        return type(final).__module__.startswith(("sklearn.", "xgboost.", "lightgbm.", "catboost."))

    def settings(self) -> Mapping[str, object]:
        current = sys.modules["sklearn"].get_config() if "sklearn.base" in sys.modules else {}
        return {
            name: current[name]
            for name, default in _SETTINGS.items()
            if current.get(name, default) != default
        }

    def use_settings(self, settings: Mapping[str, Any]) -> Any:
        return import_module("sklearn").config_context(
            **{name: settings[name] for name in _SETTINGS if name in settings}
        )

    def snapshot(self, model: Any, folder: Path) -> None:
        """skops cannot hold the user's own code, nor every library's objects. A pickle can, and replays only with trust."""
        code = ModelCode(model)
        if not (code.modules or code.unimportable or _has_secret_name(model)):
            with suppress(Exception):
                (folder / _SAFE).write_bytes(_skops().dumps(model))
                return
        (folder / _PICKLED).write_bytes(pickled(model))

    def load(self, folder: Path, trust_code: bool) -> Any:
        return self.open_saved(folder / (_PICKLED if (folder / _PICKLED).exists() else _SAFE), trust_code)

    def open_saved(self, file: Path, trust_code: bool) -> Any:
        with file.open("rb") as stream:
            is_pickle = stream.read(2) != b"PK"
        if not trust_code and (what := ["a pickle"] if is_pickle else types_needing_trust(file)):
            advice = "pass --trust-code if you trust its signer with that"
            raise NotReplayable(
                Reason.NEEDS_TRUST, f"loading its model would run {', '.join(what)}: {advice}"
            )
        if is_pickle:
            return import_module("joblib").load(file)
        return _skops().load(file, _skops().get_untrusted_types(file=file))


def _has_secret_name(model: Any) -> bool:
    """Read the attributes of an estimator and of those inside it. `get_params` raises if an old pickle lacks one."""
    waiting, seen = [model], set()
    for value in waiting:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, list | tuple):
            waiting += value
        elif hasattr(type(value), "get_params"):
            for name, each in getattr(value, "__dict__", {}).items():
                if isinstance(each, str) and each and is_secret_name(name):
                    return True
                waiting.append(each)
    return False


def _fit(run: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
    with outermost_call():
        return run(*args, **kwargs)


@cache
def _skops() -> Any:
    """Import skops, without the array libraries that the job does not use.

    skops imports every package of scikit-learn, and those for torch, dask and CuPy import their libraries.
    That would cost the job seconds and hundreds of megabytes.
    """
    unused = [name for name in ("cupy", "dask", "torch") if name not in sys.modules]
    hidden = [f"sklearn.externals.array_api_compat.{name}" for name in unused]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]  # None makes an import fail.
    try:
        return import_extra("skops.io", "mlflow", "a skops file")
    finally:
        for name in hidden:
            sys.modules.pop(name, None)


def types_needing_trust(file: Path) -> list[str]:
    """List the types in a skops file whose loading could run code."""
    return sorted(set(_skops().get_untrusted_types(file=file)) - _DATA_ONLY_TYPES)
