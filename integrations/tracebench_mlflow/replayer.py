"""Replay the predictions of models that a job loaded from MLflow."""

import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from tracebench.adapter.custom_calls import ArtifactFolders, PredictionReplayer
from tracebench.adapter.models import NotReplayable, Reason
from tracebench.adapter.trackers import AccessOptions
from tracebench.errors import BadInput, import_extra
from tracebench.evidence.record import Component
from tracebench.store import versions
from tracebench.store.objects import is_safe_key
from tracebench.text.safe_text import mask_secrets
from tracebench_libraries.models.sklearn import SklearnInstrumentor, types_needing_trust
from tracebench_mlflow.tracker import default_uri

_NATIVE_CLASSES = {
    "xgboost": (
        "xgboost.core.Booster",
        "xgboost.sklearn.XGBClassifier",
        "xgboost.sklearn.XGBRegressor",
        "xgboost.sklearn.XGBRanker",
    ),
    "lightgbm": ("lightgbm.basic.Booster",),
    "catboost": (None,),
}
"""For each flavor, the values of `model_class` that MLflow loads from the library's own format."""
_LIBRARY_FLAVORS = ("sklearn", *_NATIVE_CLASSES)


class MlflowReplayer(PredictionReplayer):
    """A replayer that loads a sealed model folder with MLflow's scikit-learn or pyfunc flavor."""

    call_versions = versions.MLFLOW_CALL
    libraries = (*PredictionReplayer.libraries, "mlflow", *_LIBRARY_FLAVORS, "torch")

    def methods(self, call: dict[str, Any]) -> Sequence[str]:
        return (
            super().methods(call) if "library" in call else (*SklearnInstrumentor.methods, "predict_stream")
        )

    def required_packages(self, artifacts: ArtifactFolders) -> list[str]:
        file = artifacts(Component.MODEL) / "requirements.txt"
        text = file.read_text(errors="replace") if file.exists() else ""
        named = re.findall(r"^\w[\w.-]*", text, re.MULTILINE)
        return ["mlflow", "numpy", "pandas", "scikit-learn", "scipy", "skops", *named]

    def copy_model(self, model: str, folder: Path, access: AccessOptions) -> bool:
        if os.path.isfile(os.path.join(model, "MLmodel")):
            shutil.copytree(model, folder, dirs_exist_ok=True)
        elif model.startswith(("models:/", "runs:/")):
            _download(model, folder, access)
        return self.is_copied_model(folder)

    def is_copied_model(self, folder: Path) -> bool:
        return (folder / "MLmodel").is_file()

    def loader_fields(self, folder: Path, call: dict[str, Any]) -> dict[str, Any]:
        """Choose the flavor to load: the library's own if the recorded call used one and the folder has it."""
        try:
            flavors = yaml.safe_load((folder / "MLmodel").read_bytes())["flavors"].keys()
        except (yaml.YAMLError, LookupError, TypeError, AttributeError):
            raise BadInput("the model's MLmodel file cannot be read") from None
        native = (each for each in _LIBRARY_FLAVORS if each in flavors and call.get("flavor") != "pyfunc")
        return {"flavor": next(native, "pyfunc"), "model_config": None}

    def load(self, folder: Path, call: dict[str, Any]) -> Any:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_MODEL_CATALOG_URI", "")
        mlflow = import_extra("mlflow", "mlflow", "replaying this model")
        if not self.options.trust_code and (why := _needs_trust(folder)):
            advice = "pass --trust-code if you trust its signer with that"
            raise NotReplayable(Reason.NEEDS_TRUST, f"loading its model would run {why}: {advice}")
        if call["flavor"] in _LIBRARY_FLAVORS:
            return getattr(mlflow, call["flavor"]).load_model(str(folder))
        return mlflow.pyfunc.load_model(str(folder), True, model_config=call["model_config"])


def _download(model: str, folder: Path, access: AccessOptions) -> None:
    from tracebench_mlflow.backends.connect import safe_client_uris

    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    mlflow = import_extra("mlflow", "mlflow", "comparing with this model")
    with (
        safe_client_uris(access.uri or default_uri(), access) as (uri, registry),
        tempfile.TemporaryDirectory() as scratch,
    ):
        try:
            downloaded = mlflow.artifacts.download_artifacts(
                model, dst_path=scratch, tracking_uri=uri, registry_uri=registry
            )
            shutil.copytree(downloaded, folder, dirs_exist_ok=True)
        except Exception as error:
            raise BadInput(mask_secrets(f"cannot get {model}: {error}")) from None


def _is_native(folder: Path, flavors: dict[str, Any]) -> bool:
    """Return whether the model is only a boosting library's native file, read by MLflow's standard loader.

    That loader reads the `MLmodel` beside the file, so the file must lie directly in this folder.
    """
    files = {each.name for each in folder.iterdir() if each.is_file()}
    return any(
        flavors.keys() == {name, "python_function"}
        and flavors["python_function"].get("loader_module") == f"mlflow.{name}"
        and flavors[name].get("model_class") in classes
        and all(flavor.get("data") in files for flavor in flavors.values())
        and not any(flavor.get(key) for flavor in flavors.values() for key in ("code", "model_code_path"))
        for name, classes in _NATIVE_CLASSES.items()
    )


def _needs_trust(folder: Path) -> str | None:
    """Name the untrusted code that loading the model would run, or return None.

    The model's own list of trusted types is ignored, since its author wrote it.
    """
    flavors = yaml.safe_load((folder / "MLmodel").read_bytes())["flavors"]
    if _is_native(folder, flavors):
        return None
    sklearn, pyfunc = flavors.get("sklearn", {}), flavors.get("python_function")
    file = sklearn.get("pickled_model", "")
    if sklearn.get("serialization_format") != "skops" or not is_safe_key(file):
        return "a pickle, or its own code"
    if pyfunc and (pyfunc.get("loader_module"), pyfunc.get("model_path")) != ("mlflow.sklearn", file):
        return "its own code"
    if any(flavor.get(key) for flavor in flavors.values() for key in ("code", "data", "model_code_path")):
        return "its own code"
    untrusted = types_needing_trust(folder / file)
    return f"the types {', '.join(untrusted)}" if untrusted else None
