"""Records `predict` of statsmodels' fitted results: OLS, GLM, Logit and their kin, from arrays or from a formula."""

import inspect
import pickle
import sys
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tracebench.adapter.models import (
    ModelInstrumentor,
    ModelKind,
    NotReplayable,
    PlainCall,
    Reason,
    outermost_call,
    state_of,
    without_secret,
)
from tracebench.adapter.steps import current_tape
from tracebench.errors import BadInput
from tracebench_libraries.models.statsmodels_pickle import pickle_without_rows

_FILE = "model.statsmodels"
_UNRECORDED_METHODS = (
    *("predict", "predict_prob", "get_prediction"),
    *("forecast", "get_forecast", "forecast_interval", "simulate"),
)
_OTHER_RESULTS = {
    "statsmodels.tsa.vector_ar.var_model": "VARProcess",
    "statsmodels.tsa.vector_ar.vecm": "VECMResults",
    "statsmodels.tsa.forecasting.theta": "ThetaModelResults",
    "statsmodels.tsa.forecasting.stl": "STLForecastResults",
    "statsmodels.genmod.bayes_mixed_glm": "BayesMixedGLMResults",
}
"""The fitted classes that do not derive from `Results`, by module."""
_UNRECORDED = "of statsmodels, only `results.predict(rows)` is recorded, and not for a time series, GAM or survival model"
_ROW_ARGUMENTS = ("offset", "exposure", "exog_infl", "exog_precision")
"""The arguments that have a value for each row. They are stored in the rows, so that each is erased with its row."""
_STATISTICS_WITHOUT_ROWS = {"use_t", "scale", "bse", "tvalues", "pvalues"}
_METHODS_WITH_ROWS = {"summary", "summary2", "get_influence", "get_margeff", "endog", "exog"}
_PROBED_ROWS = 3


