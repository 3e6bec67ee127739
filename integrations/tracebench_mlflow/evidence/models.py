"""Read a logged model's folder: its files, its requirements, and any model that it only refers to."""

import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import yaml

from tracebench.discovery import logged_values, model_libraries
from tracebench.discovery.logged_files import environment_file, stored_files
from tracebench.errors import TraceBenchError
from tracebench.evidence.findings import Findings
from tracebench.evidence.record import Component, Evidence, Gap, Signal, State
from tracebench.store.objects import Objects

_YAML_LIMIT = 16 << 20
_TABULAR = {
    *("sklearn", "xgboost", "lightgbm", "catboost", "h2o", "spark"),
    *("statsmodels", "prophet", "pmdarima"),
}
_CALLS_OTHER_MODELS = {"langchain", "llama_index", "dspy", "openai"}
_CLASSIFYING_TASKS = (
    "text-classification",
    "sentiment-analysis",
    "token-classification",
    "image-classification",
)
_PATH_KEYS = (
    *("model_path", "pickled_model", "data", "model_data", "python_model", "model_binary"),
    *("saved_model_dir", "peft_adaptor", "code"),
)
"""The keys of a flavor whose values are paths inside the model's folder."""
_MALFORMED = (yaml.YAMLError, ValueError, KeyError, TypeError, AttributeError, RecursionError)


def single_part(state: State, source: str, component: Component = Component.MODEL) -> Findings:
    """Return findings with one part. If a model cannot be read, its requirements are unknown too."""
    found = Findings(needed={component: [Evidence(state, source)]})
    if component is Component.MODEL and state is State.UNKNOWN:
        found.hint(Component.RUNTIME, Evidence(state, source))
    return found


def demote_external_model(found: Findings) -> Findings:
    """Demote an external model to a hint, so that any real model outranks it.

    `set_active_model` labels runs and traces with such a model.
    """
    models = found.needed.get(Component.MODEL, [])
    if len(models) == 1 and models[0].gap is Gap.EXTERNAL_MODEL:
        return Findings(hints={Component.MODEL: models}, signals=found.signals)
    return found


def read_model(files: Objects, source: str) -> Findings:
    try:
        sizes = dict(files.walk())
        if "MLmodel" not in sizes:
            return single_part(State.LOST, f"{source}: its {'MLmodel is' if sizes else 'files are'} gone")
        flavors = yaml.safe_load(files.read("MLmodel", _YAML_LIMIT))["flavors"]
        return _read_flavors(files, sizes, flavors, source)
    except TraceBenchError as error:
        return single_part(State.UNKNOWN, f"{source}: {error}")
    except (*_MALFORMED, FileNotFoundError):
        return single_part(State.LOST, f"{source}: its MLmodel is malformed")


def _named_paths(flavors: Mapping[str, Any]) -> Iterator[str]:
    for flavor in flavors.values():
        named = [flavor.get(key) for key in _PATH_KEYS]
        named += [each.get("path") for each in (flavor.get("artifacts") or {}).values()]
        named += [posixpath.basename(flavor.get("model_code_path") or "")]
        yield from (
            posixpath.normpath(path.replace("\\", "/")) for path in named if path and isinstance(path, str)
        )


def _read_flavors(
    files: Objects, sizes: Mapping[str, int], flavors: Mapping[str, Any], source: str
) -> Findings:
    found = Findings()
    gone = [
        path
        for path in _named_paths(flavors)
        if path != "." and not any(size for key, size in sizes.items() if f"{key}/".startswith(f"{path}/"))
    ]
    if gone:
        found.need(Component.MODEL, Evidence(State.LOST, f"{source}: its {gone[0]} is gone or empty"))
    elif not flavors:
        why = f"{source} is an external model: MLflow holds only its name"
        found.need(Component.MODEL, Evidence(State.MISSING, why, gap=Gap.EXTERNAL_MODEL))
    else:
        model = stored_files(files, sizes, source)
        found.need(Component.MODEL, replace(model, libraries=model_libraries.packages_for_flavors(flavors)))
    _read_wrapped_model(files, flavors, source, found)
    pyfunc = flavors.get("python_function", {})
    if pyfunc.get("config"):
        config = stored_files(files, {"MLmodel": sizes["MLmodel"]}, f"config of {source}")
        found.hint(Component.CONFIG, config)
    name = "conda.yaml" if "requirements.txt" not in sizes and "conda.yaml" in sizes else "requirements.txt"
    if name in sizes or pyfunc.get("env"):
        found.default(Component.RUNTIME, environment_file(files, name, f"{name} of {source}"))
    if _TABULAR.intersection(flavors):
        found.signals.add(Signal.TABULAR_MODEL)
    elif flavors.get("transformers", {}).get("task") in _CLASSIFYING_TASKS:
        found.signals.add(Signal.CLASSIFIER_MODEL)
    else:
        found.signals.add(Signal.OPAQUE_MODEL)
    return found


def _read_wrapped_model(files: Objects, flavors: Mapping[str, Any], source: str, found: Findings) -> None:
    """Add the underlying model as evidence, for flavors that hold only the code around it."""
    hub = flavors.get("transformers", {})
    if hub and not hub.get("model_binary"):
        name, revision = str(hub.get("source_model_name")), hub.get("source_model_revision")
        label = f"{source} has no weights; it names {name} on the hub"
        weights = logged_values.classify_model_name(name, label, revision)
        warning = (
            "this is the hub's head when the model was logged, and may not be the revision that was loaded"
        )
        found.need(Component.MODEL, replace(weights, warning=warning))
    elif "openai" in flavors:
        name = str(yaml.safe_load(files.read(flavors["openai"]["data"], _YAML_LIMIT))["model"])
        hosted = logged_values.classify_model_name(name, f"'{name}', called by {source}", hosted=True)
        found.default(Component.MODEL, hosted)
    elif _CALLS_OTHER_MODELS.intersection(flavors):
        why = f"{source} calls a model that it does not hold"
        found.default(Component.MODEL, Evidence(State.REFERENCE, why))
