"""Records sentence-transformers' encoders and cross-encoders. Each is stored as the folder that it saves."""

import json
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from tracebench import subjects
from tracebench.adapter.custom_calls import CallWriter
from tracebench.adapter.models import (
    ModelCall,
    ModelInstrumentor,
    NotReplayable,
    PlainCall,
    Reason,
    is_inside_call,
)
from tracebench.errors import BadInput
from tracebench_torch import torch_runtime
from tracebench_torch.replay import hub_kernels
from tracebench_torch.supported import TORCH, TRANSFORMERS
from tracebench_torch.tensors import fingerprint

_CLASSES = {"SentenceTransformer": "encode", "CrossEncoder": "predict"}
_UNRECORDED = ("SparseEncoder", "MultiVectorEncoder")
_STOCK = ("sentence_transformers.", "transformers.", "torch.")
_SETTINGS = ("prompts", "default_prompt_name", "truncate_dim", "max_seq_length", "activation_fn")
_DESCRIPTION = "tracebench.json"


class SentenceTransformersInstrumentor(ModelInstrumentor):
    """Records a decision for each text that is encoded, and for each pair that is scored."""

    versions = (TORCH, TRANSFORMERS, "sentence-transformers>=6")
    methods = ("encode", "predict")
    non_deciding_callers = ("sentence_transformers.base.trainer", "sentence_transformers.base.model_card")
    needs_code = False

    def patch(self) -> None:
        library = import_module("sentence_transformers")
        for name in _CLASSES:
            self.watch_class(getattr(library, name))
        for name in filter(lambda name: hasattr(library, name), _UNRECORDED):
            self.patches.wrap(
                getattr(library, name), "encode", self.uncounted(f"the calls of a {name} are not recorded")
            )

    def state(self, model: Any) -> Hashable:
        settings = [repr(getattr(model, name, None)) for name in _SETTINGS]
        layers = [repr(each.get_config_dict()) for each in model if hasattr(each, "get_config_dict")]
        vocabulary = getattr(getattr(model, "tokenizer", None), "vocab_size", None)
        runtime = json.dumps(torch_runtime.describe(model))
        return fingerprint(model.state_dict()), *settings, *layers, vocabulary, runtime, _is_stock(model)

    def keeps_order(self, model: Any) -> bool:
        return True

    def to_plain_call(self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> PlainCall:
        options = {name: value for name, value in kwargs.items() if name != "show_progress_bar"}
        data, *others = args or [options.pop("inputs" if "inputs" in options else "sentences")]
        if model.is_singular_input(data):
            return PlainCall([[data], *others], options, lambda result: [_as_list(result)])
        return PlainCall([list(data) if isinstance(data, tuple) else data, *others], options, _answers)

    def call(self, model: Any, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with hub_kernels.downloads_blocked(), torch_runtime.restored(model.recorded_runtime, model.device):
            return _answers(getattr(model, method)(*args, **kwargs))

    def snapshot(self, model: Any, folder: Path) -> None:
        if not _is_stock(model):
            raise BadInput("has a layer or a hook of the job's own, which its saved folder would not hold")
        model.save(str(folder), create_model_card=False)
        described = {
            "class": type(model).__name__,
            "device": model.device.type,
            "truncate_dim": getattr(model, "truncate_dim", None),
            "runtime": torch_runtime.describe(model),
        }
        (folder / _DESCRIPTION).write_text(json.dumps(described))

    def load(self, folder: Path, trust_code: bool) -> Any:
        described = json.loads((folder / _DESCRIPTION).read_bytes())
        layers = [each["type"] for each in json.loads((folder / "modules.json").read_bytes())]
        if described["class"] not in _CLASSES or not all(each.startswith(_STOCK[0]) for each in layers):
            raise NotReplayable(Reason.NOT_CAPTURED, "its model names a class that is never recorded")
        torch_runtime.before_cuda_starts(described["runtime"])
        if described["device"] != "cpu" and not torch.get_device_module(described["device"]).is_available():
            raise NotReplayable(Reason.OTHER_RUNTIME, f"it ran on {described['device']}, which is not here")
        with hub_kernels.downloads_blocked():
            model = getattr(import_module("sentence_transformers"), described["class"])(
                str(folder),
                device=described["device"],
                local_files_only=True,
                trust_remote_code=False,
                model_kwargs={"use_safetensors": True},
            )
        model.truncate_dim, model.recorded_runtime = described["truncate_dim"], described["runtime"]
        return model


def method_of(model: Any) -> str | None:
    """Name the method that makes an encoder's or a cross-encoder's decisions. Return None for any other model."""
    names = {each.__name__ for each in type(model).__mro__ if each.__module__.startswith(_STOCK[0])}
    return next((method for name, method in _CLASSES.items() if name in names), None)


def recorded(
    model: Any,
    run: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    writer: CallWriter,
    waiting: deque[str | None],
) -> Any:
    """Make a call under `capture()`, and record it as autologging would. Its rows take the `waiting` subjects."""
    kind = SentenceTransformersInstrumentor("sentence_transformers")
    with ExitStack() as naming:
        if waiting and not is_inside_call():
            with writer.faults.guard("name the subjects"):
                rows = kind.to_plain_call(model, args, kwargs).args[0]
                naming.enter_context(subjects([waiting.popleft() if waiting else None for _ in rows]))
        return ModelCall(kind, model, str(method_of(model)), run, args, kwargs).watch(writer)


def _is_stock(model: Any) -> bool:
    hooks = [
        hook
        for each in model.modules()
        for hook in (*each._forward_hooks.values(), *each._forward_pre_hooks.values())
    ]
    return all(str(getattr(each, "__module__", "")).startswith(_STOCK) for each in (*model.modules(), *hooks))


def _answers(result: Any) -> list[Any]:
    """Return the same answers, whether the job asked for arrays or for tensors."""
    return [_as_list(each) for each in result]


def _as_list(answer: Any) -> Any:
    return answer.tolist() if hasattr(answer, "tolist") else answer
