"""Records the predictions of LightGBM's boosters and its scikit-learn estimators, stored as text."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from tracebench.adapter.models import PlainCall, payloads
from tracebench.errors import BadInput
from tracebench_libraries.models.boosting import BoostingInstrumentor, split_rows

_MUTATING_METHODS = (
    "__init__",
    "__setstate__",
    "update",
    "rollback_one_iter",
    "shuffle_models",
    "model_from_string",
    "set_leaf_output",
    "reset_parameter",
)
_ATTRIBUTES = (
    "fitted_",
    "_n_features",
    "_n_features_in",
    "_n_classes",
    "_classes",
    "_fitted_with_feature_names",
)
"""The attributes that affect an estimator's predictions, apart from its booster, its objective and its `pred…` parameters."""


class LightgbmInstrumentor(BoostingInstrumentor):
    """Records a `Booster`'s predictions. The scikit-learn instrumentor hands over those of LightGBM's estimators."""

    versions = "lightgbm>=4"
    methods = ("predict", "predict_proba", "decision_function")
    classes = ("LGBMClassifier", "LGBMRegressor", "LGBMRanker", "LGBMModel", "Booster")
    changes_itself = True  # An estimator draws an unused number from its `random_state` at each call.

    saved_files = rb"(?:\xef\xbb\xbf)?tree\s+version="

    def patch(self) -> None:
        self.watch_class(self.library.Booster)
        self.watch_changes(self.library.Booster, _MUTATING_METHODS)

    def to_plain_call(self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> PlainCall:
        data, others, options = split_rows(args, kwargs)
        return PlainCall([data, *others], options)

    def snapshot(self, model: Any, folder: Path) -> None:
        booster = getattr(model, "booster_", model)
        (folder / "model.txt").write_text(booster.model_to_string(num_iteration=-1), "utf-8")
        description = {"class": self.class_name(model), "best_iteration": booster.best_iteration}
        if booster is not model:
            description |= {
                "attributes": {name: value for name, value in vars(model).items() if name in _ATTRIBUTES},
                "objective": None if callable(model.objective_) else model.objective_,
                "params": {
                    name: value for name, value in model.get_params().items() if name.startswith("pred")
                },
            }
        (folder / "model.bin").write_bytes(payloads.encode(description))

    def open_saved(self, file: Path, trust_code: bool) -> Any:
        if "\nend of trees" not in (text := file.read_text("utf-8-sig")):  # LightGBM would read past its end.
            raise BadInput("the LightGBM file is cut short")
        return self.library.Booster(model_str=text)

    def load(self, folder: Path, trust_code: bool) -> Any:
        description = payloads.decode((folder / "model.bin").read_bytes())
        booster = self.library.Booster(model_str=(folder / "model.txt").read_text("utf-8"))
        booster.best_iteration = description["best_iteration"]
        if description["class"] == "Booster":
            return booster
        model = self.class_named(description["class"])(**description["params"])
        vars(model).update(
            {name: value for name, value in description["attributes"].items() if name in _ATTRIBUTES}
        )
        model._Booster, model._objective = booster, description["objective"] or _custom_objective
        model._le = import_module("sklearn.preprocessing").LabelEncoder()
        model._le.classes_ = model._classes
        return model


def _custom_objective() -> None:
    """Stands for the job's own objective. An estimator that has one returns raw scores, and never calls it to predict."""
