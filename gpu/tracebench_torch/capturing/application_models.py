"""Stores and loads the torch models and tokenizers that a whole decision uses. Their calls are steps of that decision."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any

import torch

from tracebench.adapter.models import ModelKind
from tracebench.errors import BadInput
from tracebench_torch.replay import hub_kernels, model_builder
from tracebench_torch.snapshot import Snapshot
from tracebench_torch.torch_runtime import device_of, parse_device

_DEVICE = "device.txt"


class ApplicationModule(ModelKind):
    """Any torch module, a transformers model among them."""

    name, signals, needs_code = "torch", frozenset(), False

    def state(self, model: Any) -> Hashable:
        generation = getattr(model, "generation_config", None)
        return Snapshot(model, None).state, generation and generation.to_json_string()

    def snapshot(self, model: Any, folder: Path) -> None:
        if (snapshot := Snapshot(model, None)).blockers:
            raise BadInput(f"has {snapshot.blockers[0]}, which cannot be sealed")
        snapshot.write(folder)
        (folder / _DEVICE).write_text(device_of(model).type)
        if generation := getattr(model, "generation_config", None):
            generation.to_json_file(folder / "generation_config.json")


def load(folder: Path, trust_code: bool) -> Any:
    is_on_gpu = (folder / _DEVICE).read_text() == "cuda" and torch.cuda.is_available()
    with hub_kernels.downloads_blocked():
        model = model_builder.rebuild(folder, parse_device("cuda" if is_on_gpu else "cpu"), None, trust_code)
    if (folder / "generation_config.json").exists():
        model.generation_config = type(model.generation_config).from_pretrained(folder)
    return model


class Preprocessor(ModelKind):
    """A transformers tokenizer or processor, stored as the folder that it saves."""

    name, signals, needs_code, may_draw = "transformers.modeling_utils", frozenset(), False, False

    def state(self, model: Any) -> Hashable:
        settings = (getattr(model, name, None) for name in ("padding_side", "pad_token", "chat_template"))
        return hasattr(model, "__len__") and len(model), *map(str, settings)

    def snapshot(self, model: Any, folder: Path) -> None:
        model.save_pretrained(folder)
        (folder / "class.txt").write_text(type(model).__name__)
        (folder / "padding_side.txt").write_text(getattr(model, "padding_side", ""))