class StatsmodelsInstrumentor(ModelInstrumentor):
    """Records `Results.predict`. Any other way to predict or forecast is a gap."""

    versions = "statsmodels>=0.14"
    non_deciding_callers = ("statsmodels",)
    may_draw = False
    _base: Any = None

    def patch(self) -> None:
        self.patches.when_imported("statsmodels.base.model", self._watch_models)
        self.patches.when_imported("statsmodels.base.wrapper", self._watch_wrappers)
        for module, name in _OTHER_RESULTS.items():
            self.patches.when_imported(module, partial(self._watch_other_results, name))

    def _watch_models(self, module: Any) -> None:
        self._base = module
        self.watch_class(module.Results)
        unrecorded = dict.fromkeys(_UNRECORDED_METHODS, self._on_unrecorded)
        self.patches.wrap_in_subclasses(module.Results, unrecorded)
        self.patches.wrap_in_subclasses(module.Model, {"predict": self._on_unrecorded})

    def _watch_wrappers(self, module: Any) -> None:
        """`fit` returns a wrapper. Its class is given its own `forecast` and the like after it has been defined."""

        def populate(run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> None:
            run(*args, **kwargs)
            with self.capture.faults.guard("watch a statsmodels class"):
                self._mark_unrecorded(args[0])

        self.patches.wrap(module, "populate_wrapper", populate)
        self.patches.wrap(module.ResultsWrapper, "__getstate__", self.capture.on_pickle)
        self.patches.wrap_in_subclasses(
            module.ResultsWrapper, dict.fromkeys(_UNRECORDED_METHODS, self._on_unrecorded)
        )

    def _watch_other_results(self, name: str, module: Any) -> None:
        self._mark_unrecorded(getattr(module, name))

    def _mark_unrecorded(self, cls: type) -> None:
        for name in vars(cls).keys() & _UNRECORDED_METHODS:
            self.patches.wrap(cls, name, self._on_unrecorded)

    def _on_unrecorded(self, run: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
        if not self.capture.is_training_or_explaining():
            self.capture.report_uncounted(_UNRECORDED)
            if self.kind_of(model):
                self._check_has_rows(args, kwargs)
        with outermost_call():
            return run(*args, **kwargs)

    def on_predict(self, run: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
        if not self.kind_of(model):
            return self._on_unrecorded(run, model, args, kwargs)
        self._check_has_rows(args, kwargs)
        return super().on_predict(run, model, args, kwargs)

    def _check_has_rows(self, args: Any, kwargs: Any) -> None:
        """With no rows a model answers for its training rows, which a replayed decision does not have."""
        is_in_sample = (args[0] if args else kwargs.get("exog")) is None
        if is_in_sample and (tape := current_tape()) and not self.capture.is_training_or_explaining():
            tape.gap("the training rows of a statsmodels model", "pass the rows to predict for")

    def kind_of(self, value: object) -> ModelKind | None:
        """A class with a `predict` of its own takes other arguments, and may need its training rows."""
        if not (self._base and isinstance(results := _results(value), self._base.Results)):
            return None
        owner = next(each for each in type(results).__mro__ if "predict" in vars(each))
        is_series = type(results.model).__module__.startswith("statsmodels.tsa.")
        return self if owner is self._base.Results and not is_series else None

    def is_sufficient(self, model: Any, words: Collection[object]) -> bool:
        """Residuals, R² and the like are computed from the training rows when they are first read."""
        cls: type = type(_results(model))
        return _names_needing_rows(cls).isdisjoint(words)

    def state(self, model: Any) -> Hashable:
        """Leave out the rows, which are large, and the cache, which `summary` fills."""
        results = _results(model)
        parts = {name: vars(results.model).get(name) for name in ("family", "link", "distr", "formula")}
        fitted = SimpleNamespace(params=results.params, model=id(results.model), **parts)
        return state_of(fitted, lambda part: type(part).__module__.startswith("statsmodels.genmod"))

    def keeps_order(self, model: Any) -> bool:
        return True

    def to_plain_call(self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> PlainCall:
        options = dict(zip(("exog", "transform"), args, strict=False)) | dict(kwargs)
        if len(args) > 2:
            raise BadInput("statsmodels' predict is recorded only if its options are given by name")
        if (rows := options.pop("exog", None)) is None:
            if any(getattr(model.model, name, None) is not None for name in _ROW_ARGUMENTS):
                raise BadInput("this model's predict is recorded only if it is given its rows")
            rows, options["transform"] = model.model.exog, False
        numpy = sys.modules["numpy"]
        if getattr(rows, "ndim", 0) == 2 and not hasattr(model.model, "formula"):
            options["layout"] = _layout(numpy.asarray(rows))
        by_row = {
            name: numpy.asarray(options.pop(name)) for name in _ROW_ARGUMENTS if numpy.ndim(options.get(name))
        }
        if not by_row:
            return PlainCall([rows], options)
        if getattr(rows, "ndim", 0) == 2 and hasattr(rows, "assign"):
            return PlainCall([_with_columns(rows, by_row)], options | {"columns": _widths(by_row)})
        return PlainCall([{"exog": rows, **by_row}], options | {"is_dict": True})

    def call(self, model: Any, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        [rows], options = args, dict(kwargs)
        if options.pop("is_dict", False):
            options |= rows
            rows = options.pop("exog")
        for name, width in reversed(options.pop("columns", {}).items()):
            last = rows.iloc[:, -(width or 1) :].to_numpy()
            options[name], rows = last if width else last[:, 0], rows.iloc[:, : -(width or 1)]
        if layout := options.pop("layout", None):
            rows = _in_layout(rows, *layout)
        return model.predict(rows, **options)

    def snapshot(self, model: Any, folder: Path) -> None:
        data = without_secret(pickle_without_rows(model))
        with outermost_call():
            if _probe(_results(pickle.loads(data)), rows := _first_rows(model)) != _probe(
                _results(model), rows
            ):
                raise BadInput("answers differently without its training rows, so it was not stored")
        (folder / _FILE).write_bytes(data)

    def load(self, folder: Path, trust_code: bool) -> Any:
        if not trust_code:
            advice = "pass --trust-code if you trust its signer with that"
            raise NotReplayable(Reason.NEEDS_TRUST, f"loading its model would run a pickle: {advice}")
        model = pickle.loads((folder / _FILE).read_bytes())
        if spec := getattr(model.model.data, "model_spec", None):  # The engine is a global option.
            import_module("statsmodels.formula").options.formula_engine = type(spec).__module__.split(".")[0]
        return model


def _results(model: Any) -> Any:
    """Look inside the wrapper that `fit` returns."""
    wrapper = getattr(sys.modules.get("statsmodels.base.wrapper"), "ResultsWrapper", ())
    return model._results if issubclass(type(model), wrapper) else model


@cache
def _names_needing_rows(cls: type) -> set[str]:
    lazy = {name for name in dir(cls) if inspect.isdatadescriptor(inspect.getattr_static(cls, name))}
    return {name for name in lazy - _STATISTICS_WITHOUT_ROWS if name[0] != "_"} | _METHODS_WITH_ROWS


def _layout(array: Any) -> tuple[str, bool]:
    """Return the memory order, and whether the array is a slice with gaps. Both choose how `dot` adds up its terms."""
    if array.flags.forc:
        return "C" if array.flags.c_contiguous else "F", False
    return "C" if array.strides[0] >= array.strides[1] else "F", True


def _in_layout(rows: Any, order: str, has_gaps: bool) -> Any:
    numpy = sys.modules["numpy"]
    height, width = (values := numpy.asarray(rows)).shape
    array = numpy.empty((height + has_gaps, width + has_gaps), values.dtype, order)[:height, :width]
    array[...] = values
    return type(rows)(array, rows.index, rows.columns, copy=False) if hasattr(rows, "iloc") else array


def _widths(by_row: Mapping[str, Any]) -> dict[str, int]:
    """Return the number of columns of each argument, or 0 if it has one dimension."""
    return {name: each.shape[1] if each.ndim > 1 else 0 for name, each in by_row.items()}


def _with_columns(frame: Any, by_row: Mapping[str, Any]) -> Any:
    columns = {
        f"{name}_argument_{at}": column
        for name, each in by_row.items()
        for at, column in enumerate(each.reshape(len(frame), -1).T)
    }
    return frame.assign(**columns)


def _first_rows(model: Any) -> Any:
    return None if (rows := model.model.exog) is None else rows[:_PROBED_ROWS]


def _probe(model: Any, rows: Any) -> bytes | None:
    """Return a model's answers for a few rows. Some models need more arguments, and cannot be checked this way."""
    try:
        return None if rows is None else bytes(model.predict(rows, transform=False).tobytes())
    except Exception:
        return None
