"""Classifies a file by its name as a model, prompt, index or config, which may be stored, or as data, which may not."""

import io
import os
import re
from contextlib import suppress

from tracebench.evidence.names import Names, matches_path
from tracebench.evidence.record import Component

_SECRET = re.compile(
    r"(?:^|/)(?:\.env[^/]*|[^/]*\.env|\.netrc|\.pypirc|\.pgpass|\.git-credentials|id_rsa|id_ed25519|[^/]*\.(?:pem|key|p12|pfx)"
    r"|(?:[^/]*[_.-])?(?:secrets?|credentials?|password|token|api[_-]?key)(?:\.\w+)?|secrets/[^/]+)$",
    re.IGNORECASE,
)
_MODEL = re.compile(r"\.(?:ubj|onnx|ort|cbm|skops|safetensors|gguf|keras|h5|pt|pth|ckpt|bst|xgb|lgb|model)$")
_INDEX = re.compile(r"\.(?:faiss|hnsw|index|ann|usearch)$")
_PICKLE = re.compile(r"\.(?:pkl|pickle|joblib|sav)(?:\.\w+)?$")
_MODEL_LIBRARY = re.compile(rb"sklearn|xgboost|lightgbm|catboost|imblearn|statsmodels")
_TABLE = re.compile(
    r"\.(?:csv|tsv|parquet|feather|arrow|xlsx?|jsonl|ndjson|db|sqlite3?|duckdb|log)(?:\.gz)?$"
)
_WORDS = {
    Component.PROMPT: "prompts? templates? instructions? system jinja2? j2 prompty",
    Component.INDEX: "index(?:es)? embeddings? vectors? vector_?store passages",
    Component.CONFIG: "configs? configuration conf cfg ini toml settings? params parameters options thresholds? "
    "policy rules flags features columns labels schema reasons? codes",
    Component.MODEL: "models? booster weights tokenizer vocab clf classifier regressor estimator pipeline scaler encoder "
    "vectorizer preprocessor",
}
_NAME_PATTERNS = {
    component: re.compile(rf"(?<![a-z])(?:{'|'.join(words.split())})(?![a-z])")
    for component, words in _WORDS.items()
}
_PEOPLE = re.compile(
    r"customer|applicant|user|client|patient|employee|member|account|people|person|histor|holder"
)


def is_secret_file(path: str) -> bool:
    return _SECRET.search(path) is not None


def is_model_file(path: str) -> bool:
    """Whether a file is surely a model or an index. Such a file is stored once, even if a decision is the first to read it."""
    if _PICKLE.search(path):
        name = os.path.basename(path).lower()
        return bool(_NAME_PATTERNS[Component.MODEL].search(name)) or _names_a_model_library(path)
    return bool(_MODEL.search(path) or _INDEX.search(path))


def declared_component(path: str, names: Names) -> Component | None:
    """Return the component under which the project's settings list a file, if they do."""
    parts = path.split("/")
    endings = ["/".join(parts[start:]) for start in range(len(parts))]
    for pattern, component in names.declared.get("artifacts", {}).items():
        if any(matches_path(each, pattern) for each in endings):
            return component
    return None


def component_of(path: str, names: Names) -> Component | None:
    """Return a file's component, or None for data, which may be personal."""
    if declared := declared_component(path, names):
        return declared
    if is_model_file(path):
        return Component.INDEX if _INDEX.search(path) else Component.MODEL
    *_, folder, name = path.lower().split("/")
    by_name = next((component for component, pattern in _NAME_PATTERNS.items() if pattern.search(name)), None)
    if _TABLE.search(name) or (_PEOPLE.search(name) and by_name is not Component.PROMPT):
        return None
    by_folder = (component for component, pattern in _NAME_PATTERNS.items() if pattern.fullmatch(folder))
    return by_name or next(by_folder, Component.CONFIG if name.endswith((".yaml", ".yml")) else None)


def _names_a_model_library(path: str) -> bool:
    with suppress(OSError), io.FileIO(path) as stream:
        return _MODEL_LIBRARY.search(stream.read(512)) is not None
    return False
