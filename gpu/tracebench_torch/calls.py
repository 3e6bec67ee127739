"""Captures the arguments and results of a torch model's call as rows, and rebuilds the call from them for a replay."""

import inspect
import math
import sys
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any, Literal

import torch

from tracebench.adapter.custom_calls import RecordedDecision
from tracebench.adapter.models import NotReplayable, Reason, payloads
from tracebench.errors import BadInput
from tracebench.source.excerpt import NotStorable
from tracebench.store import versions
from tracebench.text.safe_text import is_secret_name
from tracebench_torch.tensors import Layout, fingerprint, laid_out, layout_of, tensors_in
from tracebench_torch.values import from_json, to_json

Method = Literal["generate", "forward"]
_NO_EFFECT = ("streamer", "synced_gpus", "trust_remote_code")
_NOT_CAPTURED = {
    "logits_processor": "a custom logits processor",
    "stopping_criteria": "custom stopping criteria",
    "max_time": "max_time, which depends on the clock",
    "watermarking_config": "a watermark, whose key is a secret",
    "custom_generate": "a custom generate function",
}
_LENGTHS = ("max_length", "min_length")
"""These defaults are not recorded: they count from the prompt's end, and explicit values from its start."""
_CPU = torch.device("cpu")
_CONDENSED_ABOVE = 16_384
_MEDIA_INPUTS = ("pixel_values", "input_features", "input_values")
_PAIRWISE = ("logits_per_image", "logits_per_audio")
TEXT = "text"


