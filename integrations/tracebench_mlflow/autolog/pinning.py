"""Pins what a job loads from MLflow to the version and the bytes that it got."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from tracebench.adapter import Component, FolderObjects, State, one_line, payloads, versions
from tracebench.adapter.capture import Capturing, Part, Pin, list_files
from tracebench_mlflow.evidence.models import read_model


def _source(uris: tuple[str, ...]) -> str:
    return one_line(" = ".join(uris) + ", as it was loaded")


def pin_model(session: Capturing, model: Any, flavor: str, load: Mapping[str, Any], config: object) -> None:
    """`load` has the `uri` that was asked for, the version that it `resolved` to, and the downloaded `folder`."""
    name, version, _ = load.get("resolved") or (None, None, None)
    uris = tuple(dict.fromkeys([str(load["uri"]), *([f"models:/{name}/{version}"] if name else [])]))
    unstored = Part(state=State.MISSING, source=f"{_source(uris)}, could not be stored")
    pin = Pin(Component.MODEL, unstored, uris, session.active_key(), replayer="mlflow")
    try:
        if isinstance(config, str | Path):
            config = yaml.safe_load(Path(config).read_text())
        folder = Path(load["folder"])
        files = {name: path for name, path in list_files(folder).items() if name != "registered_model_meta"}
        part = session.pins.store(Component.MODEL, _source(uris), files)
        found = read_model(FolderObjects(folder), uris[-1])
        called = tuple(
            Part.naming(each) for each in found.needs()[Component.MODEL] if each.state is not State.STORED
        )
        pin = replace(pin, part=part, called=called, signals=frozenset(found.signals))
    finally:
        session.pins.loaded[pin.run, uris] = pin
        _watch(session, model, flavor, pin, payloads.plain(config))


def _watch(session: Capturing, model: Any, flavor: str, pin: Pin, config: object) -> None:
    pin = replace(
        pin, call={"schema": versions.newest(versions.MLFLOW_CALL), "flavor": flavor, "model_config": config}
    )
    if flavor == "sklearn":
        session.instrumentor("sklearn").watch_model(model, pin)
    elif flavor == "pyfunc":
        session.pins.attach(model, pin)
        # MLflow's evaluators, like some jobs, call the estimator inside it.
        if model.metadata.flavors["python_function"].get("loader_module") == "mlflow.sklearn":
            _watch(session, model.get_raw_model(), "sklearn", pin, None)


def pin_prompt(session: Capturing, asked: str, prompt: Any) -> None:
    uris = tuple(dict.fromkeys([*([asked] if asked.startswith("prompts:/") else []), prompt.uri]))
    key, template = (session.active_key(), uris), prompt.template
    if key not in session.pins.loaded or session.pins.loaded[key].call["template"] != template:
        text = (template if isinstance(template, str) else json.dumps(template)).encode()
        part = session.pins.store(Component.PROMPT, _source(uris), text)
        session.pins.loaded[key] = Pin(Component.PROMPT, part, uris, key[0], call={"template": template})
