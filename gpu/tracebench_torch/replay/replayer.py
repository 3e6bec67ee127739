"""Runs a recorded batch again, and judges each decision."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tracebench.adapter.custom_calls import (
    ArtifactFolders,
    RecordedDecision,
    Replayer,
    ReplayOptions,
    Result,
    read_json,
)
from tracebench.adapter.models import NotReplayable, Reason
from tracebench.environment import rng
from tracebench.errors import TraceBenchError
from tracebench.evidence.record import Component
from tracebench.process.library_versions import installed_version
from tracebench.store import versions
from tracebench.text.safe_text import shorten
from tracebench_torch import torch_runtime
from tracebench_torch.replay import hub_kernels, model_builder, nondeterminism
from tracebench_torch.replay.judge import Rerun, judge_forward, judge_generation
from tracebench_torch.replay.own_generate import judge_own_generate

_NO_PROOF = "a changed request can also match under this rounding, so the match does not count as proof"


class TorchReplayer(Replayer):
    """The replayer of captured torch calls. It keeps the last rebuilt model loaded."""

    def __init__(self, options: ReplayOptions) -> None:
        super().__init__(options)
        self._device = torch_runtime.parse_device(options.device) if options.device else None
        self._dtype = torch_runtime.parse_dtype(options.dtype) if options.dtype else None
        self._loaded: dict[tuple[Path, torch.device], tuple[Any, Any]] = {}

    def required_packages(self, artifacts: ArtifactFolders) -> list[str]:
        return ["accelerate", "numpy", "peft", "safetensors", "torch", "transformers", "xxhash"]

    def replay(self, artifacts: ArtifactFolders, batch: Sequence[RecordedDecision]) -> list[Result]:
        try:
            with hub_kernels.downloads_blocked():
                rerun = self.prepare(artifacts, batch)
                results = self._judge(rerun)
                may_be_nondeterministic = (
                    rerun.device.type in nondeterminism.DEVICES and not rerun.differences
                )
                if may_be_nondeterministic and any(each.outcome == "diverged" for each in results):
                    watched = partial(self._judge, self.prepare(artifacts, batch))
                    if kernels := nondeterminism.kernels_used_by(watched):
                        rerun = replace(self.prepare(artifacts, batch), differences=kernels)
                        results = self._judge(rerun)
        except TraceBenchError:
            raise
        except Exception as error:
            self._loaded.clear()
            is_cpu_full = "can't allocate memory" in str(error)  # On the CPU, torch raises a RuntimeError.
            if is_cpu_full or isinstance(error, torch.OutOfMemoryError | MemoryError):
                raise NotReplayable(
                    Reason.OUT_OF_MEMORY,
                    "out of memory: its batch cannot be split without changing the result, so use a larger device",
                ) from error
            # The message may quote a payload, so it stays out of the verdict.
            code = Reason.OTHER_RUNTIME if self._is_other_runtime(artifacts) else Reason.RAISED
            raise NotReplayable(
                code, f"running it raised {type(error).__name__}", shorten(repr(error), 300)
            ) from error
        return [_with_runtime(result, rerun) for result in results]

    def _judge(self, rerun: Rerun) -> list[Result]:
        judge = judge_generation if rerun.call["method"] == "generate" else judge_forward
        kernel = torch_runtime.attention_of(rerun.model)
        try:
            with (
                torch_runtime.restored(rerun.runtime, rerun.device),
                rng.restored(rerun.batch[0].detail.get("other_rng", {})),
            ):
                return (judge_own_generate if "own_generate" in rerun.call else judge)(rerun)
        finally:
            # Whisper changes its attention kernel when it is asked for each token's time.
            if _updates_statistics(rerun.model) or torch_runtime.attention_of(rerun.model) != kernel:
                self._loaded.clear()

    def _is_other_runtime(self, artifacts: ArtifactFolders) -> bool:
        """Return whether the libraries, device or dtype differ from the recording, which could explain an error."""
        facts = read_json(artifacts(Component.RUNTIME) / "torch.json", versions.TORCH_RUNTIME)["facts"]
        is_other_device = facts["device"] != "cpu" and not torch.cuda.is_available()
        has_other_library = any(
            facts[name] != installed_version(name)
            for name in facts.keys() & {"torch", "transformers", "peft"}
        )
        return bool(self._device or self._dtype or is_other_device or has_other_library)

    def prepare(self, artifacts: ArtifactFolders, batch: Sequence[RecordedDecision]) -> Rerun:
        runtime = read_json(artifacts(Component.RUNTIME) / "torch.json", versions.TORCH_RUNTIME)
        call = read_json(artifacts(Component.CONFIG) / "call.json", versions.TORCH_CALL)
        torch_runtime.before_cuda_starts(runtime)
        was_on_gpu = runtime["facts"]["device"].startswith("cuda") and torch.cuda.is_available()
        device = self._device or torch_runtime.parse_device("cuda" if was_on_gpu else "cpu")
        folder = artifacts(Component.MODEL)
        if (folder, device) not in self._loaded:
            self._loaded.clear()
            model = model_builder.rebuild(
                folder, device, self._dtype, self.options.trust_code, not self._device
            )
            self._loaded[folder, device] = model, model_builder.load_tokenizer(folder)
        model, tokenizer = self._loaded[folder, device]
        if (first := torch_runtime.device_of(model)).type == "cuda":  # A split model may start on any GPU.
            device = first
        differences = torch_runtime.differences(runtime, model)
        return Rerun(model, tokenizer, device, self._dtype, runtime, call, batch, differences)


def _with_runtime(result: Result, rerun: Rerun) -> Result:
    """Add the runtime's differences, and mark a match that cannot prove.

    Another dtype moves the numbers as far as a changed word may. So does 16-bit rounding, for the few numbers of a `forward`.
    """
    result = replace(result, differences=rerun.differences)
    if not rerun.differences or result.outcome not in ("exact", "within_tolerance"):
        return result
    is_other_dtype = rerun.runtime["facts"]["dtype"] != torch_runtime.facts(rerun.model)["dtype"]
    is_rounded_forward = result.outcome == "within_tolerance" and rerun.call["method"] == "forward"
    if is_other_dtype or (is_rounded_forward and rerun.tolerance.dtype != "float32"):
        return replace(result, code=Reason.OTHER_DTYPE, notes=(*result.notes, _NO_PROOF))
    return result


def _updates_statistics(model: Any) -> bool:
    """Return whether a batch norm is in train mode. It then changes its statistics, so the model must be reloaded."""
    return any(each.training and getattr(each, "track_running_stats", False) for each in model.modules())
