"""Records the predictions of CatBoost's models, stored in its binary format."""

import json
import sys
from collections.abc import Hashable, Mapping, Sequence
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
    "_set_trained_model_attributes",
    "_base_shrink",
    "_base_drop_unused_features",
    "set_leaf_values",
    "set_scale_and_bias",
    "set_feature_names",
)
_UNRECORDED_METHODS = {
    "virtual_ensembles_predict",
    "staged_predict",
    "staged_predict_proba",
    "staged_predict_log_proba",
}


class CatboostInstrumentor(BoostingInstrumentor):
    """Records the predictions of CatBoost's models, from rows or from a `Pool`."""

    versions = "catboost>=1.2"
    methods = ("predict", "predict_proba", "predict_log_proba")
    classes = ("CatBoostClassifier", "CatBoostRegressor", "CatBoostRanker", "CatBoost")
    changes_itself = True  # It caches its parameters at the first call.

    saved_files = rb"CBM1"

    def patch(self) -> None:
        for name in self.classes:
            self.watch_class(getattr(self.library, name))
        self.watch_changes(self.library.core._CatBoostBase, _MUTATING_METHODS)
        self.watch_changes(self.library.CatBoostClassifier, ["set_probability_threshold"])
        self.watch_matrices(self.library.Pool)
        # Wrap the public methods, since a call from inside CatBoost is taken for training.
        for cls in (getattr(self.library, name) for name in self.classes):
            for name in vars(cls).keys() & _UNRECORDED_METHODS:
                self.patches.wrap(cls, name, self.uncounted(f"CatBoost's {name} is not recorded"))

    def state(self, model: Any) -> Hashable:
        """The job can write to the metadata, which holds a classifier's threshold."""
        metadata = model.get_metadata() if model.is_fitted() else {}
        return super().state(model), metadata.get("binclass_probability_threshold")

    def to_plain_call(self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> PlainCall:
        data, others, options = split_rows(args, kwargs)
        if isinstance(pool := data, self.library.Pool):
            if pool.is_quantized():
                raise BadInput("a quantized Pool holds bins, and not its rows")
            rows = self.matrix_rows[id(pool)] if id(pool) in self.matrix_rows else pool.get_features()
            data, columns = with_offsets(rows, pool.get_baseline())
            options["pool"] = {
                "offsets": columns,
                "cat_features": pool.get_cat_feature_indices() or None,
                "text_features": pool.get_text_feature_indices() or None,
                "embedding_features": pool.get_embedding_feature_indices() or None,
                "feature_names": pool.get_feature_names() if any(pool.get_feature_names()) else None,
            }
        elif self.library.core._is_data_single_object(data):
            row = data.tolist() if hasattr(data, "tolist") else list(data)
            return PlainCall([[row], *others], options, lambda result: sys.modules["numpy"].array([result]))
        return PlainCall([data, *others], options)

    def call(self, model: Any, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        data, others, options = split_rows(args, kwargs)
        if pool := dict(options.pop("pool", {})):
            data, baseline = without_offsets(data, pool.pop("offsets"))
            data = self.library.Pool(data, baseline=baseline, **pool)
        return getattr(model, method)(data, *others, **options)

    def snapshot(self, model: Any, folder: Path) -> None:
        model.save_model(str(folder / "model.cbm"))
        description = {"class": self.class_name(model)}
        # `load_model` reads the loss from a file, but not from a blob or a stream, and the default depends on it.
        if hasattr(model, "_get_default_prediction_type"):
            description["prediction_type"] = model._get_default_prediction_type()
        (folder / "model.json").write_text(json.dumps(description))

    def open_saved(self, file: Path, trust_code: bool) -> Any:
        has_classes = len(self.library.CatBoost().load_model(str(file)).classes_) > 0
        return self.class_named("CatBoostClassifier" if has_classes else "CatBoostRegressor")().load_model(
            str(file)
        )

    def load(self, folder: Path, trust_code: bool) -> Any:
        description = json.loads((folder / "model.json").read_bytes())
        model = self.class_named(description["class"])().load_model(str(folder / "model.cbm"))
        if default := description.get("prediction_type"):
            model._get_default_prediction_type = lambda: default
        return model
