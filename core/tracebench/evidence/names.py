"""Map the names of params, tags, artifacts and columns to the components that they hold."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase, translate
from functools import lru_cache
from typing import Literal, NamedTuple

from tracebench.evidence.record import Component

Kind = Literal["params", "tags", "artifacts", "columns"]

_KEYS = {
    Component.MODEL: "model model_uri model_name model_path model_id model_name_or_path name_or_path "
    "registered_model registered_model_name llm llm_model",
    Component.PROMPT: "prompt prompt_uri prompt_name prompt_path prompt_file prompt_template system_prompt",
    Component.CONFIG: "config config_uri config_path config_file",
    Component.INDEX: "index_uri index_name index_path index_dir vector_index vector_store vectorstore",
    Component.SEED: "seed random_seed random_state",
    Component.BATCH: "batch_fingerprint batch_ids batch_members",
    Component.RUNTIME: "runtime_digest docker_image container_image image_digest",
}
_COLUMNS = {
    Component.MODEL: "model model_uri model_name",
    Component.PROMPT: "prompt_uri prompt_template system_prompt",
    Component.SEED: "seed random_seed",
    Component.BATCH: "batch_fingerprint batch_ids batch_members",
    Component.REQUEST: "request requests request_input input inputs question questions query prompt messages "
    "input_text user_input user_message user_query",
    Component.OUTPUT: "output outputs reference_output response responses answer prediction predictions "
    "completion answers output_text generated_text generated_answer model_output model_response "
    "predicted_label y_pred",
}
_ARTIFACTS = {
    Component.MODEL: "*.safetensors *.onnx *.gguf *.skops *.keras model.pkl model.joblib model.pt model.pth "
    "model.h5 pytorch_model.bin",
    Component.PROMPT: "prompt.* prompt_template.* system_prompt.* prompts/*",
    Component.CONFIG: "config.json config.yaml config.yml config.toml",
    Component.INDEX: "index/* faiss_index/* vector_store/* *.faiss *.hnsw chroma.sqlite3",
    Component.RUNTIME: "requirements*.txt conda.yaml environment.yaml environment.yml uv.lock poetry.lock",
}
SIDECAR_SUFFIXES = (".png", ".jpg", ".jpeg", ".svg", ".dvc", ".md5", ".sha256", "README.md", ".gitkeep")
"""Plots, checksums and pointers. They never count as an artifact, even under a name such as `prompt.png`."""


def _by_name(table: Mapping[Component, str]) -> dict[str, Component]:
    return {name: component for component, names in table.items() for name in names.split()}


_KNOWN_KEYS, _KNOWN_COLUMNS = _by_name(_KEYS), _by_name(_COLUMNS)
_KNOWN_PATH = re.compile(
    "|".join(
        f"(?P<{component}>{'|'.join(translate(above + each) for each in patterns.split() for above in ('', '*/'))})"
        for component, patterns in _ARTIFACTS.items()
    )
)


class Match(NamedTuple):
    """The component that a name stands for."""

    component: Component
    declared: bool
    """True if the project's config declares it, and False if it is inferred from the name."""

    def describe(self, source: str) -> str:
        return source if self.declared else f"{source} (inferred from its name)"


@lru_cache(4096)
def short_name(name: str) -> str:
    """Return the last part of a nested name, in snake case: `clf__randomState` is `random_state`."""
    last = re.split(r"\.|/|__", name.strip())[-1]
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\s-]+", "_", last).strip("_").lower()


def matches_path(path: str, pattern: str) -> bool:
    """Return whether the pattern matches the file, or a folder that contains it."""
    return fnmatchcase(path, pattern) or path == pattern or path.startswith(pattern.rstrip("/") + "/")


@dataclass(frozen=True)
class Names:
    """Maps logged names to components, by the project's own patterns first and then the built-in names."""

    declared: Mapping[Kind, Mapping[str, Component]] = field(default_factory=dict)
    tables: tuple[str, ...] = ()
    """Artifacts that are tables of decisions, beyond those that the tracker lists as tables."""
    subject_column: str | None = None

    def subject_among(self, columns: Sequence[str]) -> str | None:
        """Return the column that holds each row's subject."""
        for wanted in filter(None, (self.subject_column, "subject")):
            if matches := [each for each in columns if short_name(str(each)) == short_name(wanted)]:
                return wanted if wanted in matches else matches[0]
        return None

    def key(self, kind: Kind, name: str) -> Match | None:
        """Match the name of a param, a tag or a column."""
        for pattern, component in self.declared.get(kind, {}).items():
            if fnmatchcase(name.strip().lower(), pattern.lower()):
                return Match(component, declared=True)
        known = (_KNOWN_COLUMNS if kind == "columns" else _KNOWN_KEYS).get(short_name(name))
        return Match(known, declared=False) if known else None

    def is_table(self, path: str) -> bool:
        return not path.endswith(SIDECAR_SUFFIXES) and any(matches_path(path, each) for each in self.tables)

    def artifact(self, path: str) -> Match | None:
        for pattern, component in self.declared.get("artifacts", {}).items():
            if matches_path(path, pattern):
                return Match(component, declared=True)
        known = None if path.endswith(SIDECAR_SUFFIXES) else _KNOWN_PATH.match(path)
        return Match(Component(str(known.lastgroup)), declared=False) if known else None
