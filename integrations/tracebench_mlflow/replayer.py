"""Replays the predictions of models that a job loaded from MLflow."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from tracebench.adapter import import_extra, is_safe_key, versions
from tracebench.adapter.replay import NotReplayable, PredictionReplayer, Reason
from tracebench_libraries.models.sklearn import SklearnInstrumentor, types_needing_trust


class MlflowReplayer(PredictionReplayer):
    """A replayer that loads a sealed model folder with MLflow's scikit-learn or pyfunc flavor."""

    call_versions = versions.MLFLOW_CALL
    libraries = (
        *PredictionReplayer.libraries,
        "mlflow",
        "sklearn",
        "xgboost",
        "lightgbm",
        "catboost",
        "torch",
    )

    def methods(self, call: dict[str, Any]) -> Sequence[str]:
        return SklearnInstrumentor.methods

    def load(self, folder: Path, call: dict[str, Any]) -> Any:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        mlflow = import_extra("mlflow", "mlflow", "replaying this model")
        if not self.options.trust_code and (why := _needs_trust(folder)):
            advice = "pass --trust-code if you trust its signer with that"
            raise NotReplayable(Reason.NEEDS_TRUST, f"loading its model would run {why}: {advice}")
        if call["flavor"] == "sklearn":
            return mlflow.sklearn.load_model(str(folder))
        return mlflow.pyfunc.load_model(str(folder), True, model_config=call["model_config"])


def _needs_trust(folder: Path) -> str | None:
    """Name the untrusted code that loading the model would run, or return None.

    The model's own list of trusted types is ignored, since its author wrote it.
    """
    flavors = yaml.safe_load((folder / "MLmodel").read_bytes())["flavors"]
    sklearn, pyfunc = flavors.get("sklearn", {}), flavors.get("python_function")
    file = sklearn.get("pickled_model", "")
    if sklearn.get("serialization_format") != "skops" or not is_safe_key(file):
        return "a pickle, or its own code"
    is_stock = not pyfunc or (pyfunc.get("loader_module"), pyfunc.get("model_path")) == (
        "mlflow.sklearn",
        file,
    )
    if not is_stock or any(
        flavor.get(key) for flavor in flavors.values() for key in ("code", "data", "model_code_path")
    ):
        return "its own code"
    untrusted = types_needing_trust(folder / file)
    return f"the types {', '.join(untrusted)}" if untrusted else None
