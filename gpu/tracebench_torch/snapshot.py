"""Stores a torch model as it is in memory: its tensors, each module's attributes, and its config or its source."""

import inspect
import io
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from tracebench.adapter.custom_calls import Part
from tracebench.evidence.record import State
from tracebench.source.excerpt import NotStorable, SourceExcerpt
from tracebench.store import versions
from tracebench.store.blobs import Blob
from tracebench.store.ingest import Ingest
from tracebench.text.safe_text import counted, is_secret_name
from tracebench_torch.supported import require_supported
from tracebench_torch.tensors import fingerprint, layout_of
from tracebench_torch.torch_runtime import device_of
from tracebench_torch.values import to_json
from tracebench_torch.wrappers import wrappers_of

_SHARD_BYTES = 64 << 20
_SKIPPED_ATTRIBUTES = {
    *vars(torch.nn.Module()),
    *("forward", "generate", "_get_logits_processor"),
    "name_or_path",
    "warnings_issued",
    "_hf_hook",
    "_old_forward",
    "_original_forward",
    "_flat_weights",
    "_flat_weight_refs",
} - {"training"}
_HARMLESS_PACKAGES = ("transformers.", "accelerate.")
_MOVE_METHODS = ("to", "cuda", "xpu", "npu", "mlu", "musa", "sdaa")
"""accelerate wraps these methods of a model that it has placed, only to warn against moving it."""


def is_stock(model: torch.nn.Module) -> bool:
    """Return whether the model is one of transformers' own classes, which its config alone can build."""
    is_transformers = type(model).__module__.startswith("transformers.models.")
    return is_transformers and isinstance(model, sys.modules["transformers"].PreTrainedModel)


def _is_custom(function: Any) -> bool:
    """Return whether a hook or method comes from outside the libraries whose own hooks a replay can do without."""
    function = getattr(function, "func", function)
    return not str(getattr(function, "__module__", "")).startswith(_HARMLESS_PACKAGES)


def _shard_name(number: int) -> str:
    return f"weights-{number:05d}.safetensors"


def _serialize(shard: dict[str, torch.Tensor]) -> bytes:
    layout = torch.contiguous_format
    copies = {name: each.detach().to("cpu", memory_format=layout, copy=True) for name, each in shard.items()}
    return safetensors.torch.save(copies)


def _adapter_setting(value: object) -> object:
    return sorted(value) if isinstance(value, set) else str(value)


