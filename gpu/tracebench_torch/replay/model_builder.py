"""Rebuilds a model from its snapshot. Weights are safetensors, and the capsule's code runs only with --trust-code."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import safetensors.torch
import torch

from tracebench.adapter.custom_calls import read_json
from tracebench.adapter.models import NotReplayable, Reason
from tracebench.errors import import_extra
from tracebench.store import versions
from tracebench_torch import source_code
from tracebench_torch.replay.hub_kernels import local_kernel
from tracebench_torch.tensors import Layout, laid_out
from tracebench_torch.values import from_json
from tracebench_torch.wrappers import wrap_again

_GROUPS = ("parameters", "buffers", "tensors")
_HAS_HOOKS = "_output_capturing_hooks_installed"
"""transformers sets this once it has added the hooks that collect hidden states. A rebuilt model has none yet."""


def rebuild(
    folder: Path, device: torch.device, dtype: torch.dtype | None, trust_code: bool, may_split: bool = True
) -> Any:
    """Rebuild a model. With `may_split`, a multi-GPU model is split as recorded, if this machine has the GPUs."""
    description = read_json(folder / "model.json", versions.TORCH_MODEL)
    snapshots = {name: each for name, each in description["modules"].items() if "same" not in each}
    resolve = None
    if "config" in description:
        modules = dict(_build_from_config(description, device).named_modules(remove_duplicate=False))
        built = {name: type(module).__name__ for name, module in modules.items()}
        recorded = {
            name: snapshots[each.get("same", name)]["class"] for name, each in description["modules"].items()
        }
        if different := sorted({name for name, _ in built.items() ^ recorded.items()}):
            problem = f"the installed libraries build the module '{different[0]}' differently"
            raise NotReplayable(Reason.OTHER_RUNTIME, problem)
    else:
        resolve = source_code.resolver(lambda name: _read_if_exists(folder / name), trust_code, device)
        modules = _build_without_constructors(description["modules"], resolve)
    place = placement(snapshots, device, may_split)
    weights = _Weights(folder, place, dtype)
    for name, each in snapshots.items():
        module = modules[name]
        vars(module).update(
            {key: from_json(value, device, resolve) for key, value in each["attributes"].items()}
        )
        vars(module).pop(_HAS_HOOKS, None)
        module._parameters.update(
            {key: weights.get(entry, True) for key, entry in each["parameters"].items()}
        )
        module._buffers.update({key: weights.get(entry, False) for key, entry in each["buffers"].items()})
        vars(module).update({key: weights.get(entry, False) for key, entry in each["tensors"].items()})
        if isinstance(module, torch.nn.RNNBase):
            module._init_flat_weights()
        wrap_again(module, each.get("wrappers", ()), device, place)
    for name, each in description["modules"].items():
        if "same" in each:
            parent, _, child = name.rpartition(".")
            modules[parent]._modules[child] = modules[name] = modules[each["same"]]
    model = modules[""]
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_meta:
            problem = f"the installed libraries need a tensor '{name}' that was not recorded"
            raise NotReplayable(Reason.OTHER_RUNTIME, problem)
    return model


def placement(
    snapshots: dict[str, Any], device: torch.device, may_split: bool
) -> Callable[[str], torch.device]:
    """Return a function that maps a recorded device to a device on this machine."""
    entries = [entry for each in snapshots.values() for group in _GROUPS for entry in each[group].values()]
    gpus = {entry["card"] for entry in entries if entry and "card" in entry}
    is_split = may_split and gpus and device.type == "cuda" and max(gpus) < torch.cuda.device_count()
    return lambda recorded: torch.device(recorded) if is_split else device


def _read_if_exists(file: Path) -> bytes | None:
    return file.read_bytes() if file.exists() else None


def _without_remote_code(config: dict[str, Any]) -> dict[str, Any]:
    """Remove the keys through which a config can name code to download."""
    return {
        key: _without_remote_code(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not re.search("implementation|auto_map|kernel_config|use_kernels|quantization_config", key)
    }


def _build_from_config(description: dict[str, Any], device: torch.device) -> Any:
    """Build a standard transformers model on the meta device, with its PEFT adapters."""
    transformers = import_extra("transformers", "torch", "replaying this model")
    class_name = description["modules"][""]["class"]
    cls = getattr(transformers, class_name, None)
    if not (isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)):
        raise NotReplayable(Reason.OTHER_RUNTIME, f"the installed transformers has no {class_name}")
    config_class = transformers.CONFIG_MAPPING[description["config"]["model_type"]]
    config = config_class.from_dict(_without_remote_code(description["config"]))
    kernels = {part: local_kernel(name, cls, device) for part, name in description["kernels"].items()}
    with torch.device("meta"):
        model: Any = cast(Any, cls)._from_config(
            config, attn_implementation=kernels if len(kernels) > 1 else kernels[""]
        )
        for name, settings in description["adapters"].items():
            peft = import_extra("peft", "torch", "replaying a model with an adapter")
            # Some ways to initialise an adapter rewrite the base weights, which the snapshot already has.
            plain_init = {"init_lora_weights": True} if "init_lora_weights" in settings else {}
            adapter = peft.PeftConfig.from_peft_type(**{**settings, **plain_init})
            model = peft.inject_adapter_in_model(adapter, model, name)
    return model


def _build_without_constructors(snapshots: dict[str, Any], resolve: Any) -> dict[str, Any]:
    """Create the modules without running their constructors. The snapshot supplies their attributes."""
    modules: dict[str, Any] = {}
    for name, each in snapshots.items():
        if "same" in each:
            modules[name] = modules[each["same"]]
            continue
        cls = resolve(each["class"])
        module = modules[name] = cls.__new__(cls)
        torch.nn.Module.__init__(module)
        module._modules.update(dict.fromkeys(each["children"]))
        if name:
            parent, _, child = name.rpartition(".")
            modules[parent]._modules[child] = module
    return modules


class _Weights:
    """A snapshot's tensors, each placed on the device once, so that tied weights stay tied."""

    def __init__(self, folder: Path, place: Callable[[str], torch.device], dtype: torch.dtype | None) -> None:
        self._place, self._dtype = place, dtype
        self._saved = {
            key: tensor
            for file in sorted(folder.glob("*.safetensors"))
            for key, tensor in safetensors.torch.load_file(file).items()
        }
        self._placed: dict[tuple[str, bool], torch.Tensor] = {}

    def get(self, entry: dict[str, Any] | None, is_parameter: bool) -> torch.Tensor | None:
        if entry is None:
            return None
        if (key := (entry["key"], is_parameter)) not in self._placed:
            values = self._saved[entry["key"]]
            if self._dtype and is_parameter and values.is_floating_point():
                values = values.to(self._dtype)
            device = (
                torch.device("cpu") if entry.get("on_cpu") else self._place(f"cuda:{entry.get('card', 0)}")
            )
            tensor = laid_out(values, Layout(*entry["layout"]), device)
            self._placed[key] = torch.nn.Parameter(tensor, entry["requires_grad"]) if is_parameter else tensor
        return self._placed[key]


def load_tokenizer(folder: Path) -> Any:
    if not (folder / "tokenizer").is_dir():
        return None
    transformers = import_extra("transformers", "torch", "replaying this model")
    return transformers.AutoTokenizer.from_pretrained(
        folder / "tokenizer", trust_remote_code=False, local_files_only=True
    )