@dataclass
class Call:
    """The arguments of one `generate` or `forward` call, in a form that can be stored."""

    method: Method
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    """CPU copies of the input tensors, since the model may write to its inputs."""
    layouts: dict[str, Layout] = field(default_factory=dict)
    on_cpu: list[str] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    generation: dict[str, Any] | None = None
    own_generate: dict[str, Any] | None = None
    """For a model that overrides `generate`: the config that the call was `given`, and the configs of its `modules`."""
    needs_tokenizer: bool = False
    is_condensed: bool = False
    blockers: list[str] = field(default_factory=list)

    def add_argument(self, name: str, value: Any) -> None:
        """Keep one argument. One that cannot be stored becomes a replay blocker."""
        if isinstance(value, torch.Tensor):
            self.tensors[name], self.layouts[name] = value.detach().to("cpu", copy=True), layout_of(value)
            if value.device.type == "cpu":
                self.on_cpu.append(name)
        elif name in _NOT_CAPTURED:
            if value:
                self.blockers.append(_NOT_CAPTURED[name])
        elif name not in _NO_EFFECT and not is_secret_name(name):
            try:
                self.options[name] = to_json(value)
            except NotStorable as error:
                self.blockers.append(f"the argument {name}, which holds {error}")

    def settings_as_json(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return generation settings as JSON. Those that cannot be stored become replay blockers."""
        stored = {}
        for name, value in settings.items():
            if name in _NOT_CAPTURED:
                self.add_argument(name, value)
            elif not name.startswith("_"):
                try:
                    stored[name] = to_json(value.tolist() if isinstance(value, torch.Tensor) else value)
                except NotStorable as error:
                    self.blockers.append(f"the setting {name}, which holds {error}")
        return stored

    def description(self) -> dict[str, Any]:
        """Return the settings that all requests share. They contain no request's data."""
        return {
            "schema": versions.newest(versions.TORCH_CALL),
            "method": self.method,
            "generation": self.generation,
            "tokenizer": self.needs_tokenizer,
            **({"condensed": _CONDENSED_ABOVE, "keeps_max": True} if self.is_condensed else {}),
            **({"own_generate": self.own_generate} if self.own_generate else {}),
        }

    @property
    def size(self) -> int:
        inputs = [self.tensors["input_ids"]] if "input_ids" in self.tensors else self.tensors.values()
        return next((len(each) for each in inputs if each.ndim > 1), 0) or 1


def forward_call(args: Sequence[Any], kwargs: Mapping[str, Any], model: Any) -> Call:
    call = Call("forward")
    for name, value in (*((f"#{at}", each) for at, each in enumerate(args)), *kwargs.items()):
        call.add_argument(name, value)
    return call


def has_own_generate(model: Any) -> bool:
    """Return whether the model's class replaces transformers' `generate`, as Whisper's does."""
    defining_class = next(each for each in type(model).__mro__ if "generate" in vars(each))
    return defining_class.__name__ != "GenerationMixin"


def _own_generate_call(args: Sequence[Any], kwargs: Mapping[str, Any], model: Any) -> Call:
    """Capture a call of an overridden `generate`. Only the model knows how to merge its settings, so store them unmerged."""
    given = dict(kwargs)
    config, tokenizer = given.pop("generation_config", None), given.pop("tokenizer", None)
    call = forward_call(args, given, model)
    call.method, call.needs_tokenizer = "generate", tokenizer is not None
    configs = {path: vars(each).get("generation_config") for path, each in model.named_modules()}
    call.own_generate = {
        "given": config and call.settings_as_json(vars(config)),
        "modules": {path: call.settings_as_json(vars(each)) for path, each in configs.items() if each},
    }
    return call


def generate_call(args: Sequence[Any], kwargs: Mapping[str, Any], model: Any) -> Call:
    if has_own_generate(model):
        return _own_generate_call(args, kwargs, model)
    parameters = list(inspect.signature(type(model).generate).parameters)[1:]
    given = {**dict(zip(parameters, args, strict=False)), **kwargs}
    config = given.pop("generation_config", None)
    call = Call("generate", needs_tokenizer=given.pop("tokenizer", None) is not None)
    # The settings in force merge the library's defaults, `model.generation_config` and the call's own.
    settings = {name: value for name, value in given.items() if hasattr(model.generation_config, name)}
    if hasattr(model.generation_config, "_get_default_generation_params"):
        effective = _effective_settings(model, config, settings)
    else:
        effective = _effective_settings_v4(model, config, settings, given.pop("use_model_defaults", None))
    for name, value in given.items():
        if name not in settings and value is not None:
            call.add_argument(model.main_input_name if name == "inputs" else name, value)
    effective.pop("transformers_version", None)
    call.generation = call.settings_as_json(effective)
    return call


def _effective_settings(model: Any, config: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings in force. A None is kept only where the call itself turns a setting off."""
    defaults = model.generation_config._get_default_generation_params()
    return {
        **{name: value for name, value in defaults.items() if value is not None and name not in _LENGTHS},
        **_explicit_settings(model.generation_config),
        **_explicit_settings(config),
        **settings,
    }


def _effective_settings_v4(
    model: Any, config: Any, settings: dict[str, Any], use_model_defaults: bool | None
) -> dict[str, Any]:
    """Return the settings in force in transformers 4, where a config holds every default and None turns one off.

    The library's own merge runs on a stand-in for the model, since it may change the model's config.
    """
    transformers = sys.modules["transformers"]
    stand_in = SimpleNamespace(config=model.config, generation_config=deepcopy(model.generation_config))
    merged, _ = transformers.GenerationMixin._prepare_generation_config(stand_in, config, use_model_defaults)
    defaults = transformers.GenerationConfig().to_dict()
    unset = {name: value for name, value in defaults.items() if value is None or name in _LENGTHS}
    values = merged.to_dict().items()
    return {name: value for name, value in values if name not in unset or value != unset[name]} | settings


def _explicit_settings(config: Any) -> dict[str, Any]:
    return {name: value for name, value in (config.to_dict() if config else {}).items() if value is not None}


def split(
    tensors: Mapping[str, torch.Tensor], size: int
) -> tuple[list[dict[str, Any]], dict[str, torch.Tensor]]:
    """Return a dict for each row, and the tensors that belong to no row. A batch of one is not split."""
    if size == 1:
        return [dict(tensors)], {}
    batched = {name: each for name, each in tensors.items() if each.ndim and len(each) == size}
    shared = {name: each for name, each in tensors.items() if name not in batched}
    return payloads.split_batch(batched) or [{} for _ in range(size)], shared


def rows_and_decisions(call: Call, result: Any, has_subjects: bool) -> tuple[int, int]:
    """Return how many inputs a call answered, and how many decisions to record for them.

    The whole call is one decision if splitting it would give a row someone else's data, or leave out its own.
    """
    outputs = dict(tensors_in(result)) if call.method == "forward" else {}
    if matches := [len(outputs[name]) for name in _PAIRWISE if name in outputs]:  # CLIP scores every pair.
        return matches[0], 1
    answers, shared = split(outputs, call.size)
    is_one_decision = (
        any(name.startswith(_MEDIA_INPUTS) for name in split(call.tensors, call.size)[1])
        or (call.method == "forward" and not answers[0])
        or (has_subjects and any(each.ndim > 1 for each in shared.values()))
    )
    return call.size, 1 if is_one_decision else call.size


def requests_of(
    tensors: Mapping[str, torch.Tensor], size: int, tokenizer: Any
) -> tuple[list[dict[str, Any]], dict[str, torch.Tensor]]:
    """Split input tensors as `split` does, and add each row's decoded text if there is a tokenizer."""
    rows, shared = split(tensors, size)
    for name in ("input_ids", "#0"):
        if tokenizer is not None and name in rows[0] and not rows[0][name].is_floating_point():
            decode = partial(tokenizer.decode, skip_special_tokens=True)
            return [{TEXT: decode(row[name].flatten().tolist()), **row} for row in rows], shared
    return rows, shared


def inputs_of(batch: Sequence[RecordedDecision]) -> dict[str, torch.Tensor]:
    """Join a recorded batch's rows back into its input tensors."""
    names = [name for name, value in batch[0].request.items() if isinstance(value, torch.Tensor)]
    rows = {name: [member.request[name] for member in batch] for name in names}
    joined = {name: torch.cat(each) if len(each) > 1 else each[0] for name, each in rows.items()}
    return {**joined, **batch[0].detail.get("inputs", {})}


def arguments(
    batch: Sequence[RecordedDecision], device: torch.device, dtype: torch.dtype | None
) -> tuple[list[Any], dict[str, Any]]:
    """Rebuild the positional and keyword arguments of a recorded call."""
    if "layouts" not in (detail := batch[0].detail):
        raise NotReplayable(
            Reason.PARTIAL_BATCH, "the batch's first row, which holds the arguments, is missing"
        )
    if refused := {*_NO_EFFECT, *_NOT_CAPTURED} & {*detail["options"], *detail["layouts"]}:
        message = f"the call has the argument {min(refused)}, which is never recorded and could run code"
        raise NotReplayable(Reason.NOT_CAPTURED, message)
    named = {name: from_json(value, device) for name, value in detail["options"].items()}
    for name, values in inputs_of(batch).items():
        values = values.to(dtype) if dtype and values.is_floating_point() else values
        target = _CPU if name in detail.get("on_cpu", ()) else device
        named[name] = laid_out(values, Layout(*detail["layouts"][name]), target)
    return [named.pop(f"#{at}") for at in range(sum(name.startswith("#") for name in named))], named


def sequences_of(result: Any) -> torch.Tensor:
    sequences = result.get("sequences") if isinstance(result, Mapping) else result
    if not isinstance(sequences, torch.Tensor) or sequences.ndim != 2 or sequences.is_floating_point():
        raise BadInput("the model's `generate` did not return rows of tokens")
    return sequences


def new_tokens(result: Any, inputs: Mapping[str, torch.Tensor], model: Any) -> torch.Tensor:
    """Return the generated tokens, without the prompt that a decoder-only model repeats.

    An overridden `generate` may or may not repeat the prompt, so its rows are kept whole.
    """
    if model.config.is_encoder_decoder or has_own_generate(model) or "input_ids" not in inputs:
        return sequences_of(result)
    return sequences_of(result)[:, inputs["input_ids"].shape[1] :]


def generated_outputs(tokens: list[list[int]], size: int, tokenizer: Any) -> list[dict[str, Any]]:
    """Group the generated sequences by request, since one request may ask for several."""
    count = len(tokens) // size
    outputs: list[dict[str, Any]] = [{"tokens": tokens[at * count : (at + 1) * count]} for at in range(size)]
    if tokenizer is None:
        return outputs
    return [
        {TEXT: [tokenizer.decode(row, skip_special_tokens=True) for row in output["tokens"]], **output}
        for output in outputs
    ]


def numbers_digest(result: Any) -> bytes | None:
    """Hash the scores, logits and the like that `generate` returned, which are too large to store."""
    fields = result.items() if isinstance(result, Mapping) else ()
    numbers = dict(tensors_in({name: value for name, value in fields if name != "sequences"}))
    return fingerprint({name: each.cpu() for name, each in numbers.items()}) if numbers else None


def forward_tensors(result: Any) -> dict[str, torch.Tensor]:
    return {name: each.detach().to("cpu", copy=True) for name, each in tensors_in(result)}


def holds_only_tensors(result: Any) -> bool:
    if isinstance(result, Mapping | list | tuple):
        return all(map(holds_only_tensors, result.values() if isinstance(result, Mapping) else result))
    return result is None or isinstance(result, torch.Tensor) or type(result).__name__.endswith("Cache")


def with_label(row: dict[str, Any], model: Any) -> dict[str, Any]:
    """Add a classifier's predicted label to a row of outputs."""
    logits, labels = row.get("logits"), getattr(getattr(model, "config", None), "id2label", None)
    if labels and logits is not None and logits.numel() == len(labels) > 1:
        return {"label": labels[int(logits.argmax())], **row}
    return row


def condense(row: dict[str, Any], call: Mapping[str, Any]) -> dict[str, Any]:
    """Replace large outputs with their digest, argmax and max. A language model's logits are megabytes a row."""
    kept = {}
    for name, value in row.items():
        is_scores = isinstance(value, torch.Tensor) and value.is_floating_point()
        if is_scores and value.numel() > call.get("condensed", math.inf):
            kept[f"{name}.argmax"] = value.argmax(-1)
            if call.get("keeps_max"):  # Another runtime gives another digest, and is judged by these numbers.
                kept[f"{name}.max"] = value.amax(-1)
            kept[f"{name}.digest"] = fingerprint({name: value.contiguous()}).hex()
        else:
            kept[name] = value
    return kept