class Snapshot:
    """A description of a model as it is in memory.

    It is cheap to take: comparing `state` shows whether anything changed, and only `store` writes.
    """

    def __init__(self, model: torch.nn.Module, tokenizer: Any) -> None:
        require_supported(model)
        self._model, self.tokenizer = model, tokenizer
        self._source = None if is_stock(model) else SourceExcerpt(to_json)
        self.has_own_code = self._source is not None
        self._tensors: dict[str, torch.Tensor] = {}
        self._names: dict[object, str] = {}
        self.blockers: list[str] = []
        if torch.nn.modules.module._global_forward_hooks or torch.nn.modules.module._global_forward_pre_hooks:
            self.blockers.append("a global module hook")
        self._is_on_gpu = device_of(model).type != "cpu"
        self._is_split = len({each.device for each in model.parameters() if each.is_cuda}) > 1
        modules, first_names = {}, dict[int, str]()
        for name, module in model.named_modules(remove_duplicate=False):
            first = first_names.setdefault(id(module), name)
            modules[name] = self._module(name, module) if first == name else {"same": first}
        schema = versions.newest(versions.TORCH_MODEL)
        description = {"schema": schema, "modules": modules, **self._stock_config()}
        self._files = {"model.json": json.dumps(description).encode()}
        if self._source:
            self._files |= self._source.files()
        self._shards = [(fingerprint(shard), shard) for shard in self._sharded()]
        self._tokenizer_key = tokenizer is not None and (
            id(tokenizer),
            len(tokenizer),
            str(tokenizer.chat_template),
            tokenizer.padding_side,
            tokenizer.pad_token_id,
        )
        digests = tuple(digest for digest, _ in self._shards)
        self.state = tuple(self._files.values()), digests, self._tokenizer_key

    def _stock_config(self) -> dict[str, Any]:
        """Return the settings from which transformers builds a stock model again."""
        if self._source:
            return {}
        model: Any = self._model
        config = {key: value for key, value in model.config.to_dict().items() if not is_secret_name(key)}
        adapters = {name: each.to_dict() for name, each in getattr(model, "peft_config", {}).items()}
        if getattr(model, "hf_quantizer", None):
            self.blockers.append("quantized weights")
        parts = {"": model.config}
        parts |= {name: getattr(model.config, name, None) for name in model.config.sub_configs}
        return {
            "config": json.loads(json.dumps({**config, "_name_or_path": ""}, default=str)),
            "kernels": {name: part._attn_implementation for name, part in parts.items() if part is not None},
            "adapters": json.loads(json.dumps(adapters, default=_adapter_setting)),
        }

    def _module(self, path: str, module: torch.nn.Module) -> dict[str, Any]:
        if any(map(_is_custom, (*module._forward_hooks.values(), *module._forward_pre_hooks.values()))):
            self.blockers.append(f"a hook on the module '{path}'")
        try:
            wrappers = wrappers_of(module)
        except NotStorable:
            wrappers = []
            self.blockers.append(f"the forward of the module '{path}', which was replaced")
        attributes, plain_tensors = {}, {}
        for name, value in vars(module).items():
            is_move_warning = name in _MOVE_METHODS and callable(value)
            if name in _SKIPPED_ATTRIBUTES or is_secret_name(name) or is_move_warning:
                continue
            if isinstance(value, torch.Tensor):
                plain_tensors[name] = value
                continue
            is_method = callable(value) and inspect.isfunction(getattr(type(module), name, None))
            if is_method and _is_custom(value):
                self.blockers.append(f"the method {name} of the module '{path}', which was replaced")
                continue
            try:
                attributes[name] = to_json(value, self._source.add if self._source else None)
            except NotStorable as error:
                if self._source:  # A stock model's constructor makes these again.
                    self.blockers.append(f"the attribute {path}.{name}, which needs {error}")
        groups: dict[str, Any] = {
            "parameters": module._parameters,
            "buffers": module._buffers,
            "tensors": plain_tensors,
        }
        return {
            "class": self._class(type(module)),
            "attributes": attributes,
            "children": list(module._modules),
            **({"wrappers": wrappers} if wrappers else {}),
            **{
                kind: {name: self._tensor(f"{path}.{name}".lstrip("."), each) for name, each in group.items()}
                for kind, group in groups.items()
            },
        }

    def _class(self, cls: type) -> str:
        if not self._source:
            if not cls.__module__.startswith(("torch.", "transformers.", "peft.")):
                self.blockers.append(f"a {cls.__name__} put into a stock model")
            return cls.__name__
        try:
            return self._source.add(cls)
        except NotStorable as error:
            self.blockers.append(f"the source of {cls.__name__}, which needs {error}")
            return ""

    def _tensor(self, name: str, tensor: torch.Tensor | None) -> dict[str, Any] | None:
        if tensor is None:
            return None
        is_ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
        if not is_ordinary or tensor.is_meta or tensor.is_quantized:
            self.blockers.append("weights that are offloaded, sharded, sparse or quantized")
            return None
        memory = (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
        key = self._names.setdefault(memory, name)  # Tied weights are kept once.
        self._tensors[key] = tensor
        entry = {"key": key, "layout": layout_of(tensor), "requires_grad": tensor.requires_grad}
        if self._is_on_gpu and tensor.device.type == "cpu":
            entry["on_cpu"] = True
        elif self._is_split:
            entry["card"] = tensor.device.index
        return entry

    def _sharded(self) -> Iterator[dict[str, torch.Tensor]]:
        """Shard frozen tensors apart from trained ones, so that a new adapter does not store its base again."""
        for is_trained in (False, True):
            shard: dict[str, torch.Tensor] = {}
            size = 0
            for name, tensor in self._tensors.items():
                if (tensor.requires_grad or "lora_" in name) == is_trained:
                    if shard and size + tensor.nbytes > _SHARD_BYTES:
                        yield shard
                        shard, size = {}, 0
                    shard[name] = tensor
                    size += tensor.nbytes
            if shard:
                yield shard

    def write(self, folder: Path) -> None:
        """Write the model, without its tokenizer, into an empty folder."""
        for name, data in self._files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        for number, (_, shard) in enumerate(self._shards):
            (folder / _shard_name(number)).write_bytes(_serialize(shard))

    def store(self, ingest: Ingest, stored: dict[object, dict[str, Blob]]) -> Part:
        """Write the snapshot to the store. `stored` caches the files that this recording already has."""
        files = {name: ingest.data(data) for name, data in self._files.items()}
        for number, (digest, shard) in enumerate(self._shards):
            if digest not in stored:
                blob = ingest.stream(io.BytesIO(_serialize(shard)))
                if fingerprint(shard) != digest:
                    raise RuntimeError("the weights changed while they were being stored")
                stored[digest] = {"": blob}
            files[_shard_name(number)] = stored[digest][""]
        if self._tokenizer_key and self._tokenizer_key not in stored:
            with tempfile.TemporaryDirectory() as folder:
                self.tokenizer.save_pretrained(folder)
                saved = (path for path in sorted(Path(folder).rglob("*")) if path.is_file())
                stored[self._tokenizer_key] = {
                    f"tokenizer/{path.relative_to(folder).as_posix()}": ingest.data(path.read_bytes())
                    for path in saved
                }
        files |= stored.get(self._tokenizer_key, {})
        source = f"{type(self._model).__name__} as it was in memory, {counted(len(self._tensors), 'tensor')}"
        warning = "secrets in its source were masked" if self._source and self._source.is_masked else None
        return Part(state=State.PRESERVED, source=source, tree=ingest.tree(files), warning=warning)
