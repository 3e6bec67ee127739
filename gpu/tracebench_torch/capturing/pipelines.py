"""Rebuilds, in a replay, a transformers pipeline that a decision uses, from its sealed model and tokenizer."""

import json
from typing import Any

from tracebench.adapter.steps import StepInstrumentor
from tracebench_torch.supported import TORCH, TRANSFORMERS

_PARTS = ("model", "tokenizer", "feature_extractor", "image_processor", "processor")
_SETTINGS = ("_preprocess_params", "_forward_params", "_postprocess_params")


class PipelineSteps(StepInstrumentor):
    """It wraps nothing: the calls of a pipeline's model are the steps."""

    versions = (TORCH, TRANSFORMERS)

    def patch(self, library: Any) -> None:
        self._library = library

    def describe(self, value: Any) -> dict[str, Any] | None:
        if not (
            issubclass(type(value), self._library.Pipeline)
            and type(value).__module__.startswith("transformers.")
        ):
            return None
        generation = getattr(value, "generation_config", None)
        return {
            "task": value.task,
            "generation": generation and generation.to_json_string(),
            "settings": [list(getattr(value, name).items()) for name in _SETTINGS],
            **{name: getattr(value, name, None) for name in _PARTS},
        }

    def stand_in(self, description: dict[str, Any]) -> Any:
        pipeline = self._library.pipeline(description["task"], **{name: description[name] for name in _PARTS})
        vars(pipeline).update(zip(_SETTINGS, map(dict, description["settings"]), strict=True))
        if description["generation"]:
            pipeline.generation_config = type(pipeline.generation_config).from_dict(
                json.loads(description["generation"])
            )
        return pipeline
