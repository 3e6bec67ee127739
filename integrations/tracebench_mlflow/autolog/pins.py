"""Pins each model and prompt that a job loads from MLflow to the version and the bytes that it got."""

import json
import os
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import yaml

from tracebench.adapter.custom_calls import Part
from tracebench.adapter.hooks import Pin
from tracebench.adapter.models import JobCapture, ModelKind, payloads, state_of
from tracebench.errors import BadInput
from tracebench.evidence.record import Component, Signal, State
from tracebench.source.ownership import is_user_object
from tracebench.store import versions
from tracebench.store.folder import FolderObjects
from tracebench.text.safe_text import one_line
from tracebench_libraries.models.boosting import library_of
from tracebench_mlflow.evidence.models import read_model

FLAVORS = ("pyfunc", "sklearn", "xgboost", "lightgbm", "catboost", "statsmodels", "pytorch", "transformers")
_SERVED = "TRACEBENCH_SERVED"
_LOADERS_WITHOUT_STEPS = {f"mlflow.{each}" for each in FLAVORS}
_META = "registered_model_meta"


def _uris(load: Mapping[str, Any]) -> tuple[str, ...]:
    """Return a model's URIs: the one that the job asked for, and that of its registered version if it is known."""
    asked, folder = str(load["uri"]), os.path.realpath(str(load.get("folder")))
    name, version, _ = load.get("resolved") or (None, None, None)
    if not name and urlparse(asked).scheme in ("", "file"):
        with suppress(OSError, ValueError, LookupError, TypeError, yaml.YAMLError):
            if names := json.loads(os.environ.get(_SERVED, "{}")).get(folder):
                return tuple(names)
            meta = yaml.safe_load(Path(folder, _META).read_bytes())  # Older MLflow writes it as it downloads.
            name, version = meta["model_name"], meta["model_version"]
    return tuple(dict.fromkeys([asked, *([f"models:/{name}/{version}"] if name else [])]))


def served(load: Mapping[str, Any]) -> dict[str, str]:
    """Return the environment variable that tells a model server the URIs of the folder that it will load."""
    return {_SERVED: json.dumps({os.path.realpath(str(load["folder"])): _uris(load)})}


def _source(uris: tuple[str, ...]) -> str:
    return one_line(" = ".join(uris) + ", as it was loaded")


class Pyfunc(ModelKind):
    """An MLflow pyfunc. It cannot be saved from memory, so only the folder that it was loaded from can be stored."""

    name = "pyfunc"
    signals = frozenset({Signal.OPAQUE_MODEL})
    changes_itself = True

    def state(self, model: Any) -> Hashable:
        return state_of(model._model_impl, lambda part: hasattr(part, "get_params") or is_user_object(part))

    def has_steps(self, model: Any) -> bool:
        return model.metadata.flavors["python_function"].get("loader_module") not in _LOADERS_WITHOUT_STEPS

    def keeps_order(self, model: Any) -> bool:
        return model.metadata.flavors["python_function"].get("loader_module") in (
            "mlflow.xgboost",
            "mlflow.lightgbm",
            "mlflow.catboost",
        ) or (
            hasattr(inner := getattr(model._model_impl, "sklearn_model", None), "get_params")
            and not is_user_object(inner)
        )

    def snapshot(self, model: Any, folder: Path) -> None:
        raise BadInput(
            "was changed by the job after it was loaded, or was copied, or was loaded before autologging began"
        )


def pin_model(capture: JobCapture, model: Any, flavor: str, load: Mapping[str, Any], config: object) -> None:
    """`load` has the `uri` that was asked for, the version that it `resolved` to, and the downloaded `folder`."""
    uris = _uris(load)
    unstored = Part(state=State.MISSING, source=f"{_source(uris)}, could not be stored")
    pin = Pin(Component.MODEL, unstored, uris, capture.runs.active_key(), replayer="mlflow")
    try:
        if isinstance(config, str | Path):
            config = yaml.safe_load(Path(config).read_text())
        folder = Path(load["folder"])
        part = capture.pins.store_model_folder(_source(uris), folder, without=_META)
        found = read_model(FolderObjects(folder), uris[-1])
        called = tuple(
            Part.from_evidence(each)
            for each in found.needs()[Component.MODEL]
            if each.state is not State.STORED
        )
        pin = replace(pin, part=part, called=called, signals=frozenset(found.signals))
        if flavor in ("sklearn", "pyfunc"):
            pin = capture.pins.with_code(pin, model)
            saved_by = (
                yaml.safe_load((folder / "MLmodel").read_bytes())["flavors"]
                .get("sklearn", {})
                .get("serialization_format")
            )
            if pin.code and pin.code.unimportable and saved_by in ("pickle", "skops"):
                pin.code.blockers.append(
                    f"{pin.code.unimportable[0]}, which the model's file names and only the job's script defines"
                )
    finally:
        capture.loads.note_load(pin)
        _watch(capture, model, flavor, pin, payloads.plain(config))


def _watch(capture: JobCapture, model: Any, flavor: str, pin: Pin, config: object) -> None:
    pin = replace(
        pin, call={"schema": versions.newest(versions.MLFLOW_CALL), "flavor": flavor, "model_config": config}
    )
    if flavor == "statsmodels":  # Its calls are made on the results inside the wrapper.
        model = vars(model).get("_results", model)
    # A booster's own format replays with no trust, whatever its flavor. statsmodels' snapshot has no training rows.
    if (library_of(model) or flavor == "statsmodels") and (kind := capture.kind_of(model)):
        own = capture.pins.pin_model(model, kind)
        part = own.part.model_copy(update={"source": pin.part.source}) if own.part.tree else own.part
        capture.pins.attach(model, replace(own, part=part, uris=pin.uris, run=pin.run), kind.state(model))
    elif flavor == "sklearn":
        (estimators := capture.instrumentor("sklearn")).watch_class(type(model))
        capture.pins.attach(model, pin, estimators.state(model))
    elif flavor == "pyfunc":
        capture.pins.attach(model, pin, Pyfunc().state(model))
        # MLflow's evaluators, like some jobs, call the estimator inside it.
        if model.metadata.flavors["python_function"].get("loader_module") == "mlflow.sklearn":
            _watch(capture, model.get_raw_model(), "sklearn", pin, None)


def pin_prompt(capture: JobCapture, asked: str, prompt: Any) -> None:
    uris = tuple(dict.fromkeys([*([asked] if asked.startswith("prompts:/") else []), prompt.uri]))
    key, template = (capture.runs.active_key(), uris), prompt.template
    pin = capture.pins.loaded.get(key)
    if pin is None or pin.call["template"] != template:
        text = (template if isinstance(template, str) else json.dumps(template)).encode()
        part = capture.pins.store(Component.PROMPT, _source(uris), {"prompt.txt": text})
        pin = Pin(Component.PROMPT, part, uris, key[0], call={"template": template})
    capture.loads.note_load(pin)
