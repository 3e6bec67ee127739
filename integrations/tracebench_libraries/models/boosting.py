"""The base class and the helpers of the XGBoost, LightGBM and CatBoost instrumentors."""

import math
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from copy import deepcopy
from importlib import import_module
from os import PathLike
from typing import Any

from tracebench.adapter.models import (
    ModelInstrumentor,
    NotReplayable,
    Reason,
    is_inside_call,
    note_change,
    outermost_call,
    state_of,
)
from tracebench.errors import BadInput

LIBRARIES = ("xgboost", "lightgbm", "catboost")
_EXPLAINING_OPTIONS = ("pred_contrib", "pred_contribs", "pred_interactions")
_MAX_CELLS_REMEMBERED = 20_000_000


class BoostingInstrumentor(ModelInstrumentor):
    """An instrumentor for a library whose trees lie in native memory, where no attribute shows a change."""

    needs_code = may_draw = False
    classes: tuple[str, ...]
    """The names of the library's model classes, with subclasses first. A replay builds no other."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.non_deciding_callers = (name,)
        self.matrix_rows: dict[int, Any] = {}
        """The rows that each of the library's own matrices was built from, by the matrix's id."""

    @property
    def library(self) -> Any:
        return sys.modules.get(self.name) or import_module(self.name)

    def watch_changes(self, cls: type, methods: Iterable[str]) -> None:
        """`methods` are those that change a model in place."""
        self.patches.wrap(cls, "__getstate__", self.capture.on_pickle)
        for name in filter(lambda name: hasattr(cls, name), methods):
            self.patches.wrap(cls, name, _mutate)

    def watch_matrices(self, cls: type) -> None:
        self.patches.wrap(cls, "__init__", self._build_matrix)

    def _build_matrix(self, run: Callable[..., Any], matrix: Any, args: Any, kwargs: Any) -> None:
        """Copy the rows that a matrix is built from: it forgets their labels and dtypes, and the job may reuse its buffer."""
        run(*args, **kwargs)
        if is_inside_call() or self.capture.is_training_or_explaining():
            return
        with self.capture.faults.guard("copy the rows of a DMatrix or Pool"):
            data = args[0] if args else kwargs.get("data")
            if hasattr(data, "shape") or isinstance(data, list):
                cells = getattr(data, "nnz", None) or math.prod((matrix.num_row(), matrix.num_col()))
                if cells <= _MAX_CELLS_REMEMBERED:
                    weakref.finalize(matrix, self.matrix_rows.pop, id(matrix), None).atexit = False
                    self.matrix_rows[id(matrix)] = deepcopy(data)

    def on_predict(self, run: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
        if any(map(kwargs.get, _EXPLAINING_OPTIONS)):
            with outermost_call():
                return run(*args, **kwargs)
        return super().on_predict(run, model, args, kwargs)

    def state(self, model: Any) -> Hashable:
        return state_of(model, lambda part: hasattr(part, "predict") or hasattr(part, "get_params"))

    def keeps_order(self, model: Any) -> bool:
        return True

    def class_name(self, model: Any) -> str:
        return next(name for name in self.classes if isinstance(model, getattr(self.library, name, ())))

    def class_named(self, name: str) -> Any:
        if name not in self.classes:
            raise NotReplayable(Reason.NOT_CAPTURED, f"its model is a {name}, which is never recorded")
        return getattr(self.library, name)


def _mutate(run: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
    try:
        return run(*args, **kwargs)
    finally:
        note_change(model)


def library_of(model: object) -> str | None:
    """Name the boosting library that a model's class belongs to. A subclass of the user's belongs to none."""
    package = type(model).__module__.partition(".")[0]
    return package if package in LIBRARIES else None


def split_rows(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, list[Any], dict[str, Any]]:
    """Return a call's rows, its other positional arguments, and its other keywords."""
    options = dict(kwargs)
    data, *others = args or [options.pop("data" if "data" in options else "X")]
    if isinstance(data, str | PathLike):
        raise BadInput("the model was given a file's name, and not its rows")
    return data, others, options


def with_offsets(data: Any, offsets: Any) -> tuple[Any, int]:
    """Append each row's starting score to it, so that both are erased together. Also return the number of new columns."""
    numpy = sys.modules["numpy"]
    if offsets is None or not numpy.size(offsets):
        return data, 0
    columns = numpy.asarray(offsets).reshape(numpy.shape(data)[0], -1)
    if hasattr(data, "iloc"):
        added = {f"starting_score_{at}": each for at, each in enumerate(columns.T)}
        return data.assign(**added), len(added)
    if not isinstance(data, numpy.ndarray):
        raise BadInput("a base margin or a baseline is recorded only with pandas or NumPy rows")
    return numpy.column_stack([data, columns]), columns.shape[1]


def without_offsets(data: Any, columns: int) -> tuple[Any, Any]:
    if not columns:
        return data, None
    cells = getattr(data, "iloc", data)
    offsets = import_module("numpy").array(cells[:, -columns:], float)
    return cells[:, :-columns], offsets[:, 0] if columns == 1 else offsets
