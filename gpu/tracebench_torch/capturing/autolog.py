"""Captures every transformers model in a job that was not written to call `capture()`."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch

from tracebench.adapter.capture import Instrumentor, ModelKind, is_called_from, is_in_decision, is_inside_call
from tracebench_torch.calls import Method
from tracebench_torch.capturing.held import HeldModule, Preprocessor
from tracebench_torch.capturing.watcher import Watcher, is_being_traced, tapped
from tracebench_torch.supported import TORCH, TRANSFORMERS

_HEADS = ("Classification", "QuestionAnswering", "MultipleChoice")
_PREPROCESSORS = {
    "PreTrainedTokenizerBase",
    "ProcessorMixin",
    "FeatureExtractionMixin",
    "ImageProcessingMixin",
}
_MODULE_CALL = ("torch.nn.modules.module",)
_tokenizer: ContextVar[Any] = ContextVar("tracebench_tokenizer", default=None)


class TransformersInstrumentor(Instrumentor):
    """The instrumentor for transformers.

    It records each `generate`, and each call of a model that classifies or answers questions.
    """

    versions = (TORCH, TRANSFORMERS)
    expects_calls = True

    def patch(self) -> None:
        self._watchers: WeakKeyDictionary[Any, Watcher] = WeakKeyDictionary()
        for module, cls, name, wrapper in (
            ("generation.utils", "GenerationMixin", "generate", partial(self._calling, "generate")),
            ("generation.utils", "GenerationMixin", "_get_logits_processor", tapped),
            ("modeling_utils", "PreTrainedModel", "__call__", partial(self._calling, "forward")),
            ("tokenization_utils_base", "PreTrainedTokenizerBase", "__call__", _tokenizing),
        ):
            self.patches.when_imported(f"transformers.{module}", partial(self._wrap, cls, name, wrapper))

    def _wrap(self, cls: str, name: str, wrapper: Any, module: Any) -> None:
        self.patches.wrap(getattr(module, cls), name, wrapper)

    def _calling(self, method: Method, run: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
        if is_being_traced():
            return run(*args, **kwargs)
        if is_in_decision():
            return self.session.predict(model, method, run, args, kwargs, HeldModule())
        if not self.session.is_autologging:
            return run(*args, **kwargs)
        # Skip training and validation, whose weights change between calls. A training step may pass no
        # labels, so check the mode too.
        is_learning = kwargs.get("labels") is not None or (model.training and torch.is_grad_enabled())
        watcher = None
        if (method == "generate" or not is_learning) and not (
            is_inside_call() or getattr(vars(model).get(method), "tracebench_patch", False)
        ):
            with self.session.faults.guard("record a model's call"):
                if method == "generate" or type(model).__name__.endswith(_HEADS):
                    watcher = self._watcher(model)
                elif not (is_called_from(_MODULE_CALL) or self.session.is_undeciding()):
                    self.session.count_unseen(
                        f"a call of a {type(model).__name__} is recorded only inside tracebench_torch.capture()"
                    )
        return watcher.watch(model, method, run, args, kwargs) if watcher else run(*args, **kwargs)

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
        writer, tokenizer = self.session.writer(), _tokenizer.get()
        if model not in self._watchers or self._watchers[model].writer is not writer:
            self._watchers[model] = Watcher(writer, None)
        # Assume the tokenizer last used in this context, unless it has another source than the model.
        is_its_own = getattr(tokenizer, "name_or_path", None) == getattr(model, "name_or_path", "")
        self._watchers[model].tokenizer = tokenizer if is_its_own else None
        return self._watchers[model]


def _tokenizing(run: Callable[..., Any], tokenizer: Any, args: Any, kwargs: Any) -> Any:
    _tokenizer.set(tokenizer)
    return run(*args, **kwargs)
