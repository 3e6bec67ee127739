"""Captures every transformers model in a job that was not written to call `capture()`."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from tracebench.adapter.models import (
    Instrumentor,
    JobCapture,
    ModelCall,
    ModelKind,
    is_called_from,
    is_inside_call,
)
from tracebench.adapter.steps import open_position
from tracebench_torch.calls import Method
from tracebench_torch.capturing.application_models import ApplicationModule, Preprocessor
from tracebench_torch.capturing.watcher import Watcher, base_of, is_being_traced, tapped
from tracebench_torch.supported import TORCH, TRANSFORMERS
from tracebench_torch.torch_runtime import is_capturing_graph

_HEADS = (
    "Classification",
    "QuestionAnswering",
    "MultipleChoice",
    "ObjectDetection",
    "Segmentation",
    "DepthEstimation",
    "ForCTC",
)
_PREPROCESSORS = {
    "PreTrainedTokenizerBase",
    "ProcessorMixin",
    "FeatureExtractionMixin",
    "ImageProcessingMixin",
}
_MODULE_CALL = ("torch.nn.modules.module",)
_tokenizer: ContextVar[Any] = ContextVar("tracebench_tokenizer", default=None)


class _PipelineCall(NamedTuple):
    """A pipeline's call of its model. It `has_pieces` if the pipeline has made several rows of one input."""

    tokenizer: Any
    has_pieces: bool


_pipeline_call: ContextVar[_PipelineCall | None] = ContextVar("tracebench_pipeline", default=None)


class TransformersInstrumentor(Instrumentor):
    """The instrumentor for transformers.

    It records each `generate`, each call that a pipeline makes, and each call of a model with one of the `_HEADS`.
    """

    versions = (TORCH, TRANSFORMERS)
    expects_calls = True

    def patch(self) -> None:
        self.capture = JobCapture.current()
        self._watchers: WeakKeyDictionary[Any, Watcher] = WeakKeyDictionary()
        for module, cls, name, wrapper in (
            ("generation.utils", "GenerationMixin", "generate", partial(self._on_call, "generate")),
            ("generation.utils", "GenerationMixin", "_get_logits_processor", tapped),
            ("modeling_utils", "PreTrainedModel", "__call__", partial(self._on_call, "forward")),
            ("tokenization_utils_base", "PreTrainedTokenizerBase", "__call__", _on_tokenize),
            ("pipelines.base", "Pipeline", "forward", _on_pipeline_forward),
        ):
            self.patches.when_imported(f"transformers.{module}", partial(self._wrap, cls, name, wrapper))
        self.patches.when_imported(
            "transformers.generation.utils",
            lambda module: self.patches.wrap_in_subclasses(
                module.GenerationMixin, {"generate": partial(self._on_call, "generate")}
            ),
        )
        self.patches.when_imported(
            "peft.peft_model", partial(self._wrap, "PeftModel", "__call__", self._on_peft_call)
        )

    def _wrap(self, cls: str, name: str, wrapper: Any, module: Any) -> None:
        self.patches.wrap(getattr(module, cls), name, wrapper)

    def _on_peft_call(self, run: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
        """PEFT calls its base model's `forward` by name, unless it learns a prompt."""
        if is_being_traced() or open_position() or model.active_peft_config.is_prompt_learning:
            return run(*args, **kwargs)
        return self._on_call("forward", run, base_of(model), args, kwargs)

    def _on_call(self, method: Method, run: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
        if is_being_traced():
            return run(*args, **kwargs)
        if open_position() and not is_capturing_graph():
            return ModelCall(ApplicationModule(), model, method, run, args, kwargs).watch()
        if not self.capture.is_autologging:
            return run(*args, **kwargs)
        # Skip training and validation, whose weights change between calls. A training step may pass no
        # labels, so check the mode too.
        is_learning = kwargs.get("labels") is not None or (model.training and torch.is_grad_enabled())
        watcher, pipeline_call = None, _pipeline_call.get()
        if (method == "generate" or not is_learning) and not (
            is_inside_call() or getattr(vars(model).get(method), "tracebench_patch", False)
        ):
            with self.capture.dropping_on_failure(args, kwargs):
                name = type(model).__name__
                if method == "generate" or name.endswith(_HEADS) or pipeline_call:
                    watcher = self._watcher(model)
                elif (
                    "For" in name or not is_called_from(_MODULE_CALL)
                ) and not self.capture.is_training_or_explaining():
                    self.capture.report_uncounted(
                        f"a call of a {name} is recorded only inside tracebench_torch.capture()",
                        "with tracebench_torch.capture(model): ...",
                    )
        if watcher is None:
            return run(*args, **kwargs)
        return watcher.watch(
            model, method, run, args, kwargs, bool(pipeline_call and pipeline_call.has_pieces)
        )

    def kind_of(self, value: object) -> ModelKind | None:
        names = {each.__name__ for each in type(value).__mro__ if each.__module__.startswith("transformers.")}
        return Preprocessor() if names & _PREPROCESSORS else None

    def load(self, folder: Path, trust_code: bool) -> Any:
        cls = getattr(import_module("transformers"), (folder / "class.txt").read_text())
        loaded = cls.from_pretrained(folder, local_files_only=True)
        if side := (folder / "padding_side.txt").read_text():
            loaded.padding_side = side
        return loaded

    def _watcher(self, model: Any) -> Watcher:
        writer, tokenizer = self.capture.runs.writer(), _tokenizer.get()
        if model not in self._watchers or self._watchers[model].writer is not writer:
            self._watchers[model] = Watcher(writer, None, condense=type(model).__name__.endswith("MaskedLM"))
        # Assume the tokenizer last used in this context, unless it has another source than the model.
        is_its_own = getattr(tokenizer, "name_or_path", None) == getattr(model, "name_or_path", "")
        own = tokenizer if is_its_own else None
        self._watchers[model].tokenizer = (
            pipeline_call.tokenizer if (pipeline_call := _pipeline_call.get()) else own
        )
        return self._watchers[model]


def _on_pipeline_forward(run: Callable[..., Any], pipeline: Any, args: Any, kwargs: Any) -> Any:
    ends = args[0].get("is_last", True) if args and isinstance(args[0], Mapping) else True
    token = _pipeline_call.set(
        _PipelineCall(pipeline.tokenizer, not (all(ends) if isinstance(ends, list) else ends))
    )
    try:
        return run(*args, **kwargs)
    finally:
        _pipeline_call.reset(token)


def _on_tokenize(run: Callable[..., Any], tokenizer: Any, args: Any, kwargs: Any) -> Any:
    _tokenizer.set(tokenizer)
    return run(*args, **kwargs)
