"""Records the predictions of XGBoost's boosters and its scikit-learn estimators, stored as UBJSON."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tracebench.adapter.models import PlainCall
from tracebench.errors import BadInput
from tracebench_libraries.models.boosting import (
    BoostingInstrumentor,
    split_rows,
    with_offsets,
    without_offsets,
)

_MUTATING_METHODS = (
    "update",
    "boost",
    "load_model",
    "load_config",
    "set_param",
    "set_attr",
    "_set_feature_info",
    "__setstate__",
)
_ATTRIBUTES = (
    "missing",
    "objective",
    "booster",
    "n_classes_",
    "enable_categorical",
    "feature_types",
    "n_jobs",
)
"""The attributes that affect an estimator's predictions or their speed, apart from its booster."""


class XgboostInstrumentor(BoostingInstrumentor):
    """Records a `Booster`'s predictions. The scikit-learn instrumentor hands over those of XGBoost's estimators."""

    versions = ("xgboost>=2", "xgboost-cpu>=2")
    methods = ("predict", "inplace_predict", "predict_proba")
    classes = (
        "XGBRFClassifier",
        "XGBRFRegressor",
        "XGBClassifier",
        "XGBRegressor",
        "XGBRanker",
        "XGBModel",
        "Booster",
    )

    saved_files = rb"\s*\{.{0,16}learner"

    def patch(self) -> None:
        self.watch_class(self.library.Booster)
        self.watch_changes(self.library.Booster, _MUTATING_METHODS)
        self.watch_matrices(self.library.DMatrix)

    def to_plain_call(self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> PlainCall:
        data, others, options = split_rows(args, kwargs)
        margin = options.pop("base_margin", None)
        if isinstance(matrix := data, self.library.DMatrix):
            data, margin = self._rows_of(matrix), matrix.get_base_margin()
            options["matrix"] = {"missing": matrix.missing}
            if not hasattr(data, "columns"):
                options["matrix"] |= {
                    "feature_names": matrix.feature_names,
                    "feature_types": matrix.feature_types,
                }
            elif matrix.feature_names != list(map(str, data.columns)):
                options["matrix"]["feature_names"] = matrix.feature_names
        data, columns = with_offsets(data, margin)
        return PlainCall([data, *others], options | ({"offsets": columns} if columns else {}))

    def _rows_of(self, matrix: Any) -> Any:
        if isinstance(matrix, self.library.QuantileDMatrix):
            raise BadInput("a QuantileDMatrix holds bins, and not its rows")
        if id(matrix) in self.matrix_rows:
            return self.matrix_rows[id(matrix)]
        if "c" in (matrix.feature_types or ()):
            raise BadInput("the categories of this DMatrix are not known")
        return matrix.get_data()

    def call(self, model: Any, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        data, others, options = split_rows(args, kwargs)
        data, margin = without_offsets(data, options.pop("offsets", 0))
        data = _without_placeholders(data, _booster(model)) if hasattr(data, "select_dtypes") else data
        if matrix := options.pop("matrix", None):
            data = self.library.DMatrix(data, base_margin=margin, enable_categorical=True, **matrix)
        elif margin is not None:
            options["base_margin"] = margin
        return getattr(model, method)(data, *others, **options)

    def snapshot(self, model: Any, folder: Path) -> None:
        (folder / "model.ubj").write_bytes(_booster(model).save_raw("ubj"))
        attributes = {name: value for name, value in vars(model).items() if name in _ATTRIBUTES}
        description = {"class": self.class_name(model), "attributes": attributes}
        (folder / "model.json").write_text(json.dumps(description, default=_plain))

    def open_saved(self, file: Path, trust_code: bool) -> Any:
        booster = self.library.Booster(model_file=(data := bytearray(file.read_bytes())))
        if (estimator := booster.attr("scikit_learn")) is None:
            return booster
        kinds = {"classifier": "XGBClassifier", "ranker": "XGBRanker"}
        model = self.class_named(kinds.get(json.loads(estimator).get("_estimator_type"), "XGBRegressor"))()
        model.load_model(data)
        return model

    def load(self, folder: Path, trust_code: bool) -> Any:
        description = json.loads((folder / "model.json").read_bytes())
        model = self.class_named(description["class"])()
        model.load_model(bytearray((folder / "model.ubj").read_bytes()))
        vars(model).update(
            {name: value for name, value in description["attributes"].items() if name in _ATTRIBUTES}
        )
        # Idle threads spin, and take the core of the clean room's parent.
        if threads := getattr(model, "n_jobs", None):
            _booster(model).set_param("nthread", min(threads, os.cpu_count() or 1))
        return model


def _booster(model: Any) -> Any:
    return model.get_booster() if hasattr(model, "get_booster") else model


def _without_placeholders(frame: Any, booster: Any) -> Any:
    """Remove the placeholders that are recorded for unused categories. They start with a NUL, which XGBoost refuses.

    From version 3.1 a booster knows its categories by name. An older one knows them by position.
    """
    is_by_name = hasattr(booster, "get_categories") and not booster.get_categories().empty()
    frame = frame.copy()
    for name in frame.select_dtypes("category"):
        column = frame[name].cat
        hidden = {each: f"\1{each[1:]}" for each in column.categories if str(each).startswith("\0")}
        frame[name] = (
            column.remove_categories(list(hidden)) if is_by_name else column.rename_categories(hidden)
        )
    return frame


def _plain(value: Any) -> Any:
    """Convert an attribute for JSON. A custom objective is dropped, since only training uses it."""
    return None if callable(value) else value.tolist()
