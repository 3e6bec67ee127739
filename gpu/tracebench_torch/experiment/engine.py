"""Runs the batch experiment's model. The pinned condition is replayed from a capsule, in another process."""

import multiprocessing
import platform
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Self

import torch
import transformers

from tracebench.bench.plan import Plan, Schedule
from tracebench.bench.plan_runner import BatchRun, require_planned_model
from tracebench.capsule.read.targets import open_target
from tracebench.errors import TraceBenchError, Unreachable
from tracebench.replay.batches import Replay
from tracebench.replay.interface import ReplayOptions
from tracebench.replay.runner import verified_contents
from tracebench.text.safe_text import one_line, shorten
from tracebench.trackers.interface import AccessOptions
from tracebench_torch import capture, torch_runtime


def _download_model(plan: Plan) -> Path:
    from huggingface_hub import snapshot_download

    model, files = plan.model, list(plan.model.files_sha256)
    try:
        return Path(snapshot_download(model.repository, revision=model.revision, allow_patterns=files))
    except Exception as error:
        raise Unreachable(
            f"cannot download {model.repository} from the hub: pass --model-path ({shorten(str(error))})"
        ) from error


class TorchEngine:
    """The engine that runs a plan's batches on a transformers causal language model."""

    def __init__(self, plan: Plan, folder: Path | None, device: str | None) -> None:
        self._plan, self._device = plan, torch_runtime.parse_device(device or plan.runtime.device)
        folder = folder or _download_model(plan)
        require_planned_model(plan, folder)
        settings = plan.runtime
        torch.backends.cuda.matmul.fp32_precision = "tf32" if settings.allow_tf32 else "ieee"
        torch.backends.cudnn.benchmark = settings.cudnn_benchmark
        torch.use_deterministic_algorithms(settings.deterministic_algorithms)
        transformers.logging.disable_progress_bar()
        dtype = torch_runtime.parse_dtype(settings.dtype)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, use_safetensors=True
        ).to(self._device)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, padding_side=settings.padding_side
        )
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token
        self._replayer = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._replayer.shutdown(cancel_futures=True)

    def describe(self) -> dict[str, Any]:
        facts, scopes = torch_runtime.facts(self._model), self._plan.model_extra or {}
        actual = {
            "device": str(self._device),
            "gpu_name": facts["processor"] if self._device.type == "cuda" else None,
            "python_version": platform.python_version(),
            "torch_version": facts["torch"],
            "transformers_version": facts["transformers"],
        }
        planned = {
            "device": self._plan.runtime.device,
            **scopes.get("hardware_scope", {}),
            **scopes.get("software_scope", {}),
        }
        return {
            **actual,
            "torch": torch_runtime.describe(self._model),
            "deviations_from_plan": [
                f"{name} is {value}, not {planned[name]}"
                for name, value in actual.items()
                if planned.get(name, value) != value
            ],
        }

    def generate(self, schedule: Schedule, seal: bool) -> tuple[list[BatchRun], str | None]:
        with capture(self._model, self._tokenizer) if seal else nullcontext() as captured:
            torch.manual_seed(self._plan.schedule.global_seed)
            runs = [self._run_batch(schedule, members) for members in schedule.batches]
        # A failed batch leaves a hole in the capsule, so that its replay would not line up.
        is_complete = captured and captured.capsule and all(run.tokens for run in runs)
        return runs, str(captured.capsule) if captured and is_complete else None

    def _run_batch(self, schedule: Schedule, members: list[str]) -> BatchRun:
        settings, tokenizer, start = self._plan.runtime, self._tokenizer, time.perf_counter()
        requests = {each.request_id: each for each in self._plan.requests}
        try:
            texts = [
                tokenizer.apply_chat_template(
                    each.messages, tokenize=False, add_generation_prompt=settings.add_generation_prompt
                )
                if settings.chat_template
                else each.prompt
                for each in map(requests.__getitem__, members)
            ]
            inputs = tokenizer(
                texts, return_tensors="pt", padding=True, add_special_tokens=not settings.chat_template
            ).to(self._device)
            options = schedule.mode.model_dump(exclude={"name"}, exclude_unset=True)
            rows = self._model.generate(**inputs, **options, pad_token_id=tokenizer.pad_token_id)
            new_tokens = rows[:, inputs["input_ids"].shape[1] :].tolist()
            tokens, error = list(map(self._unpadded, new_tokens)), None
        except Exception as failure:
            tokens, error = None, one_line(shorten(repr(failure), 300))
        return BatchRun(tokens, error, 1000 * (time.perf_counter() - start))

    def _unpadded(self, row: list[int]) -> list[int]:
        strips = self._plan.runtime.strip_trailing_pad_tokens
        while strips and row and row[-1] == self._tokenizer.pad_token_id:
            row.pop()
        return row

    def replay(self, schedule: Schedule, capsule: str | None) -> list[BatchRun]:
        runs = self._replayer.submit(_replay_capsule, capsule, str(self._device)).result() if capsule else []
        sizes = [len(run.tokens or members) for run, members in zip(runs, schedule.batches, strict=False)]
        if sizes != list(map(len, schedule.batches)):
            error = next((run.error for run in runs if run.error), "not all of its batches were sealed")
            return [BatchRun(None, error, 0.0) for _ in schedule.batches]
        return [run._replace(tokens=run.tokens and list(map(self._unpadded, run.tokens))) for run in runs]


def _replay_capsule(capsule: str, device: str) -> list[BatchRun]:
    runs = []
    try:
        contents = verified_contents(open_target(capsule, AccessOptions()).locations)
        with Replay(ReplayOptions(device)) as session:
            start = time.perf_counter()
            for segment in contents.segments:
                for batch in session.run(segment, range(segment.manifest.decisions)):
                    first, end = batch[0].result, time.perf_counter()
                    tokens = [each.result.output["tokens"][0] for each in batch] if first.output else None
                    runs.append(BatchRun(tokens, None if tokens else first.reason, 1000 * (end - start)))
                    start = end
    except TraceBenchError as error:
        return [BatchRun(None, str(error), 0.0)]
    return runs
