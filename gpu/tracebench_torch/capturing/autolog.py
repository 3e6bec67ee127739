"""Captures every transformers model in a job that was not written to call `capture()`."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from tracebench.capsule.write.recorder import Recorder
from tracebench.capture.calls import is_inside_call
from tracebench.capture.patching import patch, when_imported
from tracebench_torch.calls import Method
from tracebench_torch.capturing.watcher import Watcher, is_being_traced, tapping_method

_HEADS = ("Classification", "QuestionAnswering", "MultipleChoice")
_thread = threading.local()


def watch_all(current_recorder: Callable[[], Recorder | None]) -> None:
    watchers: WeakKeyDictionary[Any, Watcher] = WeakKeyDictionary()

    def calling(
        method: Method, original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if is_being_traced():
            return original(model, *args, **kwargs)
        # Training and validation run on weights that change from one call to the next. A loss may be given no labels.
        is_learning = kwargs.get("labels") is not None or (model.training and torch.is_grad_enabled())
        is_decision = method == "generate" or (type(model).__name__.endswith(_HEADS) and not is_learning)
        if (
            not is_decision
            or is_inside_call()
            or (method in vars(model) and getattr(vars(model)[method], "tracebench_patch", False))
        ):
            return original(model, *args, **kwargs)
        if (recorder := current_recorder()) is None:
            return original(model, *args, **kwargs)
        if model not in watchers or watchers[model].writer.recorder is not recorder:
            watchers[model] = Watcher(recorder, None)
        watchers[model].tokenizer = _tokenizer_for(model)
        return watchers[model].watch(model, method, partial(original, model), args, kwargs)

    def patch_generation(module: Any) -> None:
        patch(module.GenerationMixin, "generate", partial(calling, "generate"))
        patch(module.GenerationMixin, "_get_logits_processor", tapping_method)

    when_imported("transformers.generation.utils", patch_generation)
    when_imported(
        "transformers.modeling_utils",
        lambda module: patch(module.PreTrainedModel, "__call__", partial(calling, "forward")),
    )
    when_imported(
        "transformers.tokenization_utils_base",
        lambda module: patch(module.PreTrainedTokenizerBase, "__call__", _tokenizing),
    )


def _tokenizing(original: Callable[..., Any], tokenizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    _thread.tokenizer = tokenizer
    return original(tokenizer, *args, **kwargs)


def _tokenizer_for(model: Any) -> Any:
    """The one that this thread used last, unless it came from somewhere else than the model did."""
    tokenizer = getattr(_thread, "tokenizer", None)
    return (
        tokenizer if getattr(tokenizer, "name_or_path", None) == getattr(model, "name_or_path", "") else None
    )
